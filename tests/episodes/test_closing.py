"""Each instance of an environment is closed once, before `train` ends, whatever its threads do."""

import threading
import time

import pytest

from adaroll_jax import InputError
from adaroll_jax.episodes.harness import Harness
from tests.episodes.test_rules import act  # noqa: F401

# ruff: noqa: F811 (the fixture)


@pytest.fixture
def batch_ended(monkeypatch):
    """An event that is set once a batch has closed its episodes."""
    ended, close_episodes = threading.Event(), Harness.close_episodes

    def noted(self):
        close_episodes(self)
        ended.set()

    monkeypatch.setattr(Harness, "close_episodes", noted)
    return ended


@pytest.mark.parametrize("cause", ["raise", "deadline"])
def test_an_instance_that_is_still_being_made_when_its_batch_ends(act, batch_ended, cause):
    made, in_threads, second_began = [], [], threading.Event()

    class Slow:
        def __init__(self, row):
            self.closings = self.steps = 0
            self.is_late = False
            made.append(self)
            if threading.current_thread() is not threading.main_thread():
                in_threads.append(self)
                self.is_late = cause == "deadline" or in_threads[0] is not self
            if self.is_late:
                second_began.set()
                assert batch_ended.wait(60)
                time.sleep(0.3)  # longer than `train` takes to end

        def prompt(self):
            return "Go"

        def step(self, reply):
            self.steps += 1
            assert second_began.wait(60)
            raise ValueError("broken")

        def close(self):
            self.closings += 1

    seconds = 60 if cause == "raise" else 0.05
    settings = [f"Data.turn_seconds = {seconds}", "Data.reward_workers = 2"]
    with pytest.raises(InputError, match="broken" if cause == "raise" else "turn_seconds"):
        act(["1"], *settings, environment=Slow)
    assert {x.closings for x in made} == {1}
    assert {x.steps for x in made if x.is_late} == {0}
