"""A resume or a branch takes the steps and the rates that were asked for, or is refused."""

import ast
import json
import math
import random
import re
import shutil
import signal
from pathlib import Path

import chex
import optax
import pytest

from adaroll_jax import InputError, Result, export, load_config, load_model, train
from adaroll_jax.model.lora import split as lora_split
from adaroll_jax.runs.folder import RunFolder
from tests.quick_runs import ROWS, contents, quick_config, untimed
from tests.scripted import ScriptedGradient

PEAK, BATCH = 3e-4, 4
QUIET = ("Run.eval_every = 0", "Run.checkpoint_every = 0", "Allocation.strategy = 'uniform'")
COSINE, LINEAR = "Optimizer.schedule = 'cosine'", "Optimizer.schedule = 'linear'"
HELD_OUT = ROWS[-2:]
TUNING = ("WarmStart.steps = 2", "WarmStart.batch_size = 4", "Run.steps = 1")


def pairs(sign):
    return [{"prompt": f"{n}{sign}2", "completion": str(n)} for n in range(9)]


@pytest.fixture
def run(llama_folder, tmp_path, scripted, monkeypatch):
    """With `like`, the settings are those of that run's config.gin."""
    monkeypatch.chdir(tmp_path)

    def run(name, *changes, like=None, **objects):
        if like:
            return train(load_config(f"{like}/config.gin", changes), name, **objects)
        return train(quick_config(llama_folder, *QUIET, *changes), name, **objects)

    return run


def rates(result):
    return pytest.approx([row["learning_rate"] / PEAK for row in result.metrics], abs=1e-5)


def cosine(steps):
    return [(1 + math.cos(math.pi * n / steps)) / 2 for n in range(steps)]


def weights(name):
    return load_model(name)._model.load_params()


def test_a_decayed_run_is_not_extended_and_its_branch_decays_anew(run):
    run("a", COSINE)
    before = contents(Path("a"))
    for changes, like in [([], "a"), ([COSINE], None)]:
        with pytest.raises(InputError, match=r"is 0 after step 4.*Run.start_from = 'a'"):
            run("a", *changes, "Run.steps = 7", like=like)
    assert contents(Path("a")) == before
    assert rates(run("b", "Run.steps = 7", like="a", start_from="a")) == cosine(3)
    assert RunFolder("b").config().optimizer.decay_steps == 7
    with pytest.raises(InputError, match=r"0 after step 2 of 4. Set Optimizer.decay_steps = 4"):
        run("c", COSINE, "Optimizer.decay_steps = 2")


def test_a_rate_of_0_that_was_asked_for_or_stored_is_not_refused(run, monkeypatch):
    early = (COSINE, "Optimizer.decay_steps = 2")
    assert rates(run("a", *early, "Optimizer.learning_rate = 0.0")) == [0] * 4
    assert len(run("b", *early, optimizer=optax.sgd(0.1)).metrics) == 4
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("adaroll_jax.training.start._check_rates", lambda *_: None)
        run("c", *early, "Run.checkpoint_every = 2")
    shutil.rmtree("c/checkpoints/4")
    assert rates(run("c", like="c")) == [1, 0.5, 0, 0]


def test_a_changed_schedule_starts_at_the_branch_and_any_other_goes_on(run):
    parent = (COSINE, "Optimizer.minibatches = 4", "Run.checkpoint_every = 2")
    whole, middle = run("a", *parent), (*parent, "Run.start_step = 2")
    fewer = run("b", COSINE, "Run.steps = 7", start_from="a")
    warm = run("c", "Optimizer.warmup_steps = 3", "Run.steps = 9", start_from="a")
    assert (rates(fewer), rates(warm)) == (cosine(3), [0.25, 0.5, 0.75, 1, 1])

    same = run("d", *middle, start_from="a")
    assert untimed(same) == untimed(whole)[2:]
    chex.assert_trees_all_equal(weights("a"), weights("d"))
    half = run("e", *middle, f"Optimizer.learning_rate = {PEAK / 2}", start_from="a")
    assert rates(half) == [x / 2 for x in cosine(4)[2:]]


@pytest.mark.parametrize("make", [optax.sgd, optax.inject_hyperparams(optax.sgd)])
def test_an_optimiser_of_ones_own_gets_the_branchs_schedule(run, scripted, make):
    """SGD's move, from a gradient that is clipped to a norm of 1, is as long as its rate."""
    run("a", LINEAR, "Run.steps = 2", optimizer=make)
    run("b", LINEAR, "Run.steps = 4", optimizer=make, start_from="a")
    moved = optax.tree.norm(optax.tree.sub(weights("b"), weights("a")))
    assert moved == pytest.approx(PEAK * (1 + 0.5), rel=0.02)


