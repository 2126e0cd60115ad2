"""Times the solver, and prints the table of docs/measurements.md.

    python experiments/solver_speed.py

Each measurement is a fresh process, so set-up and compilation are counted and peak memory is its
own. The rows are interleaved. The Python recursion takes minutes and a few GB.
"""

import argparse
import functools
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

Figures = dict[str, float]
State = tuple[tuple[int, int], ...]


def memoised_python() -> Figures:
    """B = 4, N = 32 by the same recursion on the same sorted states, with no repeated action."""

    @functools.cache
    def value(state: State, left: int) -> float:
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


def large(batch_size: int, utility: str) -> Figures:
    import numpy as np

    from adaroll_jax import solve_policy

    start = time.perf_counter()
    policy = solve_policy(batch_size, 16 * batch_size, utility=utility)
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
        f"`{utility}`, B = {size:,}, N = {16 * size:,}": functools.partial(large, size, utility)
        for utility in ("mixed", "sum_advantage", "min_variance")
        for size in (4096, 40960)
    },
}


def spread(values: list[float]) -> str:
    if not values:
        return ""
    return f"{statistics.median(values):.3g} ({min(values):.3g} to {max(values):.3g})"


def main() -> None:
    parser = argparse.ArgumentParser(description="Times the solver.")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--row", choices=ROWS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.row:
        figures = ROWS[arguments.row]()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(
            json.dumps(figures | {"gb": peak / (1e9 if sys.platform == "darwin" else 1e9 / 1024)})
        )
        return

    runs: dict[str, list[Figures]] = {row: [] for row in ROWS}
    for _ in range(arguments.repeats):
        for row, results in runs.items():
            command = [sys.executable, __file__, "--row", row]
            results.append(json.loads(subprocess.check_output(command)))

    print("| Problem | Solving, s | Allocating in 8 waves, s | Peak memory, GB |")
    print("| --- | --- | --- | --- |")
    for row, results in runs.items():
        solve, allocate = (spread([x[k] for x in results if k in x]) for k in ("solve", "allocate"))
        memory = max(x["gb"] for x in results)
        print(f"| {row} | {solve} | {allocate} | {memory:.2f} |")
    pairs = list(zip(runs[BASELINE], runs[EXACT], strict=True))
    assert all(abs(slow["value"] - fast["value"]) < 1e-9 for slow, fast in pairs)
    ratios = [slow["solve"] / fast["solve"] for slow, fast in pairs]
    print(f"\nThe exact solver is {spread(ratios)} times as fast as memoised Python.")


if __name__ == "__main__":
    main()
