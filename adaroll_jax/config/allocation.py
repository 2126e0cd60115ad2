"""The budget of a step, and the strategy that spends it."""

import dataclasses
import inspect
import logging
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, PlainValidator, PositiveInt

from adaroll_jax.base.errors import InputError, as_input_error
from adaroll_jax.base.migrations import changed_adaroll_settings
from adaroll_jax.base.references import check_reference, find_named, import_named
from adaroll_jax.base.settings import Options, Settings, Share
from adaroll_solver import Allocator, Beta, Mixture, Utility
from adaroll_solver.allocation.adaroll import AdaRoll, SolvedPolicy
from adaroll_solver.allocation.auto import Auto
from adaroll_solver.allocation.curriculum import DEFAULT_FOCUS, LARGEST_FOCUS, CurriculumAllocator
from adaroll_solver.allocation.dynamic_sampling import DynamicSampling
from adaroll_solver.allocation.knapsack import Knapsack
from adaroll_solver.allocation.mopps import MoPPS
from adaroll_solver.allocation.reinforce_ada import ReinforceAda
from adaroll_solver.allocation.spo import SingleStream
from adaroll_solver.allocation.uniform import Uniform
from adaroll_solver.allocation.until_solved import UntilSolved
from adaroll_solver.bamdp.solve import DEFAULT_PRIOR
from adaroll_solver.bamdp.utilities import UTILITY_NAMES

logger = logging.getLogger(__name__)

LARGEST_BUDGET = 2**20

STRATEGIES: dict[str, type[Allocator]] = {
    "auto": Auto,
    "until_solved": UntilSolved,
    "curriculum": CurriculumAllocator,
    "adaroll": AdaRoll,
    "uniform": Uniform,
    "reinforce_ada": ReinforceAda,
    "knapsack": Knapsack,
    "dynamic_sampling": DynamicSampling,
    "spo": SingleStream,
    "mopps": MoPPS,
}


def name_of(allocator: Allocator) -> str:
    """Its strategy's, or else its class's."""
    kind = AdaRoll if isinstance(allocator, SolvedPolicy) else type(allocator)
    return next((name for name, x in STRATEGIES.items() if x is kind), kind.__name__)


def load_utility(what: str, name: str) -> str | Utility:
    """As `solve_policy` takes it. A plain function of (successes, failures) is summed."""
    check_reference(what, name, UTILITY_NAMES)
    if name in UTILITY_NAMES:
        return name
    found = import_named(what, name)
    if not isinstance(found, Utility) and not callable(found):
        raise InputError(f"{what} {name!r} must be a Utility or a function, not {found!r}")
    return found if isinstance(found, Utility) else Utility(found)


def _prior(value: Any) -> Beta | Mixture:
    if isinstance(value, Beta | Mixture):
        return value
    try:
        first, second = value
        return Mixture(first, second) if isinstance(first, list | tuple) else Beta(first, second)
    except (TypeError, ValueError):
        raise ValueError(
            "(alpha, beta), both above 0, or a mixture's ([weight, ...], [(alpha, beta), ...])"
        ) from None


