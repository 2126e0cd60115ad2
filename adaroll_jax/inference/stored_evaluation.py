"""The evaluation of a stored model on some rows, with its run's rewards or with others."""

import dataclasses
import logging
from collections.abc import Mapping

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.components import Objects
from adaroll_jax.config.config import Config
from adaroll_jax.config.rewards import (
    RewardWeights,
    make_agent,
    make_harness,
    make_rewards,
    named_rewards,
)
from adaroll_jax.data.identity import sample_of, without_repeats
from adaroll_jax.data.sources import Source
from adaroll_jax.inference.evaluation import StandaloneEvaluation
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.rewards.protocol import AGENT, ENVIRONMENT
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.tasks.reading import read_split
from adaroll_jax.tasks.settings import Data
from adaroll_jax.tasks.task import Task

logger = logging.getLogger(__name__)


def evaluation_of_rows(
    model: BaseModel,
    config: Config,
    run: RunFolder | None,
    source: Source,
    objects: Objects,
    *,
    how_to_give: str,
    weights: RewardWeights | None = None,
    success: str | None = None,
    samples: int | None = None,
    temperature: float | None = None,
    prefer: str = "test",
    split: str | None = None,
    limit: int | None = None,
    reuse: Reuse | None = None,
) -> StandaloneEvaluation:
    """`how_to_give` says how the caller takes rewards. What is left out is as the run evaluated."""
    data = _with_weights(config.data, run, objects, how_to_give, weights, success)
    calls = Calls(data.reward_workers)
    harness = make_harness(data, calls, objects.tools, objects.environment)
    agent = make_agent(data, objects.agent, harness)
    rewards = make_rewards(data, objects.rewards, calls, harness, has_agent=bool(agent))
    questions = read_split(source, data, rewards, prefer=prefer, split=split)
    questions = without_repeats(questions)
    questions = sample_of(questions, limit) if limit else questions
    task = Task.of_all(questions, model.tokenizer, data, harness, rewards, agent).within_limit()
    temperature = config.run.eval_temperature if temperature is None else temperature
    if samples is None:
        samples = 1 if temperature == 0 else config.run.eval_samples
    return StandaloneEvaluation(
        model,
        task,
        config.sampling,
        config.run,
        samples=samples,
        temperature=temperature,
        batch_size=config.allocation.batch_size,
        reuse=reuse,
    )


def _with_weights(
    data: Data,
    run: RunFolder | None,
    objects: Objects,
    how_to_give: str,
    weights: RewardWeights | None,
    success: str | None,
) -> Data:
    """Rewards that are given take the weights and the success of the settings' of the same name.

    A run stores no code, so one that was passed its rewards in Python must be given them again.
    """
    given, tools, environment = objects.rewards, objects.tools, objects.environment
    roles = run.record().passed() if run else []
    passed = [role.removeprefix("rewards/") for role in roles if role.startswith("rewards/")]
    if given is None and passed and run and data.reward == run.config().data.reward:
        raise InputError(
            f"{run.path} was trained with rewards that were passed in Python "
            f"({', '.join(passed)}), and a run stores no code. {how_to_give}"
        )
    for role, thing in (("tools", tools), ("environment", environment), ("agent", objects.agent)):
        was_passed = any(x.partition("/")[0] == role for x in roles)
        is_as_stored = run and getattr(data, role) == getattr(run.config().data, role)
        if thing is None and was_passed and run and is_as_stored:
            raise InputError(
                f"{run.path} was passed its {role} in Python, and a run stores no code. "
                f"Pass {role}= to evaluate, or set Data.{role}."
            )
    functions = None if given is None else named_rewards(given)
    try:
        names = functions or (named_rewards(data.reward, "Data.reward") if data.reward else {})
    except InputError as error:
        raise InputError(f"{error}. {how_to_give}") from None
    if environment or data.environment:
        names = {ENVIRONMENT: None, **names}
    if objects.agent or data.agent:
        names = {AGENT: None, **names}
    if (run or functions) and isinstance(data.reward_weights, dict):
        kept = {name: x for name, x in data.reward_weights.items() if name in names}
        own = data.success if data.success in names else None
        if weights is None and (dropped := [x for x in data.reward_weights if x not in kept]):
            logger.warning(
                "No reward here is named %s, so the run's weight for it is not used, and the mean "
                "reward may not be comparable with the run's.",
                " or ".join(map(repr, dropped)),
            )
        data = dataclasses.replace(data, reward_weights=kept, success=own)
    if weights is not None:
        own_weights = dict(weights) if isinstance(weights, Mapping) else list(weights)
        data = dataclasses.replace(data, reward_weights=own_weights)
    return dataclasses.replace(data, success=success or data.success)
