"""Allocators, advantages, optimisers and callbacks that are passed to `train`, and resuming."""

import functools
import json
import linecache
import runpy
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import optax
import pytest

from adaroll_jax import Allocator, Callback, InputError, Reuse, compare, train
from adaroll_jax.runs.fingerprints import describe, has_changed
from tests.own_rows import NO_EVALUATION, ROWS
from tests.quick_runs import contents, quick_config, untimed
from tests.rewards.test_rewards import length, odd
from tests.scripted import ScriptedEngine
from tests.training.test_own_allocator import Rotating
from tests.training.test_trainer import start, take_step


def weights(result):
    return result.model._model.load_params()


def test_an_allocator_is_passed_as_an_instance_or_as_a_class(run):
    mine = Rotating(batch_size=4, group_size=8, min_group=2, stride=1)
    passed = run(rewards=odd, allocator=mine)
    assert [row["group_sizes"][0] for row in passed.metrics] == [11, 7, 7, 2]
    made = run("Allocation.options = {'stride': 1}", rewards=odd, allocator=Rotating)
    assert untimed(made) == untimed(passed)


def test_an_advantage_is_a_function_and_a_redefined_one_is_not_stale(llama_folder, scripted):
    def advantages(*changes, **objects):
        take_step(*start(llama_folder, *changes, **objects))
        return scripted[-1].rows.advantage

    def scaled(rewards, groups):
        return scale * (rewards - groups.mean(rewards))

    centred = advantages("Objective.advantage = 'centered'")
    assert centred.any()
    for scale in (2, 3):
        assert advantages(advantage=scaled) == pytest.approx(scale * centred, rel=1e-4)


def test_an_optax_optimiser_gets_the_clipped_gradient(run, llama, scripted):
    result = run(
        "Optimizer.max_grad_norm = 0.5", folder="run", rewards=length, optimizer=optax.sgd(2.0)
    )
    count = sum(x.size for x in jax.tree.leaves(llama[1]))
    moved = jax.tree.map(lambda x: x - 4 * 2.0 * 0.5 / count**0.5, llama[1])
    chex.assert_trees_all_close(weights(result), moved, atol=1e-5)


@pytest.mark.parametrize("optimizer", [optax.lion, optax.adafactor(1e-2), optax.sgd(0.1)])
def test_an_optimisers_state_resumes_exactly(run, optimizer):
    objects = {"rewards": length, "optimizer": optimizer}
    run("Run.steps = 2", NO_EVALUATION, folder="broken", **objects)
    results = (run(NO_EVALUATION, folder=x, **objects) for x in ("broken", "whole"))
    chex.assert_trees_all_equal(*map(weights, results))


def test_a_callback_sees_each_step_and_evaluation_and_can_stop_the_run(run, tmp_path):
    events = []

    class Watch(Callback):
        def __call__(self, step):
            events.append(("step", step.number, step.evaluation["step"], len(step.rollouts)))
            if step.number == 3:
                step.stop()

        def on_evaluation(self, step):
            events.append(("evaluation", step.number, step.evaluation["step"], len(step.rollouts)))

    stopped = run(folder="run", rewards=odd, callbacks=[Watch()])
    assert events == [
        *[("evaluation", 0, 0, 0), ("step", 1, 0, 32), ("step", 2, 0, 32)],
        *[("evaluation", 2, 2, 32), ("step", 3, 2, 32), ("evaluation", 3, 3, 32)],
    ]
    assert (len(stopped.metrics), (tmp_path / "run/checkpoints/3").is_dir()) == (3, True)
    raised = run("Run.steps = 5", folder="run", rewards=odd)
    assert untimed(raised)[:4] == untimed(run(rewards=odd))[:4]


def test_a_callbacks_own_error_comes_out_after_its_step_is_saved(run, tmp_path):
    with pytest.raises(ZeroDivisionError):
        run(folder="run", rewards=odd, callbacks=[lambda step: 1 / (3 - step.number)])
    assert (tmp_path / "run/checkpoints/3").is_dir()


@pytest.mark.parametrize(
    ("objects", "cause"),
    [
        ({"allocator": "uniform"}, "allocator must be a subclass"),
        ({"optimizer": 1e-3}, "optimizer must be an Optax"),
        ({"optimizer": lambda: None}, "optimizer must be an Optax"),
        ({"advantage": lambda rewards: rewards}, "advantage must be a JAX function"),
        ({"callbacks": [Callback]}, "a callback must be a function"),
        ({"eval_data": {}}, "eval_data must be rows"),
    ],
)
def test_an_object_of_the_wrong_kind_is_named_before_anything_is_written(
    run, tmp_path, objects, cause
):
    with pytest.raises(InputError, match=cause):
        run(folder="run", rewards=odd, **objects)
    assert not (tmp_path / "run").exists()


def test_a_resume_with_other_objects_is_refused(run, tmp_path):
    objects = {"rewards": [odd, length], "success": "odd", "optimizer": optax.lion(0.1)}
    run("Run.steps = 1", folder="run", **objects)
    before = contents(tmp_path / "run")
    for change, cause in [
        ({"optimizer": None}, "was passed .*optimizer in Python"),
        ({"optimizer": optax.adam(0.1)}, "ScaleByLionState.* cannot take over"),
        ({"allocator": Allocator}, "this one is passed .*allocator"),
        ({"rewards": [odd]}, "rewards/length"),
        ({"success": "length"}, "Data.success = 'odd'"),
        ({"reward_weights": {"odd": 2}}, "Data.reward_weights"),
        ({"data": [row | {"n": 0} for row in ROWS]}, "questions or tokenizer have since changed"),
    ]:
        with pytest.raises(InputError, match=cause):
            run(folder="run", **objects | change)
        assert contents(tmp_path / "run") == before, cause


