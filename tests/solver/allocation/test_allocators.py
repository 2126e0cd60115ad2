import numpy as np
import pytest

from adaroll_jax import Allocation, Beta, InputError, Utility
from tests.solver.allocation.waves import InOrder, play


def sizes_for(settings, outcome):
    return play(settings.allocator(), InOrder(100), outcome).tally.sizes.tolist()


def first_never_solved(question, number):
    return number % 2 if question else 0


def test_uniform_ignores_outcomes():
    assert sizes_for(Allocation(strategy="uniform", batch_size=4), first_never_solved) == [8] * 4


@pytest.mark.parametrize(
    ("settings", "sizes"),
    [
        ({}, [26, 2, 2, 2]),
        ({"min_group": 4}, [20, 4, 4, 4]),
        ({"max_group": 11}, [11, 7, 7, 7]),
        ({"utility": "U2", "waves": 32}, [26, 2, 2, 2]),
        ({"block_size": 2}, [14, 2, 8, 8]),
        ({"waves": 1}, [8, 8, 8, 8]),
        ({"utility": "sum_advantage", "max_group": 10}, [2, 10, 10, 10]),
    ],
)
def test_adaroll_follows_outcomes_within_its_limits(settings, sizes):
    allocation = Allocation(strategy="adaroll", batch_size=4, **settings)
    assert sizes_for(allocation, first_never_solved) == sizes


def test_prior_decides_between_an_all_right_and_an_all_wrong_group():
    def sizes(prior):
        return sizes_for(
            Allocation(strategy="adaroll", batch_size=2, prior=prior), lambda question, _: question
        )

    assert sizes((5, 0.5))[0] > 8 > sizes(Beta(0.5, 5))[0]


def test_ungraded_rollouts_spend_the_budget_and_say_nothing():
    assert sizes_for(Allocation(batch_size=4), lambda *_: np.nan) == [8] * 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"min_group": 9}, "min_group = 9"),
        ({"max_group": 7}, "max_group = 7"),
        ({"group_size": 200}, "max_group must be at most 512"),
        ({"batch_size": 10**9}, "past the limit"),
        ({"prior": (0, 1)}, "Allocation.prior"),
        ({"prior": ([1, 1], [(1, 1)])}, "Allocation.prior"),
        ({"utility": "mxed"}, "Did you mean 'mixed'"),
        ({"utility": "math:pi"}, "must be a Utility or a function"),
        ({"utility": Utility(np.add)}, "'my_module:my_utility'"),
        ({"block_size": 8}, "states. The limit is"),
        ({"block_size": 2, "history_discount": 0.5}, "cannot both be set"),
        ({"history_discount": 1.5}, "less than or equal to 1"),
        ({"history_discount": 0.5, "group_size": 33}, "max_group of at most 128"),
        ({"strategy": "unifrom"}, "Did you mean 'uniform'"),
        ({"strategy": "math:pi"}, "must be a subclass of adaroll_solver.Allocator"),
        ({"strategy": "curriculum", "focus": -1}, "focus = -1: .* greater than or equal to 0"),
        ({"strategy": "spo", "options": {"discont": 1}}, "'discont'. It takes .*discount"),
        ({"strategy": "spo", "options": {"discount": 2}}, "Allocation: discount"),
        ({"strategy": "curriculum", "options": {"focus": 1}}, "set Allocation.focus"),
        ({"strategy": "until_solved", "options": {"give_up_after": 0}}, "give_up_after"),
        ({"strategy": "until_solved", "options": {"give_up_after": 33}}, "at most 32"),
        ({"strategy": "dynamic_sampling", "max_draws": 10**6}, "max_draws must be at most 32,768"),
        ({"strategy": "knapsack", "max_group": 10**6}, "max_group must be at most 262,144"),
        ({"options": {"rates": np.ones(2)}}, "plain values"),
    ],
)
def test_impossible_settings_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        Allocation(**{"strategy": "adaroll"} | settings).allocator()