@dataclass(frozen=True, kw_only=True)
class Allocation(Settings):
    """The budget of a step, and the allocator that spends it."""

    strategy: str = "auto"  # a name, or "module:name" of an Allocator class
    batch_size: PositiveInt = 16  # B, questions a step
    group_size: PositiveInt = 8  # G, the mean; a step spends N = B·G rollouts
    min_group: PositiveInt = 2
    max_group: PositiveInt | None = None  # None: 4·G
    utility: str = "mixed"  # a name, or "module:name" of a Utility
    # Also (alpha, beta), or (weights, [(alpha, beta), ...]).
    prior: Annotated[Beta | Mixture, PlainValidator(_prior)] = DEFAULT_PRIOR
    waves: PositiveInt = 4  # an adaptive strategy keeps at most N / waves rollouts in flight
    block_size: PositiveInt | None = None  # solve blocks of this many questions exactly
    refit_every: NonNegativeInt = 0  # steps between fits of the prior to recent groups; 0: never
    refit_window: Annotated[int, Field(ge=1, le=LARGEST_BUDGET)] = 1024  # recent groups
    history_discount: Share = 0.0  # the weight that a question's outcomes keep at its next visit
    max_draws: PositiveInt = 4  # dynamic sampling gives up after this many times B questions
    # The curriculum asks a question at the rate E[p(1 − p)] to this power.
    focus: Annotated[float, Field(ge=0, le=LARGEST_FOCUS)] = DEFAULT_FOCUS
    options: Options = field(default_factory=dict, hash=False)  # more arguments for the allocator

    def __post_init__(self) -> None:
        if isinstance(self.utility, Utility):
            raise InputError(
                "Allocation.utility must be text, so that config.gin can hold it. Give the Utility "
                "a name, and write 'my_module:my_utility', or '__main__:my_utility' in a notebook."
            )
        super().__post_init__()

    def check(self) -> None:
        check_reference("Allocation.strategy", self.strategy, STRATEGIES)
        check_reference("Allocation.utility", self.utility, UTILITY_NAMES)
        if self.block_size and self.history_discount:
            raise InputError(
                "Allocation: an exact block's questions share one prior, so block_size and "
                "history_discount cannot both be set"
            )
        budget = f"a budget of {self.budget} rollouts (batch_size × group_size)"
        if self.budget > LARGEST_BUDGET:
            raise InputError(f"Allocation: {budget} is past the limit of {LARGEST_BUDGET}")
        built_in = STRATEGIES.get(self.strategy)
        if built_in and not built_in.gives_baselines and self.min_group > self.group_size:
            raise InputError(
                f"Allocation: {budget} cannot give {self.batch_size} questions min_group = "
                f"{self.min_group} each. Lower min_group, or raise group_size. Single rollouts "
                'need a strategy with its own baseline, such as "until_solved".'
            )
        if self.max_group is not None and self.max_group < self.group_size:
            raise InputError(
                f"Allocation: {budget} cannot be spent on {self.batch_size} questions with "
                f"max_group = {self.max_group}. Raise max_group, or lower group_size."
            )

    @property
    def budget(self) -> int:
        return self.batch_size * self.group_size

    def taken_settings(self, kind: type[Allocator]) -> list[str]:
        """The fields that the allocator's constructor names, and so is passed."""
        named = {"batch_size", "group_size", *inspect.signature(kind).parameters}
        return [x.name for x in dataclasses.fields(self) if x.name in named - {"options"}]

    def allocator(self, kind: type[Allocator] | None = None) -> Allocator:
        """An allocator of that class, or else of the strategy's, made from these settings."""
        name = repr(kind.__name__ if kind else self.strategy)
        kind = kind or self.allocator_class()
        given = {setting: getattr(self, setting) for setting in self.taken_settings(kind)}
        if twice := sorted(given.keys() & self.options.keys()):
            raise InputError(
                f"Allocation.options cannot hold {twice[0]!r}: set Allocation.{twice[0]}"
            )
        if "utility" in given:
            given["utility"] = load_utility("Allocation.utility", self.utility)
        signature = inspect.signature(kind)
        try:
            signature.bind(**given, **self.options)
        except TypeError as error:
            raise InputError(
                f"The allocator {name} cannot be made with Allocation.options = "
                f"{self.options!r}: {error}. It takes {', '.join(signature.parameters)}."
            ) from None
        with as_input_error("Allocation: "):
            made = kind(**given, **self.options)
        if not hasattr(made, "most_rollouts"):
            raise InputError(
                f"The allocator {name} must call "
                "super().__init__(batch_size=batch_size, group_size=group_size)"
            )
        if isinstance(made, AdaRoll) and made.policy.method == "uniform" and not made.policy.exact:
            logger.warning("Groups will be equal: these settings give no better allocation.")
        return made

    def allocator_class(self) -> type[Allocator]:
        found = find_named("Allocation.strategy", self.strategy, STRATEGIES)
        if not (isinstance(found, type) and issubclass(found, Allocator)):
            raise InputError(
                f"Allocation.strategy {self.strategy!r} must be a subclass of "
                f"adaroll_solver.Allocator, not {found!r}"
            )
        names = (f"Allocation.{x.name}" for x in dataclasses.fields(self))
        changed = changed_adaroll_settings(dict(zip(names, dataclasses.astuple(self), strict=True)))
        if found is Auto and changed:
            raise InputError(
                f"{changed[0]} is a setting of the paper's method, and the default strategy "
                'would not use it. Set Allocation.strategy = "adaroll", or leave it at its default.'
            )
        return found
