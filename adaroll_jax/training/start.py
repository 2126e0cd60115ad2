"""`train`: from a config and a folder to a running loop."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError
from adaroll_jax.base.machine import prepare_jax
from adaroll_jax.base.paths import resolved
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.components import Objects, callbacks_of
from adaroll_jax.config.config import Config
from adaroll_jax.config.rewards import (
    RewardFunctions,
    RewardWeights,
    named_rewards,
    named_weights,
    reward_functions,
)
from adaroll_jax.data.settings import ARITHMETIC
from adaroll_jax.data.sources import Source
from adaroll_jax.grpo.optimizer import reaches_zero
from adaroll_jax.inference.language_model import LanguageModel
from adaroll_jax.model.settings import TINY
from adaroll_jax.runs.checkpoints import Checkpoints, RunState
from adaroll_jax.runs.folder import Record, RunFolder, saved_steps
from adaroll_jax.runs.journal import Journal
from adaroll_jax.runs.kept_adapter import keep_adapter
from adaroll_jax.runs.stored_model import open_stored
from adaroll_jax.sampling.sampler import EngineChoice
from adaroll_jax.training.branch import Parent
from adaroll_jax.training.callbacks import Reporting, Step
from adaroll_jax.training.health import check_learning
from adaroll_jax.training.loop import run_loop
from adaroll_jax.training.origin import Origin, Start
from adaroll_jax.training.record import record_of, rows_to_store
from adaroll_jax.training.result import Result
from adaroll_jax.training.run_books import RunBooks
from adaroll_jax.training.trackers import check_trackers, trackers
from adaroll_jax.training.trainer import Trainer
from adaroll_solver import Allocator, Policy


def train(
    config: Config,
    workdir: str | os.PathLike[str],
    *,
    data: Source | None = None,
    eval_data: Source | None = None,
    demonstrations: Source | None = None,
    start_from: str | os.PathLike[str] | None = None,
    teacher: str | os.PathLike[str] | None = None,
    rewards: RewardFunctions | None = None,
    reward_weights: RewardWeights | None = None,
    success: str | None = None,
    tools: Sequence[Callable[..., Any]] | None = None,
    environment: Callable[[Any], Any] | None = None,
    environment_factory: Callable[[], Any] | None = None,
    agent: Callable[[Any, str, str], Any] | None = None,
    allocator: Allocator | type[Allocator] | Policy | None = None,
    advantage: Callable[..., Any] | None = None,
    optimizer: Any = None,
    engine: EngineChoice | None = None,
    callbacks: Sequence[Callable[[Step], Any]] = (),
    reuse: Reuse | None = None,
) -> Result:
    """Trains up to `config.run.steps` in `workdir`, from its latest checkpoint if it has one.

    Each optional argument replaces a setting, and a resume must be passed the same ones. After
    `jax.distributed.initialize`, every process makes the same call.

    Args:
        config: the settings, as `load_config` gives them.
        workdir: the run's folder, local or gs://.
        data: the training rows: dicts or a `datasets.Dataset`, with any columns.
        eval_data: the held-out rows, or a dict that gives each of several sets a name.
        demonstrations: chats, or prompts with completions, to fine-tune on before RL.
        start_from: another run's folder, whose checkpoint this run starts from.
        teacher: a hub name, or the folder of a model, an adapter or a run, to distil from. It is
            the only signal unless there is a reward too.
        rewards: a function, a list of them, or a dict of them by name.
        reward_weights: each reward's weight in the sum, as a list in the rewards' order, or by
            name. It is 1 where left out.
        success: the name of the reward that must reach 1. By default it is the environment's, or
            the maths grader, or the only reward. Otherwise none is assumed.
        tools: typed functions with docstrings, which the model may call between its replies.
        environment: a class whose instance for a row is one episode, with `prompt()` and
            `step(reply)`. Its reward is named "environment".
        environment_factory: an environment that was written for TRL, with `reset` and tools.
        agent: a plain or async function of (row, base_url, api_key), which makes one rollout by
            calling OpenAI's chat API there. It returns the reward, or its final answer as text.
        allocator: an `Allocator`, a subclass of it to make from `config.allocation`, or a result
            of `solve_policy()`, which then divides each step's rollouts among its questions.
        advantage: a JAX function of (rewards, groups) that gives each rollout's advantage, or each
            token's. It may also name `lengths`, `rewards_by_name`, `mask`, `tokens` and `logprobs`.
        optimizer: an Optax optimiser, or a function such as `optax.lion` that makes one from
            the config's learning rate. The gradient is clipped first.
        engine: what samples, in place of the built-in engine: an `Engine`, or a function
            of the model and `config.sampling` that makes one.
        callbacks: functions that are called with each `Step`.
        reuse: lets several calls share their compiled programs.

    Raises:
        InputError: a `ValueError` for a setting, file, model or reward that cannot be used,
            and for a run that cannot learn.
        OSError: a log or a checkpoint could not be written.
        SystemExit: after SIGTERM or SIGHUP, once the state is saved.
    """
    if not isinstance(config, Config):
        raise InputError(f"config must be a Config, as load_config gives, not {config!r:.80}")
    prepare_jax()
    if rewards is not None:
        rewards = named_rewards(rewards)
    weights = config.data.reward_weights if reward_weights is None else reward_weights
    has_environment = bool(environment or environment_factory or config.data.environment)
    has_environment |= bool(agent or config.data.agent)
    functions = reward_functions(config.data, rewards, has_environment=has_environment)
    plain = {
        "Data.reward_weights": named_weights(weights, functions),
        "Data.success": success,
        "Run.start_from": start_from,
        "Teacher.source": teacher,
    }
    config = config.replace({name: x for name, x in plain.items() if x is not None})
    if config.run.start_step is not None and not config.run.start_from:
        raise InputError("Run.start_step needs a run to start from: set Run.start_from")
    if environment and environment_factory:
        raise InputError("pass an environment or an environment_factory, and not both")
    is_fine_tuning = demonstrations is not None or config.warm_start.source
    has_rows = data is not None or config.data.source != ARITHMETIC or config.model.source == TINY
    if is_fine_tuning and not config.run.steps and not has_rows:  # so there is no task to evaluate
        config = config.replace({"Run.eval_every": 0, "Run.keep_best": None})
    objects = Objects(
        data=data,
        eval_data=eval_data,
        demonstrations=demonstrations,
        rewards=rewards,
        tools=tools,
        environment=environment or environment_factory,
        agent=agent,
        allocator=allocator,
        advantage=advantage,
        optimizer=optimizer,
        engine=engine,
        callbacks=callbacks,
    )
    return _run(*hosts.together(lambda: _prepared(config, RunFolder(workdir), objects, reuse)))


def _prepared(
    given: Config, folder: RunFolder, objects: Objects, reuse: Reuse | None
) -> tuple[Trainer, RunFolder, Record, Parent | None, list[Callable[[Step], Any]]]:
    """Reads and checks every input. It writes nothing, and waits for no other process."""
    config, has_begun = folder.with_own_defaults(given), folder.has_checkpoint()
    asked = given.bindings()
    if kept := [f"{name} = {x!r}" for name, x in config.bindings().items() if x != asked[name]]:
        Progress().say(f"This run began under earlier defaults, and keeps {', '.join(kept)}")
    callbacks = callbacks_of(config, objects)
    if hosts.is_leader():
        check_trackers(config.run)
    parent = Parent(config.run, folder) if config.run.start_from and not has_begun else None
    make = functools.partial(Trainer, config, objects, reuse)
    trainer = parent.trainer(make) if parent else make(Start(folder if has_begun else None))
    record = record_of(trainer)
    if parent:
        parent.check(trainer, record)
    elif not has_begun:
        _check_warm_start(trainer)
    if trainer.follows_schedule:
        _check_rates(trainer.config, folder)
    return trainer, folder, record, parent, callbacks


def _check_warm_start(trainer: Trainer) -> None:
    """That of "tiny" is its preset's stand-in for pretraining, which no user has asked for."""
    has_answers = any(question.answer for question in trainer.training.questions)
    is_asked_for = trainer.config.warm_start.is_wanted and trainer.model.folder
    if is_asked_for and not (trainer.demonstrations or has_answers):
        raise InputError(
            "The warm start has nothing to learn, since there are no demonstrations and no row "
            "has an answer. Give some, or set WarmStart.steps = 0."
        )


