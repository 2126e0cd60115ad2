"""Times the solver.

    python -m experiments.solver.speed

Each measurement is a fresh process, so set-up and compilation are counted and peak memory is its
own. The rows are interleaved. The Python recursion takes minutes and a few GB.
"""

import functools
import multiprocessing
import time
from collections.abc import Callable

from experiments.speed.job import peak_memory
from experiments.tables import print_table, spread

REPEATS = 3
Figures = dict[str, float]
Counts = tuple[tuple[int, int], ...]  # each question's successes and failures


def memoised_python() -> Figures:
    """B = 4, N = 32 by the same recursion on the same sorted states, with no repeated action."""

    @functools.cache
    def value(state: Counts, left: int) -> float:
        if not left:
            return sum(s > 0 and f > 0 for s, f in state)
        best, owed = 0.0, state[0] == (0, 0)
        for j, (s, f) in enumerate(state[:1] if owed else state):
            if j and state[j - 1] == (s, f):
                continue
            rest, p = state[:j] + state[j + 1 :], (0.5 + s) / (1 + s + f)
            win = value(tuple(sorted((*rest, (s + 1, f)))), left - 1)
            lose = value(tuple(sorted((*rest, (s, f + 1)))), left - 1)
            best = max(best, p * win + (1 - p) * lose)
        return best

    start = time.perf_counter()
    return {"value": value(((0, 0),) * 4, 32), "solve": time.perf_counter() - start}


def exact() -> Figures:
    from adaroll_jax import solve_policy

    start = time.perf_counter()
    policy = solve_policy(4, 32, min_group=1, max_group=32, block_size=4)
    return {"value": policy.value, "solve": time.perf_counter() - start}


def from_import() -> Figures:
    start = time.perf_counter()
    from adaroll_jax import solve_policy

    return {"value": solve_policy(128, 1024).value, "solve": time.perf_counter() - start}


def large(utility: str, batch_size: int, budget: int) -> Figures:
    import numpy as np

    from adaroll_jax import solve_policy

    start = time.perf_counter()
    policy = solve_policy(batch_size, budget, utility=utility)
    solve, allocate = time.perf_counter() - start, 0.0

    rng = np.random.default_rng(0)
    rates = rng.beta(0.5, 0.5, batch_size)
    successes, failures = np.zeros((2, batch_size), int)
    for _ in range(8):
        start = time.perf_counter()
        wave = policy.choose(successes, failures, count=policy.budget // 8)
        allocate += time.perf_counter() - start
        right = rng.random(len(wave)) < rates[wave]
        np.add.at(successes, wave[right], 1)
        np.add.at(failures, wave[~right], 1)
    assert (successes + failures).sum() == policy.budget
    return {"value": policy.value, "solve": solve, "allocate": allocate}


EXACT, BASELINE = "exact, B = 4, N = 32", "the same in memoised Python"
ROWS: dict[str, Callable[[], Figures]] = {
    EXACT: exact,
    BASELINE: memoised_python,
    "from `import` to `mixed` at B = 128, N = 1,024": from_import,
    **{
        f"`{utility}`, B = {b:,}, N = {n:,}": functools.partial(large, utility, b, n)
        for utility in ("mixed", "sum_advantage", "min_variance")
        for b, n in ((4096, 65_536), (40_960, 655_360), (128, 16_384))  # the last: most states
    },
}


def measure(row: str) -> Figures:
    return ROWS[row]() | {"gb": peak_memory() / 1e9}


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        found = pool.map(measure, [*ROWS] * REPEATS, chunksize=1)
    runs = {row: found[n :: len(ROWS)] for n, row in enumerate(ROWS)}
    columns = {"solve": "Solving, s", "allocate": "Allocating in 8 waves, s", "gb": "Memory, GB"}
    rows = (
        [row, *(spread((x[k] for x in xs), ".3g") if k in xs[0] else "" for k in columns)]
        for row, xs in runs.items()
    )
    print_table(["Problem", *columns.values()], rows)
    pairs = list(zip(runs[BASELINE], runs[EXACT], strict=True))
    assert all(abs(slow["value"] - fast["value"]) < 1e-9 for slow, fast in pairs)
    ratios = spread((slow["solve"] / fast["solve"] for slow, fast in pairs), ".3g")
    print(f"\nThe exact solver is {ratios} times as fast as memoised Python.")


if __name__ == "__main__":
    main()
