"""Settings that others switch off. They are not refused, since a comparison's arms share them."""

from adaroll_jax.config.allocation import WITH_OWN_BASELINES
from adaroll_jax.config.components import NO_OBJECTS, Objects
from adaroll_jax.config.config import Config

# (a setting, the value at which it switches others off, those others)
_SWITCHES = [
    *(
        ("Allocation.strategy", strategy, ["Objective.advantage", "Objective.weighting"])
        for strategy in WITH_OWN_BASELINES
    ),
    ("Allocation.strategy", "until_solved", ["Objective.skip_below"]),
    ("Allocation.refit_every", 0, ["Allocation.refit_window"]),
    ("Optimizer.schedule", "constant", ["Optimizer.decay_steps", "Optimizer.final_rate_ratio"]),
    ("Run.eval_temperature", 0, ["Run.eval_samples"]),
    ("Data.chat", False, ["Data.chat_template_kwargs"]),
    ("Model.lora_rank", 0, ["Model.lora_alpha"]),
]


def idle_settings(config: Config, objects: Objects = NO_OBJECTS) -> dict[str, str]:
    """Those that were changed from their defaults to no effect, each with the cause."""
    given, allocation = config.bindings(), config.allocation
    # The default advantage follows the objective's name.
    defaults = Config.from_bindings({"Objective.name": config.objective.name}).bindings()
    kind = allocation.allocator_class()
    read = ["strategy", "options", *allocation.taken_settings(kind)]
    if allocation.strategy not in WITH_OWN_BASELINES:
        read.append("min_group")  # by the log's accuracy
    unread = [f"Allocation.{name}" for name in vars(allocation) if name not in read]
    switches = [("Allocation.strategy", allocation.strategy, unread), *_SWITCHES]
    if objects.allocator is not None:  # the strategy is not in force, and so switches nothing off
        switches = [switch for switch in switches if switch[0] != "Allocation.strategy"]
    if not config.objective.skips_rollouts:
        cause = "Objective.kl" if config.objective.kl else "Objective.name"
        switches.append((cause, given[cause], ["Objective.skip_below"]))
    if not (objects.tools or objects.environment or config.data.tools):
        of_episodes = ["max_turns", "max_episode_tokens", "waiting_share"]
        of_episodes = ["Data.turn_seconds", *(f"Sampling.{name}" for name in of_episodes)]
        switches.append(("Data.environment", None, of_episodes))
    idle = {
        name: f"{switch} = {off!r}"
        for switch, off, names in reversed(switches)
        for name in names
        if given[switch] == off and given[name] != defaults[name]
    }
    if objects.advantage and not objects.allocator and allocation.strategy in WITH_OWN_BASELINES:
        idle["advantage"] = f"Allocation.strategy = {allocation.strategy!r}"
    return idle