def _check_rates(config: Config, folder: RunFolder) -> None:
    """Refuses steps after the learning rate has decayed to 0, unless a run began with them."""
    steps = config.run.steps
    if not folder.has_checkpoint():
        if reaches_zero(config.optimizer, steps):
            raise InputError(
                f"The learning rate would be 0 after step {config.optimizer.decay_steps} of "
                f"{steps}. Set Optimizer.decay_steps = {steps}, or raise "
                "Optimizer.final_rate_ratio."
            )
        return
    before = folder.config()
    is_extended = (steps, config.run.rollouts) != (before.run.steps, before.run.rollouts)
    has_steps_left = steps > max(saved_steps(folder.checkpoints), default=0)
    has_steps_left |= (config.run.epochs or 0) > (before.run.epochs or math.inf)
    if is_extended and has_steps_left and reaches_zero(before.optimizer, steps):
        warmup, end = before.optimizer.warmup_steps, None if config.run.epochs else steps
        raise InputError(
            f"The learning rate of {folder.path} is 0 after step {before.optimizer.decay_steps}, "
            f"so further steps would learn nothing. To go on with a new schedule, "
            f"{folder.how_to_branch(config)}. Give it Optimizer.decay_steps = {end}"
            f"{' and Optimizer.warmup_steps = 0' if warmup else ''}."
        )