def test_epochs_count_passes_over_the_present_rows(run):
    def steps(name, epochs, rows, *changes, **more):
        result = run(
            name, f"Run.epochs = {epochs}", *changes, data=rows, eval_data=HELD_OUT, **more
        )
        return [row["step"] for row in result.metrics]

    old, new = ROWS[:12], ROWS[20:28]
    assert steps("a", 1, old) == [1, 2, 3]
    assert steps("b", 1, new, start_from="a") == [4, 5]
    assert steps("b", 1.5, new, start_from="a") == [4, 5, 6]
    assert steps("c", 2, new, "Allocation.batch_size = 2", start_from="b") == [7, 8]
    with pytest.raises(InputError, match=r"has made 2 passes.*Run.epochs = 3"):
        steps("d", 1, new, start_from="c")
    longer = run("a", "Run.steps = 4", like="a", data=old, eval_data=HELD_OUT)
    assert len(longer.metrics) == 4


@pytest.mark.parametrize("strategy", ["uniform", "adaroll"])
def test_a_pass_asks_each_row_once_across_branches(run, strategy):
    steps, new = [], ROWS[20:40]
    given = {"eval_data": HELD_OUT, "callbacks": [steps.append]}
    chosen = f"Allocation.strategy = {strategy!r}"
    run("a", chosen, "Run.steps = 2", data=ROWS[:12], eval_data=HELD_OUT)
    run("b", chosen, "Run.steps = 4", data=new, start_from="a", **given)
    run(
        "c",
        chosen,
        "Run.epochs = 1",
        "Allocation.batch_size = 6",
        data=new,
        start_from="b",
        **given,
    )
    asked = [prompt for step in steps for prompt in {x["prompt"] for x in step.rollouts}]
    assert sorted(asked) == sorted(row["question"] for row in new)


def test_a_branch_that_can_take_no_step_says_why(run):
    run("a")
    with pytest.raises(InputError, match=r"counts on from step 4.*Run.steps = 5"):
        run("b", start_from="a")
    with pytest.raises(InputError, match=r"its parent's 128. Set Run.rollouts = 192"):
        run("b", "Run.steps = 9", "Run.rollouts = 64", start_from="a")
    assert not Path("b").exists()
    assert len(run("b", "Run.steps = 9", "Run.rollouts = 192", start_from="a").metrics) == 2


@pytest.mark.parametrize("lora", [0, 2])
def test_a_branch_fine_tunes_its_parents_weights_and_resumes_without_it(
    run, scripted, monkeypatch, lora
):
    rank, gradient, seen = f"Model.lora_rank = {lora}", ScriptedGradient.__call__, []
    run("a", rank, "Run.steps = 2")

    def watched(self, params, *others, **options):
        seen.append(float(optax.tree.sum(params)))
        if len(seen) == 4:  # the first step of the second branch
            signal.raise_signal(signal.SIGINT)
        return gradient(self, params, *others, **options)

    monkeypatch.setattr(ScriptedGradient, "__call__", watched)
    settings = (rank, *TUNING, "Run.steps = 3")
    given = {"demonstrations": pairs("*"), "start_from": "a", "eval_data": HELD_OUT}
    whole = run("b", *settings, **given)
    assert [[row["step"] for row in x] for x in (whole.warm_start, whole.metrics)] == [[1, 2], [3]]
    learnt = lora_split(weights("a"))[0]
    assert seen[0] == pytest.approx(float(optax.tree.sum(learnt)), rel=1e-6)
    assert seen[0] != seen[1] != seen[2]

    with pytest.raises(KeyboardInterrupt):
        run("c", *settings, **given)
    shutil.rmtree("a")
    resumed = run("c", *settings, **given)
    assert (resumed.warm_start, untimed(resumed)) == (whole.warm_start, untimed(whole))
    chex.assert_trees_all_equal(weights("b"), weights("c"))
    assert json.loads(Path("c/run.json").read_text())["started_from"]["rollouts"] == 64


