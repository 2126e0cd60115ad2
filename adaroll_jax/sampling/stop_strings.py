"""Ending a completion at a piece of text, however that text is divided into tokens."""

import bisect
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from adaroll_jax.base.thinking import is_thinking

if TYPE_CHECKING:  # so that `adaroll bench` runs without the tokenizers' libraries
    from adaroll_jax.model.tokenizer import Tokenizer


class StopStrings:
    """The completion keeps the stop string, since a reward for format may look for it.

    One that lies wholly inside thinking stops nothing. `opened` says that the prompt began that.
    """

    def __init__(self, strings: Sequence[str], tokenizer: "Tokenizer") -> None:
        self._decode = tokenizer.decode_reply
        # A token that never shows in the text, such as padding, is stopped at by its id.
        ids = {x: tokenizer.backend.token_to_id(x) for x in strings}
        special = {x: i for x, i in ids.items() if i is not None and not self._decode([i])}
        self.stop_ids = tuple(dict.fromkeys([*tokenizer.stop_ids, *special.values()]))
        self._strings = [x for x in strings if x not in special]
        self._reach = max((len(x.encode()) for x in self._strings), default=0)

    def __bool__(self) -> bool:
        return bool(self._strings)

    def length(self, ids: Sequence[int], checked: int, opened: bool = False) -> int | None:
        """The fewest tokens that hold a stop string, given that the first `checked` hold none."""
        # A token that shows is a byte or more. One more keeps a decoder from trimming a space.
        start, shown = checked, 0
        while start and shown <= self._reach:
            start -= 1
            shown += bool(self._decode(ids[start : start + 1]))

        def holds_one(end: int) -> bool:
            return bool(self._ends(self._decode(ids[:end]), opened))

        newest = self._decode(ids[start:])  # which spares decoding the whole, nearly every time
        if not any(x in newest for x in self._strings) or not holds_one(len(ids)):
            return None
        return bisect.bisect_left(range(len(ids)), True, checked + 1, key=holds_one)

    def text(self, ids: Sequence[int], opened: bool = False) -> str:
        """A completion's text. The token that ends a stop string may hold more, which is cut."""
        text = self._decode(ids)
        return text[: min(self._ends(text, opened), default=len(text))]

    def _ends(self, text: str, opened: bool) -> list[int]:
        spans = (found.span() for x in self._strings for found in re.finditer(re.escape(x), text))
        return [x[1] for x in spans if not all(is_thinking(text[:at], opened) for at in x)]
