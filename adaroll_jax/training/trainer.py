"""The parts of a run, made from its config and joined."""

import logging
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.references import is_reference
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.config.components import NO_OBJECTS, Objects, follows_schedule, optimizer_of
from adaroll_jax.config.config import Config
from adaroll_jax.config.idle_settings import idle_settings
from adaroll_jax.config.memory import beside_learner, wanted_for_cache
from adaroll_jax.config.rewards import make_agent, make_harness, make_rewards
from adaroll_jax.config.strategy import choose_allocator
from adaroll_jax.data.demonstrations import Demonstrations
from adaroll_jax.data.earlier_rules import readers_of
from adaroll_jax.data.question import Question
from adaroll_jax.grpo.credit import Credit
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.grpo.teacher import FrozenTeacher
from adaroll_jax.grpo.trial import check_hooks
from adaroll_jax.grpo.update import Update
from adaroll_jax.inference.held_out import HeldOut
from adaroll_jax.model.mesh import make_mesh, sampling_mesh
from adaroll_jax.model.network import Params
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.lineage import Lineage
from adaroll_jax.runs.logs import Row
from adaroll_jax.sampling.sampler import Sampler, made_engine, sizes_for
from adaroll_jax.sampling.settings import USUAL_SLOTS
from adaroll_jax.tasks.splits import split_questions
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.collect import Collector
from adaroll_jax.training.epochs import Epochs
from adaroll_jax.training.fine_tuning import FineTuning, answers_of
from adaroll_jax.training.origin import Start
from adaroll_jax.training.steps import LaggedSteps, Steps
from adaroll_jax.training.teacher import open_teacher
from adaroll_jax.training.weight_sync import WeightSync
from adaroll_solver import Allocator

logger = logging.getLogger(__name__)


