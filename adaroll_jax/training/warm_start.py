"""Supervised fine-tuning before step 0. A demonstration is experience whose advantage is 1."""

import contextlib
import dataclasses
from collections import deque
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.base import hosts
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.base.signals import Signals
from adaroll_jax.config.config import Config
from adaroll_jax.config.settings import steps_for
from adaroll_jax.data.demonstrations import Demonstration, Demonstrations
from adaroll_jax.data.task import Task
from adaroll_jax.grpo.experience import Experience
from adaroll_jax.grpo.settings import Objective, Optimizer
from adaroll_jax.grpo.update import Update
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Params
from adaroll_jax.runs.checkpoints import Checkpoints, RunState
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import Log, Row, write_rows
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import Prompts, pad_rows
from adaroll_solver.allocation.protocol import batch_at

RANDOM_RATE = 3e-3  # which would wipe out what a pretrained model knows
PRETRAINED_RATE, LORA_RATE = 2e-5, 2e-4
RAMP_STEPS = 40  # or a tenth of the steps, if that is fewer
ACCURACY_WINDOW = 10  # steps
SUPERVISED = Objective(name="adaroll_jax.grpo.objective:SUPERVISED")


def answers_of(task: Task, model: BaseModel) -> Demonstrations:
    """The training rows' final answers, for a run that has no demonstrations."""
    task = task.select(i for i, question in enumerate(task.questions) if question.answer)
    replies = model.tokenizer.encode_replies([question.answer for question in task.questions])
    pairs = zip(task.prompts, replies, strict=True)
    return Demonstrations([Demonstration(p, x, [True] * len(x)) for p, x in pairs], [])


