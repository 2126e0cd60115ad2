"""Every setting of a run."""

import collections
import dataclasses
import typing
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.base.settings import Settings
from adaroll_jax.config.allocation import Allocation
from adaroll_jax.config.settings import Run, WarmStart
from adaroll_jax.config.trl_names import OUR_NAMES
from adaroll_jax.grpo.settings import LORA_RATE, RATE, Objective, Optimizer, Teacher
from adaroll_jax.model.settings import Mesh, Model
from adaroll_jax.sampling.settings import Sampling
from adaroll_jax.tasks.settings import Data


@dataclass(frozen=True, kw_only=True)
class Config(Settings):
    """Every setting of a run, as plain data that a gin file can hold."""

    run: Run = field(default_factory=Run)
    model: Model = field(default_factory=Model)
    data: Data = field(default_factory=Data)
    allocation: Allocation = field(default_factory=Allocation)
    sampling: Sampling = field(default_factory=Sampling)
    objective: Objective = field(default_factory=Objective)
    teacher: Teacher = field(default_factory=Teacher)
    optimizer: Optimizer = field(default_factory=Optimizer)
    warm_start: WarmStart = field(default_factory=WarmStart)
    mesh: Mesh = field(default_factory=Mesh)

    def check(self) -> None:
        if self.objective.overlong_tokens > self.sampling.max_new_tokens:
            raise InputError(
                f"Objective.overlong_tokens = {self.objective.overlong_tokens} must be at most "
                f"Sampling.max_new_tokens = {self.sampling.max_new_tokens}"
            )

    def bindings(self) -> dict[str, Any]:
        """Each setting as a plain literal, under its name in a config file: {"Run.steps": 100}."""
        values = (x for name in SECTIONS for x in dataclasses.astuple(getattr(self, name)))
        return dict(zip(_NAMES, values, strict=True))

    @classmethod
    def from_bindings(cls, bindings: dict[str, Any]) -> Self:
        """The inverse of `bindings`. A setting that is left out keeps its default."""
        settings = collections.defaultdict[str, dict[str, Any]](dict)
        for name, value in bindings.items():
            check_setting(name)
            section, _, setting = name.partition(".")
            settings[section][setting] = value
        sections: dict[str, Any] = {name: x(**settings[x.__name__]) for name, x in SECTIONS.items()}
        return cls(**sections)

    def replace(self, settings: Mapping[str, Any]) -> Self:
        """A copy with other settings, as in `config.replace({"Run.steps": 10})`."""
        return self.from_bindings(overridden(self.bindings(), settings))

    def resolved(self, *, has_adapters: bool, schedule_step: int = 0) -> Self:
        """With the settings that follow from the model and from the run's length.

        A schedule's end becomes a setting of its own, so that extending a run cannot move it. An
        end before the schedule's start, which is after `schedule_step`, was an earlier run's.
        """
        optimizer, changes = self.optimizer, dict[str, Any]()
        if optimizer.learning_rate is None:
            changes["Optimizer.learning_rate"] = LORA_RATE if has_adapters else RATE
        if optimizer.schedule != "constant" and (optimizer.decay_steps or 0) <= schedule_step:
            has_steps = self.run.steps > schedule_step  # or else a later call sets the end
            changes["Optimizer.decay_steps"] = self.run.steps if has_steps else None
        return self.replace(changes)

    def with_single_rollouts(self) -> Self:
        """The same budget on as many rows, for a teacher, which needs no group to compare within.

        Its strategy is the default, so that a branch with a reward chooses groups again.
        """
        allocation = Allocation(batch_size=self.allocation.budget, group_size=1)
        return dataclasses.replace(self, allocation=allocation)

    def to_gin(self) -> str:
        """A config file that gives this config."""
        sections: dict[str, str] = {}
        for name, value in self.bindings().items():
            section = name.partition(".")[0]
            sections[section] = sections.get(section, "") + f"{name} = {value!r}\n"
        return "\n".join(sections.values())


SECTIONS: dict[str, type[Settings]] = typing.get_type_hints(Config)  # by their field in Config
_FIELDS = {x.__name__: [own.name for own in dataclasses.fields(x)] for x in SECTIONS.values()}
_NAMES = [f"{section}.{own}" for section, fields in _FIELDS.items() for own in fields]


def overridden(bindings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new number of steps also replaces the earlier epochs, which would otherwise hide it."""
    counted = [section for section in ("Run", "WarmStart") if f"{section}.steps" in changes]
    return {**bindings, **{f"{section}.epochs": None for section in counted}, **changes}


def check_setting(name: str) -> None:
    """Refuses what is not a setting's full name, and says what may have been meant."""
    if name in _NAMES:
        return
    section, _, own = str(name).rpartition(".")
    if own in OUR_NAMES:
        raise InputError(f"{own!r} is TRL's name. Here it is {OUR_NAMES[own]}.")
    if meant := [known for known in _NAMES if known.endswith(f".{own}")]:
        raise InputError(f"{name!r} is not a setting. Did you mean {' or '.join(meant)}?")
    if not section:
        raise InputError(f"{name!r} is not a setting, whose name has the form Class.setting.")
    check_name("a setting's class", section, _FIELDS)
    check_name(f"a setting of {section}", own, _FIELDS[section])
