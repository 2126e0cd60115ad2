"""`mixed` on real models' pass rates: tables of docs/measurements.md.

    python experiments/real_pass_rates.py FILE.csv... [--epochs FILE.csv]

Each file has `successes` and `attempts` for each question. docs/measurements.md says where the
public ones are.
"""

import argparse
import os
from pathlib import Path
from typing import Any

os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"

import numpy as np

from adaroll_jax import Allocation, Beta, Outcomes, Tally, TrainingSet, fit_prior, solve_policy
from adaroll_jax.data.files.pass_counts import read_pass_counts
from adaroll_solver.bamdp.forecast import forecast, uniform_shares

B, G = 128, 8
WRONG_PRIORS = [Beta(0.5, 0.5), Beta(0.59, 31)]  # the default, and a model that solves 2%
FOLLOWING: dict[str, dict[str, Any]] = {
    "`strategy = 'uniform'`": {"strategy": "uniform"},
    "the wrong prior, fixed": {},
    "`refit_every = 5`": {"refit_every": 5},
    "`refit_every = 5`, `history_discount = 0.5`": {"refit_every": 5, "history_discount": 0.5},
}
QUESTIONS, EPOCHS, SEEDS = 2560, 4, range(3)


def model_row(file: str) -> str:
    successes, attempts = read_pass_counts(file)
    rates, fitted = successes / attempts, fit_prior(successes, attempts)
    right, *wrong = (
        forecast(solve_policy(B, B * G, prior=prior), rates, waves=4, batches=8000, seed=0)
        for prior in (fitted, *WRONG_PRIORS)
    )
    shares = [uniform_shares(rates, B, B * G)[0], right.mixed, right.mixed_in_waves]
    cells = [f"{share:.3f}" for share in (*shares, *(x.mixed for x in wrong))]
    return f"| {Path(file).stem} | {fitted} | {' | '.join(cells)} | {right.matching_budget:,} |"


def mixed_by_epoch(settings: Allocation, all_rates: np.ndarray, seed: int) -> np.ndarray:
    """Drives the trainer's own allocator, with a model that does not learn."""
    rng, allocator = np.random.default_rng(seed), settings.allocator()
    rates, known = rng.choice(all_rates, QUESTIONS), TrainingSet(QUESTIONS)
    state, shares = allocator.init(known), []
    order = np.concatenate([rng.permutation(QUESTIONS) for _ in range(EPOCHS)])
    for questions in order.reshape(-1, B):
        tally = Tally(QUESTIONS)
        tally.open(questions, G)
        while len(wave := allocator.choose(state, known, tally, allocator.max_in_flight)):
            for j, won in zip(wave, rng.random(len(wave)) < rates[questions[wave]], strict=True):
                tally.start(j)
                tally.finish(j, won)
        state, _ = allocator.update(
            state, known, tally, Outcomes(*np.zeros((4, 0)))
        )  # reads the tally
        shares.append(((tally.successes > 0) & (tally.failures > 0)).mean())
    return np.reshape(shares, (EPOCHS, -1)).mean(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulates mixed on logged pass rates.")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--epochs", metavar="FILE", help="also follow this model over epochs")
    arguments = parser.parse_args()

    wrong = " | ".join(map(str, WRONG_PRIORS))
    print(f"| Model | Fitted prior | Uniform | `mixed` | In 4 waves | {wrong} | Uniform needs |")
    print("| --- " * 8 + "|")
    for file in arguments.files:
        print(model_row(file), flush=True)
    if not arguments.epochs:
        return

    rates = np.divide(*read_pass_counts(arguments.epochs))
    print(f"\n| Allocation | {' | '.join(f'Epoch {n + 1}' for n in range(EPOCHS))} |")
    print("| --- " * (EPOCHS + 1) + "|")
    for label, changes in FOLLOWING.items():
        settings = Allocation(batch_size=B, group_size=G, prior=WRONG_PRIORS[-1], **changes)
        by_seed = np.array([mixed_by_epoch(settings, rates, seed) for seed in SEEDS])
        cells = (f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in by_seed.T)
        print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
