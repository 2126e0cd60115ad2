import json
import sys

import pytest

from adaroll_jax import Beta, Mixture, load_policy, solve_policy
from tests.cli.commands import adaroll

SOLVE = ("solve", "--batch-size", 16, "--budget", 128)


def test_prints_stores_and_draws_the_policy(tmp_path):
    out, plot = tmp_path / "new" / "policy", tmp_path / "plot.PNG"
    words = ("--utility", "U6", "--prior", "0.4,0.6", "--out", out, "--plot", plot)
    expected = solve_policy(16, 128, utility="sum_advantage", prior=Beta(0.4, 0.6))
    assert adaroll(*SOLVE, *words)[:2] == (0, f"{expected}\n")
    assert repr(load_policy(out)) == repr(expected)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_json_with_a_mixture_and_blocks():
    words = ("--prior", "1,9,3", "--prior", "5,1,1", "--block-size", 2, "--json")
    report = json.loads(adaroll(*SOLVE, *words)[1])
    expected = solve_policy(16, 128, prior=Mixture([3, 1], [Beta(1, 9), Beta(5, 1)]), block_size=2)
    assert report.pop("prior") == [[0.75, 1, 9], [0.25, 5, 1]]
    assert report == {name: getattr(expected, name) for name in report}
    assert {"value", "value_error", "upper_bound", "uniform_value", "exact"} <= report.keys()


def test_a_utility_in_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    (tmp_path / "my_scores.py").write_text("def solved(s, f):\n    return s > 0\n")
    report = json.loads(adaroll(*SOLVE, "--utility", "my_scores:solved", "--json")[1])
    assert report["value"] == solve_policy(16, 128, utility="solved").value


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--budget", 31), "raise the budget to 32"),
        (("--block-size", 16), "states. The limit is"),
        (("--utility", "mxed"), "Did you mean 'mixed'"),
        (("--utility", "absent:mine"), "cannot be imported"),
        (("--prior", "0.5"), "--prior must be A,B"),
        (("--prior", "a,b"), "--prior must be A,B"),
        (("--prior", "0,1"), "alpha must be a finite number above 0"),
        (("--plot", "plot.txt"), "--plot must end in"),
        (("--out", "."), "is a folder"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    status, output, errors = adaroll(*SOLVE, "--out", "policy", *words)
    assert (status, output, list(tmp_path.iterdir())) == (2, "", [])
    assert cause in errors
