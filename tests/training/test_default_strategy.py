"""The default strategy inside the trainer."""

import collections
import itertools
import json
import zlib

import numpy as np
import pytest
import torch

from adaroll_jax import InputError, Objective, compare, load_config, solve_policy, train
from adaroll_jax.data.files.pass_counts import read_pass_counts
from adaroll_jax.grpo.experience import Minibatch
from adaroll_jax.runs import checkpoints
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.study.run_log import RunLog
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import load_reference
from tests.quick_runs import ROWS, by_chance, quick_config, untimed, without_checkpoints
from tests.training.test_trainer import start

AUTO = "Allocation.strategy = 'auto'"
NO_EVALUATION, ONE_SAVE = "Run.eval_every = 0", "Run.checkpoint_every = 0"


@pytest.mark.parametrize("lag", [0, 1])
def test_its_steps_are_full_and_it_resumes_exactly(llama_folder, tmp_path, lag):
    def run(folder, steps):
        changes = (AUTO, NO_EVALUATION, ONE_SAVE, f"Run.steps = {steps}", f"Run.lag = {lag}")
        return train(quick_config(llama_folder, *changes), tmp_path / folder)

    log = (unbroken := run("unbroken", 6)).metrics
    assert {(row["allocator"], sum(row["group_sizes"])) for row in log} == {("auto", 32)}
    assert log[0]["group_sizes"] == [8] * 4
    run("broken", 3)
    assert untimed(run("broken", 6)) == untimed(unbroken)


def test_the_scores_are_each_rollouts_own_gradient_at_the_embeddings(llama, llama_folder):
    changes = ("Allocation.batch_size = 2", f"Sampling.temperature = {naive.TEMPERATURE}")
    trainer, state = start(llama_folder, AUTO, NO_EVALUATION, *changes)
    collected = trainer.collector.collect(state)
    (examples,), shapes, _ = collected.experience
    gradient = gradient_of(llama[0].network, Objective(), 4, trainer.model.tokenizer.vocab_size)
    projections = gradient(llama[1], None, Minibatch.pad(examples, shapes), True).projections
    scores = collected.experience.scores(np.asarray(projections), 16)

    reference, signs = load_reference(llama_folder), set()
    for sequence, advantage, weight, rollout in examples:
        ids, count = torch.tensor(sequence.all_tokens()), len(sequence.tokens)
        embedded = reference.model.embed_tokens(ids[:-1]).detach().requires_grad_()
        logits = reference(inputs_embeds=embedded[None]).logits[0, -count:]
        logits = logits[:, : trainer.model.tokenizer.vocab_size] / naive.TEMPERATURE
        logits.log_softmax(-1)[range(count), ids[-count:]].sum().backward()
        expected = (embedded * embedded.grad)[-count:].sum(0).detach() * abs(advantage) * weight[0]
        np.testing.assert_allclose(scores[rollout, : len(expected)], expected, 1e-3, 1e-6)
        signs.add(np.sign(advantage))
    assert {-1, 1} <= signs


def test_the_update_tells_it_when_right_replies_are_alike(llama_folder, tmp_path, unsaved):
    """Only one reply is right, and a random model's log-probabilities do not show that."""

    def exact(completion_ids, **_):
        return [x == completion_ids[0] for x in completion_ids]

    def likeness(lag):
        changes = ["Sampling.max_new_tokens = 1", "Sampling.top_k = 2", f"Run.lag = {lag}"]
        changes += ["Allocation.batch_size = 16"]
        config = quick_config(llama_folder, AUTO, NO_EVALUATION, "Run.steps = 2", *changes)
        return train(config, tmp_path / str(lag), rewards=exact).metrics[-1]["likeness"]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("adaroll_solver.allocation.likeness.HALF_ALIKE", 1e-9)
        patch.setattr("adaroll_solver.allocation.recent.Recent.free_entropy", 1.0)
        assert likeness(0) > 0.5 > 0.01 > likeness(1)


def graded(response):
    return zlib.crc32(response.encode()) % 5 / 4


