import json
import shutil
from pathlib import Path

import chex
import pytest

from adaroll_jax import InputError, train
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.runs.locks import occupy
from adaroll_jax.training.trainer import Trainer
from tests.quick_runs import contents, quick_config, untimed


def saved_state(config, folder):
    with Checkpoints(folder / "checkpoints", keep=9) as checkpoints:
        return checkpoints.restore(Trainer(config).state_shapes())


@pytest.fixture(scope="module")
def finished(llama_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, train(quick_config(llama_folder, "Objective.kl = 0.1"), folder)


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


@pytest.fixture
def config(llama_folder):
    return lambda *changes: quick_config(llama_folder, "Objective.kl = 0.1", *changes)


def test_the_folder_holds_what_was_run(finished, config):
    folder, result = finished
    assert load_config(str(folder / "config.gin")) == config()
    lines = (folder / "metrics.jsonl").read_text().splitlines()
    assert list(map(json.loads, lines)) == result.metrics
    assert [row["step"] for row in result.metrics] == [1, 2, 3, 4]
    promised = {"group_sizes", "successes", "reward", "loss", "grad_norm", "tokens", "seconds"}
    assert promised <= result.metrics[0].keys()
    assert [row["step"] for row in result.evaluations] == [0, 2, 4]
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["2", "4"]


def test_a_broken_run_resumes_exactly_and_keeps_its_reference(finished, folder, config, llama):
    shutil.rmtree(folder / "checkpoints" / "4")
    with (folder / "metrics.jsonl").open("a") as log:
        log.write('{"step": 5, "gro')
    assert untimed(train(config(), folder)) == untimed(finished[1])
    state = saved_state(config(), folder)
    chex.assert_trees_all_equal(state, saved_state(config(), finished[0]))
    chex.assert_trees_all_equal(state.learner.reference, llama[1])
    assert finished[1].metrics[0]["kl"] == 0 < finished[1].metrics[-1]["kl"]


def test_a_run_whose_prior_follows_the_model_resumes_exactly(config, tmp_path, scripted):
    following = config(
        *("Allocation.refit_every = 2", "Allocation.history_discount = 0.5"),
        *("Allocation.max_group = 12", "Run.eval_every = 0", "Run.steps = 6"),
        "Run.keep_checkpoints = 3",
    )
    unbroken = train(following, tmp_path)
    priors = [str(row["prior"]) for row in unbroken.metrics]
    assert list(map(priors.index, priors)) == [0, 0, 0, 3, 3, 5]
    shutil.rmtree(tmp_path / "checkpoints" / "6")  # step 4's has a fit in force and one under way
    assert untimed(train(following, tmp_path)) == untimed(unbroken)


def test_a_finished_run_is_left_as_it_is(finished, folder, config):
    before = contents(folder)
    assert train(config("Run.steps = 3"), folder) == finished[1]
    assert contents(folder) == before


def rewrite(path, old, new):
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: rewrite(f / "run.json", 'version": 1', 'version": 2'), "format version 2"),
        (lambda f: rewrite(f / "checkpoints/4/format/metadata", "1", "2"), "format version 2"),
        (lambda f: rewrite(f / "run.json", 'print": "', 'print": "0'), "have since changed"),
        (lambda f: rewrite(f / "run.json", 'seed": 0', 'seed": 1'), r"Run.seed = 1 \(now 0\)"),
        (lambda f: rewrite(f / "metrics.jsonl", '{"step": 2', "?"), "line 2 is damaged"),
        (lambda f: list(map(shutil.rmtree, f.glob("checkpoints/*/state/d"))), "cannot be restored"),
        (lambda f: shutil.rmtree(f / "checkpoints"), "logged 4 steps but has no checkpoint"),
        (lambda f: (f / "run.json").unlink(), "would overwrite"),
    ],
)
def test_a_folder_that_cannot_be_resumed_is_left_as_it_is(folder, config, damage, cause):
    damage(folder)
    before = contents(folder)
    with pytest.raises(InputError, match=cause):
        train(config("Run.steps = 5"), folder)
    assert contents(folder) == before


def test_a_run_that_stopped_before_its_first_checkpoint_starts_again(finished, folder, config):
    shutil.rmtree(folder / "checkpoints")
    (folder / "metrics.jsonl").write_text(json.dumps(finished[1].metrics[0]) + "\n")
    assert untimed(train(config(), folder)) == untimed(finished[1])


def test_a_second_run_in_the_same_folder_is_refused(folder, config):
    with occupy(folder), pytest.raises(InputError, match="another run is using"):
        train(config(), folder)


@pytest.fixture
def format_1(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1", tmp_path / "stored"))


def test_a_stored_run_of_format_1_resumes(format_1):
    stored = RunFolder("run").metrics.rows()
    shutil.rmtree("run/checkpoints/2")
    metrics = train(load_config("run/config.gin", ["Run.steps = 3"]), "run").metrics
    assert metrics[0] == stored[0]
    assert metrics[1]["successes"] == stored[1]["successes"]
    for name in ("kl", "grad_norm"):
        assert metrics[1][name] == pytest.approx(stored[1][name], rel=1e-3)
    assert len(metrics) == 3


@pytest.mark.parametrize(
    "changes", [[], ["Data.reward = 'adaroll_jax.rewards.maths:grade_without_algebra'"]]
)
def test_a_stored_run_that_names_a_moved_reward_resumes_under_either_name(
    format_1, scripted, monkeypatch, changes
):
    for name in ("config.gin", "run.json"):
        rewrite(Path("run", name), "tests.runs:by_chance", "adaroll_jax.tasks.grading:grade")
    stored = RunFolder("run").metrics.rows()
    monkeypatch.setattr("adaroll_jax.rewards.maths.quick_grade", lambda *_: 1)
    *earlier, new = train(load_config("run/config.gin", ["Run.steps = 3", *changes]), "run").metrics
    assert (earlier, new["step"], new["reward"]) == (stored, 3, 1)
