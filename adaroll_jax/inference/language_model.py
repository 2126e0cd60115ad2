"""A model to use from Python: generate with it, evaluate it and export it."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.machine import prepare_jax
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.components import NO_OBJECTS, Objects
from adaroll_jax.config.config import Config
from adaroll_jax.config.gin_loader import override_config
from adaroll_jax.config.rewards import RewardFunctions, RewardWeights, make_harness
from adaroll_jax.data.reader import read_prompt
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.data.settings import QUESTION
from adaroll_jax.data.sources import Source
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.inference.accuracy import evaluation_metrics
from adaroll_jax.inference.evaluation import StandaloneEvaluation
from adaroll_jax.inference.stored_evaluation import evaluation_of_rows
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.runs.export import write_model
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.stored_model import find_run, open_stored, stored_config
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.tasks.task import Task

Chat = Sequence[Mapping[str, Any]]  # messages, each with a "role" and a "content"


class LanguageModel:
    """A model with its weights on the devices. `load_model` and `Result.model` give one.

    Attributes:
        config: its run's settings, or the defaults for a model that is not a run's.
    """

    def __init__(
        self,
        model: BaseModel,
        config: Config,
        run: RunFolder | None = None,
        objects: Objects = NO_OBJECTS,
    ) -> None:
        params = model.load_params()
        self._model, self.config = model._replace(load_params=lambda: params), config
        self._run, self._objects, self._reuse = run, objects, Reuse()

    def __repr__(self) -> str:
        return f"LanguageModel({str(self._run.path) if self._run else self.config.model.source!r})"

    def generate(
        self,
        prompts: str | Iterable[str | Chat],
        *,
        temperature: float | None = None,
        top_p: float | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> str | list[str]:
        """Gives the model's reply to each prompt or chat, or one reply for one text.

        The chat template and the system prompt are applied as in training, and `Data.prompt` is
        not. An option that is left out is the config's. A temperature of 0 decodes greedily, and
        the same call with the same seed gives the same replies. If the run has tools, the model's
        calls are answered, and its last reply is given.
        """
        listed = _listed("prompts", prompts)
        config = self._changed(temperature, top_p, max_new_tokens, stop, seed)
        if not listed:
            return []
        sampling = StandaloneEvaluation(
            self._model,
            self._task_of(listed),
            config.sampling,
            config.run,
            samples=1,
            temperature=temperature,
            batch_size=config.allocation.batch_size,
            reuse=self._reuse,
        )
        replies = [rollout.response for batch in sampling.run() for rollout in batch.rollouts]
        return replies[0] if isinstance(prompts, str) else replies

    def score(
        self, prompts: str | Iterable[str | Chat], replies: str | Iterable[str]
    ) -> np.ndarray | list[np.ndarray]:
        """Gives an array for each pair, with the log-probability of each of the reply's tokens.

        A prompt is put to the model as `generate` puts it. A reply is text, and its last token is
        the stop token that ends it. The temperature is 1. Two texts give one array.
        """
        asked, given = _listed("prompts", prompts), _listed("replies", replies)
        if len(asked) != len(given) or not all(isinstance(reply, str) for reply in given):
            raise InputError(f"replies must hold one text for each of the {len(asked)} prompts")
        if not asked:
            return []
        task, network, sequences = self._task_of(asked), self._model.network, []
        for question, prompt, reply in zip(task.questions, task.prompts, given, strict=True):
            sequence = TokenSequence(prompt).with_reply(task.renderer.reply(question, reply))
            if len(prompt) + len(sequence.tokens) > (positions := network.shape.max_positions):
                raise InputError(
                    f"{question.origin} and its reply pass the model's {positions} positions"
                )
            sequences.append(sequence)
        distribution = TokenDistribution(network.shape.vocab_size)
        scorer = self._reuse.made(Scorer, network, distribution, self.config.optimizer.micro_batch)
        scored = scorer.sequences(self._model.load_params(), sequences)
        return scored[0] if isinstance(prompts, str) else scored

    def evaluate(
        self,
        data: Source,
        *,
        rewards: RewardFunctions | None = None,
        reward_weights: RewardWeights | None = None,
        success: str | None = None,
        tools: Sequence[Callable[..., Any]] | None = None,
        environment: Callable[[Any], Any] | None = None,
        agent: Callable[[Any, str, str], Any] | None = None,
        samples: int | None = None,
        temperature: float | None = None,
        top_p: float | None = None,
        max_new_tokens: int | None = None,
        stop: Sequence[str] | None = None,
        seed: int | None = None,
    ) -> dict[str, Any]:
        """Gives pass@k and the mean rewards on every row of `data`, as a line of eval.jsonl has.

        Args:
            data: rows, a file or a hub name. Each is put into `Data.prompt`, as in training.
            rewards: as `train` takes them. By default they are the run's own.
            reward_weights: as `train` takes them.
            success: as `train` takes it.
            tools: as `train` takes them. By default they are the run's own.
            environment: as `train` takes it. By default it is the run's own.
            agent: as `train` takes it. By default it is the run's own.
            samples: the rollouts for each row. By default it is `Run.eval_samples`, or 1 if greedy.
            temperature: 0 decodes greedily. This and the rest are by default the config's.
        """
        given = {"rewards": rewards, "tools": tools, "environment": environment, "agent": agent}
        objects: dict[str, Any] = {name: x for name, x in given.items() if x is not None}
        evaluation = evaluation_of_rows(
            self._model,
            self._changed(temperature, top_p, max_new_tokens, stop, seed),
            self._run,
            data,
            dataclasses.replace(self._objects, **objects),
            how_to_give="Pass them to evaluate as rewards=.",
            weights=reward_weights,
            success=success,
            samples=samples,
            temperature=temperature,
            reuse=self._reuse,
        )
        scores = evaluation.scores()
        return evaluation_metrics(evaluation.task.questions, scores) | evaluation.faults

    def export(
        self, folder: str | os.PathLike[str], *, dtype: str = "float32", adapter: bool = False
    ) -> None:
        """Writes a new or empty folder that `transformers` loads, in "float32" or "bfloat16".

        With `adapter`, it holds the LoRA adapters alone, and `peft` loads it.
        """
        write_model(self._model, folder, dtype, adapter)

    def _task_of(self, prompts: Sequence[Any]) -> Task:
        data = dataclasses.replace(self.config.data, prompt=QUESTION, environment=None)
        questions = [read_prompt(x, f"prompt {n}", data) for n, x in enumerate(prompts, start=1)]
        harness = make_harness(data, Calls(data.reward_workers), self._objects.tools)
        return Task.of_all(questions, self._model.tokenizer, data, harness)

    def _changed(self, temperature: float | None, *others: Any) -> Config:
        names = ("Sampling.top_p", "Sampling.max_new_tokens", "Sampling.stop", "Run.seed")
        given = dict(zip(names, others, strict=True))
        given["Sampling.temperature"] = temperature or None  # training's setting cannot be 0
        changes = {name: value for name, value in given.items() if value is not None}
        return self.config.replace(changes | {"Objective.overlong_tokens": 0})


def load_model(
    source: str | os.PathLike[str],
    overrides: Sequence[str] = (),
    *,
    step: int | Literal["best"] | None = None,
) -> LanguageModel:
    """Loads a model from a hub name, a model's folder or a run's folder.

    Args:
        source: where the model is. A run brings its own settings.
        overrides: lines of gin that change the settings, such as "Data.chat = False".
        step: a run's checkpoint, or "best". By default it is the latest.
    """
    prepare_jax()
    config, run = override_config(stored_config(os.fspath(source)), overrides), find_run(source)
    return LanguageModel(open_stored(config, run, step), config, run)


def generate(model: LanguageModel | str | os.PathLike[str], prompts: Any, **options: Any) -> Any:
    """Calls `LanguageModel.generate` on a model, or on what `load_model` takes."""
    return _loaded(model).generate(prompts, **options)


def evaluate(
    model: LanguageModel | str | os.PathLike[str], data: Source, **options: Any
) -> dict[str, Any]:
    """Calls `LanguageModel.evaluate` on a model, or on what `load_model` takes."""
    return _loaded(model).evaluate(data, **options)


def _listed(name: str, given: Any) -> list[Any]:
    if not isinstance(given, Iterable):
        raise InputError(f"{name} must be a text or a list, not {given!r:.80}")
    return [given] if isinstance(given, str) else list(given)


def _loaded(model: LanguageModel | str | os.PathLike[str]) -> LanguageModel:
    return model if isinstance(model, LanguageModel) else load_model(model)
