"""Until solved against a plain torch loop, and "auto" against `GRPOTrainer`."""

import functools

import numpy as np
import peft
import pytest
import trl

from adaroll_solver.allocation import until_solved
from adaroll_trl import replies
from tests.trl import runs
from tests.trl.runs import assert_same_gradient, logged, make, right, short, train

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")

ROWS = [{"prompt": "+".join(str(n)), "number": n} for n in range(96)]  # no run here uses them all
BRIEF = {"max_completion_length": 1}


def said(caplog):
    return [x.getMessage() for x in caplog.records if x.name.startswith("adaroll_trl")]


@pytest.mark.parametrize(("waves", "loss_type"), [(1, "dapo"), (4, "grpo")])
def test_a_question_is_asked_until_it_is_solved_and_has_the_plain_gradient(
    llama_folder, tmp_path, waves, loss_type
):
    config = {"max_steps": 4, "learning_rate": 0, "loss_type": loss_type}
    settings = {"give_up_after": 3} | ({"waves": waves} if waves > 1 else {})
    trainer = train(
        llama_folder, tmp_path, "until_solved", config=config, rows=ROWS, strategy_kwargs=settings
    )
    failures, waiting, record = {}, [], trainer.record
    for step in range(4):
        assert list(map(len, record.waves[step])) == [16 // waves] * waves
        assert logged(trainer, "adaroll/questions")[step] == len(record.sizes(step))
        before = []
        for wave in record.waves[step]:
            asked = [rollout.number for rollout in wave]
            assert asked[: len(waiting)] == waiting
            assert not failures.keys() & asked[len(waiting) :]
            before += [failures.get(n, 0) for n in asked]
            lost = runs.rewards_of(right, wave) == 0
            failures |= {n: failures.get(n, 0) + x for n, x in zip(asked, lost, strict=True)}
            waiting = [n for n, x in zip(asked, lost, strict=True) if x and failures[n] < 3]
    assert max(failures.values()) == 3

    # A baseline depends only on the failures before its rollout, and falls with them.
    rollouts, advantages = record.rollouts(3), np.array(trainer._logs["advantages"])
    total = None
    if loss_type == "grpo":
        lengths = [[len(x.tokens) for x in record.rollouts(step)] for step in range(4)]
        usual = np.average(np.mean(lengths[:3], axis=1), weights=np.exp(np.arange(3) / 32))
        advantages, total = advantages * usual / lengths[3], 16 * usual
    baselines = runs.rewards_of(right, rollouts) - advantages
    levels = np.array([baselines[before.index(count)] for count in range(3)])
    np.testing.assert_allclose(baselines, levels[before], atol=1e-5)
    assert 1 > levels[0] > levels[1] > levels[2] > 0
    assert logged(trainer, "adaroll/baseline")[3] == pytest.approx(baselines.mean(), 1e-4)
    expected = runs.plain_gradient(llama_folder, rollouts, advantages, total)
    assert_same_gradient(record.gradients[3], expected)


def test_a_step_stays_full_when_the_limit_falls(llama_folder, tmp_path, monkeypatch):
    def limit(*_):
        return 3 if trainer.state.global_step < 2 else 2

    monkeypatch.setattr(until_solved, "attempts_worth_making", limit)
    trainer = make(llama_folder, tmp_path, "until_solved", config={"max_steps": 3}, rows=ROWS)
    trainer.train()
    first, second, third = (trainer.record.sizes(step).keys() for step in range(3))
    assert (len(third), first & third) == (16, set())
    assert first & second
    assert second & third


@pytest.mark.parametrize("config", [{}, {"num_iterations": 2, "max_steps": 6}])
def test_auto_turns_to_until_solved_for_short_replies(llama_folder, tmp_path, caplog, config):
    config = BRIEF | {"max_steps": 3, "reward_weights": [0, 1]} | config
    trainer = train(llama_folder, tmp_path, runs.DEFAULT, [short, right], config, rows=ROWS)
    assert logged(trainer, "adaroll/until_solved") == [0, 1, 1]
    assert logged(trainer, "adaroll/questions") == [4, 16, 16]
    expected = runs.free_entropy(llama_folder, trainer.record.rollouts(0), 4)
    assert logged(trainer, "adaroll/free_entropy")[0] == pytest.approx(expected, 1e-4)
    plain, turned = said(caplog)
    assert "plain GRPO, because no rollout" in plain
    assert "until it is solved" in turned
    with pytest.raises(AttributeError, match='Only strategy="curriculum"'):
        _ = trainer.pass_rates


DROPOUT = {"r": 2, "target_modules": ["q_proj"], "lora_dropout": 0.5}


@pytest.mark.parametrize(
    ("reason", "measured", "arguments"),
    [
        ("high free entropy", 2, lambda: {"peft_config": peft.LoraConfig(**DROPOUT)}),
        ("graded", 1, lambda: {"rewards": [runs.patchy]}),
        ("several rewards", 0, lambda: {"rewards": [right, short]}),
        ("IterableDataset", 0, lambda: {"rows": runs.streamed()}),
        ("rollout_func", 0, lambda: {"rollout_func": runs.scripted()}),
        ("shuffle_dataset", 0, lambda: {"config": {"shuffle_dataset": False}}),
        ("scale_rewards", 0, lambda: {"config": {"scale_rewards": "batch"}}),
        ("normalize", 0, lambda: {"config": {"multi_objective_aggregation": "normalize_then_sum"}}),
    ],
)
def test_auto_is_otherwise_grpo_trainer(
    llama_folder, tmp_path, caplog, monkeypatch, reason, measured, arguments
):
    passes, original = [], replies._logprobs_of_successes
    monkeypatch.setattr(
        replies, "_logprobs_of_successes", lambda *x: passes.append(x) or original(*x)
    )
    ours, theirs = (train(llama_folder, tmp_path, x, **arguments()) for x in ("auto", None))
    assert ours.record.waves == theirs.record.waves
    assert np.any(theirs.record.gradients)
    np.testing.assert_array_equal(ours.record.gradients, theirs.record.gradients)
    for name in theirs.state.log_history[0].keys() - {"step_time"}:
        np.testing.assert_equal(logged(ours, name), logged(theirs, name))
    assert (logged(ours, "adaroll/until_solved"), len(passes)) == ([0, 0], measured)
    assert reason in said(caplog)[-1]
    assert len(said(caplog)) == (2 if measured else 1)


def test_masked_replies_do_not_pass_for_short_ones(llama_folder, tmp_path):
    def right_if_cut_off(completion_ids, **_):
        return [float(len(ids) == 6 and ids[-1] > runs.END) for ids in completion_ids]

    config = {"mask_truncated_completions": True}
    trainer = train(llama_folder, tmp_path, "auto", [right_if_cut_off], config)
    assert 0 < logged(trainer, "reward")[0] < 1
    assert logged(trainer, "adaroll/until_solved") == [0, 0]


def test_a_processor_of_images_needs_trls_groups(llama_folder, tmp_path, monkeypatch):
    def with_images(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        self._is_vlm = True

    original = trl.GRPOTrainer.__init__
    monkeypatch.setattr(trl.GRPOTrainer, "__init__", functools.wraps(original)(with_images))
    assert "images" in make(llama_folder, tmp_path, "auto")._strategy.allocator.groups_needed
    with pytest.raises(ValueError, match="takes images"):
        make(llama_folder, tmp_path, "until_solved")
