"""A run's evaluations: several sets, any number of samples, and the best checkpoint."""

import pytest

from adaroll_jax import InputError, load_model
from tests.own_rows import ROWS
from tests.rewards.test_rewards import length, odd


def test_each_named_set_has_its_own_figures_and_none_is_trained_on(run):
    sets, trained = {"low": ROWS[:3], "high": ROWS[25:]}, set()
    result = run(
        "Run.steps = 8",
        eval_data=sets,
        rewards=lambda n: n / 27,
        callbacks=[lambda step: trained.update(x["row"]["n"] for x in step.rollouts)],
    )
    last = result.evaluations[-1]
    assert (last["low/questions"], last["high/questions"], last["high/pass@1"]) == (3, 5, 0.6)
    assert (last["low/reward"], last["high/reward"]) == pytest.approx((1 / 27, 1))
    assert last["reward"] == last["low/reward"]
    assert trained == set(range(3, 25))


def test_holding_out_every_training_row_is_refused(run):
    with pytest.raises(InputError, match="every training question is also held out"):
        run(eval_data=ROWS, rewards=odd)


@pytest.mark.parametrize(("samples", "ks"), [(1, [1]), (3, [1, 3]), (20, [1, 8, 20])])
def test_any_number_of_samples_is_taken(run, samples, ks):
    calls = []
    changes = f"Run.eval_samples = {samples}", "Run.steps = 0"
    (row,) = run(*changes, rewards=lambda n: calls.append(n) or 0).evaluations
    assert (len(calls), [x for x in row if "pass@" in x]) == (
        5 * samples,
        [f"pass@{k}" for k in ks],
    )


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(run, tmp_path):
    held_out = {0: 0.1, 1: 0.2, 2: 0.6, 3: 0.6, 4: 0.3, 5: 0.1, 6: 0.0}

    def peaking(completions, trainer_state):
        return [held_out[trainer_state.global_step]] * len(completions)

    changes = ["Run.keep_best = 'reward'", "Run.keep_checkpoints = 1", "Run.eval_every = 1"]
    for steps in (4, 6):
        run(
            *changes,
            "Run.checkpoint_every = 5",
            f"Run.steps = {steps}",
            folder="run",
            rewards=peaking,
        )
        assert {x.name for x in (tmp_path / "run/checkpoints").iterdir()} == {"2", f"{steps}"}
    best, second, last = (
        load_model(tmp_path / "run", step=step)._model.load_params()["final_norm"]["scale"].tolist()
        for step in ("best", 2, None)
    )
    assert best == second != last


def test_a_figure_that_is_never_logged_cannot_be_kept(run):
    with pytest.raises(InputError, match="Did you mean 'rewards/length'"):
        run("Run.keep_best = 'reward/length'", rewards=length)


def test_a_schedule_keeps_its_end_when_the_run_is_extended(run):
    changes = ["Optimizer.schedule = 'linear'", "Optimizer.final_rate_ratio = 0.2"]
    run(*changes, folder="run", rewards=odd)
    with pytest.raises(InputError, match=r"decay_steps = 4 \(now 6\)"):
        run(*changes, "Run.steps = 6", folder="run", rewards=odd)
    longer = run(*changes, "Run.steps = 6", "Optimizer.decay_steps = 4", folder="run", rewards=odd)
    rates = [row["learning_rate"] / 3e-4 for row in longer.metrics]
    assert rates == pytest.approx([1, 0.8, 0.6, 0.4, 0.2, 0.2])
