"""The default rule against a plain torch loop, and against `GRPOTrainer` where it cannot act."""

import functools

import numpy as np
import pytest
import trl

from adaroll_trl import checkpoint, replies
from tests.solver.trl import runs
from tests.solver.trl.runs import assert_same_gradient, logged, make, right, short, train
from tests.solver.trl.test_until_solved import ROWS

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")


def said(caplog):
    return [x.getMessage() for x in caplog.records if x.name.startswith("adaroll_trl")]


def test_with_two_rewards_it_keeps_questions_open_and_has_the_plain_gradient(
    llama_folder, tmp_path, caplog
):
    config = {"max_steps": 4, "learning_rate": 0}
    trainer = train(
        llama_folder, tmp_path, runs.DEFAULT, [short, right], config, rows=ROWS, success="right"
    )
    record, advantages = trainer.record, np.array(trainer._logs["advantages"])
    assert [list(map(len, waves)) for waves in record.waves[:4]] == [[16]] * 4
    assert record.sizes(2).keys() & record.sizes(3).keys()
    expected = runs.free_entropy(llama_folder, record.rollouts(0), 4)
    assert logged(trainer, "adaroll/free_entropy")[0] == pytest.approx(expected, 1e-4)
    won = runs.rewards_of(right, record.rollouts(3)) == 1
    assert advantages[won].mean() > 0 > advantages[~won].mean()
    expected = runs.plain_gradient(llama_folder, record.rollouts(3), advantages)
    assert_same_gradient(record.gradients[3], expected)
    asked = np.array([x.number for step in range(4) for x in record.rollouts(step)])
    assert trainer.pass_rates[asked[asked % 3 == 0]].max() < trainer.pass_rates[asked].mean()
    assert not said(caplog)


@pytest.mark.parametrize("config", [{}, {"num_iterations": 2, "max_steps": 6}])
def test_short_replies_get_more_questions(llama_folder, tmp_path, config):
    config = {"max_completion_length": 1, "max_steps": 3, "reward_weights": [0, 1]} | config
    trainer = train(llama_folder, tmp_path, runs.DEFAULT, [short, right], config, rows=ROWS)
    assert logged(trainer, "adaroll/questions") == [4, 4, 16]
    advantages = np.array(trainer._logs["advantages"])
    assert advantages.min() > -0.5 * advantages.max()  # no failure passes for a certain one


def test_a_checkpoint_from_when_it_switched_between_rules_resumes(llama_folder, tmp_path, caplog):
    config = {"save_strategy": "steps", "save_steps": 2}
    train(llama_folder, tmp_path, "auto", config=config, rows=ROWS)
    saved = checkpoint.read(tmp_path / "checkpoint-2")
    then = {"opened": np.array([40]), "totals": np.ones((3, 2))}
    then |= dict.fromkeys(["seen", "graded", "short"], np.ones(1, bool))
    header = {"strategy": "auto", "fingerprint": saved.fingerprint, "steps": 2}
    checkpoint.FORMAT._replace(version=2).write(saved.path, header | {"arrays": list(then)}, then)

    config["max_steps"] = 3
    trainer = make(
        llama_folder, tmp_path, "auto", [right], config, ROWS, strategy_kwargs={"waves": 2}
    )
    trainer.train(resume_from_checkpoint=True)
    assert list(trainer.record.sizes(0)) == trainer._strategy._questions.in_order(40, 4).tolist()
    assert ["waves has no effect" in x for x in said(caplog)] == [True]


@pytest.mark.parametrize(
    ("reason", "arguments"),
    [
        ("graded", lambda: {"rewards": [runs.patchy]}),
        ("Name one in success=", lambda: {"rewards": [right, short]}),
        ("IterableDataset", lambda: {"rows": runs.streamed()}),
        ("rollout_func", lambda: {"rollout_func": runs.scripted()}),
        ("shuffle_dataset", lambda: {"config": {"shuffle_dataset": False}}),
        ("scale_rewards", lambda: {"config": {"scale_rewards": "batch"}}),
        ("normalize", lambda: {"config": {"multi_objective_aggregation": "normalize_then_sum"}}),
    ],
)
def test_auto_is_otherwise_grpo_trainer(
    llama_folder, tmp_path, caplog, monkeypatch, reason, arguments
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
    (explanation,) = said(caplog)
    assert (reason in explanation, passes) == (True, [])


def test_masked_replies_do_not_pass_for_short_ones(llama_folder, tmp_path):
    def right_if_cut_off(completion_ids, **_):
        return [float(len(ids) == 6 and ids[-1] > runs.END) for ids in completion_ids]

    config = {"mask_truncated_completions": True}
    trainer = train(llama_folder, tmp_path, "auto", [right_if_cut_off], config)
    assert 0 < logged(trainer, "reward")[0] < 1
    assert logged(trainer, "adaroll/likeness")[0] < 0.7


def test_a_processor_of_images_needs_trls_groups(llama_folder, tmp_path, monkeypatch):
    def with_images(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        self._is_vlm = True

    original = trl.GRPOTrainer.__init__
    monkeypatch.setattr(trl.GRPOTrainer, "__init__", functools.wraps(original)(with_images))
    assert "images" in make(llama_folder, tmp_path, "auto")._strategy.why_plain
    with pytest.raises(ValueError, match="takes images"):
        make(llama_folder, tmp_path, "until_solved")
