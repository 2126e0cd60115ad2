import numpy as np
import pytest
from scipy import stats

from adaroll_jax.study.run_log import RunLog
from adaroll_jax.study.statistics import (
    estimate,
    seeds_to_decide,
    summarise,
    times_cheaper,
    verdict,
)
from adaroll_jax.study.wording import tables, verdicts


def run(seed, accuracies, size=10, seconds=1):
    """A step between evaluations, each of `size` rollouts of 3 tokens."""
    step = {"group_sizes": [size], "tokens": 3 * size, "mixed_groups": 0.5}
    step |= {"seconds": seconds + 7, "compile_seconds": 7}
    evaluations = [{"step": n, "pass@1": x, "pass@8": x} for n, x in enumerate(accuracies)]
    return RunLog(
        {"Run.seed": seed}, [step | {"step": n} for n in range(1, len(accuracies))], evaluations, []
    )


def test_differences_are_paired_by_seed():
    rng = np.random.default_rng(0)
    first = rng.random(6)
    second = first + rng.normal(0.02, 0.01, 6)
    arms = {
        "first": [run(seed, [0, x]) for seed, x in enumerate(first)],
        "second": [run(seed, [0, second[seed]]) for seed in (4, 2, 5, 0)] + [run(9, [0, 1])],
    }
    found = summarise(arms)["arms"]["second"]["pass@1_difference"]
    expected = stats.ttest_rel(second[[0, 2, 4, 5]], first[[0, 2, 4, 5]]).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(expected))


def test_the_cost_of_an_accuracy_is_read_off_the_mean_curve():
    arms = {
        "slow": [run(0, [0, 0.2, 0.3]), run(1, [0, 0.2, 0.5])],
        "fast": [run(0, [0, 0.5, 1], size=20), run(1, [0, 1.0, 1], size=20)],
        "stuck": [run(0, [0, 0.1, 0.1])],
    }
    summary = summarise(arms)
    slow, fast, stuck = (arm["rollouts_to_target"] for arm in summary["arms"].values())
    assert summary["target"] == 0.4
    assert (slow["mean"], slow["high"], fast["mean"]) == (20, None, 11)
    # Alone, the seeds need 17 or more, and 8 and 16. Two seeds leave room for much more than that.
    assert 0 < slow["low"] < 17
    assert fast["low"] < 8 < 16 < fast["high"]
    assert summary["arms"]["fast"]["tokens_to_target"]["mean"] == 32
    assert stuck["mean"] is None
    assert tables(summary)[-1][3][-2:] == ["never", "never"]


def test_the_headline_divides_the_costs_of_one_accuracy_on_paired_seeds():
    def line(seed, start, slope, **costs):
        return run(seed, start + slope * np.arange(9), **costs)

    starts = [0.0, 0.1, 0.3, 0.2]  # unpaired, their spread would make the interval wide
    arms = {
        "plain": [line(seed, x, 0.02) for seed, x in enumerate(starts)],
        "fast": [line(seed, starts[seed], 0.08, seconds=2) for seed in (3, 1, 0)] + [line(9, 1, 0)],
        "uneven": [line(seed, x, 0.04 + 0.02 * (seed % 2)) for seed, x in enumerate(starts)],
        "stuck": [line(seed, x, 0.01) for seed, x in enumerate(starts)],
    }
    summary = summarise(arms)
    plain, fast, uneven, stuck = summary["arms"].values()
    assert list(fast["times_fewer_rollouts"].values()) == pytest.approx([4, 4, 4], rel=0.02)
    assert list(fast["times_sooner"].values()) == pytest.approx([2, 2, 2], rel=0.02)
    mean, low, high = uneven["times_sooner"].values()
    assert low < 2 < mean == pytest.approx(2.5, rel=0.02)
    assert 3 < high < 4
    assert (plain["times_sooner"]["mean"], stuck["times_sooner"]["mean"]) == (1, 0)
    assert "4.00 (4.00 to 4.00) times as many rollouts" in verdicts(summary)[0]
    assert tables(summary)[0][4][2] == "never reached"
    for unknown in (0, 0.9):  # the baseline starts there, or never gets there
        assert summarise(arms, unknown)["arms"]["fast"]["times_sooner"]["mean"] is None


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_the_headlines_interval_covers_the_true_ratio_95_times_in_100(seeds):
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        slopes = rng.normal(1, 0.1, (2, seeds)) * [[0.05], [0.1]]
        slow, fast = ([run(k, np.arange(9) * x) for k, x in enumerate(arm)] for arm in slopes)
        ratio = times_cheaper(fast, slow, "rollouts", 0.25)
        covered.append(ratio["low"] <= 2 <= (ratio["high"] or np.inf))
    assert 0.9 <= np.mean(covered) <= 0.99


