import numpy as np

from adaroll_trl.rewards import StepRewards


def test_a_penalty_that_decides_fails_the_rollouts_that_earn_it():
    by_function = np.array([[1, 0], [0, 0], [np.nan, 0], [np.nan, np.nan]])
    rewards = StepRewards(by_function, np.array([-1, 0.5]), success_column=0)
    np.testing.assert_array_equal(rewards.success, [0, 1, 0, np.nan])
