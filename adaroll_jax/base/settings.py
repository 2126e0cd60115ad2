"""The base class of settings: frozen dataclasses whose annotations pydantic checks."""

import ast
import dataclasses
import functools
import json
import os
import typing
from collections.abc import Iterable
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic import AfterValidator, BeforeValidator, Field, InstanceOf

from adaroll_jax.base.errors import InputError, check_name
from adaroll_jax.base.references import is_reference


def satisfying(holds: typing.Callable[[Any], object], wanted: str) -> AfterValidator:
    """For `Annotated`. `wanted` completes the sentence "It must be …"."""

    def validate(value: Any) -> Any:
        if not holds(value):
            raise ValueError(f"it must be {wanted}")
        return value

    return AfterValidator(validate)


def _can_be_stored(options: dict[str, Any]) -> bool:
    """Whether both run.json and config.gin can hold it."""
    try:
        json.dumps(options, allow_nan=False)
        ast.literal_eval(repr(options))
    except (TypeError, ValueError, SyntaxError):
        return False
    return True


Name = Annotated[str, satisfying(str.strip, "text that is not blank")]
Reference = Annotated[str, satisfying(is_reference, "'module:function'")]
Options = Annotated[dict[str, Any], satisfying(_can_be_stored, "a dict of names and plain values")]
Share = Annotated[float, Field(ge=0, le=1)]
# For a tuple of text. A list, or one text alone, is taken too.
AS_TUPLE = BeforeValidator(
    lambda x: (x,) if isinstance(x, str) else tuple(x) if isinstance(x, list) else x
)


@dataclasses.dataclass(frozen=True)
class Settings:
    """Checks each field against its annotation, and then calls `check`."""

    def __post_init__(self) -> None:
        for name, validator in _validators(type(self)).items():  # type: ignore[arg-type]
            try:
                value = validator.validate_python(_plain(getattr(self, name)))
            except pydantic.ValidationError as error:
                faults = dict.fromkeys(x["msg"] for x in error.errors())  # of each type of a union
                raise self._refusal(name, "; ".join(faults)) from None
            object.__setattr__(self, name, value)
        self.check()

    def check(self) -> None:
        """Refuses values that are each allowed, and cannot work together."""

    def require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise self._refusal(name, f"it must be {wanted}")

    def require_one_of(self, name: str, known: Iterable[str]) -> None:
        check_name(f"{type(self).__name__}.{name}", getattr(self, name), known)

    def _refusal(self, name: str, cause: str) -> InputError:
        return InputError(f"{type(self).__name__}.{name} = {getattr(self, name)!r:.200}: {cause}")


@functools.cache
def _validators(settings: type) -> dict[str, pydantic.TypeAdapter[Any]]:
    """One for each field, so that the classes stay plain dataclasses that raise `InputError`."""
    rules = pydantic.ConfigDict(strict=True, allow_inf_nan=False)
    return {
        name: pydantic.TypeAdapter(InstanceOf[kind])  # type: ignore[valid-type,misc]
        if dataclasses.is_dataclass(kind)
        else pydantic.TypeAdapter(kind, config=rules)
        for name, kind in typing.get_type_hints(settings, include_extras=True).items()
    }


def _plain(value: object) -> object:
    """NumPy numbers and paths as the Python values that a config file can hold."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.item() if isinstance(value, np.generic) else value