def test_a_branch_does_not_learn_its_parents_file_again_unless_it_is_asked_to(run):
    def write(sign):
        Path("shown.jsonl").write_text("\n".join(map(json.dumps, pairs(sign))))

    def tuned(name, *changes):
        return len(run(name, "Run.steps = 3", *changes, like="a", start_from="a").warm_start)

    write("*")
    run(
        "a",
        *TUNING,
        "WarmStart.source = 'shown.jsonl'",
        "Run.steps = 2",
        "Run.checkpoint_every = 1",
    )
    assert (tuned("same"), tuned("more", "WarmStart.steps = 3")) == (0, 3)
    write("/")
    assert tuned("edited") == 2
    Path("shown.jsonl").unlink()
    run("b", "Run.start_step = 1", like="a", start_from="a")
    chex.assert_trees_all_equal(weights("a"), weights("b"))


def test_a_branch_learns_the_rows_that_it_is_passed_unless_they_are_its_parents(run):
    def tuned(name, steps, sign, parent=None):
        given = {"demonstrations": pairs(sign), "start_from": parent}
        return len(run(name, *TUNING, f"Run.steps = {steps}", **given).warm_start)

    assert [tuned("a", 1, "*"), tuned("b", 2, "*", "a"), tuned("c", 3, "*", "b")] == [2, 0, 0]
    assert (tuned("d", 3, "/", "c"), tuned("c", 4, "*", "b")) == (2, 0)
    with pytest.raises(InputError, match="have since changed"):
        tuned("c", 5, "/", "b")


def test_the_epochs_of_fine_tuning_are_passes_over_the_demonstrations(run, scripted):
    settings = ("WarmStart.epochs = 2", "WarmStart.batch_size = 3", "Run.steps = 0")
    assert run("a", *settings, demonstrations=pairs("*")).warm_start[-1]["step"] == 6
    replies = [tuple(reply) for batch in scripted for reply in batch.rows.tokens.tolist()]
    assert [replies.count(reply) for reply in set(replies)] == [2] * 9


def test_a_warm_start_with_nothing_to_learn_is_refused(run):
    given = {"data": [{"prompt": str(n)} for n in range(9)], "rewards": lambda response: 1}
    with pytest.raises(InputError, match=r"nothing to learn.*WarmStart.steps = 0"):
        run("a", "WarmStart.steps = 2", **given)
    assert not Path("a").exists()


def test_a_run_of_the_first_release_branches_as_it_resumes(scripted, tmp_path, monkeypatch):
    stored = Path(__file__).parents[1] / "training/format_1"
    monkeypatch.chdir(shutil.copytree(stored, tmp_path / "stored"))
    config = load_config("run/config.gin", ["Run.steps = 4"])
    branch, resumed = train(config, "branch", start_from="run"), train(config, "run")
    assert untimed(branch)[:2] == untimed(resumed)[2:4]
    chex.assert_trees_all_equal(weights("branch"), weights("run"))


def test_a_list_of_weights_is_in_the_order_of_the_rewards(run):
    rewards = [lambda response: 1, lambda response: 10]
    result = run("a", "Run.steps = 1", rewards=rewards, reward_weights=[2, 0.5])
    assert result.metrics[0]["reward"] == 7
    named = run("c", "Run.steps = 1", "Data.reward_weights = [2, 0.5]", rewards=rewards)
    assert untimed(named) == untimed(result)
    assert result.model.evaluate(HELD_OUT, reward_weights=(3, 1))["reward"] == 13
    with pytest.raises(InputError, match=r"a list of 1.*'reward', 'reward_2'"):
        run("b", rewards=rewards, reward_weights=[2])


CHOICES = {
    "Optimizer.schedule": ["constant", "linear", "cosine"],
    "Optimizer.warmup_steps": [0, 1, 5],
    "Optimizer.decay_steps": [None, 2, 6],
    "Optimizer.final_rate_ratio": [0.0, 0.5],
    "Optimizer.updates": [1, 2],
    "Optimizer.minibatches": [1, 4],
}


def attempt(config, name, rows):
    """The result, or else the settings that the refusal's last advice spells out."""
    try:
        return train(config, name, data=rows, eval_data=HELD_OUT)
    except InputError as refusal:
        advice = re.split(r"\. Set |branch it: ", str(refusal), maxsplit=1)[1]
    found = re.findall(r"(\w+\.\w+) = ('.*?'|None|\d+)", advice)
    return {setting: ast.literal_eval(value) for setting, value in found}


