"""The parts of a run that a user can replace: passed as objects, or named in the settings."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import optax

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.references import import_named
from adaroll_jax.config.config import Config
from adaroll_jax.config.rewards import RewardFunctions
from adaroll_jax.data.sources import Source
from adaroll_jax.grpo.optimizer import learning_rates
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.sampling.sampler import EngineChoice
from adaroll_solver import Allocator, Policy


@dataclass(frozen=True, kw_only=True)
class Objects:
    """What is passed beside a config. Each replaces a setting; `train` describes them."""

    data: Source | None = None
    eval_data: Source | None = None
    demonstrations: Source | None = None
    rewards: RewardFunctions | None = None
    tools: Sequence[Callable[..., Any]] | None = None
    environment: Callable[..., Any] | None = None
    agent: Callable[..., Any] | None = None
    allocator: Allocator | type[Allocator] | Policy | None = None
    advantage: Callable[..., Any] | None = None
    optimizer: Any = None
    engine: EngineChoice | None = None
    callbacks: Sequence[Callable[..., Any]] = ()


NO_OBJECTS = Objects()


def optimizer_of(settings: Optimizer, given: Any = None) -> optax.GradientTransformation | None:
    """None for AdamW. A function, such as `optax.lion`, is called with the settings' schedule."""
    what = "optimizer" if given is not None else f"Optimizer.name {settings.name!r}"
    if given is None:
        if settings.name == "adamw":
            return None
        given = import_named("Optimizer.name", settings.name)
    wanted = f"{what} must be an Optax optimiser, or a function of a learning rate that makes one"
    rates = learning_rates(settings)
    try:
        made = given(rates, **_options_for(given, settings)) if callable(given) else given
    except Exception as error:  # it is the user's code
        raise InputError(f"{wanted}: {first_line(error)}") from error
    if not isinstance(made, optax.GradientTransformation):
        raise InputError(f"{wanted}, not {made!r:.80}")
    return made


def follows_schedule(settings: Optimizer, given: Any = None) -> bool:
    """An optimiser that is already made has a learning rate of its own."""
    if given is None and settings.name != "adamw":
        given = import_named("Optimizer.name", settings.name)
    return given is None or callable(given)


def callbacks_of(config: Config, objects: Objects = NO_OBJECTS) -> list[Callable[..., Any]]:
    """The settings' first. A class that the settings name is made with no arguments."""
    named = [import_named("Run.callbacks", name) for name in config.run.callbacks]
    given = objects.callbacks if isinstance(objects.callbacks, Sequence) else [objects.callbacks]
    callbacks = [*(x() if isinstance(x, type) else x for x in named), *given]
    for callback in callbacks:
        if not callable(callback) or isinstance(callback, type):
            raise InputError(f"a callback must be a function of a step, not {callback!r:.80}")
    return callbacks


def _options_for(make: Callable[..., Any], settings: Optimizer) -> dict[str, float]:
    """A weight decay of 0 is passed too, unless `make` takes none or already has one bound."""
    options, bound = settings.options(), getattr(make, "keywords", ())
    takes_it = "weight_decay" in inspect.signature(make).parameters and "weight_decay" not in bound
    if not (takes_it or settings.weight_decay):
        del options["weight_decay"]
    return options
