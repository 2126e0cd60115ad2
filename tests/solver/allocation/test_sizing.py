import itertools

import numpy as np
import pytest

from adaroll_solver import Outcomes
from adaroll_solver.allocation.beliefs import Beliefs
from adaroll_solver.allocation.sizing import GENERATED_TOKEN_COST, visit_sizes


@pytest.mark.parametrize("seed", range(5))
def test_sizes_give_the_most_worth_for_their_cost_as_brute_force_finds(seed):
    rng = np.random.default_rng(seed)
    spread, prompts = rng.uniform([[0.01], [0]], [[0.25], [300]], (2, 4))

    def ratio(sizes, which=slice(None)):
        cost = prompts + np.array(sizes) * GENERATED_TOKEN_COST * 10
        return (1 - 0.25 / (0.25 + spread * sizes))[which].sum() / cost[which].sum()

    together = max(itertools.product(range(1, 8), repeat=4), key=ratio)
    alone = [max(range(1, 8), key=lambda n, q=q: ratio([n] * 4, q)) for q in range(4)]
    sizes = visit_sizes(spread, prompts, 10, 0.25, largest=7)
    assert sizes.tolist() == np.minimum(together, alone).tolist()


def test_the_mean_reward_is_kept_beside_the_pass_rate_and_is_the_baseline():
    beliefs, questions, group_id = Beliefs.initial(2, 1e-3), np.arange(2), np.repeat([0, 1], 8)
    success = np.arange(16) % 2.0
    outcomes = Outcomes(group_id, success, success + np.where(group_id, 3, -1), np.ones(16))
    for step in range(1, 30):
        beliefs = beliefs.observe(step, questions, outcomes)
    np.testing.assert_allclose(beliefs.posterior(30)[0], 0.5, atol=0.01)
    low, high = beliefs.expected(30, questions, outcomes).reward.reshape(2, 8)
    assert -0.5 < low.mean() <= low.max() < 1 < 2 < high.min() <= high.mean() < 3.5
