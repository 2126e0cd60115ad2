"""The host's handle on the pages: which group's prompt is in which row.

A step may open many more groups than the pages hold. The prompts that have been idle for longest
make way, and one that is needed again after that is computed again.
"""

from collections.abc import Iterable, Sequence

import jax
import numpy as np

from adaroll_jax.model.memory import Memory
from adaroll_jax.sampling.engine import Request
from adaroll_jax.sampling.slots.programs import Programs

SPARE_PAGES = 2


class PromptCache:
    """Holds `request.room` prompts or a few more."""

    def __init__(self, programs: Programs, request: Request) -> None:
        self._programs, self._request, self._tally = programs, request, request.tally
        self.prompts, self._shared = request.prompts, None
        if self.prompts.shared:
            shared = np.array(self.prompts.ids[0][: self.prompts.shared], np.int32)
            self._shared = programs.prefill_shared(request.params, shared)[0]
        self.pages: Memory | None = None
        self.rows: dict[int, int] = {}  # group → its row in `pages`
        self._computed: set[int] = set()
        self._last_used = np.zeros((0, 0), int)  # [rows of a page, pages]

    def ids(self, group: int) -> Sequence[int]:
        return self.prompts.ids[self._tally.questions[group]]

    def keep(self, groups: Iterable[int]) -> None:
        """Makes their prompts the last to be dropped."""
        self._last_used.flat[[self.rows[group] for group in groups]] = self._last_used.max() + 1

    def load(self, needed: Iterable[int] = ()) -> None:
        """Computes `needed`, and as many of the groups with planned rollouts as there is room for.

        A pass costs the same however few of its rows are used, so the next groups fill the last.
        """
        programs, room = self._programs, self._request.room
        new = [group for group in range(len(self._tally)) if group not in self._computed]
        wanted = list(dict.fromkeys([*needed, *(x for x in new if self._tally.planned[x])]))[:room]
        if not wanted:
            return
        if not self._last_used.size:
            longest = max(len(self.ids(group)) for group in [*wanted, *new[:room]])
            longest = self.prompts.longest if programs.is_coarse else longest
            size = programs.prefill_rows(room, self.prompts.prefix_width(longest))
            # Prompts that are computed ahead must not push out those that are asked again.
            ahead = len(self._tally) > room and not self._tally.planned.all()
            self._last_used = np.zeros((size, -(-room // size) + SPARE_PAGES * ahead), int)
        size, count = self._last_used.shape
        groups = list(dict.fromkeys(wanted + new))[: len(wanted) + -len(wanted) % size]
        prompts = self.prompts.padded(self._tally.questions[groups], len(groups))
        width = prompts.prefix.shape[1] if programs.is_coarse else prompts.width()
        width = programs.positions(self.prompts.shared + width)
        if self.pages is None:
            self.pages = programs.no_pages(count * size, width)
        elif self.pages.width < width:
            self.pages = programs.widen_pages(self.pages, width)

        order = np.argsort(-prompts.prefix_length, kind="stable")  # like lengths go together
        for start in range(0, len(order), size):
            indices, page = order[start : start + size], self._last_used.argmin(axis=1)
            taken = prompts.take(indices, size, programs.is_coarse)
            computed, _ = programs.prefill(self._request.params, taken, self._shared)
            self.pages = programs.write_page(self.pages, computed, page.astype(np.int32))
            self.rows = {
                group: row for group, row in self.rows.items() if row % count != page[row // count]
            }
            written = {groups[at]: row * count + int(page[row]) for row, at in enumerate(indices)}
            self.rows |= written
            self.keep(written)
        self._computed.update(groups)
        jax.block_until_ready(self.pages)
