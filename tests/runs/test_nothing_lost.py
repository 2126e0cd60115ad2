"""Awkward folders, damaged logs, and runs that cannot learn or save."""

import asyncio
import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import tensorstore

from adaroll_jax import InputError, export, load_config, load_model, train
from adaroll_jax.runs import checkpoints
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import Log
from tests.cli.commands import adaroll
from tests.quick_runs import quick_config, untimed
from tests.rewards.test_rewards import length, odd

ODD = [*"[]*?{}()#%&+=@|:;,~$'\"\\ \t\n^!<>`-.", "%20", "é", "中", "🙂", "\u202e", "\udcff", "a1"]


def names(count, seed):
    """Between them they hold every odd piece."""
    pieces = random.Random(seed).sample(ODD, len(ODD))
    return ["".join(pieces[start::count]) for start in range(count)]


@pytest.mark.parametrize(
    "name",
    ["lr[1].orbax-checkpoint-tmp", "y" * 255, *names(2, seed=0)],
    ids=lambda x: ascii(x[:9]),
)
def test_any_name_serves_for_a_run_its_data_and_its_outputs(llama_folder, tmp_path, scripted, name):
    folder, data = tmp_path / name / name, tmp_path / name / f"{name[:99]}.csv"
    data.parent.mkdir()
    data.write_text("question,answer\n" + "".join(f"{n}+1,{n}\n" for n in range(9)))
    changes = [f"Data.source = {str(data)!r}", "Run.keep_checkpoints = 1", "Run.tensorboard = True"]
    changes.append("Run.eval_samples = 1")
    first = train(quick_config(llama_folder, *changes, "Run.steps = 2"), folder)
    status, _, errors = adaroll(
        "train", folder / "config.gin", "--workdir", folder, "--gin_param=Run.steps=3"
    )
    assert (status, "Resuming after step 2" in errors) == (0, True), errors
    assert RunFolder(folder).metrics.rows()[:2] == first.metrics
    assert [x.name for x in (folder / "checkpoints").iterdir()] == ["3"]
    assert list((folder / "tensorboard").iterdir())

    assert adaroll("report", folder, "--out", tmp_path / f"{name[:250]}.html")[0] == 0
    export(folder, tmp_path / "out" / name)
    assert load_model(tmp_path / "out" / name).generate("1")


def test_an_older_checkpoint_stays_until_the_new_one_has_been_read_back(run, tmp_path, monkeypatch):
    changes = ["Run.keep_checkpoints = 1"]
    run(*changes, "Run.steps = 2", folder="run", rewards=odd)
    described = Checkpoints._described

    def after_losing_its_index(self, step):
        (tmp_path / f"run/checkpoints/{step}/state/manifest.ocdbt").unlink()
        return described(self, step)

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "_described", after_losing_its_index)
        with pytest.raises(OSError, match="step 4 could not be read back"):
            run(*changes, folder="run", rewards=odd)
    assert [x.name for x in (tmp_path / "run/checkpoints").iterdir()] == ["2"]
    assert untimed(run(*changes, folder="run", rewards=odd)) == untimed(run(rewards=odd))


@pytest.mark.parametrize("has_total", [True, False], ids=["now", "from an earlier release"])
def test_a_log_that_was_cut_short_is_named_and_the_rollouts_still_add_up(
    run, tmp_path, caplog, has_total
):
    strategy = f"Allocation.strategy = {'dynamic_sampling' if has_total else 'uniform'!r}"
    changes = [strategy, "Run.rollouts = 300", "Run.eval_every = 0"]
    objects = {"rewards": lambda response, n: n % 2 and odd(response)}
    run(*changes, folder="run", **objects)
    log = tmp_path / "run/metrics.jsonl"
    log.write_text(log.read_text()[: len(log.read_text().splitlines()[0]) + 20])
    if not has_total:
        (tmp_path / "run/checkpoints/4/format/metadata").write_text('{"format_version": 1}')

    resumed, whole = (
        run(*changes, "Run.steps = 99", folder=x, **objects) for x in ("run", "whole")
    )
    assert "has lost steps 2 to 4" in caplog.text
    assert untimed(resumed)[1:] == untimed(whole)[4:] != []


