"""The host's handle on the pages: which prompt is in which row.

A batch may have many more prompts than the pages hold. Those that have been idle for longest make
way, and one that is needed again after that is computed again.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from adaroll_jax.model.kv_cache import KVCache
from adaroll_jax.model.network import Params
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.slots.programs import Programs

SPARE_PAGES = 2
Prompt = tuple[int, ...]


class PromptCache:
    """Holds `capacity` prompts, or a few more."""

    def __init__(self, programs: Programs, shape: PromptShape, capacity: int) -> None:
        self._programs, self._shape, self._capacity = programs, shape, capacity
        self.clear()

    def clear(self) -> None:
        self._params: Params = {}
        self._shared: KVCache | None = None
        self.pages: KVCache | None = None
        self.rows: dict[Prompt, int] = {}  # in `pages`
        self._expected: dict[Prompt, bool] = {}  # not yet computed, and whether each is certain
        self._last_used = np.zeros((0, 0), int)  # [rows of a page, pages]

    def load(self, params: Params) -> None:
        self._params = params
        if self._shape.shared:
            shared = np.array(self._shape.shared, np.int32)
            self._shared = self._programs.prefill_shared(params, shared)[0]

    def expect(self, prompts: Sequence[Sequence[int]], are_certain: Sequence[bool]) -> None:
        for prompt, is_certain in zip(map(tuple, prompts), are_certain, strict=True):
            if prompt not in self.rows:
                self._expected[prompt] = is_certain or self._expected.get(prompt, False)

    def keep(self, prompts: Iterable[Prompt]) -> None:
        """Makes them the last to be dropped."""
        self._last_used.flat[[self.rows[prompt] for prompt in prompts]] = self._last_used.max() + 1

    def prefill(self, needed: Iterable[Prompt]) -> None:
        """Computes `needed`, and as many of the certain prompts as there is room for.

        A pass costs the same however few of its rows are used, so expected prompts fill the last.
        """
        programs, shape, expected = self._programs, self._shape, list(self._expected)
        certain = filter(self._expected.get, expected)
        wanted = list(dict.fromkeys([*needed, *certain]))[: self._capacity]
        if not self._last_used.size:
            longest = max(map(len, [*wanted, *expected[: self._capacity]]))
            width = shape.prefix_width(shape.longest if programs.is_coarse else longest)
            size = programs.prefill_rows(self._capacity, width)
            # Prompts that are computed ahead must not push out those that are asked again.
            ahead = len(expected) > self._capacity and not all(self._expected.values())
            self._last_used = np.zeros(
                (size, -(-self._capacity // size) + SPARE_PAGES * ahead), int
            )
        size, count = self._last_used.shape
        chosen = list(dict.fromkeys(wanted + expected))[: len(wanted) + -len(wanted) % size]
        shape = shape.holding(chosen)
        prompts, shared = shape.padded(chosen, len(chosen)), self._shared if shape.shared else None
        width = prompts.prefix.shape[1] if programs.is_coarse else prompts.width()
        width = programs.positions(len(shape.shared) + width)
        if self.pages is None:
            self.pages = programs.no_pages(count * size, width)
        elif self.pages.width < width:
            self.pages = programs.widen_pages(self.pages, width)

        order = np.argsort(-prompts.prefix_length, kind="stable")  # like lengths go together
        for start in range(0, len(order), size):
            indices, page = order[start : start + size], self._last_used.argmin(axis=1)
            taken = prompts.take(indices, size, programs.is_coarse)
            computed, _ = programs.prefill(self._params, taken, shared)
            self.pages = programs.write_page(self.pages, computed, page.astype(np.int32))
            self.rows = {
                x: row for x, row in self.rows.items() if row % count != page[row // count]
            }
            written = {chosen[at]: row * count + int(page[row]) for row, at in enumerate(indices)}
            self.rows |= written
            self.keep(written)
        for prompt in chosen:
            self._expected.pop(prompt, None)
        jax.block_until_ready(self.pages)