@pytest.mark.parametrize("seed", range(3))
def test_any_resume_or_branch_takes_its_steps_above_a_rate_of_0_or_has_a_remedy(run, seed):
    rng, rows, remedies = random.Random(seed), ROWS[:8], 0
    run("0", COSINE, "Optimizer.minibatches = 4", "Run.steps = 2", data=rows, eval_data=HELD_OUT)
    last, step, rows_step = "0", 2, 0
    for number in range(1, 9):
        config, earlier_rows = load_config(f"{last}/config.gin"), rows
        is_branch, changes = rng.random() < 0.6, {}
        for name in rng.sample(sorted(CHOICES), rng.randint(1, 3) if is_branch else number % 2):
            changes[name] = rng.choice(CHOICES[name])
        if is_branch:
            changes["Run.start_from"] = last
            rows = rng.choice([rows, ROWS[10 * number :][: rng.choice([6, 8])]])
        rows_step = rows_step if rows == earlier_rows else step
        if rng.random() < 0.5:
            changes["Run.steps"] = step + rng.randint(not is_branch, 3)
        else:
            passes = (step - rows_step) * BATCH // len(rows)
            changes["Run.epochs"] = max(passes + rng.randint(not is_branch, 1), 1)
        config, name = config.replace(changes), str(number) if is_branch else last

        tried = []
        while not isinstance(result := attempt(config, name, rows), Result):
            assert result.keys() not in tried, "a remedy did not work"
            tried.append(result.keys())
            name = str(number) if "Run.start_from" in result else name
            config, remedies = config.replace(result), remedies + 1

        end = config.run.steps
        if config.run.epochs:
            end = rows_step + math.ceil(config.run.epochs * len(rows) / BATCH)
        taken = [row for row in result.metrics if row["step"] > step]
        assert [row["step"] for row in taken] == list(range(step + 1, end + 1)) != []
        assert min(row["learning_rate"] for row in taken) > 0
        last, step = name, end
    assert remedies


def moved(before, after):
    return float(optax.tree.norm(optax.tree.sub(weights(after), weights(before))))


def test_an_optimiser_that_is_already_made_brings_its_own_rate_to_a_branch(run):
    run("a", optimizer=optax.sgd(optax.linear_schedule(0.1, 0, 4)))
    run("b", "Run.steps = 5", start_from="a", optimizer=optax.sgd(optax.linear_schedule(0.5, 0, 3)))
    assert moved("a", "b") == pytest.approx(0.5, rel=1e-3)  # the gradient is clipped to 1
    injected = optax.inject_hyperparams(optax.sgd)
    run("c", optimizer=injected(learning_rate=0.1))
    run("d", "Run.steps = 5", start_from="c", optimizer=injected(learning_rate=0.02))
    assert moved("c", "d") == pytest.approx(0.02, rel=1e-3)


def test_a_branchs_own_config_does_not_branch_it_before_it_has_trained(run):
    run("a", "Run.checkpoint_every = 2")
    run("b", "Run.start_step = 2", start_from="a")
    with pytest.raises(InputError, match=r"where b began.*Run\.start_step = None"):
        run("c", "Run.steps = 6", like="b", start_from="b")
    result = run("c", "Run.steps = 6", "Run.start_step = None", like="b", start_from="b")
    assert [row["step"] for row in result.metrics] == [5, 6]


def test_a_run_that_only_fine_tunes_leaves_the_schedule_to_the_steps_that_follow(run):
    shown = {"demonstrations": pairs("*")}
    run("a", COSINE, *TUNING, "Run.steps = 0", **shown)
    assert rates(run("b", "Run.steps = 4", like="a", start_from="a")) == cosine(4)
    assert rates(run("a", "Run.steps = 4", like="a", **shown)) == cosine(4)
    assert run("c", COSINE, *TUNING, "Run.steps = 0", "Optimizer.warmup_steps = 5", **shown)


def test_no_config_names_a_model_or_a_parent_that_did_not_run(run, llama_folder):
    for name in "ab":
        run(name)
    shutil.copytree(llama_folder, "other")
    with pytest.raises(InputError, match=r"Model\.source must stay"):
        run("c", "Run.steps = 5", "Model.source = 'other'", start_from="a")
    run("c", "Run.steps = 5", start_from="a")
    for name, parent in ("ba", "cb"):
        with pytest.raises(InputError, match=f"did not start from {parent}"):
            run(name, "Run.steps = 6", start_from=parent)
    assert run("c", "Run.steps = 6", start_from="./a/").metrics[-1]["step"] == 6


def test_an_export_is_not_put_among_a_runs_checkpoints(run):
    run("a")
    with pytest.raises(InputError, match="would be taken for a checkpoint"):
        export("a", "a/checkpoints/7")
