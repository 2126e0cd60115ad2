"""The rewards with which a stored model is evaluated."""

import dataclasses
import logging
from collections.abc import Mapping
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.config.rewards import RewardFunctions, make_rewards, named_rewards
from adaroll_jax.data.settings import Data
from adaroll_jax.episodes.environment import ENVIRONMENT
from adaroll_jax.rewards.weighted import Rewards
from adaroll_jax.runs.folder import RunFolder

logger = logging.getLogger(__name__)


def rewards_for(
    data: Data,
    run: RunFolder | None,
    given: RewardFunctions | None,
    *,
    how_to_give: str,
    weights: Mapping[str, float] | None = None,
    success: str | None = None,
    tools: Any = None,
    environment: Any = None,
) -> Rewards:
    """Those that are `given` take the weights and the success of the settings' of the same name.

    A run stores no code, so one that was passed its rewards in Python must be given them again.
    """
    roles = run.record().passed() if run else []
    passed = [role.removeprefix("rewards/") for role in roles if role.startswith("rewards/")]
    if given is None and passed and run and data.reward == run.config().data.reward:
        raise InputError(
            f"{run.path} was trained with rewards that were passed in Python "
            f"({', '.join(passed)}), and a run stores no code. {how_to_give}"
        )
    for role, thing in (("tools", tools), ("environment", environment)):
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
    if run or functions:
        kept = {name: x for name, x in data.reward_weights.items() if name in names}
        own = data.success if data.success in names else None
        if weights is None and (dropped := [x for x in data.reward_weights if x not in kept]):
            logger.warning(
                "No reward here is named %s, so the run's weight for it is not used, and the mean "
                "reward may not be comparable with the run's.",
                " or ".join(map(repr, dropped)),
            )
        if data.success and not (own or success) and len(names) > 1:
            logger.warning(
                "No reward here is named %r, so the first decides success.", data.success
            )
        data = dataclasses.replace(data, reward_weights=kept, success=own)
    weights = data.reward_weights if weights is None else dict(weights)
    data = dataclasses.replace(data, reward_weights=weights, success=success or data.success)
    return make_rewards(data, functions, tools, environment)