def test_a_run_that_cannot_learn_is_saved_and_fails_each_time_until_mended(run, tmp_path):
    changes = ["Run.steps = 50", "Run.max_failed_steps = 3", "Run.checkpoint_every = 0"]
    with pytest.raises(InputError, match="steps 1 to 3, every rollout was ungraded"):
        run(*changes, folder="run", rewards=lambda: None)
    assert (tmp_path / "run/checkpoints/3").is_dir()
    assert len(run(*changes, "Run.steps = 6", folder="run", rewards=lambda: 1).metrics) == 6
    for _ in range(2):  # the second finds it finished
        with pytest.raises(InputError, match="steps 1 to 2"):
            run("Run.steps = 2", folder="short", rewards=lambda: None)


def test_gradients_that_are_never_finite_end_the_run(llama_folder, tmp_path, unsaved):
    with pytest.raises(InputError, match="steps 1 to 4, the gradient was not finite"):
        train(
            quick_config(llama_folder, "Run.eval_every = 0"),
            tmp_path,
            advantage=lambda rewards, _: rewards / 0,
        )


@pytest.mark.usefixtures("unsaved")
def test_a_report_that_cannot_be_written_leaves_nothing(run, tmp_path, monkeypatch):
    run(folder="run", rewards=length)
    monkeypatch.setattr("os.fsync", lambda _: Path("/dev/null/full").touch())
    assert adaroll("report", tmp_path / "run", "--out", tmp_path / "out/r.html")[0] == 1
    assert list((tmp_path / "out").iterdir()) == []


def test_a_late_message_to_a_closed_event_loop_is_silent_and_other_faults_are_not(
    tmp_path, monkeypatch
):
    faults = []
    monkeypatch.setattr(sys, "unraisablehook", lambda x: faults.append(x.exc_type))
    silence = checkpoints._silence_closed_event_loops.__wrapped__  # as a process's first call
    monkeypatch.setattr(checkpoints, "_silence_closed_event_loops", silence)
    with Checkpoints(tmp_path, keep=1):
        pass
    (promise, future), loop = tensorstore.Promise.new(), asyncio.new_event_loop()
    future.add_done_callback(lambda _: loop.call_soon_threadsafe(print))
    future.add_done_callback(lambda _: 1 / 0)
    loop.close()
    promise.set_result(1)
    assert faults == [ZeroDivisionError]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("\nRun.steps = " + "[" * 5000 + "]" * 5000, "line 2: .*(recursion depth|too many nested)"),
        ("\nRun.steps = 6.bad", "line 2: the value is not one number.* 'Run.steps = 6.bad'"),
        ("".join(f"M{n} = %M{n + 1}\n" for n in range(5000)) + "Run.steps = %M0", "nested more"),
    ],
    ids=["brackets", "a bad number", "macros"],
)
def test_a_config_that_cannot_be_parsed_names_the_place(tmp_path, text, cause):
    (tmp_path / "a.gin").write_text(text)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "a.gin")


def test_a_stored_run_keeps_the_rules_for_text_that_it_began_with(
    llama_folder, tmp_path, scripted, monkeypatch
):
    rows = [{"question": f"{n % 3}<turn>", "answer": "2"} for n in range(9)]
    (tmp_path / "held.jsonl").write_text("\n".join(map(json.dumps, rows)))
    config = quick_config(llama_folder, f"Data.eval_source = '{tmp_path}/held.jsonl'")
    with monkeypatch.context() as patch:
        patch.setattr("adaroll_jax.training.origin.ROWS_VERSION", 1)
        train(config.replace({"Run.steps": 2}), tmp_path / "old")
    record = json.loads((tmp_path / "old/run.json").read_text())
    del record["text_version"], record["rows_version"], record["objects"]
    (tmp_path / "old/run.json").write_text(json.dumps(record))

    assert train(config, tmp_path / "old").evaluations[-1]["questions"] == 5
    shutil.rmtree(tmp_path / "old")
    assert train(config, tmp_path / "old").evaluations[-1]["questions"] == 3


def test_a_step_that_the_log_cannot_take_is_saved_with_its_line(run, tmp_path, monkeypatch, caplog):
    append = Log.append

    def failing(self, row):
        if row["step"] == 3:
            raise OSError("the log is read-only")
        append(self, row)

    with monkeypatch.context() as patch:
        patch.setattr(Log, "append", failing)
        with pytest.raises(OSError, match="read-only"):
            run(folder="run", rewards=odd)
    assert (tmp_path / "run/checkpoints/3").is_dir()
    assert untimed(run(folder="run", rewards=odd)) == untimed(run(rewards=odd))
    assert "has lost" not in caplog.text
