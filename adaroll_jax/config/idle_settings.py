"""Settings that others switch off. They are not refused, since a comparison's arms share them."""

from adaroll_jax.base.migrations import EARLIER_DEFAULTS
from adaroll_jax.config.allocation import Allocation
from adaroll_jax.config.components import NO_OBJECTS, Objects
from adaroll_jax.config.config import Config
from adaroll_solver import Allocator

# (a setting, the value at which it switches others off, those others)
_SWITCHES = [
    ("Allocation.refit_every", 0, ["Allocation.refit_window"]),
    ("Optimizer.schedule", "constant", ["Optimizer.decay_steps", "Optimizer.final_rate_ratio"]),
    ("Run.eval_temperature", 0, ["Run.eval_samples"]),
    ("Teacher.source", None, ["Teacher.weight"]),
    ("Data.chat", False, ["Data.chat_template_kwargs"]),
    ("Model.lora_rank", 0, ["Model.lora_alpha", "Model.lora_targets"]),
]


def idle_settings(
    config: Config, objects: Objects = NO_OBJECTS, allocator: type[Allocator] | None = None
) -> dict[str, str]:
    """Those that were changed from their defaults to no effect, each with the cause.

    `allocator` is the class that the strategy came to, if that is known.
    """
    given, allocation = config.bindings(), config.allocation
    kind = allocator or allocation.allocator_class()
    # A stored config spells out the defaults of its day, which nobody chose.
    defaults = [Config().bindings(), *EARLIER_DEFAULTS.values()]
    switches = list(_SWITCHES)
    if objects.allocator is None:  # or else the strategy is not in force
        switches.insert(0, ("Allocation.strategy", allocation.strategy, _unread(allocation, kind)))
    if config.teacher.source or not config.objective.skips_rollouts:
        causes = ["Teacher.source", "Objective.kl", "Objective.entropy_coef", "Objective.name"]
        cause = next(filter(given.get, causes))
        switches.append((cause, given[cause], ["Objective.skip_below"]))
    has_agent = objects.agent or config.data.agent
    if not (objects.tools or objects.environment or config.data.tools or has_agent):
        of_episodes = ["max_turns", "max_episode_tokens", "waiting_share"]
        of_episodes = ["Data.turn_seconds", *(f"Sampling.{name}" for name in of_episodes)]
        switches.append(("Data.environment", None, of_episodes))
    idle = {
        name: f"{switch} = {off!r}"
        for switch, off, names in reversed(switches)
        for name in names
        if given[switch] == off and given[name] not in (x[name] for x in defaults if name in x)
    }
    if objects.advantage and not objects.allocator and kind.gives_baselines:
        idle["advantage"] = f"Allocation.strategy = {allocation.strategy!r}"
    return idle


def _unread(allocation: Allocation, kind: type[Allocator]) -> list[str]:
    """The settings that have no effect under its strategy."""
    read, unread = ["strategy", "options", *allocation.taken_settings(kind)], []
    if kind.gives_baselines:
        unread += ["Objective.advantage", "Objective.weighting"]
    else:
        read.append("min_group")  # by the log's accuracy
    if kind.gives_chances:
        unread.append("Objective.skip_below")
    return unread + [f"Allocation.{name}" for name in vars(allocation) if name not in read]