class WarmStarter:
    """Fine-tunes a model on demonstrations, through the update that RL uses."""

    def __init__(
        self,
        model: BaseModel,
        shown: Demonstrations,
        config: Config,
        reuse: Reuse,
        signals: Signals,
        load_params: Callable[[], Params] | None = None,
    ) -> None:
        """`load_params` gives the weights to start from, if they are not the model's own."""
        self._load_params = load_params or model.load_params
        self._model, self._shown, self._reuse, self._signals = model, shown, reuse, signals
        self._settings, self._run = config.warm_start, config.run
        if epochs := self._settings.epochs:
            steps = steps_for(epochs * len(shown.training), self._settings.batch_size)
            self._settings = dataclasses.replace(self._settings, steps=steps)
        self._micro_batch, every = config.optimizer.micro_batch, shown.training + shown.held_out
        self._longest = [max((len(x[part]) for x in every), default=0) for part in (0, 1)]

    def weights(self, folder: RunFolder | None, progress: Progress) -> Params:
        """The log and the checkpoints go to `folder`, unless this only gives "tiny" its start."""
        if not self._shown.training:  # which is refused, unless this is the start of "tiny"
            progress.say("No row has an answer to learn, so the model starts from random weights")
            return self._load_params()
        if folder:
            return self._learn(folder, progress)
        # Most of a run of "tiny" is its warm start, so a comparison's arms share a seed's.
        key = (self._model.network, self._shown.fingerprint(), self._settings, self._run.seed)
        weights = self._reuse.latest("warm start", key, lambda: self._learn(None, progress))
        return jax.tree.map(jnp.copy, weights)  # a run consumes its own

    def update(self) -> Update:
        model, settings = self._model, self._settings
        if (rate := settings.learning_rate) is None:
            pretrained = LORA_RATE if model.network.lora else PRETRAINED_RATE
            rate = pretrained if model.folder else RANDOM_RATE
        ramp = max(min(RAMP_STEPS, settings.steps // 10) - 1, 0)
        optimizer = Optimizer(
            learning_rate=rate, warmup_steps=ramp, beta2=0.98, micro_batch=self._micro_batch
        )
        distribution = TokenDistribution(model.network.shape.vocab_size)  # its padding too
        return Update(model.network, distribution, SUPERVISED, optimizer, reuse=self._reuse)

    def experience(self, rows: Sequence[Demonstration]) -> Experience:
        """Padded with rollouts of weight 0, so that every batch has one shape."""
        size, (longest, width) = self._settings.batch_size, self._longest
        tokens, own = (pad_rows([x[part] for x in rows], size, width)[0] for part in (1, 2))
        prompts = Prompts.pad([x.prompt for x in rows], size, longest)
        used = (np.arange(size) < len(rows)).astype(np.float32)
        unknown = np.zeros(tokens.shape, np.float32)  # nothing sampled these
        return Experience(prompts, np.arange(size), tokens, own > 0, unknown, used, used)

    def _learn(self, folder: RunFolder | None, progress: Progress) -> Params:
        update, settings, training = self.update(), self._settings, self._shown.training

        def log(to: Log, row: Row, *, evaluated: bool) -> None:
            if evaluated and self._shown.held_out:
                row["held_out_loss"] = loss = self._held_out_loss(update, state)
                progress.say(f"Warm start step {state.step}: held-out loss {loss:.3f}")
            if finite := {name: float(x) if np.isfinite(x) else None for name, x in row.items()}:
                hosts.on_leader(lambda: to.append({"step": state.step} | finite))

        def is_over() -> bool:
            is_learnt = sum(recent) / ACCURACY_WINDOW >= settings.until_accuracy
            return is_learnt or state.step >= settings.steps

        with contextlib.ExitStack() as stack:
            saved = folder and stack.enter_context(Checkpoints(folder.warm_start, 1, self._model))
            shapes = RunState(0, update.learner_shapes, _NO_ALLOCATOR)
            found = saved.restore(shapes) if saved else None
            notes = saved.notes(found.step) if saved and found else {}
            state = found or RunState(0, update.init(self._load_params()), _NO_ALLOCATOR)
            recent = deque[float](notes.get("recent", ()), ACCURACY_WINDOW)
            if folder:
                stack.enter_context(self._signals.deferred())
                lines = folder.warm_start_log
                hosts.on_leader(lambda: write_rows(lines.path, lines.rows(state.step or -1)))
                log(lines, {}, evaluated=not state.step)

            numbers = range(state.step + 1, settings.steps + 1) if not is_over() else range(0)
            for step in progress.track("Warm start", numbers, state.step):
                drawn = batch_at(
                    self._run.seed, Stream.WARM_START, step, settings.batch_size, len(training)
                )
                batch = self.experience([training[index] for index in drawn])
                learner, metrics, logprobs = update.learn_and_score(state.learner, batch)
                state = state._replace(step=step, learner=learner)
                logprobs = np.where(batch.mask, logprobs, 0)
                recent.append(float(np.exp(logprobs.sum(axis=1)).mean()))
                if saved:
                    row = {"loss": -logprobs.sum() / batch.mask.sum(), "accuracy": recent[-1]}
                    row |= {name: metrics[name] for name in ("grad_norm", "learning_rate")}
                    period = self._run.checkpoint_every
                    is_due = is_over() or bool(period and step % period == 0)
                    log(lines, row, evaluated=is_due)
                    if is_due or hosts.gather(self._signals.received).any():
                        hosts.on_leader(lines.flush)
                        saved.save(state, notes={"recent": list(recent)})
                        saved.wait()
                        self._signals.stop_if_asked()
                if is_over():
                    break
        accuracy = sum(recent) / len(recent)
        progress.say(f"Warm start: {state.step} steps, training accuracy {accuracy:.2f}")
        return state.learner.weights

    def _held_out_loss(self, update: Update, state: RunState) -> float:
        """From the gradient's own pass, which is slower than a plain one but compiled already."""
        rows, size, learner = self._shown.held_out, self._settings.batch_size, state.learner
        losses = []
        for start in range(0, len(rows), size):
            batch = self.experience(rows[start : start + size])
            logprobs = update.gradient(learner.params, None, batch, learner.frozen, first=True)[2]
            losses.append(-np.asarray(logprobs)[batch.mask])
        return float(np.concatenate(losses).mean())


_NO_ALLOCATOR = {"none": np.zeros(1)}  # a checkpoint holds no empty entry
