"""Sampling until solved inside the trainer, and the default that chooses it."""

import json
import zlib

import chex
import jax
import numpy as np
import optax
import pytest
import torch

from adaroll_jax import Completion, InputError, Objective, compare, train
from adaroll_jax.grpo.experience import Minibatch
from adaroll_jax.runs.folder import RunFolder
from adaroll_solver.allocation.driver import AllocatorStep
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import load_reference
from tests.runs import by_chance, quick_config, untimed, without_checkpoints
from tests.scripted import ScriptedEngine
from tests.training.test_trainer import start

AUTO = "Allocation.strategy = 'auto'"
NO_EVALUATION, ONE_SAVE = "Run.eval_every = 0", "Run.checkpoint_every = 0"
SHORT = "Sampling.max_new_tokens = 1"  # so a random model's free entropy is low
END, RIGHT = 1, (1,)
# Over a vocabulary of 0 and the stop token, at two tokens at most.
REPLIES = [(END,), (0, END), (0, 0)]


def test_the_expected_gradient_is_the_documented_one_when_the_budget_cuts_questions_short(
    llama, llama_folder, tmp_path, scripted, monkeypatch
):
    """Over every reply and every skip of a step of three rollouts, under the default objective.

    The first question may fail twice, and the budget cuts the second short when it does.
    """
    changes = ["Allocation.strategy = 'until_solved'", "Allocation.options = {'give_up_after': 2}"]
    changes += ["Allocation.batch_size = 1", "Allocation.group_size = 3", "Data.reward = None"]
    trainer, state = start(
        llama_folder,
        *(*changes, "Sampling.max_new_tokens = 2", NO_EVALUATION),
        rewards={"right": lambda completion_ids, **_: [len(x) == 1 for x in completion_ids]},
    )
    # Earlier steps had replies of 1.5 tokens, and a free entropy that makes the baseline count.
    past = {"entropy": np.array([1.0, 4]), "totals": np.array([[1.0, 1], [2, 1], [0, 1]])}
    state = state._replace(allocator=state.allocator | past)
    reference = load_reference(llama_folder)

    def token_chances(question, reply):
        logits = reference(torch.tensor([trainer.training.prompts[question] + list(reply)])).logits
        chances = (logits[0, -len(reply) - 1 : -1, :2] / naive.TEMPERATURE).softmax(-1)
        return chances[range(len(reply)), reply]

    asked = trainer.collector.questions.in_order(0, 3)
    chances = [{x: token_chances(question, x) for x in REPLIES} for question in asked]

    def start_next(self, jobs):
        for job in jobs:
            own = chances[job.seed[3]][reply := replies.pop(0)].detach().numpy()
            self.running.append((1, Completion(job, reply, np.log(own))))

    def finish(*arguments, finish=AllocatorStep.finish):
        state, feedback = finish(*arguments)
        feedbacks.append(feedback)
        return state, feedback

    def collect(picks, draw):
        replies[:] = (REPLIES[x] for x in picks)
        draws = np.full(3, draw)
        monkeypatch.setattr("adaroll_jax.training.collect.uniform_draws", lambda *_: draws)
        return trainer.collector.collect(state)

    replies, feedbacks = [], []
    monkeypatch.setattr(ScriptedEngine, "submit", start_next)
    monkeypatch.setattr(AllocatorStep, "finish", finish)
    gradient, params = gradient_of(llama[0].network, Objective(), 4, vocab_size=2), llama[1]
    expected, skipped = jax.tree.map(np.zeros_like, params), 0
    for picks in np.ndindex(3, 3, 3):
        rollouts, feedback = collect(picks, 0).rollouts, feedbacks[-1]
        assert feedback.baselines.min() > 0.02
        # Each rollout's term depends on its own draw alone, so one draw can serve them all.
        edges = np.unique([0, *feedback.chances, 1])
        skipped += len(edges) > 2
        for draw, share in zip(edges[:-1] + np.diff(edges) / 2, np.diff(edges), strict=True):
            (examples,), shapes = collect(picks, draw).experience
            found = gradient(params, None, Minibatch.pad(examples, shapes))[1]
            chance = np.exp(sum(x.sequences[0].logprobs.sum() for x in rollouts)) * share
            expected = optax.tree.add_scale(expected, chance, found)
    assert skipped

    # Σ pass@k / k, each term weighted by the chance that the budget reaches that attempt.
    p = [x[RIGHT].prod() for x in chances]
    first, second, _ = (float(x.detach()) for x in p)
    reached = [(1, 1), (1, first), (first * second, 0)]
    objective = sum(
        weight * (1 - (1 - rate) ** k) / k
        for rate, weights in zip(p, reached, strict=True)
        for k, weight in enumerate(weights, start=1)
    )
    (-objective / (3 * 1.5)).backward()
    gradients = [(name, weight.grad) for name, weight in reference.named_parameters()]
    wanted = naive.as_params(gradients, llama[0].network, tmp_path)
    assert max(abs(x).max() for x in jax.tree.leaves(wanted)) > 0.01
    chex.assert_trees_all_close(expected, wanted, atol=1e-5, rtol=1e-3)


