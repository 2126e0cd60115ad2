"""The allocator's state in TRL's checkpoints."""

import numpy as np
import pytest

from adaroll_trl import checkpoint
from tests.solver.trl import runs
from tests.solver.trl.runs import make, train

SAVING = {"save_strategy": "steps", "save_steps": 3, "max_steps": 5}


@pytest.fixture(scope="module")
def saved(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(llama_folder, folder, "curriculum", config=SAVING | {"max_steps": 3})
    return folder / "checkpoint-3"


@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        ("auto", {}),
        ("until_solved", {"give_up_after": 3}),
        ("curriculum", {}),
        ("adaroll", {}),
        ("adaroll", {"refit_every": 1}),
    ],
)
def test_a_resumed_run_is_the_unbroken_one(llama_folder, tmp_path, strategy, settings):
    config = SAVING | {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 2}
    unbroken, resumed = (
        make(llama_folder, tmp_path, strategy, config=config, strategy_kwargs=settings)
        for _ in range(2)
    )
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-3"))
    assert resumed.record.waves == unbroken.record.waves[3:]
    np.testing.assert_array_equal(resumed.record.gradients, unbroken.record.gradients[3:])
    np.testing.assert_equal(resumed._strategy.state, unbroken._strategy.state)


@pytest.mark.parametrize(
    ("strategy", "rows", "cause"),
    [
        ("adaroll", runs.ROWS, "strategy='curriculum', not 'adaroll'"),
        ("auto", runs.ROWS, "strategy='curriculum', not 'auto'"),
        ("curriculum", runs.ROWS[::-1], "another train_dataset"),
        ("curriculum", runs.ROWS[:-1], "another train_dataset"),
    ],
)
def test_beliefs_about_something_else_are_refused(
    llama_folder, tmp_path, saved, strategy, rows, cause
):
    trainer = make(llama_folder, tmp_path, strategy, config=SAVING, rows=rows)
    with pytest.raises(ValueError, match=cause):
        trainer.train(resume_from_checkpoint=str(saved))


def test_a_version_1_curriculum_keeps_its_strategy_and_focus(llama_folder, tmp_path):
    def resumed(strategy, start, **arguments):
        trainer = make(llama_folder, tmp_path / "new", strategy, config=config, **arguments)
        trainer.train(resume_from_checkpoint=str(tmp_path / start))
        return trainer.record.waves

    config = SAVING | {"save_steps": 2, "max_steps": 6}
    old = train(llama_folder, tmp_path, "curriculum", config=config, strategy_kwargs={"focus": 3})
    saved = checkpoint.read(tmp_path / "checkpoint-2")
    header = {"strategy": "curriculum", "fingerprint": saved.fingerprint, "steps": 2}
    version_1 = checkpoint.FORMAT._replace(version=1)
    version_1.write(saved.path, header | {"arrays": list(saved.state)}, saved.state)

    assert resumed(runs.DEFAULT, "checkpoint-2") == old.record.waves[2:]
    assert resumed(runs.DEFAULT, "new/checkpoint-4") == old.record.waves[4:]
    assert resumed("curriculum", "checkpoint-2") == old.record.waves[2:]
    assert (
        resumed("curriculum", "checkpoint-2", strategy_kwargs={"focus": 1}) != old.record.waves[2:]
    )


def test_auto_resumes_on_other_rows_as_grpo_trainer_would(llama_folder, tmp_path, caplog):
    config = SAVING | {"max_completion_length": 1}
    train(llama_folder, tmp_path, "auto", config=config | {"max_steps": 3})
    trainer = make(llama_folder, tmp_path, "auto", config=config, rows=runs.ROWS[:8])
    trainer.train(resume_from_checkpoint=True)
    assert "another train_dataset" in caplog.text
    assert runs.logged(trainer, "adaroll/largest_group")[3] == 4


def test_grpo_trainers_checkpoint_resumes_and_a_damaged_state_does_not(
    llama_folder, tmp_path, caplog
):
    train(llama_folder, tmp_path, None, config=SAVING | {"max_steps": 3})
    trainer = make(llama_folder, tmp_path, "curriculum", config=SAVING)
    trainer.train(resume_from_checkpoint=True)
    assert "starts afresh" in caplog.text
    assert len(trainer.record.gradients) == 2

    file = tmp_path / "checkpoint-5/adaroll_state.npz"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(ValueError, match=r"adaroll_state\.npz is damaged"):
        trainer.train(resume_from_checkpoint=True)
