"""Fine-tuning before RL: the same loop, with demonstrations as its source of rollouts."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from adaroll_jax.base import hosts
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.config.components import follows_schedule, optimizer_of
from adaroll_jax.config.settings import Run, WarmStart, steps_for
from adaroll_jax.data.demonstrations import Demonstrations
from adaroll_jax.data.question import Question
from adaroll_jax.data.rollout import Rollout, TokenSequence
from adaroll_jax.grpo.credit import Credit
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.settings import Optimizer, Supervised
from adaroll_jax.grpo.update import Learnt, Update
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.runs.checkpoints import Checkpoints, Notes, RunState
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import Log, Row, write_rows
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.tasks.task import Task
from adaroll_jax.training.bookkeeping import Bookkeeper
from adaroll_jax.training.health import CannotLearn, check_learning
from adaroll_jax.training.loop import run_loop
from adaroll_jax.training.steps import Collected, Steps
from adaroll_solver import Feedback
from adaroll_solver.allocation.protocol import batch_at

RANDOM_RATE = 3e-3  # which would wipe out what a pretrained model knows
PRETRAINED_RATE, LORA_RATE = 2e-5, 2e-4
WARMUP_STEPS = 40  # or a tenth of the steps, if that is fewer
ADAM_BETA2 = 0.98
ACCURACY_WINDOW = 10  # steps
_LOGGED = ("loss", "accuracy", "grad_norm", "learning_rate")
_NO_ALLOCATOR = {"none": np.zeros(1)}  # a checkpoint holds no empty entry
_UNASKED = Question("", "", "a demonstration")


def answers_of(task: Task) -> Demonstrations:
    """The training rows' final answers, for a run that has no demonstrations."""
    task = task.select(i for i, question in enumerate(task.questions) if question.answer)
    replies = task.renderer.tokenizer.encode_replies([x.answer for x in task.questions])
    pairs = zip(task.prompts, replies, strict=True)
    return Demonstrations([TokenSequence(prompt).with_reply(x) for prompt, x in pairs], [])


