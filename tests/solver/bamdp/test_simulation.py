import numpy as np
import pytest

from adaroll_solver.bamdp.decision_rule import running_successes
from tests.solver.bamdp.brute_force import UTILITIES, sizes_by_stepping
from tests.solver.bamdp.problems import solved


@pytest.mark.parametrize(
    ("utility", "block_size"), [*((name, None) for name in UTILITIES), ("U6", 2)]
)
def test_replay_and_waves_take_the_steps_that_choose_takes(utility, block_size):
    rng = np.random.default_rng(1)
    policy = solved(9, 56, utility=utility, min_group=3, max_group=9, block_size=block_size)
    outcomes = rng.random((12, 9, 9)) < rng.beta(0.5, 0.5, (12, 9, 1))
    for batch in outcomes:
        np.testing.assert_array_equal(policy.replay(batch), sizes_by_stepping(policy, batch, 1))
    in_waves = policy._rule.play(running_successes(outcomes), waves=5)
    np.testing.assert_array_equal(in_waves, [sizes_by_stepping(policy, x, 12) for x in outcomes])


def test_more_waves_keep_more_of_the_gain():
    policy = solved(128, 1024)
    results = [policy.simulate(batches=100, waves=waves) for waves in (1, 2, 4, 8, None)]
    assert (results[0].sizes == 8).all()
    assert results[0].value == results[-1].uniform.value
    assert (np.diff([result.mixed for result in results]) > 0).all()
    assert all(result.value == pytest.approx(128 * result.mixed) for result in results)


def test_as_many_pass_rates_as_questions_are_the_batch_itself():
    result = solved(2, 16).simulate([0.0, 0.5], batches=400)
    assert not result.successes[:, 0].any()
    assert result.sizes[:, 0].mean() > 12
    assert result.uniform.mixed == pytest.approx((1 - 2 / 2**8) / 2, abs=0.01)


def test_other_pass_rates_are_a_pool_and_the_seed_repeats_it():
    policy = solved(2, 16)
    result = policy.simulate([0, 1, 1], batches=300, seed=5)
    np.testing.assert_array_equal(result.successes, result.pass_rates * result.sizes)
    assert result.solved == pytest.approx(2 / 3, abs=0.06)
    assert repr(policy.simulate([0, 1, 1], batches=300, seed=5)) == repr(result)
    assert repr(policy.simulate([0, 1, 1], batches=300, seed=6)) != repr(result)


def test_the_plot_shows_where_the_policy_stops_and_whom_it_favours():
    figure = solved(128, 1024).plot()
    lattice, groups = figure.axes[:2]
    goes_on = lattice.images[0].get_array()
    assert (goes_on[0, 5], goes_on[5, 0], goes_on[1, 5]) == (1, 1, 0)
    assert goes_on.mask[3, 3]
    sizes = groups.lines[0].get_ydata()
    assert min(sizes[0], sizes[-1]) > 8 > sizes[len(sizes) // 2]
    assert figure._repr_png_().startswith(b"\x89PNG")
