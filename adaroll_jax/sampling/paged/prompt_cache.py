"""The prompts that have pages. Each is computed once, and so is a start that they all share."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice

from adaroll_jax.sampling.paged.pool import Cached, Pool
from adaroll_jax.sampling.paged.prefill import Piece, Shape
from adaroll_jax.sampling.prompts import round_up

Prompt = tuple[int, ...]


class PromptCache:
    """A prompt's last token is left out, to be each reply's first input.

    `prefill(pieces, most_rows)` fills their caches.
    """

    def __init__(self, pool: Pool, prefill: Callable[[list[Piece], int], None]) -> None:
        self._pool, self._sizes, self._prefill = pool, pool.sizes, prefill
        self._used: dict[Prompt, Cached] = {}  # the latest comes last
        self._ahead: dict[Prompt, Cached] = {}  # no job has had these yet
        self._expected: dict[Prompt, None] = {}  # in order, and not yet computed
        self._most_rows, self._counts = 0, [0] * self._sizes.replicas
        self._starts: list[Cached] = []  # of the shared tokens, on each replica

    def __contains__(self, prompt: Prompt) -> bool:
        return prompt in self._used or prompt in self._ahead

    def expect(self, prompts: Sequence[Sequence[int]]) -> None:
        self._expected |= dict.fromkeys(x for x in map(tuple, prompts) if x not in self)
        self._most_rows = self._most_rows or round_up(len(self._expected))

    def begin(self) -> None:
        """Computes the shared start, whose pages then stay taken."""
        if (shared := self._sizes.prompt.shared) and not self._starts:
            self._starts = list(map(self._pool.new, range(self._sizes.replicas)))
            for start in self._starts:
                self._pool.grow(start, len(shared))
            self._prefill([Piece(start, shared) for start in self._starts], 1)

    def use(self, prompt: Prompt) -> Cached:
        self._used[prompt] = self._taken(prompt)
        return self._used[prompt]

    def compute(self, prompt: Prompt, replica: int, others: Iterable[Prompt], spare: int) -> None:
        """`replica` has room for `prompt`. The `others` come too, if that leaves `spare` pages.

        A pass costs the same however few of its rows are used, so expected prompts fill the last.
        """
        sizes, pool = self._sizes, self._pool
        self.trim()
        if self._counts[replica] == sizes.prompt_rows:
            self.drop_one(replica)
        pieces, new = [self._added(prompt, replica)], [0] * sizes.replicas
        new[replica] = 1
        wanted = dict.fromkeys([prompt, *(x for x in others if x not in self)])
        most_rows, longest = self._most_rows or round_up(len(wanted)), max(map(len, wanted))
        shared = len(sizes.prompt.shared)
        rows = Shape.holding(sizes, longest - 1 - shared, shared, most_rows).rows * sizes.replicas
        filling = islice((x for x in self._expected if x not in wanted), -len(wanted) % rows)
        for other in [*wanted, *filling][1:]:
            home = new.index(min(new))
            is_full = self._counts[home] == sizes.prompt_rows
            if is_full or pool.free(home) < spare + sizes.pages(len(other) - 1):
                break
            pieces.append(self._added(other, home))
            new[home] += 1
        self._prefill(pieces, most_rows)

    def trim(self) -> None:
        while len(self._used) > self._sizes.prompts:
            self._drop(next(iter(self._used)))

    def drop_one(self, replica: int, but: object = None) -> bool:
        """The one that is least likely to be needed soon. False if there is none."""
        for prompt, cached in (*self._used.items(), *reversed(self._ahead.items())):
            if cached.replica == replica and prompt != but:
                self._drop(prompt)
                return True
        return False

    def _taken(self, prompt: Prompt) -> Cached:
        return (self._used if prompt in self._used else self._ahead).pop(prompt)

    def _drop(self, prompt: Prompt) -> None:
        cached = self._taken(prompt)
        self._counts[cached.replica] -= 1
        self._pool.release(cached)

    def _added(self, prompt: Prompt, replica: int) -> Piece:
        pool, shared = self._pool, self._sizes.prompt.shared
        has_start = self._starts and prompt[:-1][: len(shared)] == shared
        cached = pool.fork(self._starts[replica], replica) if has_start else pool.new(replica)
        pool.grow(cached, len(prompt) - 1)
        self._ahead[prompt] = cached
        self._expected.pop(prompt, None)
        self._counts[replica] += 1
        return Piece(cached, prompt[:-1])
