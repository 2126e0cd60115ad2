import itertools
import json

import jax
import numpy as np
import pytest

from adaroll_jax import train
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.config.components import Objects
from adaroll_jax.inference.accuracy import pass_at_k
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.training.trainer import Trainer
from adaroll_solver.allocation.protocol import batch_at
from tests.quick_runs import quick_config
from tests.scripted import scripted_engine, scripted_gradient


def start(model, *changes, **objects):
    trainer = Trainer(quick_config(model, *changes), Objects(**objects))
    return trainer, trainer.initial_state(Progress())


def take_step(trainer, state):
    """A step without its bookkeeping. Gives the next state, the metrics and the rollouts."""
    steps = trainer.steps()
    collected = steps.collect(state)
    return *steps.learn(state, collected), collected.rollouts


def test_groups_fill_the_budget_follow_the_rewards_and_compile_nothing(llama_folder, compilations):
    trainer, state = start(llama_folder, "Allocation.min_group = 3", "Allocation.max_group = 13")
    jax.jit(lambda: 0)()
    assert compilations
    state, _, _ = take_step(trainer, state)
    trainer.held_out.evaluate(state.learner.weights, state.step, Progress())  # it has more slots

    compilations.clear()
    sizes, unsolvable = [], []
    for step in range(2, 22):
        state, metrics, _ = take_step(trainer, state)
        sizes.append(metrics["group_sizes"])
        questions = trainer.training.select(
            batch_at(0, Stream.TRAINING, step, 4, len(trainer.training))
        ).questions
        unsolvable.append([int(question.answer) % 2 == 1 for question in questions])
        assert not np.array(metrics["successes"])[unsolvable[-1]].any()
        assert metrics["reward"] == sum(metrics["successes"]) / 32
        assert metrics["logprob_gap"] < 1e-5 if metrics["trained_tokens"] else not metrics["loss"]
    trainer.held_out.evaluate(state.learner.weights, state.step, Progress())

    sizes, unsolvable = np.array(sizes), np.array(unsolvable)
    assert compilations == []
    assert len(np.unique(sizes, axis=0)) > 10
    assert (sizes.sum(axis=1) == 32).all()
    assert (sizes.min(), sizes.max()) == (3, 13)
    assert sizes[unsolvable].mean() > sizes[~unsolvable].mean() + 2


def test_uniform_gives_equal_groups(llama_folder, scripted):
    trainer, state = start(llama_folder, "Allocation.strategy = 'uniform'", "Sampling.slots = 5")
    assert take_step(trainer, state)[1]["group_sizes"] == [8] * 4


def test_accuracy_counts_only_the_rollouts_that_every_question_gets(llama_folder, scripted):
    calls = itertools.count()
    # The first wave succeeds, and pays min_group.
    trainer, state = start(llama_folder, rewards=lambda: next(calls) < 8)
    _, metrics, _ = take_step(trainer, state)
    assert (metrics["accuracy"], metrics["reward"]) == (1, 0.25)


def test_a_missing_reward_is_masked_and_counted(llama_folder):
    outcomes = itertools.cycle([1, 1, 1, None])
    trainer, state = start(llama_folder, rewards=lambda: next(outcomes))
    _, metrics, _ = take_step(trainer, state)
    assert (metrics["ungraded"], metrics["reward"], metrics["grad_norm"]) == (8, 1, 0)
    assert sum(metrics["group_sizes"]) == 32


def test_two_questions_with_one_text_are_two_groups(llama_folder, tmp_path):
    rows = [json.dumps({"question": "1+1", "answer": answer}) for answer in "01"]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    source = f"Data.source = '{tmp_path}/rows.jsonl'"
    changes = source, "Run.eval_every = 0", "Allocation.batch_size = 2"
    with scripted_engine():
        trainer, state = start(llama_folder, *changes, rewards=lambda answer: int(answer))
    _, metrics, _ = take_step(trainer, state)
    assert 0 < metrics["reward"] < 1
    assert metrics["grad_norm"] == 0


def test_a_limit_shorter_than_any_answer_warns_with_the_share_cut_off(
    llama_folder, tmp_path, unsaved, caplog
):
    changes = "Sampling.max_new_tokens = 1", "Run.steps = 1", "Run.eval_every = 0"
    with scripted_gradient():
        (metrics,) = train(quick_config(llama_folder, *changes), tmp_path).metrics
    assert metrics["cut_off"] > 0.5
    assert f"max_new_tokens cut off {metrics['cut_off']:.0%}" in caplog.text


def test_every_held_out_question_counts_and_padding_does_not(llama_folder, scripted):
    def reward(answer):
        return asked.append(answer) or answer == answers[-1]

    trainer, state = start(llama_folder, rewards=reward)  # 5 questions in batches of 4
    answers, asked = [question.answer for question in trainer.held_out.sets[""].questions], []
    evaluation = trainer.held_out.evaluate(state.learner.weights, 0, Progress())[0]
    assert sorted(asked) == sorted(answers * 8)
    assert evaluation["pass@1"] == evaluation["pass@8"] == answers.count(answers[-1]) / 5


def test_no_held_out_prompt_reaches_the_warm_start_or_a_step(
    llama_folder, tmp_path, scripted, monkeypatch
):
    rows = [json.dumps({"question": f"{n}+1", "answer": n + 1}) for n in range(25)]
    (tmp_path / "rows.jsonl").write_text("\n".join(rows))
    seen, padded = set(), PromptShape.padded

    def watch(shape, prompts, height):
        seen.update(map(tuple, prompts))
        return padded(shape, prompts, height)

    monkeypatch.setattr(PromptShape, "padded", watch)
    source = f"Data.source = '{tmp_path}/rows.jsonl'"
    trainer, state = start(llama_folder, source, "WarmStart.steps = 2")
    in_warm_start = seen.copy()
    seen.clear()
    for _ in range(10):
        state, _, _ = take_step(trainer, state)

    held_out = set(map(tuple, trainer.held_out.sets[""].prompts))
    assert (len(held_out), len(in_warm_start), len(seen)) == (5, 20, 20)
    assert not held_out & (in_warm_start | seen)


def test_each_epoch_is_a_new_shuffle_of_every_question():
    order = np.concatenate([batch_at(0, Stream.TRAINING, step, 4, 10) for step in range(1, 6)])
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(10))
    assert order[:10].tolist() != order[10:].tolist()


@pytest.mark.parametrize("successes", [0, 1, 3, 10])
def test_pass_at_k_is_the_mean_over_subsets(successes):
    subsets = itertools.combinations([1] * successes + [0] * (10 - successes), 8)
    assert pass_at_k(successes, 10, 8) == pytest.approx(np.mean(list(map(any, subsets))))