def ending_at(accuracies, pass_at_8=None):
    """A run for each seed, evaluated on 50 questions with 8 samples."""
    runs = [run(seed, [0, x]) for seed, x in enumerate(accuracies)]
    for one, other in zip(runs, pass_at_8 or accuracies, strict=True):
        one.settings["Run.eval_samples"] = 8
        one.evaluations[-1] |= {
            "questions": 50,
            "pass@8": other,
            "reward": one.evaluations[-1]["pass@1"],
        }
    return runs


@pytest.mark.parametrize("accuracies", [[0, 0], [1, 1, 1], [0.5] * 30, [0.01, 0.2], [0.8, 0.99]])
def test_an_interval_has_a_width_and_stays_in_range(accuracies):
    arm = summarise({"one": ending_at(accuracies), "same": ending_at(accuracies)})["arms"]["same"]
    for name in ("pass@1", "pass@8", "reward", "mixed_groups"):
        assert 0 <= round(arm[name]["low"], 3) < round(arm[name]["high"], 3) <= 1
    assert -1 <= arm["pass@1_difference"]["low"] < 0 < arm["pass@1_difference"]["high"] <= 1
    cost = arm["rollouts_to_target"]
    assert cost["high"] is None or cost["low"] < cost["high"]
    assert (arm["pass@1_verdict"], arm["pass@1_seeds_to_decide"]) == ("undecided", None)


def test_seeds_that_all_score_0_claim_no_more_than_their_rollouts_show():
    found = summarise({"arm": ending_at([0, 0, 0])})["arms"]["arm"]
    assert found["pass@1"]["high"] > stats.binomtest(0, 3 * 400).proportion_ci().high
    assert found["pass@8"]["high"] > stats.binomtest(0, 3 * 50).proportion_ci().high


def test_the_verdict_is_that_of_a_paired_t_test():
    samples = np.random.default_rng(0).normal(np.linspace(-2, 2, 60)[:, None], 1, (60, 5))
    tests = stats.ttest_1samp(samples, 0, axis=1)
    decided = np.where(tests.statistic > 0, "better", "worse")
    expected = np.where(tests.pvalue < 0.05, decided, "undecided").tolist()
    assert [verdict(estimate(x.tolist())) for x in samples] == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize("differences", [[0.03, -0.01, 0.02], [-0.05, 0.02, -0.02, 0.01]])
def test_the_seeds_that_are_asked_for_decide_four_times_in_five(differences):
    seeds, rng = seeds_to_decide(differences, 0), np.random.default_rng(0)
    draws = rng.normal(np.mean(differences), np.std(differences, ddof=1), (20_000, seeds))
    assert 0.79 < (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05).mean() < 0.83


def test_verdicts_in_words_pair_pass_at_8_too():
    arms = {
        "base": ending_at([0.3, 0.5, 0.7], [0.6, 0.8, 0.9]),
        "sharper": ending_at([0.4, 0.61, 0.79], [0.4, 0.62, 0.8]),
        "close": ending_at([0.33, 0.49, 0.72], [0.6, 0.8, 0.9]),
        "single": ending_at([0.9]),
        "apart": [run(7, [0, 0.9])],
    }
    sharper, close, single, apart = verdicts(summarise(arms))
    assert sharper.startswith("sharper is better than base: its pass@1 differs by +0.100")
    assert "Its pass@8 is worse, by -0.160" in sharper
    assert f"about {seeds_to_decide([0.03, -0.01, 0.02], 0)} seeds in all" in close
    assert "One seed gives no interval" in single
    assert "shares no seed" in apart


def test_time_leaves_out_compiling_whether_or_not_it_was_logged():
    seconds = [40, 1, 1.5, 9, 1]
    older = [{"step": n, "seconds": x} for n, x in enumerate(seconds, start=1)]
    newer = [row | {"compile_seconds": 39 * (row["step"] == 1)} for row in older]
    assert np.diff(RunLog({}, newer, [], []).spent("seconds")).tolist() == [1, 1, 1.5, 9, 1]
    assert np.diff(RunLog({}, older, [], []).spent("seconds")).tolist() == [1.5, 1, 1.5, 1.5, 1]
