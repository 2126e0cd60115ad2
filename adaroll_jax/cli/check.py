"""Try this machine's devices, and print a report. Nothing is downloaded."""

import argparse
import json
import subprocess
import sys
import time

from adaroll_jax.base.errors import check_name, printable
from adaroll_jax.base.machine import prepare_jax
from adaroll_jax.cli import bench

# Each with its deadline in seconds, which only a hang should reach.
CHECKS = {
    "devices": 120,
    "kernels": 300,
    "offloading": 300,
    "learning": 900,
    "resuming": 600,
    "speed": 1200,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("names", nargs="*", metavar="CHECK", help=f"of {', '.join(CHECKS)} (all)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    for name in arguments.names:
        check_name("a check", name, CHECKS)
    results = {}
    for name in arguments.names or CHECKS:
        started = time.perf_counter()
        holds, found = _in_a_child(name)
        results[name] = {"holds": holds, "found": found, "seconds": time.perf_counter() - started}
        if not arguments.json:
            mark, lines = "ok" if holds else "FAILED", map(printable, found.splitlines())
            print(f"{mark:<7}{name} ({results[name]['seconds']:.0f} s)", flush=True)
            print("".join(f"       {line}\n" for line in lines), end="", flush=True)
    if arguments.json:
        print(json.dumps(results))
    if failed := [name for name, result in results.items() if not result["holds"]]:
        raise OSError(f"these checks failed: {', '.join(failed)}")


def _in_a_child(name: str) -> tuple[bool, str]:
    """So that a crash ends only that trial."""
    words = [sys.executable, "-m", __name__, name]
    try:
        done = subprocess.run(words, capture_output=True, errors="replace", timeout=CHECKS[name])
    except subprocess.TimeoutExpired:
        return False, f"it had not ended after {CHECKS[name]} seconds"
    if done.returncode:
        last_lines = done.stderr.splitlines()[-12:]
        return False, "\n".join([f"it ended with status {done.returncode}:", *last_lines])
    return tuple(json.loads(done.stdout.splitlines()[-1]))


def _verdict(name: str) -> tuple[bool, str]:
    from adaroll_jax.devices import benchmark, checks

    if name == "speed":
        return True, bench.as_text(benchmark.benchmark(None, None, "auto", **bench.usual_sizes()))
    return getattr(checks, name)()


if __name__ == "__main__":
    prepare_jax()
    print("\n" + json.dumps(_verdict(sys.argv[1])))