class Trainer:
    """Making one reads and checks every input, and writes nothing."""

    def __init__(
        self,
        config: Config,
        objects: Objects = NO_OBJECTS,
        reuse: Reuse | None = None,
        start: Start | None = None,
    ) -> None:
        self.config, self.objects, self.signals = config, objects, Signals()
        self._reuse, self.start = reuse or Reuse(), start or Start()
        calls = Calls(config.data.reward_workers, self.signals)
        harness = make_harness(config.data, calls, objects.tools, objects.environment)
        agent = make_agent(config.data, objects.agent, harness)
        self.rewards = make_rewards(
            config.data,
            objects.rewards,
            calls,
            harness,
            has_agent=bool(agent),
            has_teacher=bool(config.teacher.source),
        )
        if self.rewards.only_report and objects.allocator is None:
            if config.allocation.strategy != "auto":
                logger.warning("Allocation.strategy has no effect with a teacher and no reward.")
            config = config.with_single_rollouts()
        check_hooks(config.objective, objects.advantage, list(self.rewards.by_name))
        allocator = choose_allocator(
            config.allocation,
            config.objective,
            self.rewards,
            objects.allocator,
            has_own_advantage=objects.advantage is not None,
        )

        self._reader, self._read_demonstrations = readers_of(
            self.start.rows_version,
            config.data,
            is_reward_named=isinstance(config.data.reward, str),
        )
        training, sets = split_questions(
            self._reader, self.rewards, objects.data, objects.eval_data, self.start.inherited
        )
        self.model = self.start.open_model(config, make_mesh(config.mesh), self._reuse)
        self.teacher: FrozenTeacher | None = None
        if config.teacher.source:
            self.teacher = open_teacher(
                config, self.model, self._reuse, self.start.revision_of_teacher(config)
            )
            self.model = self.model.stopping_also_at(self.teacher.distillation.stop_ids)

        def task_of(questions: list[Question]) -> Task:
            tokenizer, data = self.model.tokenizer, self._reader.data
            task = Task.of_all(questions, tokenizer, data, harness, self.rewards, agent)
            return task.within_limit()

        self.training = task_of(training)
        if self.rewards.only_report:  # pass@k is of the questions that have an answer, if any has
            sets = {name: [q for q in x if q.answer] or x for name, x in sets.items()}
        held_out = {name: task_of(questions) for name, questions in sets.items()}
        self.demonstrations = self._demonstrations([x for own in sets.values() for x in own])
        self.lineage = Lineage.of(self.training.questions, self.start.inherited)._replace(
            demonstrated=self.demonstrations.questions if self.demonstrations else (),
            learnt=self.start.learnt,
        )
        fine_tunes, has_adapters = bool(self.demonstrations), bool(self.model.network.lora)
        self.origin = self.start.origin(config, self.lineage.rows, allocator, fine_tunes=fine_tunes)
        self.config = self.origin.resolved(
            config, has_adapters=has_adapters, questions=len(self.training)
        )
        self._join(allocator, held_out)
        self._warn_of_settings(allocator)

    def steps(self) -> Steps:
        parts = (self.collector, self.update, self.model)
        if not self.config.run.lag:
            return Steps(*parts)
        return LaggedSteps(*parts, self.weight_sync, self.collector.epochs.last_step)

    def evaluate(self, state: RunState, progress: Progress) -> tuple[Row, list[Row]]:
        params = self.weight_sync.weights(state.learner)
        teacher_kl = partial(self.update.teacher_kl, state.learner) if self.teacher else None
        return self.held_out.evaluate(params, state.step, progress, teacher_kl)

    def rows_fingerprint(self) -> str:
        tasks = [self.training, *self.held_out.sets.values()]
        return "".join(self._reader.fingerprint(task.questions, task.prompts) for task in tasks)

    def initial_state(
        self,
        progress: Progress,
        folder: RunFolder | None = None,
        load_params: Callable[[], Params] | None = None,
    ) -> RunState:
        """The warm start, from `load_params` if given, keeps its log and state in `folder`."""
        config, load_params = self.config, load_params or self.model.load_params
        if not config.warm_start.is_wanted:
            return self.state_from(load_params())
        shown = self.demonstrations or answers_of(self.training)
        if not shown.training:  # which is refused, unless this is the start of "tiny"
            progress.say("No row has an answer to learn, so the model starts from random weights")
            return self.state_from(load_params())

        # For "tiny" on its own answers, this stands in for pretraining. So it is the same for every
        # optimiser, and a comparison's arms share a seed's.
        is_pretraining = not (self.demonstrations or self.model.folder)
        optimizer = (config.optimizer, self.objects.optimizer)
        if is_pretraining or not self.start.has_current_defaults:
            optimizer = (Optimizer(micro_batch=config.optimizer.micro_batch), None)
        tuning = FineTuning(
            self.model, shown, config.warm_start, config.run, *optimizer, self._reuse
        )
        if not is_pretraining:
            return self.state_from(tuning.run(load_params, folder, self.signals, progress))
        key = (self.model.network, shown.fingerprint(), config.warm_start, config.run.seed)
        run = partial(tuning.run, load_params, None, self.signals, progress)
        return self.state_from(jax.tree.map(jnp.copy, self._reuse.latest("pretraining", key, run)))

    def state_from(self, params: Params) -> RunState:
        """It consumes `params`."""
        learner = self.update.descent.init(params)
        lagged = self.weight_sync.copied(learner.params) if self.config.run.lag else None
        return RunState(0, learner, self.collector.initial_state, lagged_params=lagged)

    def state_shapes(self) -> RunState:
        """What a checkpoint is restored into."""
        learner, lagged = self.update.descent.shapes, self.weight_sync.shapes
        lagged = lagged if self.config.run.lag else None
        return RunState(0, learner, self.collector.initial_state, lagged_params=lagged)

    def _demonstrations(self, reserved: list[Question]) -> Demonstrations | None:
        settings, source = self.config.warm_start, self.objects.demonstrations
        if source is None and (source := settings.source) is None:
            return None

        def read() -> Demonstrations:
            if not settings.is_wanted:
                raise InputError(
                    "there are demonstrations, but WarmStart.steps is 0: raise it, or set "
                    "WarmStart.epochs"
                )
            positions = self.model.network.shape.max_positions
            renderer = self.training.renderer
            return self._read_demonstrations(
                source, renderer, positions=positions, reserved=reserved
            )

        return self.start.demonstrations(self.config, source, read)

    def _join(self, allocator: Allocator, held_out: dict[str, Task]) -> None:
        """Makes what samples, what evaluates and what learns."""
        config, objects, reuse = self.config, self.objects, self._reuse
        model, sampling = self.model, config.sampling
        if config.mesh.sampling:
            model = self.start.open_model(config, sampling_mesh(config.mesh), reuse)
            model = model._replace(tokenizer=self.model.tokenizer)
        self.weight_sync = WeightSync(self.model.network, model.network)
        sizes = sizes_for(model.network, sampling, [self.training, *held_out.values()])
        if self.teacher:
            self.teacher.distillation.check_context(sizes.prompt.longest + sizes.most_tokens)
        schedule = self.origin.schedule(config.optimizer)
        self.optimizer = optimizer_of(schedule, objects.optimizer)
        self.follows_schedule = follows_schedule(schedule, objects.optimizer)
        self.update = Update(
            self.model.network,
            sampling.distribution(model.tokenizer.vocab_size),
            config.objective,
            schedule,
            transformation=self.optimizer,
            teacher=self.teacher,
            is_stale=config.run.lag > 0,
            cache_bytes=wanted_for_cache(config, sizes, allocator),
            reuse=reuse,
        )

        sizes = beside_learner(config, sizes, allocator, self.update)
        most = allocator.max_in_flight
        engine = (
            None if objects.engine is None else made_engine(objects.engine, model, sampling, most)
        )
        sampler = partial(
            Sampler, model, sampling, reuse=reuse, engine=engine, signals=self.signals
        )
        # An allocator may wait for each outcome, but an evaluation need not.
        evaluating = sizes.with_slots(sampling.slots, max(most, allocator.budget))
        self.held_out = HeldOut(
            held_out,
            sampler(evaluating, temperature=config.run.eval_temperature),
            config.run,
            batch_size=config.allocation.batch_size,
            slots=sampling.slots or USUAL_SLOTS,
            has_teacher=bool(self.teacher),
        )

        # A user's function may have changed since an earlier run, so its program is not shared.
        is_own = objects.advantage or is_reference(config.objective.advantage)
        is_own = is_own or is_reference(config.objective.name)
        credit = (Credit if is_own else partial(reuse.made, Credit))(
            self.model.network,
            config.objective,
            objects.advantage,
            minibatches=config.optimizer.minibatches,
            max_new_tokens=sampling.max_new_tokens,
            has_teacher=bool(self.teacher),
        )
        counts_opened = allocator.counts_opened and self.start.has_current_defaults
        pace = (config.run, config.optimizer, config.allocation.batch_size)
        self.collector = Collector(
            allocator,
            sampler(sizes),
            self.training,
            credit,
            weight_sync=self.weight_sync,
            min_group=config.allocation.min_group,
            epochs=Epochs(counts_opened, *pace, self.origin, len(self.training)),
        )

    def _warn_of_settings(self, allocator: Allocator) -> None:
        for name, cause in idle_settings(self.config, self.objects, type(allocator)).items():
            logger.warning("%s has no effect with %s.", name, cause)
        for name in self.config.data.chat_template_kwargs:
            if name not in (self.model.tokenizer.chat_template or ""):
                logger.warning("The model has no chat template that reads %r.", name)
        if self.config.run.lag and not self.weight_sync.can_overlap:
            logger.warning("On several devices, Run.lag saves time only with Mesh.sampling.")
        if allocator.draws_evenly and len(self.training) < allocator.batch_size:
            logger.warning(
                "There are %d training questions for Allocation.batch_size = %d: batches will "
                "repeat some, as separate groups.",
                *(len(self.training), allocator.batch_size),
            )
