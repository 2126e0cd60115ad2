import chex
import optax
import pytest

from adaroll_jax import InputError, load_model, train
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.study.report import write_report
from adaroll_jax.training.branch import Parent
from tests.quick_runs import ROWS, contents, quick_config, untimed


@pytest.fixture
def run(llama_folder, tmp_path, scripted):
    def run(name, *changes, **objects):
        return train(quick_config(llama_folder, *changes), tmp_path / name, **objects)

    return run


@pytest.mark.parametrize(
    "changes",
    [
        ["Allocation.strategy = 'auto'", "Objective.kl = 0.1"],
        ["Allocation.strategy = 'curriculum'", "Run.lag = 1", "Model.lora_rank = 2"],
    ],
)
def test_a_branch_that_changes_nothing_equals_the_unbroken_run(run, tmp_path, changes, caplog):
    whole = run("a", *changes)
    before, start = contents(tmp_path / "a"), {"start_from": tmp_path / "a"}
    run("b", *changes, "Run.start_step = 2", "Run.steps = 3", "Run.eval_every = 0", **start)
    assert contents(tmp_path / "a") == before
    (tmp_path / "a").rename(tmp_path / "moved")
    branch = run("b", *changes, "Run.start_step = 2", **start)
    assert untimed(branch) == [row for row in untimed(whole) if row["step"] > 2]
    chex.assert_trees_all_equal(
        *(load_model(tmp_path / x)._model.load_params() for x in ("moved", "b"))
    )
    assert "lost steps" not in caplog.text

    write_report([str(tmp_path / "b")], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert (f"branch from step 2 of {tmp_path / 'a'}" in page, "has a gap" in page) == (True, False)


def test_beliefs_follow_their_rows_and_nothing_trained_on_is_held_out(run, tmp_path, monkeypatch):
    curriculum, trainers, state = "Allocation.strategy = 'curriculum'", [], Parent.state

    def watched(parent, trainer, now):
        with Checkpoints(parent.folder.checkpoints, None) as saved:
            old = saved.parts(parent.step, trainer.state_shapes())["allocator"]
        trainers.append((trainer, parent.lineage.rows, old, new := state(parent, trainer, now)))
        return new

    monkeypatch.setattr(Parent, "state", watched)
    steps = []
    run("a", curriculum, data=ROWS[:25], callbacks=[steps.append])
    asked = {x["prompt"] for step in steps for x in step.rollouts}
    corrected = [
        row | {"answer": "0"} if row["question"] == min(asked) else row for row in ROWS[:60]
    ]
    more = curriculum, "Run.steps = 5", "Data.eval_size = 12"
    run("b", *more, data=corrected[::-1], start_from=tmp_path / "a")
    trainer, earlier, old, new = trainers[0]
    assert not asked & {q.text for q in trainer.held_out.sets[""].questions}
    known = dict(zip(earlier, old["counts"].T.tolist(), strict=True))
    assert new.allocator["counts"].T.tolist() == [
        known.get(x, [0, 0, 0]) for x in trainer.lineage.rows
    ]
    assert 0 < new.allocator["counts"].sum() < old["counts"].sum()

    run("c", *more, "Run.steps = 6", data=ROWS[70:90], start_from=tmp_path / "b")
    for steps in (7, 8):  # a resume holds out the same rows
        result = run(
            "d",
            f"Run.steps = {steps}",
            data=ROWS[90:99],
            eval_data=[*ROWS[:25], *ROWS[100:102]],
            start_from=tmp_path / "c",
        )
    assert 2 <= result.evaluations[-1]["questions"] <= 7
    assert not asked & {x["question"] for x in RunFolder(tmp_path / "d").samples.rows()}


def test_a_refused_resume_says_how_to_branch_and_the_branch_takes_any_change(run, tmp_path, caplog):
    run("a")
    with pytest.raises(InputError, match=r"learning_rate = 0.0003 \(now 1e-05\).*Run.start_from"):
        run("a", "Optimizer.learning_rate = 1e-5")
    run("a", "Run.steps = 5", "Sampling.slots = 5")
    start = {"start_from": tmp_path / "a"}
    lower = run(
        "b", "Optimizer.learning_rate = 1e-5", "Run.steps = 6", "Objective.kl = 0.1", **start
    )
    assert lower.metrics[0]["learning_rate"] == pytest.approx(1e-5)
    assert ([x["step"] for x in lower.evaluations], "afresh" in caplog.text) == ([5, 6], False)
    run("c", "Run.steps = 6", "Allocation.strategy = 'curriculum'", optimizer=optax.lion, **start)
    assert "starts afresh" in caplog.text
    for name, change, cause in [
        ("d", "Run.steps = 2", "Set Run.steps = 6 or more"),
        ("d", "Run.start_step = 1", "none of step 1"),
        ("a/inside", "Run.steps = 6", "a folder of its own"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(name, change, **start)
        assert not (tmp_path / name).exists()
