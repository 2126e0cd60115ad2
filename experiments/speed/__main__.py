"""Races trainers, or settings of ours, on GSM8K's prompts.

python -m experiments.speed --gsm8k train.jsonl
"""

import argparse
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.machine import CACHED_FROM_SECONDS
from adaroll_jax.base.paths import existing_file
from experiments.speed.job import PHASES, Job
from experiments.speed.race import Figures, WorkerFailedError, race
from experiments.tables import print_table, spread

LONG = {"new_tokens": 4096, "micro_batch": 1}  # on the model of long_model.py
# As in the preset smollm2-gsm8k-distil.
DISTIL = {"questions": 32, "group_size": 1, "new_tokens": 128, "strategy": "auto"}
DISTIL |= {"micro_batch": 2}
# How each entrant's Job differs from the standard one. The others are timed against the first.
RACES: dict[str, dict[str, dict[str, Any]]] = {
    # On two cores TRL is as fast with 2 as with 4 and smaller, and slower with 8 or a static cache.
    "trl": {"ours": {}, "TRL": {"worker": "trl", "micro_batch": 2}},
    "again": {"ours, with the programs that an earlier race compiled": {}},
    "allocation": {  # with 128 questions in all, so that the curriculum can ask each one once
        name: {"questions": 16, "steps": 8, "strategy": name, "slots": 64}
        for name in ("uniform", "adaroll", "curriculum")
    },
    # The others pad each micro-batch to the step's longest reply, so theirs is a single row.
    "long": {
        "ours": LONG | {"micro_batch": None},
        "ours, at ten times the limit": LONG | {"micro_batch": None, "new_tokens": 40_960},
        "TRL": LONG | {"worker": "trl"},
    },
    "teacher": {"ours": DISTIL, "TRL": DISTIL | {"worker": "trl"}},
    "scaling": {"32 rollouts": {}, "320 rollouts": {"questions": 40}},
}


def results(label: str, taken: list[Figures], first: list[Figures]) -> Iterator[list[str]]:
    """Each entrant's first step is a warm-up."""
    steps, pairs = taken[1:], list(zip(taken[1:], first[1:], strict=True))
    found = {
        "version": taken[0]["version"],
        "s a step": spread(x["seconds"] for x in steps),
        "over the first entrant's": spread(x["seconds"] / y["seconds"] for x, y in pairs),
        "the same, for each token": spread(
            x["seconds"] / x["tokens"] / (y["seconds"] / y["tokens"]) for x, y in pairs
        ),
        "tokens": f"{sum(x['tokens'] for x in steps):,}",
        "memory, GB": f"{taken[-1]['peak'] / 1e9:.2f}",
    }
    if "compile" in taken[0]:  # only ours reports these
        found["programs compiled"] = f"{taken[-1].get('programs', 'not counted')}"
        found["compiling in all, s"] = f"{sum(x['compile'] for x in taken):.1f}"
        found |= {f"{name}, s": spread(x[name] for x in steps) for name in PHASES}
        found |= {name: spread(x[name] for x in steps) for name in ("occupancy", "questions")}
    return ([label, figure, measured] for figure, measured in found.items())


def run(name: str, given: argparse.Namespace, folder: Path) -> Iterator[list[str]]:
    from adaroll_jax.model.folder import ModelFolder

    lines = filter(bytes.strip, existing_file(given.gsm8k).read_bytes().splitlines())
    # Rewards are arranged by answer, so no two questions may share one.
    asked = {x["answer"].split("####")[-1].strip(): x["question"] for x in map(json.loads, lines)}
    if name == "long":
        from experiments.speed import long_model

        long_model.write(folder, asked.values())
    standard: dict[str, Any] = {
        "model": str(folder if name == "long" else ModelFolder.find(given.model).path.absolute()),
        "pool": [{"question": text, "answer": answer} for answer, text in asked.items()],
        "steps": given.rounds + 1,
        "dtype": "bfloat16" if given.accelerator else "float32",
    }
    if name == "teacher":
        standard["teacher"] = str(ModelFolder.find(given.teacher).path.absolute())
        for row in standard["pool"]:
            row["question"] += "\nAnswer briefly."
    entrants = dict(RACES[name])
    if given.earlier and name in ("trl", "long"):
        entrants["earlier"] = entrants["ours"] | {"checkout": given.earlier}
        if name == "long":
            entrants["earlier, a row at a time"] = LONG | {"checkout": given.earlier}
    entrants = {label: x for label, x in entrants.items() if label not in given.without}
    jobs = [Job(**standard | changes) for changes in entrants.values()]
    cap = None if given.accelerator else given.memory_cap * 1e9
    taken = race(jobs, given.rounds + 1, cap)
    for label, steps in zip(entrants, taken, strict=True):
        yield from results(label, steps, taken[0])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.speed", description="Times steps.")
    add = parser.add_argument
    add("races", nargs="*", metavar="RACE", help=f"of {', '.join(RACES)}; all if none")
    add("--gsm8k", metavar="FILE", required=True, help="GSM8K's train.jsonl")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="for the race of teachers")
    add("--rounds", type=int, choices=range(1, 8), default=3, help="timed steps of each entrant")
    add("--memory-cap", type=float, default=17, metavar="GB", help="of each worker, on a CPU")
    add("--earlier", metavar="FOLDER", help="a checkout of another commit, for trl and long")
    add("--without", action="append", default=[], metavar="ENTRANT", help="leave it out")
    add("--accelerator", action="store_true", help="use a GPU or a TPU, in bfloat16")
    arguments = parser.parse_args()
    names = arguments.races or list(RACES)
    if unknown := set(names) - RACES.keys():
        parser.error(f"there is no race {min(unknown)!r}: choose from {', '.join(RACES)}")

    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # trainers share the device
    if not arguments.accelerator:
        os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", CUDA_VISIBLE_DEVICES="")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["JAX_COMPILATION_CACHE_DIR"] = cache
        os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = str(CACHED_FROM_SECONDS)
        try:
            for name in names:
                print_table([name, "Figure", "Measured"], run(name, arguments, Path(cache, name)))
        except (InputError, WorkerFailedError) as error:
            parser.exit(2, f"{name}: {error}\n")


if __name__ == "__main__":
    main()
