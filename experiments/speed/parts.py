"""The benchmark's parts. Each yields rows of (figure, what was measured)."""

import argparse
import functools
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import tokenizers

from adaroll_jax import Model, Sampling
from adaroll_jax.base.paths import existing_file
from adaroll_jax.cli.main import cache_in
from adaroll_jax.devices.random_steps import GROUP_SIZE, random_steps, uneven_lengths
from adaroll_jax.devices.rates import matmul_rate
from adaroll_jax.model.architecture import SMOLLM2_135M, TINY_ARCHITECTURE
from adaroll_jax.model.folder import ModelFolder
from experiments.speed.job import PHASES, Job
from experiments.speed.race import Entrant, Step, race, spread

Rows = Iterator[tuple[str, str]]
SLOTS = 32
# On two cores TRL is as fast with 2 as with 4 and smaller, and slower with 8 or a static cache.
MICRO_BATCH = {"adaroll": 4, "trl": 2, "tunix": GROUP_SIZE}


def _of(steps: list[Step], name: str, unit: float = 1) -> list[float]:
    return [step[name] / unit for step in steps]


def _peak(steps: list[Step]) -> str:
    return f"{steps[-1]['peak'] / 1e9:.2f} GB"


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._given = arguments
        self._dtype = "bfloat16" if arguments.accelerator else "float32"
        self._cap = None if arguments.accelerator else arguments.memory_cap * 1e9

    def trl(self) -> Rows:
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, cache_in(cache)):
            ours = yield from self._against("trl", "TRL", sys.executable)
            (again,) = race([self._entrant("adaroll", 4, len(ours))], self._cap)
        for start, steps in (("first", ours), ("second", again)):
            yield f"our compiling at a {start} start", f"{sum(_of(steps, 'compile')):.1f} s"
        for phase in PHASES:
            yield f"our {phase}, s", spread(_of(ours[1:], phase), 3 if ours[1][phase] < 0.5 else 1)
        yield "our occupancy", spread(_of(ours[1:], "occupancy"), 2)
        rate = matmul_rate(self._dtype)
        # Three quarters of a step's arithmetic are the update's.
        shares = [75 * step["operations"] / step["update"] / rate for step in ours[1:]]
        yield (
            f"the update's share of the matmul rate of {rate / 1e9:.0f} GFLOP/s, %",
            spread(shares, 0),
        )

    def tunix(self) -> Rows:
        yield from self._against("tunix", "Tunix", self._given.tunix_python)

    def slots(self) -> Rows:
        """Finds the number that `allocation` should give to uniform and to the curriculum."""
        for slots in (32, 64, 128):
            _, *steps = random_steps(
                SMOLLM2_135M,
                Model(dtype=self._dtype),
                Sampling(slots=slots, max_new_tokens=64),
                np.array([64]),
                questions=16,
                micro_batch=None,
                seeds=[0] * (self._given.long_rounds + 1),
            )
            costs = [1000 * x["decode"] / x["tokens"] for x in steps]
            yield f"decoding in {slots} slots, ms a token", spread(costs, 2)

    def allocation(self) -> Rows:
        names, best = ("uniform", "adaroll", "curriculum"), self._given.best_slots
        # Each has 128 questions to ask, so that the curriculum can give each a single rollout.
        arms = [self._entrant("adaroll", 16, 8, name, best) for name in names]
        taken = race(arms, self._cap, self._given.long_rounds)
        costs = [[1000 * x["seconds"] / x["tokens"] for x in steps] for steps in taken]
        for name, steps, cost in zip(names, taken, costs, strict=True):
            yield f"16 × 8, {name}: questions a step", spread(_of(steps, "questions"), 0)
            yield f"16 × 8, {name}: ms a token", spread(cost, 2)
            yield f"16 × 8, {name}: over uniform's", spread(np.divide(cost, costs[0]).tolist(), 2)

    def scaling(self) -> Rows:
        rounds = self._given.long_rounds
        arms = [self._entrant("adaroll", 4, rounds + 1), self._entrant("adaroll", 40, rounds)]
        small, large = race(arms, self._cap)
        for rollouts, steps in ((32, small), (320, large)):
            yield (
                f"{rollouts} rollouts, s and memory",
                f"{spread(_of(steps, 'seconds'))}, {_peak(steps)}",
            )
        ratios = _of(large, "seconds", float(np.mean(_of(small, "seconds"))))
        yield "time of 320 rollouts over that of 32", spread(ratios)

    def occupancy(self) -> Rows:
        """It follows from the lengths alone, so a small model will do."""
        tokenizer = tokenizers.Tokenizer.from_file(str(self._folder / "tokenizer.json"))
        real = [len(x) for x in tokenizer.encode_batch([row["answer"] for row in self._rows])]
        for name, lengths in (("GSM8K's", real), ("log-normal", uneven_lengths(300, 1024))):
            shares = []
            for halvings in (Sampling().halvings, 0):
                steps = random_steps(
                    TINY_ARCHITECTURE,
                    Model(),
                    Sampling(slots=SLOTS, max_new_tokens=int(max(lengths)), halvings=halvings),
                    np.array(lengths),
                    questions=4 * SLOTS // GROUP_SIZE,
                    micro_batch=None,
                    seeds=list(range(5)),
                )
                shares.append(spread(_of(list(steps), "occupancy"), 2))
            yield (
                f"occupancy, 128 rollouts of {name} lengths",
                "{}; {} without halving".format(*shares),
            )

    def _against(self, worker: str, name: str, python: str) -> Any:
        """The standard step. Each trainer's first is a warm-up. Returns our steps."""
        steps = self._given.rounds + 1
        entrants = {
            "ours": self._entrant("adaroll", 4, steps),
            name: self._entrant(worker, 4, steps)._replace(python=python),
        }
        if self._given.earlier:
            checkout = Path(self._given.earlier).absolute()
            entrants["the earlier checkout"] = entrants["ours"]._replace(checkout=checkout)
        ours, *_ = everyone = race(list(entrants.values()), self._cap)
        for label, taken in zip(entrants, everyone, strict=True):
            times, tokens = spread(_of(taken[1:], "seconds")), sum(_of(taken[1:], "tokens"))
            figure = f"{label} (on {taken[0]['version']}): s a step, tokens, memory"
            yield figure, f"{times}, {tokens:.0f}, {_peak(taken)}"
            if taken is not ours:
                ratios = np.divide(_of(taken[1:], "seconds"), _of(ours[1:], "seconds")).tolist()
                yield f"**{label}'s time over ours**", spread(ratios, 2)
        return ours

    def _entrant(
        self, worker: str, questions: int, steps: int, strategy: str = "uniform", slots: int = SLOTS
    ) -> Entrant:
        # Rewards are arranged by answer, so no two questions may share one.
        by_answer = {x["answer"].split("####")[-1].strip(): x["question"] for x in self._rows}
        rows = [{"question": text, "answer": answer} for answer, text in by_answer.items()]
        ours = {"Allocation.strategy": strategy, "Sampling.slots": slots}
        job = Job(
            str(self._folder),
            rows[: questions * steps],
            questions,
            GROUP_SIZE,
            new_tokens=64,
            micro_batch=MICRO_BATCH[worker],
            dtype=self._dtype,
            options=ours if worker == "adaroll" else {},
        )
        return Entrant(worker, job)

    @functools.cached_property
    def _folder(self) -> Path:
        return ModelFolder.find(self._given.model).path.absolute()

    @functools.cached_property
    def _rows(self) -> list[dict[str, str]]:
        lines = existing_file(self._given.gsm8k).read_bytes().splitlines()
        return [json.loads(line) for line in lines if line.strip()]
