"""Fills a `Config` from gin text.

Only gin's parser is used. With no global registry, one load cannot leak into the next, and a
config file cannot import or call anything.
"""

import dataclasses
import os
import tokenize
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

from gin import config_parser

from adaroll_jax.base.errors import InputError, as_input_error, check_name, first_line
from adaroll_jax.base.paths import any_path, in_bucket, plain_newlines, read_text, user_path
from adaroll_jax.config.config import Config, check_setting, overridden
from adaroll_jax.config.presets import PRESETS, preset_names

DEEPEST = 100  # levels of includes, or of macros and brackets


def load_config(source: str | os.PathLike[str], overrides: Sequence[str] = ()) -> Config:
    """Reads the config of a preset or a gin file.

    Args:
        source: a preset's name, such as "tiny", or a file's path.
        overrides: lines of gin that go on top, such as "Run.steps = 10".
    """
    reader = _Reader()
    reader.read_file(_find(os.fspath(source), Path()))
    return reader.finish(overrides)


def override_config(config: Config, overrides: Sequence[str]) -> Config:
    reader = _Reader()
    reader.parse(config.to_gin(), "the config", Path())
    return reader.finish(overrides)


def _find(source: str, folder: Path) -> Path:
    """A file relative to `folder`, or else a preset."""
    path = any_path(source) if in_bucket(source) else folder / user_path(source)
    if path.exists() and not path.is_dir():
        return path
    name = source.removesuffix(".gin")
    if name not in preset_names() and (name != source or len(Path(source).parts) > 1):
        raise InputError(f"there is no config file {str(path)!r}")
    check_name("a config that is not a file", name, preset_names())
    return PRESETS / f"{name}.gin"


@dataclasses.dataclass(frozen=True)
class _Macro:
    name: str


class _Reader(config_parser.ParserDelegate):
    """Collects bindings. A later one replaces an earlier, and macros are resolved at the end."""

    def __init__(self) -> None:
        self._bindings: dict[str, Any] = {}
        self._macros: dict[str, Any] = {}
        self._used_macros: set[str] = set()
        self._open_files: list[Path] = []

    def macro(self, macro_name: str) -> _Macro:
        self._used_macros.add(macro_name)
        return _Macro(macro_name)

    def configurable_reference(self, scoped_configurable_name: str, evaluate: bool) -> NoReturn:
        raise SyntaxError(f"@{scoped_configurable_name} is a reference, and settings take literals")

    def read_file(self, path: Path) -> None:
        if path.resolve() in self._open_files:
            raise InputError(f"{path} includes itself")
        if len(self._open_files) > DEEPEST:
            raise InputError(f"includes are nested more than {DEEPEST} deep")
        self._open_files.append(path.resolve())
        self.parse(read_text(path), str(path), path.parent)
        self._open_files.pop()

    def parse(self, text: str, origin: str, folder: Path) -> None:
        def location(line: int | None) -> str:
            return f"{origin} line {line}" if self._open_files and line else origin

        parser = None
        try:
            parser = config_parser.ConfigParser(text + "\n", self)
            statements = list(parser)
        except (SyntaxError, ValueError, TypeError, RecursionError, tokenize.TokenError) as error:
            cause = getattr(error, "msg", None) or first_line(error)
            if cause.startswith(("malformed node", "invalid decimal", "Expected newline")):
                cause = "the value is not one number, quoted text, True, False, None, list or dict"
            line = parser.current_token.start[0] if parser else 1
            if isinstance(error, IndentationError):
                line = error.lineno or line
            written = "".join(text.split("\n")[line - 1 : line]).strip()
            raise InputError(
                f"{location(line)}: {cause.splitlines()[0].rstrip('.')}, in {written[:80]!r}. "
                'Write Class.setting = value, with text in quotes: Data.source = "train.jsonl"'
            ) from None
        for statement in statements:
            with as_input_error(f"{location(statement.location.line_num)}: "):
                self._apply(statement, folder)

    def finish(self, overrides: Sequence[str]) -> Config:
        lines = [overrides] if isinstance(overrides, str) else list(overrides)
        if isinstance(overrides, Mapping) or not all(isinstance(line, str) for line in lines):
            raise InputError(f'overrides must be lines like "Run.steps = 9", not {overrides!r:.80}')
        earlier, self._bindings = self._bindings, {}
        for override in lines:
            self.parse(plain_newlines(override), f"--gin_param {override[:200]!r}", Path())
        # To gin, "steps = 10" defines a macro. Unused, it is a setting that lacks its class.
        for unused in sorted(self._macros.keys() - self._used_macros):
            with as_input_error(f"nothing uses the macro %{unused}, and "):
                check_setting(unused)
        return Config.from_bindings(self._resolve(overridden(earlier, self._bindings)))

    def _resolve(self, value: Any, within: tuple[str, ...] = ()) -> Any:
        if len(within) > DEEPEST:
            raise InputError(f"a value's macros or brackets are nested more than {DEEPEST} deep")
        if isinstance(value, _Macro):
            if value.name not in self._macros or value.name in within:
                raise InputError(f"the macro %{value.name} has no value: add {value.name} = ...")
            return self._resolve(self._macros[value.name], (*within, value.name))
        if isinstance(value, dict):
            return {key: self._resolve(item, (*within, "")) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(self._resolve(item, (*within, "")) for item in value)
        return value

    def _apply(self, statement: Any, folder: Path) -> None:
        if isinstance(statement, config_parser.IncludeStatement):
            self.read_file(_find(statement.filename, folder))
        elif isinstance(statement, config_parser.ImportStatement) or statement.scope:
            raise InputError("imports and scopes are not used here: write Class.setting = value")
        elif isinstance(statement, config_parser.BindingStatement):
            if statement.arg_name:
                check_setting(name := f"{statement.selector}.{statement.arg_name}")
                self._bindings[name] = statement.value
            else:
                self._macros[statement.selector] = statement.value