CELLS = [
    "LIMIT = 3",
    "def helper(text): return text in {'1', '2', 'a'}",
    "def reward(response): return any(helper(x) for x in response[:LIMIT])",
    "def unrelated(): return 5",
]


def run_as_a_notebook(cells, monkeypatch):
    """IPython puts each cell into linecache, under a name that changes when it is run again."""
    names = {"__name__": "__main__"}
    for cell in cells:
        name = f"/cells/{len(linecache.cache)}.py"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, [cell], name))
        exec(compile(cell, name, "exec"), names)
    return names["reward"]


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [("5", "6", False), ("= 3", "= 4", True), ("any", "all", True), ("'2'", "'3'", True)],
)
def test_only_the_cells_that_a_function_reaches_count(monkeypatch, old, new, changed):
    before, after = (
        describe(run_as_a_notebook(cells, monkeypatch), passed=True)
        for cells in (CELLS, [cell.replace(old, new) for cell in CELLS])
    )
    assert has_changed(before, after) == changed


def test_bound_arguments_count_and_a_fingerprint_by_another_method_does_not():
    for make in (optax.sgd, lambda rate: functools.partial(odd, rate)):
        slow, same, fast = (describe(make(rate), passed=True) for rate in (0.1, 0.1, 0.2))
        assert (has_changed(slow, same), has_changed(slow, fast)) == (False, True)
    assert not has_changed(slow | {"fingerprint": "cpython-311:0123456789abcdef"}, fast)


def test_a_reward_whose_file_was_edited_is_named_once(run, tmp_path, caplog):
    file, source = tmp_path / "mine.py", "\n".join(CELLS)
    for steps, text in enumerate([source, source, source.replace("any", "not any")], start=1):
        file.write_text(text)
        reward = runpy.run_path(str(file), run_name="mine")["reward"]
        run(f"Run.steps = {steps}", NO_EVALUATION, folder="run", rewards=reward)
        assert caplog.text.count("rewards/reward (mine:reward) has changed") == (steps == 3)


def test_a_fingerprint_is_the_same_in_another_process(tmp_path):
    file, describing = tmp_path / "mine.py", sys.modules[describe.__module__].__file__
    last = f"found = runpy.run_path({describing!r})['describe'](reward, passed=True)"
    file.write_text("\n".join(["import runpy", *CELLS, last, "print(found)"]))
    output = subprocess.check_output([sys.executable, file], text=True)
    assert output.strip() == str(runpy.run_path(str(file), run_name="__main__")["found"])


def test_one_run_leaves_nothing_to_the_next_unless_they_share_a_reuse(
    tmp_path, monkeypatch, scripted, unsaved
):
    warm_starts = []

    def learn(tuning, load_params, *_):
        return warm_starts.append(tuning._model.network) or load_params()

    monkeypatch.setattr("adaroll_jax.training.trainer.Reuse", Reuse)  # as it is outside the tests
    monkeypatch.setattr("adaroll_jax.training.fine_tuning.FineTuning.run", learn)
    changes = "WarmStart.steps = 1", "Run.steps = 0", NO_EVALUATION
    config, shared = quick_config("tiny", *changes), Reuse()
    for number, reuse in enumerate([None, None, shared, shared]):
        train(config, tmp_path / str(number), reuse=reuse)
    assert len(warm_starts) == len(set(warm_starts)) == 3


def test_the_packages_have_no_import_cycle():
    import graphlib

    import grimp

    graph = grimp.build_graph("adaroll_jax", "adaroll_solver", cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100


@pytest.mark.usefixtures("unsaved")
def test_compare_takes_configs_rows_and_an_arms_own_objects(llama_folder, tmp_path, scripted):
    config = quick_config(llama_folder, "Run.steps = 2", "Run.eval_samples = 3")
    arms = {"base": config, "mine": (config, {"allocator": Allocator(batch_size=3, group_size=2)})}
    comparison = compare(
        arms, tmp_path, seeds=[4, 7], data=ROWS, rewards=[odd, length], success="odd"
    )
    assert [arm["rollouts"] for arm in comparison["arms"].values()] == [64, 12]
    lasts = [
        Path(tmp_path, f"mine/seed-{k}/eval.jsonl").read_text().splitlines()[-1] for k in (4, 7)
    ]
    reward = np.mean([json.loads(line)["reward"] for line in lasts])
    assert comparison["arms"]["mine"]["reward"]["mean"] == pytest.approx(reward)
    assert f"{reward:.3f} (" in repr(comparison)


def test_an_engine_is_passed_as_an_object_or_as_what_makes_one(run, monkeypatch):
    class Watched(ScriptedEngine):
        def submit(self, jobs):
            temperatures.update(job.distribution.temperature for job in jobs)
            super().submit(jobs)

    def make(model, settings):
        return Watched(settings.slots)

    temperatures, greedy = set(), "Run.eval_temperature = 0"
    expected = untimed(run(greedy, rewards=length))
    monkeypatch.setattr("adaroll_jax.sampling.sampler.PagedEngine", None)
    for engine in (make, Watched(8)):
        assert untimed(run(greedy, rewards=length, engine=engine)) == expected
    assert temperatures == {0, 1}
    with pytest.raises(InputError, match="engine must be an instance of a subclass of Engine"):
        run(rewards=length, engine="vllm")