class FineTuning:
    """A `RolloutSource` whose every rollout has an advantage of 1.

    `optimizer` and `own_optimizer` are RL's. Only the rate and the length of its schedule differ.
    """

    def __init__(
        self,
        model: BaseModel,
        shown: Demonstrations,
        settings: WarmStart,
        run: Run,
        optimizer: Optimizer,
        own_optimizer: Any,
        reuse: Reuse,
    ) -> None:
        self._model, self.shown, self.settings, self._run = model, shown, settings, run
        self.steps, size = settings.steps, settings.batch_size
        if settings.epochs:
            self.steps = steps_for(settings.epochs * len(shown.training), size)
        prompt = PromptShape(max(len(x.prompt) for x in shown.training))
        self._shapes = Shapes(prompt, size, size, max(len(x.tokens) for x in shown.training))
        self._credit = reuse.made(Credit, model.network, Supervised())

        optimizer = self._schedule(optimizer)
        if not follows_schedule(optimizer, own_optimizer):  # it has RL's rate built in
            optimizer, own_optimizer = dataclasses.replace(optimizer, name="adamw"), None
        network, own = model.network, optimizer_of(optimizer, own_optimizer)
        if own is None and optimizer.beta2 is None:
            optimizer = dataclasses.replace(optimizer, beta2=ADAM_BETA2)
        distribution = TokenDistribution(network.shape.vocab_size)  # its padding too
        self.update = Update(
            network, distribution, Supervised(), optimizer, transformation=own, reuse=reuse
        )

    def collect(self, state: RunState) -> Collected:
        training, size = self.shown.training, self.settings.batch_size
        drawn = batch_at(self._run.seed, Stream.WARM_START, state.step + 1, size, len(training))
        rollouts = [Rollout(_UNASKED, [training[x]], n, reward=1) for n, x in enumerate(drawn)]
        zeros = np.zeros(size)
        experience = self._credit(rollouts, Feedback(baselines=zeros), zeros, self._shapes)
        return Collected(experience, rollouts, state.allocator, {"step": state.step + 1})

    def metrics_of(self, learnt: Learnt) -> Row:
        """The accuracy is the chance that sampling would give a demonstration exactly."""
        return learnt.metrics | {
            "accuracy": float(np.exp(np.sum(np.asarray(learnt.logprobs), axis=1)).mean())
        }

    def run(
        self,
        load_params: Callable[[], Params],
        folder: RunFolder | None,
        signals: Signals,
        progress: Progress,
    ) -> Params:
        """Goes on from its checkpoint in `folder`. With no folder, it stores nothing."""
        shapes = RunState(0, self.update.descent.shapes, _NO_ALLOCATOR)
        with contextlib.ExitStack() as stack:
            saved = None
            if folder:
                saved = Checkpoints(folder.warm_start, self._run.keep_checkpoints, self._model)
                stack.enter_context(saved)
            books = _Books(saved, shapes, self._run, signals, progress)
            books.follow(self, folder.warm_start_log if folder else None)
            state = books.state
            if not books.has_state:
                state = state._replace(learner=self.update.descent.init(load_params()))
            run_loop(Steps(self, self.update, self._model), state, books, progress)
        accuracy = np.mean(books.accuracies)
        progress.say(f"Warm start: {books.state.step} steps, training accuracy {accuracy:.2f}")
        return books.state.learner.weights

    def _schedule(self, optimizer: Optimizer) -> Optimizer:
        if (rate := self.settings.learning_rate) is None:
            pretrained = LORA_RATE if self._model.network.lora else PRETRAINED_RATE
            rate = pretrained if self._model.folder else RANDOM_RATE
        warmup = optimizer.warmup_steps or max(min(WARMUP_STEPS, self.steps // 10) - 1, 0)
        return dataclasses.replace(
            optimizer,
            learning_rate=rate,
            warmup_steps=min(warmup, self.steps - 1),
            decay_steps=self.steps,
            minibatches=1,
            updates=1,
        )


class _Books(Bookkeeper):
    """Keeps warm_start.jsonl, with the held-out loss at the start and at each checkpoint."""

    title = "Warm start"

    def follow(self, tuning: FineTuning, log: Log | None) -> None:
        self._tuning, self._log, self.last_step = tuning, log, tuning.steps
        self.accuracies = deque[float](self.notes.get("recent", ()), ACCURACY_WINDOW)
        self._recent = deque[Row](maxlen=min(self._run.max_failed_steps, tuning.steps))

    def is_last(self) -> bool:
        is_learnt = sum(self.accuracies) / ACCURACY_WINDOW >= self._tuning.settings.until_accuracy
        return is_learnt or super().is_last()

    def begin(self, state: RunState) -> None:
        super().begin(state)
        if log := self._log:
            rows = hosts.on_leader(lambda: log.rows(state.step or -1))
            hosts.on_leader(lambda: write_rows(log.path, rows))
            self._recent.extend(row for row in rows if row["step"])
        self._append({}, with_held_out_loss=not state.step)

    def log(self, state: RunState, metrics: Row, rollouts: list[Rollout]) -> None:
        self.state = state
        self.accuracies.append(metrics["accuracy"] or 0)
        row = {name: metrics[name] for name in _LOGGED if name in metrics}
        self._append(row, with_held_out_loss=self._checkpoint_is_due())

    def end_step(self, metrics: Row, rollouts: list[Rollout]) -> None:
        super().end_step(metrics, rollouts)
        self._recent.append(metrics)
        if len(self._recent) == self._recent.maxlen:
            check_learning(list(self._recent), len(self._recent))
        if self._checkpoint_is_due():
            self._checkpoint()
        self.signals.stop_if_asked()

    def _can_save_after(self, failure: BaseException) -> bool:
        """With no checkpoint, the folder stays free for another learning rate."""
        return not isinstance(failure, CannotLearn) and super()._can_save_after(failure)

    def _flush(self) -> None:
        if self._log:
            hosts.on_leader(self._log.flush)

    def _to_store(self) -> tuple[list[int], Notes]:
        return [], {"recent": list(self.accuracies)}

    def _append(self, row: Row, *, with_held_out_loss: bool) -> None:
        step, held_out = self.state.step, self._tuning.shown.held_out
        if with_held_out_loss and held_out:
            scored = self._tuning.update.scorer.sequences(self.state.learner.weights, held_out)
            loss = -float(np.concatenate(scored).mean())
            self._progress.say(f"Warm start step {step}: held-out loss {loss:.3f}")
            row["held_out_loss"] = loss if np.isfinite(loss) else None
        if row and (log := self._log):
            hosts.on_leader(lambda: log.append({"step": step} | row))