TWO = {"a": by_chance, "b": graded}


@pytest.mark.parametrize(
    ("changes", "objects"),
    [
        (["Objective.name = 'dr_grpo'"], {}),
        (["Objective.overlong_tokens = 2"], {}),
        ([], {"rewards": TWO, "success": "a"}),
        ([], {"rewards": graded, "success": "graded"}),
    ],
)
def test_it_acts_where_success_is_known(
    llama_folder, tmp_path, scripted, unsaved, changes, objects
):
    log = train(quick_config(llama_folder, AUTO, NO_EVALUATION, *changes), tmp_path, **objects)
    assert {row["allocator"] for row in log.metrics} == {"auto"}
    assert len(log.metrics[-1]["group_sizes"]) > 4


@pytest.mark.parametrize(
    ("changes", "objects", "reason"),
    [
        ([], {"rewards": graded}, "the reward is graded"),
        ([], {"rewards": TWO}, "any of the rewards a, b could decide success"),
        (["Objective.advantage = 'rloo'"], {}, "the chosen advantage"),
        ([], {"advantage": lambda rewards, groups: rewards}, "the chosen advantage"),
    ],
)
def test_elsewhere_it_is_plain_grpo_and_says_so_once(
    llama_folder, tmp_path, scripted, unsaved, capsys, caplog, changes, objects, reason
):
    auto, uniform = (
        train(quick_config(llama_folder, strategy, *changes), tmp_path / strategy[-5:-1], **objects)
        for strategy in (AUTO, "Allocation.strategy = 'uniform'")
    )
    assert "".join(capsys.readouterr()).count(f'"uniform", because {reason}') == 1
    assert "no effect" not in caplog.text
    for row in auto.metrics:
        del row["allocator_reason"]
        row.pop("epoch", None)
    assert untimed(auto) == untimed(uniform)


@pytest.fixture
def by_epochs(llama_folder, tmp_path, scripted, monkeypatch):
    # As with long replies, for which questions stay open.
    monkeypatch.setattr("adaroll_solver.allocation.recent.Recent.free_entropy", 50.0)

    def run(name, epochs, *changes, **objects):
        changes = (AUTO, "Run.eval_every = 999", ONE_SAVE, f"Run.epochs = {epochs}", *changes)
        changes += ("Sampling.max_new_tokens = 40", "Data.chat = False")
        objects = {"data": ROWS[:90], "eval_data": ROWS[-2:]} | objects
        return train(quick_config(llama_folder, *changes), tmp_path / name, **objects)

    return run


def visits(log):
    """For each question, the runs of steps in which it was asked."""
    asked = [set(), *(set(row["question_ids"]) for row in log)]
    return collections.Counter(x for before, now in itertools.pairwise(asked) for x in now - before)


def steps_of(result):
    return untimed(result)[: len(result.metrics)]


def test_an_epoch_visits_each_row_once_and_more_epochs_go_on_exactly(by_epochs, tmp_path):
    first = by_epochs("extended", 1).metrics
    assert (visits(first), first[-1]["epoch"]) == (dict.fromkeys(range(90), 1), 1)
    assert len(first) < 90 / 4
    _, attempts = read_pass_counts(str(tmp_path / "extended/metrics.jsonl"))
    assert (len(attempts), attempts.sum()) == (90, 32 * len(first))
    assert sum(len(row["question_ids"]) for row in first) > 90
    assert RunLog.read(tmp_path / "extended").finished
    with pytest.raises(InputError, match="has made 1 passes"):
        by_epochs("branch", 1, start_from=tmp_path / "extended")
    unbroken = by_epochs("unbroken", 2)
    branch = by_epochs("branch", 2, start_from=tmp_path / "extended")
    assert steps_of(branch) == steps_of(unbroken)[len(first) :]
    plain = by_epochs(
        "plain", 2, "Allocation.strategy = 'uniform'", start_from=tmp_path / "extended"
    )
    assert len(plain.metrics) == 23
    assert steps_of(by_epochs("extended", 2)) == steps_of(unbroken)


