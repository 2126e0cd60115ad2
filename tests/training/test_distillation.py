"""Runs that learn from a teacher."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from adaroll_jax import InputError, load_config, load_model, train
from adaroll_jax.model.base_model import shapes_of
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.stored_model import saved_step
from adaroll_jax.study.report import write_report
from adaroll_jax.training.trainer import Trainer
from tests.episodes import test_tokens as episodes
from tests.models import load, write_model
from tests.quick_runs import ROWS, by_chance, quick_config, quick_settings, untimed

PROMPTS = [{"prompt": row["question"]} for row in ROWS]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    """It has a stop token that the student lacks."""
    sizes = {"hidden_size": 48, "vocab_size": 32, "eos_token_id": 3}
    return write_model(tmp_path_factory.mktemp("teacher"), "qwen2", **sizes)


def config_of(student, *changes):
    own = ["Data.reward = None", "Allocation.strategy = 'auto'", "Optimizer.learning_rate = 1e-2"]
    return quick_config(student, *own, "Sampling.halvings = 0", *changes)


@pytest.fixture(scope="module")
def distilled(llama_folder, teacher, tmp_path_factory):
    folder, config = tmp_path_factory.mktemp("run"), config_of(llama_folder, "Run.steps = 8")
    return folder, train(config, folder, data=PROMPTS, teacher=teacher)


def test_prompts_alone_move_the_student_towards_its_teacher(distilled, tmp_path):
    folder, result = distilled
    first, last = result.evaluations[0], result.evaluations[-1]
    assert last["teacher_kl"] < 0.7 * first["teacher_kl"]
    assert (last["pass@1"], last["reward"], last["ungraded"]) == (None, None, 0)
    for row in result.metrics:
        assert (row["group_sizes"], row["accuracy"], row["ungraded"]) == ([1] * 32, None, 0)
        assert row["loss"] == pytest.approx(row["teacher_kl"])
    write_report([str(folder)], tmp_path / "report.html")
    assert "held-out teacher_kl" in (tmp_path / "report.html").read_text()


def test_the_student_stops_at_its_teachers_token_wherever_it_is_loaded(distilled, tmp_path):
    load_model(distilled[0]).export(tmp_path / "model")
    generation = json.loads((tmp_path / "model/generation_config.json").read_text())
    assert sorted(generation["eos_token_id"]) == [1, 2, 3]


def test_a_resume_is_exact_and_refuses_a_changed_teacher(
    llama_folder, teacher, distilled, tmp_path
):
    own, moved, run = shutil.copytree(teacher, tmp_path / "own"), tmp_path / "moved", tmp_path / "r"
    train(config_of(llama_folder), run, data=PROMPTS, teacher=own)
    own.rename(moved)
    write_model(own, "qwen2", hidden_size=48, vocab_size=32, eos_token_id=3, initializer_range=0.2)
    longer = config_of(llama_folder, "Run.steps = 8")
    with pytest.raises(InputError, match="differs in its weights from the one"):
        train(longer, run, data=PROMPTS, teacher=own)
    config = json.loads((teacher / "config.json").read_text()) | {"rms_norm_eps": 0.1}
    shutil.copytree(teacher, own, dirs_exist_ok=True)
    (own / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="differs in its norm_eps"):
        train(longer, run, data=PROMPTS, teacher=own)
    assert untimed(train(longer, run, data=PROMPTS, teacher=moved)) == untimed(distilled[1])


def test_answers_give_accuracy_and_change_nothing_that_is_learnt(
    llama_folder, teacher, distilled, tmp_path, unsaved, monkeypatch
):
    rows = [{"prompt": x["question"], "answer": "7" * (n % 2)} for n, x in enumerate(ROWS)]
    monkeypatch.setattr(
        "adaroll_jax.rewards.maths.quick_grade", lambda text, *_, **__: len(text) % 2
    )
    result = train(config_of(llama_folder), tmp_path, data=rows, teacher=teacher)
    for ours, theirs in zip(result.metrics, distilled[1].metrics, strict=False):
        assert ours["grad_norm"] == pytest.approx(theirs["grad_norm"], rel=1e-4)
    assert max(row["accuracy"] for row in result.metrics) > 0
    assert result.evaluations[-1]["ungraded"] == 0 <= result.evaluations[-1]["pass@8"]


def test_with_a_reward_every_rollout_has_the_kl(llama_folder, teacher, tmp_path, unsaved):
    def sometimes(response, answer):
        return by_chance(response, answer) if int(answer) % 3 else None

    config = config_of(llama_folder, "Run.steps = 2", "Run.eval_every = 0")
    first, second = train(config, tmp_path, rewards=sometimes, teacher=teacher).metrics
    assert (first["group_sizes"], second["allocator"]) == ([8] * 4, "auto")
    assert first["ungraded"] + second["ungraded"] > 0
    assert all(row["trained_tokens"] == row["tokens"] for row in (first, second))


def test_its_config_goes_on_with_a_reward_under_the_default_strategy(distilled, tmp_path, scripted):
    config = load_config(distilled[0] / "config.gin", ["Teacher.source = None", "Run.steps = 10"])
    rows = train(config, tmp_path, rewards=by_chance, data=ROWS, start_from=distilled[0]).metrics
    assert [row["allocator"] for row in rows] == ["auto", "auto"]
    assert scripted[0].rows.advantage.any()


def test_a_run_teaches_its_own_branch_nothing(distilled, llama_folder, tmp_path, unsaved):
    config = config_of(llama_folder, "Run.steps = 9", "Run.eval_every = 0")
    run = distilled[0]
    (row,) = train(config, tmp_path, data=PROMPTS, start_from=run, teacher=run).metrics
    assert abs(row["teacher_kl"]) < 1e-6 < distilled[1].metrics[-1]["teacher_kl"]


@pytest.mark.slow
def test_adapters_learn_under_a_lag_and_can_teach(llama_folder, teacher, tmp_path):
    config = config_of(llama_folder, "Model.lora_rank = 2", "Run.lag = 1", "Run.steps = 6")
    config = config.replace({"Run.keep_best": "teacher_kl", "Run.keep_checkpoints": 1})
    result = train(config, tmp_path / "run", data=PROMPTS, teacher=teacher)
    assert result.evaluations[-1]["teacher_kl"] < 0.9 * result.evaluations[0]["teacher_kl"]
    result.model.export(tmp_path / "adapter", adapter=True)
    assert sorted(load(tmp_path / "adapter")[0].tokenizer.stop_ids) == [1, 2, 3]
    assert shapes_of(str(tmp_path / "adapter")) == shapes_of(str(llama_folder))
    best = min(result.evaluations, key=lambda row: row["teacher_kl"])["step"]
    assert saved_step(RunFolder(tmp_path / "run"), "best") == best > 0
    checksums = {
        Trainer(config.replace({"Teacher.source": source})).teacher.description()["weights"]
        for source in (tmp_path / "run", tmp_path / "adapter", llama_folder)
    }
    assert len(checksums) == 2


def test_in_an_episode_the_kl_is_that_of_the_students_own_tokens(
    llama_folder, teacher, tmp_path, unsaved
):
    config = quick_config(llama_folder, *episodes.SETTINGS, "Run.steps = 1", "Run.eval_every = 0")
    task = {"data": episodes.ROWS, "environment": episodes.ThreeTurns}
    (row,) = train(config, tmp_path, teacher=teacher, **task).metrics
    assert (row["turns"], row["trained_tokens"]) == (3, row["tokens"])
    assert row["teacher_kl"] > 0.01


@pytest.mark.slow
def test_a_mesh_learns_from_a_teacher_what_one_device_does(llama_folder, teacher, tmp_path):
    changes = ["Run.steps = 1", "Run.eval_every = 0", f"Teacher.source = {str(teacher)!r}"]
    changes += ["Sampling.halvings = 0"]
    (alone,) = train(quick_config(llama_folder, *changes), tmp_path / "alone").metrics
    words = [sys.executable, "-m", "adaroll_jax", "train", "tiny", "--workdir", tmp_path / "mesh"]
    words += [f"--gin_param={x}" for x in quick_settings(llama_folder, *changes, "Mesh.tensor = 2")]
    subprocess.run(words, env=os.environ | {"JAX_NUM_CPU_DEVICES": "4"}, check=True)
    (divided,) = RunFolder(tmp_path / "mesh").metrics.rows()
    for name in ("teacher_kl", "grad_norm"):
        assert divided[name] == pytest.approx(alone[name], rel=1e-4)


def test_in_bfloat16_it_is_held_narrow_and_is_the_same_teacher(llama_folder, teacher):
    config = config_of(llama_folder, f"Teacher.source = {str(teacher)!r}")
    wide, narrow = (
        Trainer(config.replace({"Model.dtype": x})).teacher for x in ("float32", "bfloat16")
    )
    assert narrow.load_params()["layers"]["up"]["kernel"].dtype.name == "bfloat16"
    assert wide.params["layers"]["up"]["kernel"].dtype == np.float32
    assert narrow.description() == wide.description()


def test_a_teacher_that_cannot_serve_is_refused_at_the_start(llama_folder, tmp_path):
    short = write_model(tmp_path / "short", max_position_embeddings=8, dtype=torch.bfloat16)
    for config, source, cause in [
        (load_config("tiny"), llama_folder, "another vocabulary.*the id 0 is '<s>' to it"),
        (config_of(llama_folder), short, "context of 8 positions is too short"),
        (config_of(llama_folder), tmp_path, "Teacher.source .* cannot be loaded"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(config, tmp_path / "run", teacher=source)
    assert not (tmp_path / "run").exists()
