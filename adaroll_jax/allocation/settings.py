"""The budget of a step, and the strategy that spends it."""

from collections.abc import Callable
from dataclasses import dataclass

from adaroll_jax.allocation.adaroll import AdaRoll
from adaroll_jax.allocation.protocol import Allocator
from adaroll_jax.allocation.uniform import Uniform
from adaroll_jax.checks import InputError, Settings
from adaroll_solver import Beta
from adaroll_solver.solve import DEFAULT_PRIOR
from adaroll_solver.utilities import PAPER_NAMES, UTILITIES

LARGEST_BUDGET = 2**20

STRATEGIES: dict[str, Callable[["Allocation"], Allocator]] = {
    "adaroll": AdaRoll,
    "uniform": Uniform,
}


@dataclass(frozen=True, kw_only=True)
class Allocation(Settings):
    strategy: str = "adaroll"
    batch_size: int = 16  # B, questions a step
    group_size: int = 8  # G, the mean; a step spends N = B·G rollouts
    min_group: int = 2
    max_group: int | None = None  # None: 4·G
    utility: str = "mixed"
    prior: Beta = DEFAULT_PRIOR  # or the pair (alpha, beta)
    waves: int = 4  # AdaRoll keeps at most N / waves rollouts in flight

    def __post_init__(self) -> None:
        if not isinstance(self.prior, Beta):
            try:
                object.__setattr__(self, "prior", Beta(*self.prior))
            except (TypeError, ValueError):
                raise InputError(
                    f"Allocation.prior must be (alpha, beta), both above 0, not {self.prior!r}"
                ) from None
        super().__post_init__()

    def check(self) -> None:
        self.require_one_of("strategy", STRATEGIES)
        self.require_one_of("utility", [*UTILITIES, *PAPER_NAMES])
        self.require_at_least(1, "batch_size", "group_size", "min_group", "max_group", "waves")
        budget = f"a budget of {self.budget} rollouts (batch_size × group_size)"
        if self.budget > LARGEST_BUDGET:
            raise InputError(f"Allocation: {budget} is past the limit of {LARGEST_BUDGET}")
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

    def allocator(self) -> Allocator:
        return STRATEGIES[self.strategy](self)
