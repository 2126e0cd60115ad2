"""Sharing between runs, for a caller that asks for it. Otherwise one run leaves nothing behind."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")


class Reuse:
    """Keeps what is slow to make, such as compiled programs, for as long as it is itself kept."""

    def __init__(self) -> None:
        self._call_once: Callable[..., Any] = functools.cache(operator.call)
        self._latest: dict[str, tuple[Hashable, Any]] = {}

    def made(self, make: Callable[..., T], *arguments: Hashable, **options: Hashable) -> T:
        """The result of that call, which is made once."""
        return self._call_once(make, *arguments, **options)

    def latest(self, kind: str, key: Hashable, make: Callable[[], T]) -> T:
        """For large things: only the last one of each kind is kept."""
        if kind not in self._latest or self._latest[kind][0] != key:
            self._latest[kind] = key, make()
        return self._latest[kind][1]
