"""`adaroll eval` and `adaroll difficulty`."""

import collections
import csv
import json
import math

import numpy as np
import pytest
from scipy import stats

from adaroll_jax import fit_prior, load_config, train
from adaroll_jax.inference.accuracy import mean_with_interval, pass_at_k
from tests.cli.commands import adaroll
from tests.quick_runs import quick_config
from tests.scripted import scripted_gradient

FIRST_SUCCESS = [1, 1, 3, 8, 9, 99]
CALLS = collections.Counter()


def from_that_attempt_on(response, answer):
    """The answer "3.2" is first earned by the third rollout, and then by all that follow."""
    CALLS[answer] += 1
    return CALLS[answer] >= int(float(answer))


@pytest.fixture
def words(llama_folder, tmp_path):
    """One token a rollout, so that they are graded in the order in which they start."""
    CALLS.clear()
    rows = "".join(f"{n}+{n},{first}.{n}\n" for n, first in enumerate(FIRST_SUCCESS))
    (tmp_path / "rows.csv").write_text("question,answer\nempty,\n" + rows)
    reward = f"--gin_param=Data.reward = '{__name__}:from_that_attempt_on'"
    sizes = ("--samples", 10, "--max-new-tokens", 1, "--gin_param=Sampling.slots = 4")
    return llama_folder, "--data", tmp_path / "rows.csv", *sizes, reward


def test_eval_gives_unbiased_pass_at_k_with_an_interval(words):
    unread = "--gin_param=Data.ignore_columns = 'hint'"
    status, output, errors = adaroll("eval", *words, unread, "--json")
    report = json.loads(output)
    assert (status, report["questions"], list(report["intervals"])) == (
        0,
        6,
        ["pass@1", "pass@2", "pass@4", "pass@8", "pass@10"],
    )
    for k in (1, 4, 10):
        misses = [math.comb(min(first - 1, 10), k) / math.comb(10, k) for first in FIRST_SUCCESS]
        assert report[f"pass@{k}"] == pytest.approx(1 - np.mean(misses))
        assert report["intervals"][f"pass@{k}"][0] < report[f"pass@{k}"]
    assert "cut off" in errors


def test_difficulty_counts_attempts_in_the_form_that_simulate_reads(words, tmp_path):
    out, plot = tmp_path / "new" / "counts.csv", tmp_path / "plot.png"
    report = json.loads(adaroll("difficulty", *words, "--out", out, "--plot", plot, "--json")[1])
    rows = list(csv.DictReader(out.read_text().splitlines()))
    assert [row["row"] for row in rows] == list("123456")
    assert [row["first_success"] for row in rows] == ["1", "1", "3", "8", "9", ""]
    shares = [report[name]["share"] for name in ("first_attempt", "8_or_more", "beyond_cap")]
    assert shares == pytest.approx([2 / 6, 3 / 6, 1 / 6])
    fitted = fit_prior([10, 10, 8, 3, 2, 0], 10)
    assert report["prior"] == [fitted.alpha, fitted.beta]
    assert plot.read_bytes().startswith(b"\x89PNG")
    sizes = ("--batch-size", 16, "--budget", 128, "--utility", "mixed", "--batches", 5)
    assert json.loads(adaroll("simulate", out, *sizes, "--json")[1])["prior"] == [
        [1, *report["prior"]]
    ]


def test_until_success_spares_solved_questions(words, tmp_path):
    out = tmp_path / "counts.jsonl"
    _, text, _ = adaroll("difficulty", *words, "--out", out, "--until-success")
    rows = list(map(json.loads, out.read_text().splitlines()))
    assert [row["first_success"] for row in rows] == [1, 1, 3, 8, 9, None]
    assert [row["attempts"] for row in rows][:2] == [1, 1]
    assert rows[-1]["attempts"] == 10
    assert "at attempt 1         33.33%" in text
    advised = load_config("tiny", [x.strip() for x in text.splitlines()[-2:]]).allocation
    fitted = fit_prior(*([row[name] for row in rows] for name in ("successes", "attempts")))
    assert advised.strategy == "adaroll"
    assert advised.prior.alpha == pytest.approx(fitted.alpha, rel=1e-3)


def test_a_run_is_evaluated_at_its_checkpoint_with_its_own_settings(llama_folder, tmp_path):
    rows = "".join(f"{n}+1,{2 * n}\n" for n in range(4))
    (tmp_path / "held_out.csv").write_text("question,answer\n" + rows)
    (tmp_path / "rows.csv").write_text("question,answer\n" + rows.replace("+1", "+2"))
    changes = f"Data.eval_source = '{tmp_path}/held_out.csv'", "Sampling.slots = 8"
    changes += (f"Data.source = '{tmp_path}/rows.csv'", "Optimizer.learning_rate = 3e-3")
    with scripted_gradient():
        config = quick_config(llama_folder, *changes, "Run.steps = 2")
        logged = train(config, tmp_path / "run").evaluations
    words = ("--data", tmp_path / "held_out.csv", "--samples", 8, "--limit", 4, "--json")
    report = json.loads(adaroll("eval", tmp_path / "run", *words)[1])
    assert report["pass@1"] == logged[-1]["pass@1"] != logged[0]["pass@1"]
    words += ("--data", tmp_path / "rows.csv")
    assert "trained on these" in adaroll("eval", tmp_path / "run", *words)[2]


@pytest.mark.parametrize("prior", [(0.05, 3), (0.5, 0.5), (1.0664, 0.3648), (30, 1)])
@pytest.mark.parametrize(("questions", "samples", "k"), [(100, 1, 1), (100, 16, 1), (20, 32, 16)])
def test_the_interval_covers_the_true_pass_at_k(prior, questions, samples, k):
    rng = np.random.default_rng(0)
    estimate = np.array([pass_at_k(s, samples, k) for s in range(samples + 1)])
    shares = estimate[rng.binomial(samples, rng.beta(*prior, size=(600, questions)))]
    _, low, high = np.array(list(map(mean_with_interval, shares))).T
    truth = stats.betabinom.sf(0, k, *prior)
    assert ((low <= truth) & (truth <= high)).mean() > 0.93
    assert (high - low).mean() < 4 * shares.mean(axis=1).std() + 4 / questions


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--samples", 0], "--samples must be 1 or more"),
        (["--samples", 10**6], "samples must be from 1 to 4096"),
        (["--temperature", -1], "must be above 0"),
        (["--gin_param", "Model.source = 'tiny'"], "Model.source plays no part here"),
        (["--gin_param", "Data.eval_size = 3"], "Data.eval_size plays no part here"),
        (["--step", 2], "is not a run's folder"),
        (["--out", "counts.xlsx"], "--out must end in"),
        (["--out", "rows.csv"], "would overwrite"),
    ],
)
def test_bad_input_exits_2(words, tmp_path, monkeypatch, more, cause):
    monkeypatch.chdir(tmp_path)
    status, output, errors = adaroll("difficulty", *words, "--out", "counts.csv", *more)
    assert (status, output, [path.name for path in tmp_path.iterdir()]) == (2, "", ["rows.csv"])
    assert cause in errors
