"""A user's typed function as a tool: its JSON schema, and the checking of a call's arguments."""

import inspect
import json
import re
import typing
from collections.abc import Callable
from typing import Any

import pydantic
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypedDict  # pydantic cannot read Python 3.11's own

from adaroll_jax.base.errors import InputError, first_line

_SECTION = re.compile(r"^(Args|Arguments|Returns|Raises|Examples?):\s*$", re.MULTILINE)


class _WithoutTitles(GenerateJsonSchema):
    """Titles repeat the names, and would lengthen every prompt."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


class Tool:
    """The model is shown the function's name, its docstring and its parameters' types."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.name = function, getattr(function, "__name__", "")
        if not (inspect.isroutine(function) and self.name.isidentifier()):
            raise InputError(f"a tool must be a function with a name, not {function!r:.80}")
        description, of_parameters = _read_docstring(inspect.getdoc(function) or "")
        if not description:
            raise InputError(f"The tool {self.name!r} needs a docstring, which the model reads")
        try:
            self._arguments = pydantic.TypeAdapter(_arguments_of(function))
            schema = self._arguments.json_schema(schema_generator=_WithoutTitles)
        except (NameError, ValueError, pydantic.PydanticUserError) as error:
            raise InputError(
                f"The tool {self.name!r} needs parameters with types that JSON can hold: "
                f"{first_line(error)}"
            ) from None
        for name in of_parameters.keys() & schema["properties"].keys():
            schema["properties"][name]["description"] = of_parameters[name]
        kept = ("type", "properties", "required", "$defs")
        parameters = {key: schema[key] for key in kept if key in schema}
        self.schema = {
            "type": "function",
            "function": {"name": self.name, "description": description, "parameters": parameters},
        }

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """The arguments in the parameters' types. A ValueError tells the model what is wrong."""
        try:
            return self._arguments.validate_python(arguments)
        except pydantic.ValidationError as error:
            faults = (f"{'.'.join(map(str, x['loc']))}: {x['msg']}" for x in error.errors())
            raise ValueError("; ".join(faults)) from None


def result_as_text(result: Any) -> str:
    if isinstance(result, dict | list | tuple):
        return json.dumps(result, ensure_ascii=False, default=str)
    return str(result)


def _arguments_of(function: Callable[..., Any]) -> Any:
    hints, fields = typing.get_type_hints(function, include_extras=True), {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"{parameter} cannot be given by name")
        if name not in hints:
            raise ValueError(f"{name} has no type")
        is_required = parameter.default is parameter.empty
        fields[name] = hints[name] if is_required else typing.NotRequired[hints[name]]
    return pydantic.with_config({"extra": "forbid"})(TypedDict("Arguments", fields))  # type: ignore[operator]


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and each parameter's from an "Args:" section in Google's style."""
    description, *rest = _SECTION.split(text)
    sections = dict(zip(rest[::2], rest[1::2], strict=True))
    listed = inspect.cleandoc("\n" + sections.get("Args", sections.get("Arguments", "")))
    entries = re.findall(r"^(\w+)(?: \(.*?\))?:(.*(?:\n .*)*)", listed, re.MULTILINE)
    return description.strip(), {name: " ".join(words.split()) for name, words in entries}
