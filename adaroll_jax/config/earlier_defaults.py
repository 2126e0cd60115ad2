"""A stored run goes on under the defaults that it began with."""

from collections.abc import Mapping
from typing import Any

from adaroll_jax.config.config import Config

DEFAULTS_VERSION = 2  # which run.json records
FIRST_DEFAULTS = {"Allocation.strategy": "adaroll", "Allocation.focus": 3.0}  # those of version 1
_IN_FIRST_PRESETS = ("Allocation.prior", "Allocation.refit_every")  # and in none of today's


def under_first_defaults(config: Config, stored: Mapping[str, Any]) -> Config:
    """`config`, with the `stored` settings of a run of version 1 where it relies on a default."""
    given, defaults = config.bindings(), Config().bindings()
    names = [name for name in (*FIRST_DEFAULTS, *_IN_FIRST_PRESETS) if name in stored]
    return config.replace({name: stored[name] for name in names if given[name] == defaults[name]})
