import collections
import contextlib
import json
import shutil
import signal
import sys
import threading
from unittest import mock

import jax
import markdown  # which TensorBoard renders text with
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from adaroll_jax import train
from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.logs import Log
from adaroll_jax.study.report import render_report
from adaroll_jax.study.run_log import RunLog
from adaroll_jax.training.callbacks import Reporting
from adaroll_jax.training.diagnostics import (
    LONGEST_TEXT,
    QuestionCounts,
    is_snapshot_step,
    rollout_row,
)
from adaroll_jax.training.trackers import trackers
from tests.quick_runs import quick_config

ROWS = [{"question": f"{n}+0", "answer": str(n)} for n in range(12)]
ROWS[5]["answer"] = "a wrong gold " + "9" * 2 * LONGEST_TEXT + " end"


def right(response, answer):
    return float(answer.isdigit() and len(response) > 1)


@pytest.fixture
def run(llama_folder, tmp_path, scripted):
    def run(folder, *changes, **objects):
        usual = "Data.reward = None", "Run.eval_every = 0", "Allocation.strategy = 'uniform'"
        config = quick_config(llama_folder, *usual, "Run.checkpoint_every = 0", *changes)
        held_out = [{"question": "1+1", "answer": "2"}]
        train(config, tmp_path / folder, data=ROWS, eval_data=held_out, rewards=right, **objects)
        return RunFolder(tmp_path / folder)

    return run


def stored(folder):
    paths = folder.training_samples.path, folder.beliefs.path, folder.never_solved
    return [path.read_text() for path in paths]


@pytest.mark.parametrize("strategy", ["uniform", "curriculum"])
def test_what_is_stored_agrees_with_the_rollouts_that_callbacks_saw(run, strategy):
    steps = []
    changes = f"Allocation.strategy = {strategy!r}", "Run.steps = 9"
    folder = run("run", *changes, callbacks=[steps.append])
    for step in steps:
        samples = [x for x in folder.training_samples.rows() if x["step"] == step.number]
        seen = [(x["prompt"], x["response"], x["reward"]) for x in step.rollouts]
        assert {(x["question"], x["response"], x["reward"]) for x in samples} <= set(seen)
        rewards = [reward for *_, reward in seen]
        assert (samples[0]["reward"], samples[-1]["reward"]) == (max(rewards), min(rewards))

    asked = collections.Counter(x["prompt"] for step in steps for x in step.rollouts)
    record = json.loads(folder.never_solved.read_text())
    (unsolved,) = record["questions"]
    assert (record["step"], record["asked"], record["count"]) == (9, len(asked), 1)
    assert (unsolved["question"], unsolved["attempts"]) == ("5+0", asked["5+0"])
    assert unsolved["answer"].startswith("a wrong gold")
    assert unsolved["answer"].endswith(" end")
    assert len(unsolved["answer"]) < LONGEST_TEXT + 40

    first, *_, last = folder.beliefs.rows()
    assert first["unseen"] == 12 - len({x["prompt"] for x in steps[0].rollouts})
    assert (sum(last["counts"]), last["unseen"]) == (12, 0)
    if strategy == "curriculum":  # whose log has the mean of the same beliefs
        mean = np.average(np.arange(0.05, 1, 0.1), weights=last["counts"])
        assert mean == pytest.approx(steps[-1].metrics["accuracy"], abs=0.03)
    else:
        assert (last["counts"][0], sum(last["counts"][1:3])) == (1, 0)


def test_diagnostics_survive_a_kill_and_a_log_that_fails_half_way(run, monkeypatch):
    whole = stored(run("whole", "Run.steps = 36"))
    run("broken", "Run.steps = 2")
    killed = run("broken", "Run.steps = 5")
    shutil.rmtree(killed.checkpoints / "5")
    with killed.training_samples.path.open("a") as log:
        log.write('{"step": 6, "ques')
    append, written = Log.append, []

    def failing(self, row):
        written.append(row["step"])
        if written.count(34) == 3:
            raise OSError("the disk is full")
        append(self, row)

    with monkeypatch.context() as patch:
        patch.setattr(Log, "append", failing)
        with pytest.raises(OSError, match="disk is full"):
            run("broken", "Run.steps = 36")
    assert (killed.checkpoints / "34").is_dir()
    assert stored(run("broken", "Run.steps = 36")) == whole
    assert len({frozenset(row) for row in killed.metrics.rows()}) == 1


def test_snapshots_stay_few_and_recent():
    steps = np.flatnonzero([is_snapshot_step(step) for step in range(1, 100_001)]) + 1
    assert len(steps) < 250
    assert (np.diff(steps) <= np.maximum(steps[:-1] / 16, 1)).all()


def test_counts_add_a_questions_groups_and_pass_over_lines_of_earlier_releases():
    counts = QuestionCounts(4)
    counts.add({"step": 1, "successes": [3]})
    counts.add({"step": 2, "question_ids": [2, 0, 2], "successes": [0] * 3, "failures": [4, 5, 3]})
    counts.add({"step": 3, "question_ids": [1, 3], "successes": [1, 0], "failures": [9, 0]})
    assert (counts.first_step, counts.attempts.tolist()) == (2, [5, 10, 7, 0])
    assert counts.never_solved().tolist() == [2, 0]


