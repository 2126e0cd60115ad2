"""Settings that others switch off. They are not refused, since a comparison's arms share them."""

from adaroll_jax.config.config import Config

_ADAROLL_ONLY = "utility prior waves block_size refit_every refit_window history_discount"
_UNREAD = {
    "adaroll": "max_draws",
    "uniform": f"{_ADAROLL_ONLY} max_draws max_group",
    "knapsack": f"{_ADAROLL_ONLY} max_draws",
    "reinforce_ada": f"{_ADAROLL_ONLY} max_draws",
    "dynamic_sampling": f"{_ADAROLL_ONLY} max_group",
}
# (a setting, the value at which it switches others off, those others)
_SWITCHES = [
    *(
        ("Allocation.strategy", strategy, [f"Allocation.{name}" for name in names.split()])
        for strategy, names in _UNREAD.items()
    ),
    ("Allocation.refit_every", 0, ["Allocation.refit_window"]),
    ("Model.lora_rank", 0, ["Model.lora_alpha"]),
]


def idle_settings(config: Config) -> dict[str, str]:
    """Those that were changed from their defaults to no effect, each with the cause."""
    given, defaults = config.bindings(), Config().bindings()
    return {
        name: f"{switch} = {off!r}"
        for switch, off, names in reversed(_SWITCHES)
        for name in names
        if given[switch] == off and given[name] != defaults[name]
    }
