"""From the ways in which rewards, tools and agents are given, to the objects of a run."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from adaroll_jax.agents.agent import Agent
from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.base.references import import_named, is_reference
from adaroll_jax.episodes.harness import Harness
from adaroll_jax.rewards.calls import Calls
from adaroll_jax.rewards.maths import grade
from adaroll_jax.rewards.scoring import Rewards
from adaroll_jax.tasks.settings import Data

RewardFunction = Callable[..., Any] | str  # or its "module:function"
RewardFunctions = RewardFunction | Sequence[RewardFunction] | Mapping[str, RewardFunction]
RewardWeights = Mapping[str, float] | Sequence[float]  # by name, or in the rewards' order


def make_harness(
    data: Data, calls: Calls, tools: Any = None, environment: Any = None
) -> Harness | None:
    """For the tools and the environment that are given, or else the settings'; None for neither."""
    if not isinstance(tools := data.tools if tools is None else tools, list | tuple):
        raise InputError(f"tools must be a list of functions, not {tools!r:.80}")
    environment = data.environment if environment is None else environment
    environment = _imported("Data.environment", environment)
    if not tools and environment is None:
        return None
    return Harness([_imported("Data.tools", tool) for tool in tools], environment, data, calls)


def make_agent(data: Data, given: Any, harness: Harness | None) -> Agent | None:
    """The one that is given, or else the settings'."""
    if (function := _imported("Data.agent", data.agent if given is None else given)) is None:
        return None
    if harness:
        raise InputError("An agent runs its own tools, so give it no tools and no environment")
    return Agent(function, data.turn_seconds)


def make_rewards(
    data: Data,
    given: RewardFunctions | None = None,
    calls: Calls | None = None,
    harness: Harness | None = None,
    *,
    has_agent: bool = False,
    has_teacher: bool = False,
) -> Rewards:
    """Those that are given, or else the settings', or else an environment's or the maths grader.

    Beside a teacher, the maths grader is no signal unless it is named.
    """
    is_named = given is not None or data.reward is not None
    has_environment = has_agent or bool(harness and harness.environment)
    functions = reward_functions(data, given, has_environment=has_environment)
    data = dataclasses.replace(data, reward_weights=named_weights(data.reward_weights, functions))
    rewards = Rewards(
        functions,
        data,
        calls,
        answer_column=data.answer_column,
        has_turns=has_agent or bool(harness),
        environment=harness.environment if harness else None,
        has_agent=has_agent,
        grades_answers=has_agent and not is_named,
        has_teacher=has_teacher,
        only_report=has_teacher and not (is_named or has_environment),
    )
    if not rewards.by_name:
        raise InputError("there is no reward: pass one, or give the environment a get_reward")
    remedy = " If the run was passed its rewards in Python, repeat that call." * (given is None)
    for name in filter(None, [*data.reward_weights, data.success]):
        try:
            check_name("a name in Data.success or Data.reward_weights", name, rewards.by_name)
        except InputError as error:
            raise InputError(f"{error}{remedy}") from None
    return rewards


def reward_functions(
    data: Data, given: RewardFunctions | None, *, has_environment: bool
) -> dict[str, Any]:
    """By name. An environment's or an agent's own reward is not among them."""
    if given is not None:
        return named_rewards(given)
    if data.reward is not None:
        return named_rewards(data.reward, "Data.reward")
    return {} if has_environment else {"maths": grade}


def named_weights(weights: RewardWeights, functions: Mapping[str, Any]) -> Any:
    """A list, which is how TRL takes them, has a weight for each function in turn."""
    if isinstance(weights, Mapping | str) or not isinstance(weights, Iterable):
        return weights  # for `Data` to check
    if len(weights := list(weights)) not in (0, len(functions)):
        raise InputError(
            f"reward_weights is a list of {len(weights)}, and the reward functions are "
            f"{list(functions)}. Give a weight for each, or a dict of weights by name."
        )
    return dict(zip(functions, weights, strict=False))


def named_rewards(given: RewardFunctions, what: str = "rewards") -> dict[str, Any]:
    """A function that is given without a name takes its own."""
    named: dict[str, Any] = {}
    if isinstance(given, Mapping):
        named |= given
    else:
        for function in given if isinstance(given, list | tuple) else [given]:
            name, count = own_name(function), 1
            while (free := name if count == 1 else f"{name}_{count}") in named:
                count += 1
            named[free] = function
    if not named or not all(isinstance(name, str) and name.strip() for name in named):
        raise InputError(f"{what} must be a function, a list of them, or a dict of them by name")
    return {name: _imported(what, x) for name, x in named.items()}


def _imported(what: str, given: Any) -> Any:
    return import_named(what, given) if isinstance(given, str) and is_reference(given) else given


def own_name(function: Any) -> str:
    if isinstance(function, str):
        return function.rpartition(":")[2]
    function = getattr(function, "func", function)  # of a partial
    return getattr(function, "__name__", type(function).__name__).replace("<lambda>", "reward")
