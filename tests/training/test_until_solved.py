"""Sampling until solved inside the trainer."""

import chex
import jax
import numpy as np
import optax
import torch

from adaroll_jax import Completion, Objective
from adaroll_jax.grpo.experience import Minibatch
from adaroll_solver.allocation.driver import AllocatorStep
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import load_reference
from tests.scripted import ScriptedEngine
from tests.training.test_trainer import start

NO_EVALUATION = "Run.eval_every = 0"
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
            (examples,), shapes, _ = collect(picks, draw).experience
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