def _run(
    trainer: Trainer,
    folder: RunFolder,
    record: Record,
    parent: Parent | None,
    callbacks: list[Callable[[Step], Any]],
) -> Result:
    config = trainer.config
    if trainer.teacher:  # every process takes part in this
        record = record._replace(teacher=trainer.teacher.description())
    if parent:
        origin = trainer.origin._replace(rollouts=parent.rollouts(trainer))
        record = record._replace(started_from=origin._asdict())
    with contextlib.ExitStack() as stack:
        stack.callback(trainer.training.close)
        journal = Journal(folder, config, record, stack)
        progress = stack.enter_context(Progress())
        saved = stack.enter_context(
            Checkpoints(folder.checkpoints, config.run.keep_checkpoints, trainer.model)
        )
        books = RunBooks(trainer, journal, saved, progress)
        step, is_resumed = books.state.step, books.has_state
        if is_resumed:
            journal.warn_of_edits()
        if books.is_finished():
            length = "epochs" if config.run.epochs else "steps"
            limit = "rollouts" if books.has_spent_rollouts() else length
            progress.say(f"Already at step {step}: raise Run.{limit} to go on")
        else:
            if is_resumed:
                progress.say(f"Resuming after step {step}")
                if folder.began_under_earlier_auto():
                    progress.say('It began under an earlier "auto", and goes on under today\'s')
            elif journal.rows(1)[0]:
                progress.say("There is no checkpoint to resume from: starting again")
            if parent and config.run.steps == parent.step:
                progress.say(f"The branch takes no RL step, since it starts at step {parent.step}")
            hosts.on_leader(lambda: keep_adapter(folder.path, trainer.model.source_adapter))
            journal.begin(step if is_resumed else None, rows_to_store(trainer), trainer.lineage)
            reporting = Reporting(progress, own_rewards=trainer.rewards.reads_rows)
            tracking = hosts.together(
                lambda: trackers(stack, config, folder.path, step) if hosts.is_leader() else []
            )
            state, books.callbacks = books.state, [reporting, *tracking, *callbacks]
            if not is_resumed:
                state = _first_state(trainer, folder, record, parent, progress)
            run_loop(trainer.steps(), state, books, progress)
            journal.drop_warm_start()
        metrics, evaluations = journal.rows(step := books.state.step)
    check_learning(metrics)  # a run may be shorter than Run.max_failed_steps
    run, objects = RunFolder(resolved(folder.path)), trainer.objects
    load = functools.partial(_model, config, run, step, objects, saved.weights_checksum)
    return Result(metrics, evaluations, load, hosts.on_leader(folder.warm_start_log.rows))


def _first_state(
    trainer: Trainer, folder: RunFolder, record: Record, parent: Parent | None, progress: Progress
) -> RunState:
    """A branch that fine-tunes takes only its parent's weights, as the rest would not suit it."""
    origin = Origin.of(record)
    if parent and not origin.fine_tunes:
        state = parent.state(trainer, record)
    else:
        weights = functools.partial(parent.weights, trainer) if parent else None
        state = trainer.initial_state(progress, folder, weights)
    return state._replace(step=origin.step, rollouts=origin.rollouts)


def _model(
    config: Config, run: RunFolder, step: int, objects: Objects, checksum: str | None
) -> LanguageModel:
    return LanguageModel(open_stored(config, run, step, checksum=checksum), config, run, objects)
