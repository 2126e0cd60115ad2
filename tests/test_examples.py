import pytest

from adaroll_jax import load_config, train
from examples import countdown, own_allocator
from tests.quick_runs import untimed


@pytest.mark.parametrize(
    ("response", "reward"),
    [("9+4-2", 1), ("4-2+9", 1), ("4+9+2", 0.2), ("11", 0), ("9+2", 0), ("9+4-2 ", 0), ("", 0)],
)
def test_countdown_rewards_only_what_keeps_the_rules(response, reward):
    assert countdown.closeness(response, [4, 9, 2], 11) == reward


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["auto", "curriculum"])
def test_held_out_reward_rises_on_countdown(tmp_path, unsaved, strategy):
    changes = f"Allocation.strategy = {strategy!r}", "Run.steps = 40", "Run.eval_every = 40"
    before, after = countdown.main(str(tmp_path), *changes, "Run.eval_samples = 2").evaluations
    assert after["rewards/closeness"] > before["rewards/closeness"] + 0.1
    assert after["reward"] == pytest.approx(
        after["rewards/closeness"] + 0.1 * after["rewards/format"]
    )


@pytest.mark.slow
def test_the_gin_file_is_the_same_run(tmp_path, scripted, unsaved):
    changes = ["Run.steps = 2", "Run.eval_every = 0"]
    named = train(load_config("examples/countdown.gin", changes), tmp_path / "named")
    assert untimed(named) == untimed(countdown.main(str(tmp_path / "passed"), *changes))


def test_partial_credit_from_reasoning_gym_is_no_success(
    llama_folder, tmp_path, scripted, unsaved, monkeypatch
):
    from examples import gym_task

    row = gym_task.TASK[0]
    assert gym_task.score(f" {row['answer']}", row) == 1
    assert 0 < gym_task.score(row["answer"][:-1] + "?", row) < 1

    def reply(_, ids):
        return "aeio"[: 3 + ids[0] % 2]

    monkeypatch.setattr("adaroll_jax.model.tokenizer.Tokenizer.decode_reply", reply)
    # This tokenizer knows none of the words, which is no matter here.
    metrics = gym_task.main(str(tmp_path), f"Model.source = '{llama_folder}'").metrics
    assert sum(row["reward"] for row in metrics) > 0 == sum(sum(x["successes"]) for x in metrics)


def test_the_resting_allocator_rests_what_is_solved(llama_folder, tmp_path, scripted, unsaved):
    asked = []
    changes = [f"Model.source = '{llama_folder}'", "Run.steps = 3", "Run.eval_every = 0"]
    result = train(
        load_config("tiny", [*changes, "WarmStart.steps = 0"]),
        tmp_path / "resting",
        data=[{"question": f"{n}", "n": n} for n in range(10)],
        rewards=lambda n: n % 2,
        allocator=own_allocator.Resting(batch_size=4, group_size=2),
        callbacks=[lambda step: asked.extend(x["row"]["n"] for x in step.rollouts[::2])],
    )
    solved = [n for n in asked if n % 2]
    assert len(solved) == len(set(solved)) == result.metrics[-1]["resting"] > 0
    rows = own_allocator.main(str(tmp_path / "main"), *changes, "WarmStart.steps = 0").metrics
    assert rows[-1]["group_sizes"] == [8] * 32