def test_the_default_says_its_rule_fills_its_slots_and_resumes_exactly(
    llama_folder, tmp_path, capsys
):
    def run(folder, steps):
        changes = (AUTO, SHORT, NO_EVALUATION, ONE_SAVE, f"Run.steps = {steps}")
        return train(quick_config(llama_folder, *changes), tmp_path / folder)

    unbroken = run("unbroken", 6)
    assert 'From step 2 the rule is "until_solved", because' in "".join(capsys.readouterr())
    assert [row["allocator"] for row in unbroken.metrics] == ["uniform"] + ["until_solved"] * 5
    for row in unbroken.metrics[1:]:
        assert (sum(row["group_sizes"]), max(row["successes"]), row["occupancy"]) == (32, 1, 1)
        assert row["logprob_gap"] < 1e-5
    run("broken", 3)
    assert untimed(run("broken", 6)) == untimed(unbroken)


def test_with_long_replies_the_default_is_plain_grpo(llama_folder, tmp_path, unsaved):
    auto, uniform = (
        train(quick_config(llama_folder, f"Allocation.strategy = '{x}'"), tmp_path / x)
        for x in ("auto", "uniform")
    )
    assert [row.pop("allocator_reason") for row in auto.metrics][-1].endswith("high free entropy")
    assert untimed(auto) == untimed(uniform)


def graded(response):
    return zlib.crc32(response.encode()) % 5 / 4


@pytest.mark.parametrize(
    ("changes", "objects", "rule", "reason"),
    [
        ([], {}, "until_solved", "pass or fail"),
        (["Objective.name = 'dr_grpo'"], {}, "until_solved", "pass or fail"),
        ([], {"rewards": graded}, "uniform", "graded"),
        ([], {"rewards": {"a": by_chance, "b": by_chance}}, "uniform", "several rewards"),
        (["Objective.advantage = 'rloo'"], {}, "uniform", "advantage"),
        ([], {"advantage": lambda rewards, groups: rewards}, "uniform", "advantage"),
    ],
)
def test_the_default_honours_what_was_chosen(
    llama_folder, tmp_path, scripted, unsaved, changes, objects, rule, reason
):
    config = quick_config(llama_folder, AUTO, NO_EVALUATION, *changes)
    last = train(config, tmp_path, **objects).metrics[-1]
    assert (last["allocator"], reason in last["allocator_reason"]) == (rule, True)


def test_the_default_refuses_a_setting_of_adarolls_and_names_the_remedy(
    llama_folder, tmp_path, scripted, unsaved
):
    config = quick_config(llama_folder, AUTO, NO_EVALUATION, "Allocation.utility = 'solved'")
    with pytest.raises(InputError, match=r'Allocation.utility .* Allocation.strategy = "adaroll"'):
        train(config, tmp_path)
    config = config.replace({"Allocation.strategy": "adaroll"})
    assert train(config, tmp_path).metrics[-1]["allocator"] == "adaroll"


def as_stored_under_the_first_defaults(folder):
    record = json.loads((folder / "run.json").read_text())
    del record["defaults_version"]
    (folder / "run.json").write_text(json.dumps(record))


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (["Allocation.strategy = 'adaroll'", "Allocation.refit_every = 2"], AUTO),
        (["Allocation.strategy = 'curriculum'"], "Allocation.strategy = 'curriculum'"),
        (["Allocation.strategy = 'uniform'"], "Allocation.strategy = 'uniform'"),
        (["Allocation.prior = (1, 2)"], "Allocation.strategy = 'adaroll'"),  # as a preset had set
    ],
)
def test_a_run_that_was_stored_under_the_first_defaults_keeps_them(
    llama_folder, tmp_path, scripted, caplog, then, now
):
    def run(folder, steps, *changes):
        config = quick_config(
            llama_folder, NO_EVALUATION, ONE_SAVE, f"Run.steps = {steps}", *changes
        )
        return train(config, tmp_path / folder)

    with without_checkpoints():
        unbroken = run("unbroken", 6, *then, "Allocation.focus = 3.0")
    run("old", 2, *then, "Allocation.focus = 3.0")
    with pytest.raises(InputError, match="holds a run with Allocation"):
        run("old", 4, now)  # today those would have been chosen
    as_stored_under_the_first_defaults(tmp_path / "old")
    with pytest.raises(InputError, match=r"Allocation\.strategy"):
        run("old", 4, "Allocation.strategy = 'spo'")
    caplog.clear()
    run("old", 4, now)
    with without_checkpoints():
        assert untimed(run("old", 6, now)) == untimed(unbroken)
    assert "no effect" not in caplog.text


def test_a_seed_that_is_added_to_an_old_comparison_follows_its_arm(
    llama_folder, tmp_path, scripted
):
    compare({"arm": quick_config(llama_folder, ONE_SAVE)}, tmp_path, seeds=1)
    as_stored_under_the_first_defaults(tmp_path / "arm/seed-0")
    compare({"arm": quick_config(llama_folder, ONE_SAVE, AUTO)}, tmp_path, seeds=2)
    assert RunFolder(tmp_path / "arm/seed-1").config().allocation.strategy == "adaroll"