def test_compiling_is_timed_once_and_only_on_the_steps_own_thread():
    def compiled(start, end):
        jax.monitoring.record_event_time_span("/jax/core/compile/jaxpr_trace_duration", start, end)

    with CompileTimer() as timer:
        for span in ((1, 2), (0, 4), (3, 5), (7, 8)):
            compiled(*span)
        (other := threading.Thread(target=compiled, args=(20, 30))).start()
        other.join()
    assert timer.seconds == 6

    double = jax.jit(lambda x: 2 * x)
    for is_new in (True, False):
        with CompileTimer() as timer:
            double(1.0)
        assert (timer.seconds > 0) == is_new


def test_progress_shows_the_figures_that_a_step_has():
    progress = mock.Mock(statuses={})
    metrics = {"step": 1, "group_sizes": [1], "accuracy": 0.5, "entropy": 0.25, "grad_norm": 2}
    metrics |= {"clipped_tokens": None, "tool_errors": 3, "tool_timeouts": 0, "cut_off": 0}
    metrics |= {"rewards/a": 1, "rewards/b": 0, "grading_timeouts": 0, "grading_seconds": 0}
    Reporting(progress)(mock.Mock(metrics=metrics))
    assert progress.statuses["Training"].endswith(
        "rewards/a 1.00, rewards/b 0.00, entropy 0.25, gradient norm 2, 3 tool errors"
    )


@pytest.fixture
def wandb(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", module := mock.MagicMock(__spec__=mock.sentinel.spec))
    return module


def test_wandb_gets_nested_settings_diagnostics_and_notice_of_preemption(run, wandb, tmp_path):
    def preempt(step):
        if step.number == 3:
            signal.raise_signal(signal.SIGTERM)

    def note_what_is_saved():
        saved.append(sorted(x.name for x in (tmp_path / "run").glob("checkpoints/*")))

    saved, tracked = [], wandb.init.return_value
    tracked.mark_preempting.side_effect = note_what_is_saved
    with pytest.raises(SystemExit):
        run("run", "Run.wandb_project = 'p'", callbacks=[preempt])
    note_what_is_saved()
    assert saved == [[], ["3"]]  # it is told before the save, which a machine may not outlast
    settings = wandb.init.call_args.kwargs["config"]
    assert settings["Run"]["steps"] == 4
    assert not any("." in key for name, x in settings.items() for key in (name, *x))

    folder = run("run", "Run.wandb_project = 'p'")
    tracked.mark_preempting.assert_called_once()
    assert tracked.finish.mock_calls == [mock.call(exit_code=1), mock.call(exit_code=0)]
    assert (
        wandb.Histogram.call_args.kwargs["np_histogram"][0] == folder.beliefs.rows()[-1]["counts"]
    )
    samples, unsolved = (x.kwargs for x in wandb.Table.call_args_list[-2:])
    responses = [row[samples["columns"].index("response")] for row in samples["data"]]
    assert responses == [x["response"] for x in folder.training_samples.rows()[-4:]]
    assert "5+0" in unsolved["data"][0]


def test_a_run_that_is_interrupted_by_hand_is_not_marked_as_preempting(run, wandb, request):
    # A shell's background jobs start with SIGINT ignored.
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, earlier))
    with pytest.raises(KeyboardInterrupt):
        run(
            "run",
            "Run.wandb_project = 'p'",
            callbacks=[lambda _: signal.raise_signal(signal.SIGINT)],
        )
    wandb.init.return_value.mark_preempting.assert_not_called()


def test_a_transcript_is_stored_tracked_and_reported_turn_by_turn(run, wandb, monkeypatch):
    turns = {"user": "the task", "assistant": "add(1, 2)", "tool": "<b>3" + "0" * LONGEST_TEXT}
    transcript = [{"role": role, "content": content} for role, content in turns.items()]
    monkeypatch.setattr(
        "adaroll_jax.training.diagnostics.rollout_row",
        lambda *given: rollout_row(*given) | {"transcript": transcript},
    )
    folder = run("run", "Run.steps = 1", "Run.wandb_project = 'p'")
    *kept, long = folder.training_samples.rows()[0]["transcript"]
    assert (kept, "[4 characters left out]" in long["content"]) == (transcript[:2], True)
    tracked = wandb.Table.call_args_list[0].kwargs["data"][0][-1]
    assert tracked.startswith("[user] the task\n[assistant] add(1, 2)\n[tool] <b>3")
    page = render_report({"run": [RunLog.read(folder.path)]})
    assert '<div class="role">tool</div><div class="text">&lt;b&gt;3' in page


def test_tensorboard_shows_a_response_as_text_and_the_beliefs_as_a_histogram(
    llama_folder, tmp_path
):
    config = quick_config(llama_folder, "Run.tensorboard = True")
    with contextlib.ExitStack() as stack:
        (tracker,) = trackers(stack, config, tmp_path, 0)
        tracker.table(
            "samples", 1, [{"response": "a\n\n# big\r![x](y) <b>\ud800"}, {"response": 1}]
        )
        tracker.histogram("beliefs", 1, [3, 0, 1])
    (file,) = (tmp_path / "tensorboard").iterdir()
    records, values = file.read_bytes(), []
    while records:  # a length, its checksum, an event, its checksum
        length = int.from_bytes(records[:8], "little")
        values += Event.FromString(records[12 : 12 + length]).summary.value
        records = records[16 + length :]
    text, beliefs = values
    shown = markdown.markdown(text.tensor.string_val[0].decode())
    assert shown.startswith("<pre><code>response: a\n\n# big\n![x](y) &lt;b&gt;")
    assert (shown.count("<"), list(beliefs.histo.bucket)) == (4, [3, 0, 1])