def test_the_learning_rate_decays_by_the_questions_that_were_opened(by_epochs, unsaved):
    log = by_epochs("run", 2, "Optimizer.schedule = 'linear'").metrics
    left = 1 - np.array([0] + [row["epoch"] for row in log[:-1]]) / 2
    assert [row["learning_rate"] / 3e-4 for row in log] == pytest.approx(left, abs=1 / 45)


@pytest.mark.parametrize("sizes", [(4, 8), (16, 1)], ids=["faster", "slower"])
def test_a_branch_paces_its_schedule_whether_it_opens_more_or_fewer_than_plain_grpo(
    by_epochs, tmp_path, sizes
):
    changes = [
        f"Allocation.{x} = {n}" for x, n in zip(("batch_size", "group_size"), sizes, strict=True)
    ]
    changes += [
        "Optimizer.schedule = 'linear'",
        "Run.checkpoint_every = 4",
        "Run.keep_checkpoints = 9",
    ]
    parent = by_epochs("parent", 1, *changes)
    with pytest.raises(InputError, match=r"Give it Optimizer\.decay_steps = None"):
        by_epochs("parent", 2, *changes, f"Optimizer.decay_steps = {-(-90 // sizes[0])}")
    log = by_epochs("longer", 2, *changes, start_from=tmp_path / "parent").metrics
    left = 2 - np.array([1] + [row["epoch"] for row in log[:-1]])
    assert [row["learning_rate"] / 3e-4 for row in log] == pytest.approx(left, abs=sizes[0] / 60)
    step = (len(parent.metrics) - 1) // 4 * 4
    again = by_epochs(
        "again", 1, *changes, f"Run.start_step = {step}", start_from=tmp_path / "parent"
    )
    assert steps_of(again) == steps_of(parent)[step:]


def test_a_run_of_an_earlier_release_counts_its_epochs_in_steps(by_epochs, tmp_path, capsys):
    stopped = by_epochs("run", 0.25).metrics
    with_defaults_version(tmp_path / "run", 2)
    log = by_epochs("run", 1).metrics
    assert (len(log), "epoch" in log[len(stopped)]) == (23, False)
    assert 'began under an earlier "auto"' in "".join(capsys.readouterr())


def test_a_comparison_takes_epochs_and_never_mixes_two_rules(llama_folder, tmp_path, scripted):
    strategies = {"plain": "Allocation.strategy = 'uniform'", "auto": AUTO}
    arms = {k: quick_config(llama_folder, x, "Run.epochs = 1") for k, x in strategies.items()}
    rows = {"data": ROWS[:12], "eval_data": ROWS[-2:]}
    assert compare(arms, tmp_path, seeds=1, **rows)["arms"]["plain"]["rollouts"] == 3 * 32
    with_defaults_version(tmp_path / "auto/seed-0", 2)
    with pytest.raises(InputError, match='followed an earlier "auto"'):
        compare({"auto": arms["auto"]}, tmp_path, seeds=[1], **rows)


@pytest.mark.parametrize("objects", [{}, {"rewards": TWO}])
def test_a_run_from_when_it_switched_between_rules_resumes(
    llama_folder, tmp_path, scripted, monkeypatch, objects
):
    def run(steps):
        changes = (AUTO, NO_EVALUATION, ONE_SAVE, f"Run.steps = {steps}")
        return train(quick_config(llama_folder, *changes), tmp_path, **objects).metrics

    def as_then(self, state, *more, save=checkpoints.Checkpoints.save):
        then = {"opened": np.array([8]), "totals": np.ones((3, 2))}
        then |= dict.fromkeys(["seen", "graded", "short"], np.ones(1, bool))
        save(self, state._replace(allocator=then), *more)

    with monkeypatch.context() as patch:
        patch.setattr(checkpoints.Checkpoints, "save", as_then)
        patch.setattr(checkpoints, "ALLOCATOR_VERSION", 1)
        before = run(2)
    after = run(4)
    assert after[:2] == before
    trainer, _ = start(llama_folder, AUTO)
    assert after[2]["question_ids"] == trainer.collector.questions.in_order(8, 4).tolist()
    assert after[3]["allocator"] == ("uniform" if objects else "auto")
    assert len(run(5)) == 5


