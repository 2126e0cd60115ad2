import json

import numpy as np
import pytest

from adaroll_jax import Beta, solve_policy
from tests.cli.commands import adaroll
from tests.solver.bamdp.brute_force import UTILITIES


def write_counts(path, successes, attempts):
    path.write_text("successes,attempts\n" + "".join(f"{s},{attempts}\n" for s in successes))
    return path


def simulate(file, batch_size, *words):
    words = ("--batch-size", batch_size, "--budget", 8 * batch_size, "--json", *words)
    return json.loads(adaroll("simulate", file, *words)[1])


def test_every_utility_beside_uniform(tmp_path):
    file = write_counts(tmp_path / "counts.csv", [0, 5, 25, 50], 50)
    report = simulate(file, 16, "--batches", 50)

    def uniform(size):
        return np.mean([1 - p**size - (1 - p) ** size for p in (0, 0.1, 0.5, 1)])

    assert report["uniform"]["mixed"] == pytest.approx(uniform(8))
    assert sorted(report["utilities"]) == sorted(UTILITIES)
    mixed = report["utilities"]["mixed"]
    size = mixed["matching_budget"] // 16
    assert uniform(8) < uniform(size) <= mixed["mixed"] <= uniform(size + 1)

    _, text, _ = adaroll("simulate", file, "--batch-size", 16, "--budget", 128, "--batches", 50)
    assert f"{mixed['mixed']:.3f}     {mixed['mixed'] - uniform(8):+.3f}" in text


def test_few_attempts_are_not_taken_for_the_pass_rate(tmp_path):
    rng = np.random.default_rng(0)
    file = write_counts(tmp_path / "counts.csv", rng.binomial(4, rng.beta(0.5, 1, 5000)), 4)
    truth = solve_policy(32, 256, prior=Beta(0.5, 1)).value / 32
    words = ("--utility", "mixed", "--batches", 500)
    default, observed = (simulate(file, 32, *words, *x) for x in ([], ["--rates", "observed"]))
    assert default["rates"] == "posterior"
    assert default["utilities"]["mixed"]["mixed"] == pytest.approx(truth, abs=0.025)
    assert observed["utilities"]["mixed"]["mixed"] < truth - 0.2


def test_qwens_pass_rates_on_math(pass_rates, tmp_path):
    whole = pass_rates / "Qwen2.5-1.5B-Instruct.csv"
    lines = whole.read_text().splitlines(keepends=True)
    (tmp_path / "train.csv").write_text("".join(x for x in lines if not x.startswith("test")))
    for file, uniform in ((whole, 0.590), (tmp_path / "train.csv", 0.595)):
        report = simulate(file, 128, "--utility", "mixed")
        assert report["uniform"]["mixed"] == pytest.approx(uniform, abs=5e-4)
        assert report["utilities"]["mixed"]["mixed"] >= 0.69


@pytest.mark.parametrize(
    ("name", "words", "cause"),
    [
        ("absent.csv", (), "there is no file"),
        ("counts.csv", ("--budget", 5), "raise the budget"),
        ("counts.csv", ("--batch-size", 0), "--batch-size must be 1 or more"),
        ("counts.csv", ("--waves", 0), "--waves must be 1 or more"),
        ("counts.csv", ("--components", 99), "components must be at most"),
    ],
)
def test_bad_input_exits_2(tmp_path, name, words, cause):
    write_counts(tmp_path / "counts.csv", [1, 2], 8)
    sizes = ("--batch-size", 16, "--budget", 128)
    status, output, errors = adaroll("simulate", tmp_path / name, *sizes, *words)
    assert (status, output) == (2, "")
    assert cause in errors
