"""`mixed` and the curriculum on real models' pass rates, which stay fixed.

python -m experiments.solver.pass_rates FILE.csv... [--epochs FILE.csv]

Each file has `successes` and `attempts` for each question.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from adaroll_jax import Allocation
from adaroll_jax.data.files.pass_counts import read_pass_counts
from adaroll_solver import Beta, Curriculum, Outcomes, TrainingSet, fit_prior, solve_policy
from adaroll_solver.allocation.driver import AllocatorStep
from adaroll_solver.bamdp.forecast import forecast, uniform_shares
from experiments.tables import print_table

B, N, SEEDS = 128, 1024, range(3)
WRONG_PRIORS = [Beta(0.5, 0.5), Beta(0.59, 31)]  # the default, and a model that solves 2%
QUESTIONS, EPOCHS = 2560, 4
FOLLOWING: list[dict[str, Any]] = [
    {"strategy": "uniform"},
    {"strategy": "adaroll"},
    {"refit_every": 5},
    {"refit_every": 5, "history_discount": 0.5},
]


def mixed(file: str) -> list[str]:
    """Shares of groups with a gradient."""
    successes, attempts = read_pass_counts(file)
    rates, fitted = successes / attempts, fit_prior(successes, attempts)
    right, *wrong = (
        forecast(solve_policy(B, N, prior=prior), rates, waves=4, batches=8000, seed=0)
        for prior in (fitted, *WRONG_PRIORS)
    )
    shares = [uniform_shares(rates, B, N)[0], right["mixed"], right["mixed_in_waves"]]
    cells = [f"{share:.3f}" for share in (*shares, *(x["mixed"] for x in wrong))]
    return [str(fitted), *cells, f"{right['matching_budget']:,}"]


def curriculum(file: str) -> list[str]:
    """In the third epoch, where an epoch is 8 rollouts for each question."""
    rates = np.divide(*read_pass_counts(file))
    steps = round(8 * len(rates) / N)

    def figures(seed: int) -> tuple[float, float, float]:
        step, rng = Curriculum(len(rates), N, seed, focus=3).step, np.random.default_rng(seed)
        batches = [step(lambda x: rng.random(len(x)) < rates[x]) for _ in range(3 * steps)][-steps:]
        asked = rates[np.concatenate([batch.questions for batch in batches])]
        baselines = np.concatenate([batch.rewards - batch.advantages for batch in batches])
        gain = (asked * (1 - asked)).mean() / (rates * (1 - rates)).mean()
        estimates = np.array([batch.metrics["accuracy"] for batch in batches])
        return gain, ((baselines - asked) ** 2).mean(), np.abs(estimates - rates.mean()).mean()

    return over_seeds(figures)


def by_epoch(file: str, changes: dict[str, Any]) -> list[str]:
    """The share of groups with a gradient, under the trainer's allocator and a far-off prior."""
    all_rates = np.divide(*read_pass_counts(file))
    settings = Allocation(
        strategy="adaroll", batch_size=B, group_size=N // B, prior=WRONG_PRIORS[-1], **changes
    )

    def figures(seed: int) -> np.ndarray:
        rng, allocator = np.random.default_rng(seed), settings.allocator()
        rates, questions = rng.choice(all_rates, QUESTIONS), TrainingSet(QUESTIONS, seed)
        state, shares = allocator.init(questions), []
        for number in range(1, EPOCHS * QUESTIONS // B + 1):
            step = AllocatorStep(allocator, state, questions, number)
            tally = step.tally
            while len(wave := step.choose(tally, allocator.max_in_flight)):
                for group in wave:
                    tally.start(group)
                    tally.finish(group, float(rng.random() < rates[tally.questions[group]]))
            state, _ = step.finish(Outcomes(*np.zeros((4, 0))))  # these allocators read the tally
            shares.append(((tally.successes > 0) & (tally.failures > 0)).mean())
        return np.reshape(shares, (EPOCHS, -1)).mean(axis=1)

    return over_seeds(figures)


def over_seeds(figures: Callable[[int], Any]) -> list[str]:
    return [f"{x.mean():.3f} ± {x.std(ddof=1):.3f}" for x in np.array([*map(figures, SEEDS)]).T]


def main() -> None:
    parser = argparse.ArgumentParser(description="Simulates allocators on logged pass rates.")
    parser.add_argument("files", nargs="*")
    parser.add_argument("--epochs", metavar="FILE", help="also follow this model over epochs")
    given = parser.parse_args()
    shares = ["Uniform", "`mixed`", "In 4 waves", *map(str, WRONG_PRIORS)]
    errors = ["Baseline's squared error", "Mean error of `accuracy`"]
    for cells, heading in (
        (mixed, ["Fitted prior", *shares, "Uniform needs"]),
        (curriculum, ["Variance over uniform's", *errors]),
    ):
        print_table(["Model", *heading], ([Path(x).stem, *cells(x)] for x in given.files))
    if given.epochs:
        rows = ([str(changes), *by_epoch(given.epochs, changes)] for changes in FOLLOWING)
        print_table(["Allocation", *(f"Epoch {n + 1}" for n in range(EPOCHS))], rows)


if __name__ == "__main__":
    main()