def test_a_solved_policy_decides_each_rollout(llama_folder, tmp_path, scripted, unsaved):
    policy, steps = solve_policy(4, 16, utility="U6", min_group=1), []
    config = quick_config(llama_folder, AUTO, NO_EVALUATION, "Allocation.waves = 16")
    with pytest.raises(InputError, match=r"16 rollouts among 4 questions, and a step has 32"):
        train(config, tmp_path, allocator=policy)
    config = config.replace({"Allocation.group_size": 4})
    train(config, tmp_path, allocator=policy, callbacks=[steps.append])
    for step in steps:
        waiting = [[x["success"] for x in step.rollouts if x["group"] == n] for n in range(4)]
        counts = np.zeros((2, 4), int)
        for _ in range(16):
            (group,) = policy.choose(counts[1], counts[0])
            counts[waiting[group].pop(0), group] += 1
    assert len({size for step in steps for size in step.metrics["group_sizes"]}) > 2


def test_a_resume_refuses_another_policy(llama_folder, tmp_path, scripted):
    def run(steps, **options):
        changes = (AUTO, NO_EVALUATION, "Allocation.group_size = 4", f"Run.steps = {steps}")
        policy = solve_policy(4, 16, min_group=1, **options)
        return train(quick_config(llama_folder, *changes), tmp_path, allocator=policy)

    run(1)
    with pytest.raises(InputError, match=r"for mixed.* cannot take over"):
        run(2, utility="U6")
    assert len(run(2).metrics) == 2


def test_the_papers_preset_follows_the_exact_policy_one_rollout_at_a_time():
    allocator = load_config("llama3.1-8b-math-paper").allocation.allocator()
    assert (allocator.policy.exact, allocator.budget, allocator.max_in_flight) == (True, 16, 1)


def test_a_comparison_contrasts_any_two_arms(llama_folder, tmp_path, scripted):
    strategies = ["uniform", "adaroll", "auto"]
    arms = {x: quick_config(llama_folder, f"Allocation.strategy = '{x}'") for x in strategies}
    compare(arms, tmp_path, seeds=1)
    steps, found = len(scripted), compare(arms, tmp_path, seeds=1, baseline="adaroll")
    assert (found["baseline"], len(scripted)) == ("adaroll", steps)
    auto, adaroll = (found["arms"][x]["pass@1"]["mean"] for x in ("auto", "adaroll"))
    assert found["arms"]["auto"]["pass@1_difference"]["mean"] == auto - adaroll
    with pytest.raises(InputError, match="baseline"):
        compare(arms, tmp_path, baseline="other")


def test_the_default_refuses_a_setting_of_adarolls_and_names_the_remedy(
    llama_folder, tmp_path, scripted, unsaved
):
    config = quick_config(llama_folder, AUTO, NO_EVALUATION, "Allocation.utility = 'solved'")
    with pytest.raises(InputError, match=r'Allocation.utility .* Allocation.strategy = "adaroll"'):
        train(config, tmp_path)
    config = config.replace({"Allocation.strategy": "adaroll"})
    assert train(config, tmp_path).metrics[-1]["allocator"] == "adaroll"


def with_defaults_version(folder, version):
    """The first release wrote none."""
    record = json.loads((folder / "run.json").read_text()) | {"defaults_version": version}
    if version == 1:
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
    with_defaults_version(tmp_path / "old", 1)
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
    with_defaults_version(tmp_path / "arm/seed-0", 1)
    compare({"arm": quick_config(llama_folder, ONE_SAVE, AUTO)}, tmp_path, seeds=2)
    assert RunFolder(tmp_path / "arm/seed-1").config().allocation.strategy == "adaroll"
