"""The budget of a step, and the strategy that spends it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from adaroll_jax.allocation.adaroll import AdaRoll
from adaroll_jax.allocation.knapsack import Knapsack
from adaroll_jax.allocation.oversampling import DynamicSampling, ReinforceAda
from adaroll_jax.allocation.protocol import Allocator
from adaroll_jax.allocation.uniform import Uniform
from adaroll_jax.checks import InputError, Settings
from adaroll_jax.config.utility import check_utility
from adaroll_solver import Beta, Mixture, Utility
from adaroll_solver.solve import DEFAULT_PRIOR

LARGEST_BUDGET = 2**20

STRATEGIES: dict[str, Callable[["Allocation"], Allocator]] = {
    "adaroll": AdaRoll,
    "uniform": Uniform,
    "reinforce_ada": ReinforceAda,
    "knapsack": Knapsack,
    "dynamic_sampling": DynamicSampling,
}


def _prior(value: Any) -> Beta | Mixture:
    if isinstance(value, Beta | Mixture):
        return value
    try:
        first, second = value
        return Mixture(first, second) if isinstance(first, list | tuple) else Beta(first, second)
    except (TypeError, ValueError):
        raise InputError(
            "Allocation.prior must be (alpha, beta), both above 0, or a mixture's "
            f"([weight, ...], [(alpha, beta), ...]), not {value!r}"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Allocation(Settings):
    strategy: str = "adaroll"
    batch_size: int = 16  # B, questions a step
    group_size: int = 8  # G, the mean; a step spends N = B·G rollouts
    min_group: int = 2
    max_group: int | None = None  # None: 4·G
    utility: str = "mixed"  # a name, or "module:name" of a Utility
    prior: Beta | Mixture = DEFAULT_PRIOR  # or (alpha, beta), or (weights, [(alpha, beta), ...])
    waves: int = 4  # AdaRoll keeps at most N / waves rollouts in flight
    block_size: int | None = None  # solve blocks of this many questions exactly
    refit_every: int = 0  # steps between fits of the prior to recent groups; 0: never
    refit_window: int = 1024  # the number of recent groups
    history_discount: float = 0.0  # the weight that a question's outcomes keep at its next visit
    max_draws: int = 4  # dynamic sampling gives up after this many times B questions

    def __post_init__(self) -> None:
        object.__setattr__(self, "prior", _prior(self.prior))
        if isinstance(self.utility, Utility):
            raise InputError(
                "Allocation.utility must be text, so that config.gin can hold it. Give the Utility "
                "a name, and write 'my_module:my_utility', or '__main__:my_utility' in a notebook."
            )
        super().__post_init__()

    def check(self) -> None:
        self.require_one_of("strategy", STRATEGIES)
        check_utility("Allocation.utility", self.utility)
        self.require_at_least(1, "batch_size", "group_size", "min_group", "max_group", "waves")
        self.require_at_least(1, "block_size", "refit_window", "max_draws")
        self.require_at_least(0, "refit_every")
        self.require(
            "refit_window", self.refit_window <= LARGEST_BUDGET, f"at most {LARGEST_BUDGET}"
        )
        self.require("history_discount", 0 <= self.history_discount <= 1, "from 0 to 1")
        if self.block_size and self.history_discount:
            raise InputError(
                "Allocation: an exact block's questions share one prior, so block_size and "
                "history_discount cannot both be set"
            )
        budget = f"a budget of {self.budget} rollouts (batch_size × group_size)"
        if self.budget > LARGEST_BUDGET:
            raise InputError(f"Allocation: {budget} is past the limit of {LARGEST_BUDGET}")
        reach = {
            "dynamic_sampling": ("max_draws", self.budget * self.max_draws),
            "reinforce_ada": ("max_group", self.batch_size * self.largest_group),
            "knapsack": ("max_group", self.batch_size * self.largest_group),
        }
        if self.strategy in reach:
            name, most = reach[self.strategy]
            self.require(
                name, most <= 4 * LARGEST_BUDGET, f"within {4 * LARGEST_BUDGET} rollouts in all"
            )
        if self.min_group > self.group_size:
            raise InputError(
                f"Allocation: {budget} cannot give {self.batch_size} questions min_group = "
                f"{self.min_group} each. Lower min_group, or raise group_size."
            )
        if self.max_group is not None and self.max_group < self.group_size:
            raise InputError(
                f"Allocation: {budget} cannot be spent on {self.batch_size} questions with "
                f"max_group = {self.max_group}. Raise max_group, or lower group_size."
            )

    @property
    def budget(self) -> int:
        return self.batch_size * self.group_size

    @property
    def largest_group(self) -> int:
        return self.max_group or 4 * self.group_size

    def allocator(self) -> Allocator:
        return STRATEGIES[self.strategy](self)
