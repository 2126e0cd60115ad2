"""What a script that was written for TRL needs."""

import signal
import time

import numpy as np
import pytest

from adaroll_jax import Config, InputError, load_config, train
from adaroll_jax.config.trl_names import OUR_NAMES
from tests.episodes.test_rules import act, call  # noqa: F401
from tests.quick_runs import quick_config

# ruff: noqa: F811 (the fixture)
CHATS = [{"prompt": [{"role": "user", "content": f"Count to {n}."}], "goal": n} for n in range(10)]


class Counter:
    """In the form that TRL documents for `environment_factory`."""

    open = 0

    def __init__(self):
        Counter.open += 1

    def reset(self, **kwargs):
        self.count, self.goal = 0, kwargs["goal"]
        return " You are at 0."

    def increment(self, step: int) -> int:
        """Raises the count.

        Args:
            step: How much to add.

        Returns:
            The new count.
        """
        self.count += step
        return self.count

    def close(self):
        Counter.open -= 1


class Scored(Counter):
    def get_reward(self):
        return self.count / 10


def counted(environments, **kwargs):
    assert Counter.open >= len(environments)
    return [environment.count for environment in environments]


REPLIES = [call("increment", step=2), call("increment", step=3), "Done."]


def test_an_environment_of_trls_runs_with_its_reward_function(act):
    metrics, rollout = act(REPLIES, data=CHATS, environment_factory=Counter, rewards=counted)
    assert (metrics["reward"], metrics["tool_calls"], Counter.open) == (5, 8, 0)
    assert rollout["prompt"][-1]["content"].endswith(". You are at 0.")
    assert [x["content"] for x in rollout["transcript"] if x["role"] == "tool"] == ["2", "5"]


def test_an_environment_of_trls_can_own_its_reward(act):
    assert (act(REPLIES, data=CHATS, environment_factory=Scored)[0]["reward"], Counter.open) == (
        0.5,
        0,
    )


def test_tools_and_a_reward_in_trls_form_run(act):
    def multiply(a: int, b: int) -> int:
        """Multiplies two integers.

        Args:
            a: The first integer.
            b: The second integer.

        Returns:
            The product.
        """
        return a * b

    def used_it(completions, **kwargs):
        return [
            x[0]["tool_calls"][0]["function"]["name"] == "multiply" and x[1]["content"] == "6"
            for x in completions
        ]

    replies = [call("multiply", a=2, b=3), "6"]
    assert act(replies, data=CHATS, tools=[multiply], rewards=used_it)[0]["reward"] == 1


class Game(Counter):
    def __init__(self, row):
        super().__init__()
        self.prompt = lambda: row["prompt"]

    def step(self, reply):
        self.heard = reply
        if reply == "interrupt":
            signal.raise_signal(signal.SIGINT)
        time.sleep(5 * (reply == "hang"))
        return {"reward": 7 / (reply != "raise"), "success": reply == "win"}


def test_success_comes_apart_from_the_reward_and_a_reward_sees_the_environment(act):
    def heard(environment):
        return len(environment.heard)

    metrics, _ = act(lambda _, number: ["win", "lose"][number], environment=Game, rewards=heard)
    assert (metrics["reward"], metrics["accuracy"], Counter.open) == (10.5, 0.5, 0)


@pytest.mark.parametrize(
    ("reply", "ending"),
    [("raise", InputError), ("hang", InputError), ("interrupt", KeyboardInterrupt)],
)
@pytest.mark.parametrize("workers", [None, 4])
def test_every_environment_is_closed(act, reply, ending, workers):
    if workers and reply == "interrupt":
        workers = 0
    with pytest.raises(ending):
        act(
            [reply], "Data.turn_seconds = 0.1", f"Data.reward_workers = {workers}", environment=Game
        )
    assert Counter.open == 0


def test_a_rollout_that_was_cut_off_only_serves_the_baseline(act, scripted):
    script = ["1", "22222222"]
    act(
        lambda _, n: script[n],
        "Sampling.max_new_tokens = 4",
        "Objective.mask_cut_off = True",
        rewards=lambda response: len(response),
    )
    rows = scripted[-1].rows
    np.testing.assert_allclose(rows.advantage, [-(0.5**0.5)] * 2 + [0] * 2, atol=1e-4)
    assert rows.mask.sum(axis=1).tolist() == [2, 2, 0, 0]


def test_an_epoch_asks_each_row_once(llama_folder, tmp_path, scripted, unsaved):
    rows = [{"question": f"{n}+2", "answer": n} for n in range(25)]
    log = train(quick_config(llama_folder, "Run.epochs = 2"), tmp_path, data=rows).metrics
    assert np.bincount([x for row in log for x in row["question_ids"]]).tolist() == [2] * 20


@pytest.mark.parametrize(
    "line", ["num_generations = 4", "GRPOConfig.beta = 0", "Objective.epsilon = 1"]
)
def test_a_name_of_trls_gets_ours(line):
    name = line.split()[0].rpartition(".")[2]
    with pytest.raises(InputError, match=OUR_NAMES[name]):
        load_config("tiny", [line])
    with pytest.raises(InputError, match=OUR_NAMES[name]):
        Config().replace({name: 1})


def test_the_names_that_are_offered_exist():
    assert {x.split()[0].rstrip(",") for x in OUR_NAMES.values()} <= Config().bindings().keys()
