"""`Curriculum` without a model: its gain on logged pass rates, and its time to choose.

python experiments/curriculum_alone.py Qwen*.csv
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import argparse
import time
from pathlib import Path

import numpy as np

from adaroll_jax.data.files.pass_counts import read_pass_counts
from adaroll_solver import Curriculum, CurriculumBatch

BUDGET, EPOCH, SEEDS = 1024, 8, range(3)  # an epoch is 8 rollouts for each question


def step(curriculum: Curriculum, rates: np.ndarray, rng: np.random.Generator) -> CurriculumBatch:
    return curriculum.step(lambda questions: rng.random(len(questions)) < rates[questions])


def third_epoch(rates: np.ndarray, seed: int) -> tuple[float, float, float]:
    """The gain in reward variance, and the mean errors of the baselines and of `accuracy`."""
    curriculum, rng = Curriculum(len(rates), BUDGET, seed, focus=3), np.random.default_rng(seed)
    steps = round(EPOCH * len(rates) / BUDGET)
    batches = [step(curriculum, rates, rng) for _ in range(3 * steps)][-steps:]
    asked = rates[np.concatenate([batch.questions for batch in batches])]
    baselines = np.concatenate([batch.rewards - batch.advantages for batch in batches])
    gain = (asked * (1 - asked)).mean() / (rates * (1 - rates)).mean()
    estimates = np.array([batch.metrics["accuracy"] for batch in batches])
    return gain, ((baselines - asked) ** 2).mean(), np.abs(estimates - rates.mean()).mean()


def seconds_a_step(questions: int, budget: int, steps: int) -> np.ndarray:
    """Choosing, sizing, the baselines, the new beliefs and the metrics, together."""
    rng, marks = np.random.default_rng(0), []
    rates, prompts = rng.beta(0.4, 0.7, questions), rng.integers(20, 200, questions)
    curriculum = Curriculum(questions, budget, prompt_tokens=prompts, rollout_tokens=300)
    for _ in range(steps + 1):
        marks.append(time.perf_counter())
        step(curriculum, rates, rng)
    return np.diff(marks)


def main() -> None:
    parser = argparse.ArgumentParser(description="Runs the curriculum on logged pass rates.")
    parser.add_argument("files", nargs="*")
    print(
        "| Model | Variance over uniform's | Baseline's squared error | Mean error of `accuracy` |"
    )
    for file in parser.parse_args().files:
        rates = np.divide(*read_pass_counts(file))
        found = np.array([third_epoch(rates, seed) for seed in SEEDS])
        cells = (f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in found.T)
        print(f"| {Path(file).stem} | {' | '.join(cells)} |")
    seconds = seconds_a_step(1_000_000, 8192, steps=200)
    low, middle, high = np.quantile(seconds, [0, 0.5, 1])
    print(f"A million questions, 8,192 rollouts: {middle:.3f} s a step ({low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()
