"""Until solved against a plain torch loop."""

import numpy as np
import pytest

from adaroll_solver.allocation import until_solved
from tests.solver.trl import runs
from tests.solver.trl.runs import assert_same_gradient, logged, make, right, train

ROWS = [{"prompt": "+".join(str(n)), "number": n} for n in range(96)]  # no run here uses them all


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
