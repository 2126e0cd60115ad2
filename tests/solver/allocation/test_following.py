"""The prior that follows the model, and each question's history."""

import copy
import functools
import threading

import numpy as np
import pytest

from adaroll_jax import Allocation, Beta, Mixture, fit_prior
from adaroll_solver import Tally
from adaroll_solver.allocation import adaroll
from adaroll_solver.priors import as_rows
from tests.solver.allocation.waves import InOrder, play

pytestmark = pytest.mark.usefixtures("optimised")

RATES = np.random.default_rng(0).beta(3, 0.6, size=64)  # a model that is mostly right
QUESTIONS = InOrder(64)
AdaRollSettings = functools.partial(Allocation, strategy="adaroll")


def step(allocator, state, number):
    """Half of the questions, with outcomes that depend on the step's number alone."""
    outcomes = np.random.default_rng(number).random((64, 12)) < RATES[:, None]
    played = play(allocator, QUESTIONS, outcomes.item, state, number)
    return played.state, played.tally


def run(steps, state=None, first=1, **settings):
    """The state before each step and after the last, and each step's tally."""
    allocator = AdaRollSettings(batch_size=32, group_size=5, max_group=12, **settings).allocator()
    states, tallies = [state or allocator.init(QUESTIONS)], []
    for number in range(first, first + steps):
        state, tally = step(allocator, states[-1], number)
        states.append(state)
        tallies.append(tally)
    return states, tallies


def test_a_fit_to_the_window_is_in_force_from_the_step_after_next():
    states, tallies = run(6, prior=(0.5, 20), refit_every=3, refit_window=80)
    successes = np.concatenate([tally.successes for tally in tallies[:3]])[-80:]
    attempts = np.concatenate([tally.sizes for tally in tallies[:3]])[-80:]
    fitted = fit_prior(successes, attempts)
    assert fitted.alpha > fitted.beta
    expected = [as_rows(Beta(0.5, 20))] * 4 + [as_rows(fitted)] * 3
    np.testing.assert_array_equal([state["prior"] for state in states], expected)

    for prior, same in ((fitted, True), (Beta(0.5, 20), False)):
        _, (fixed,) = run(1, first=5, prior=prior)
        assert (fixed.sizes == tallies[4].sizes).all() == same


def test_a_step_does_not_wait_for_the_fit_that_it_starts(monkeypatch):
    may_finish, threads = threading.Event(), []

    def slow_fit(*counts, components):
        assert may_finish.wait(60)
        threads.append(threading.current_thread())
        return fit_prior(*counts, components=components)

    monkeypatch.setattr(adaroll, "fit_prior", slow_fit)
    allocator = AdaRollSettings(
        batch_size=32, group_size=5, max_group=12, refit_every=2
    ).allocator()
    state = allocator.init(QUESTIONS)
    for number in (1, 2):
        state, _ = step(allocator, state, number)
    allocator.plan(state, QUESTIONS, tally := Tally(64, step=3))
    assert len(allocator.choose(state, QUESTIONS, tally, 8)) == 8
    assert not threads
    may_finish.set()
    state, _ = step(allocator, state, 3)
    assert threads != [threading.current_thread()]
    assert state["prior"][0, 1] > 1


@pytest.mark.parametrize(
    "settings",
    [
        {"refit_every": 2, "prior": Mixture([1, 2], [Beta(1, 3), Beta(3, 1)])},
        {"refit_every": 3, "history_discount": 0.5},
    ],
    ids=["mixture", "history"],
)
def test_a_new_allocator_goes_on_exactly_from_any_state(settings):
    states, tallies = run(5, **settings)
    untouched = copy.deepcopy(states)
    for done in (2, 3, 4):
        again, their_tallies = run(5 - done, states[done], first=done + 1, **settings)
        np.testing.assert_equal(again, untouched[done:])
        np.testing.assert_equal(vars(their_tallies[-1]), vars(tallies[-1]))


def test_history_is_discounted_at_each_visit_and_changes_the_groups():
    states, tallies = run(3, history_discount=0.5)
    first, _, third = (np.array([tally.successes, tally.failures]) for tally in tallies)
    np.testing.assert_array_equal(states[-1]["history"][:, :32], first / 4 + third / 2)
    _, plain = run(3)
    assert [(a.sizes == b.sizes).all() for a, b in zip(plain, tallies, strict=True)] == [1, 1, 0]


def test_a_question_twice_in_a_batch_is_discounted_once():
    allocator = AdaRollSettings(batch_size=2, max_group=12, history_discount=0.5).allocator()
    played = play(allocator, InOrder(1), lambda _, number: number < 2)
    assert played.tally.questions.tolist() == [0, 0]
    assert played.state["history"].tolist() == [[2], [6]]
