"""A user's advantage, objective and engine through `train`, against a loop in torch."""

import jax.numpy as jnp
import numpy as np
import pytest
import torch

from adaroll_jax import Completion, Engine, InputError, Rule, train
from tests.grpo import naive
from tests.models import load_reference
from tests.quick_runs import quick_config


class Unpadded(Engine):
    """Its replies stay far below the limit, and it does not count its slots."""

    def __init__(self):
        self.given = []

    def load(self, params):
        self.jobs = []

    def submit(self, jobs):
        self.jobs += jobs

    def step(self):
        ended = []
        while self.jobs:
            job = self.jobs.pop(0)
            rng = np.random.default_rng(job.seed[3:])
            tokens = [*rng.integers(7, 17, rng.integers(4)).tolist(), job.stop_ids[0]]
            ended.append(Completion(job, tokens, np.full(len(tokens), -3.0)))
        self.given += ended
        return ended


def first(completion_ids, **_):
    return [tokens[0] / 10 for tokens in completion_ids]


def total(completion_ids, **_):
    return [sum(tokens) % 3 for tokens in completion_ids]


@pytest.fixture
def check(llama_folder, tmp_path, unsaved):
    """`loss_of(ratios, replies)` is a group's loss. The step's is their mean."""

    def check(loss_of, *changes, rewards=total, **objects):
        changes += ("Run.steps = 1", "Run.eval_every = 0", "Allocation.strategy = 'uniform'")
        changes += ("Allocation.group_size = 3", "Sampling.max_new_tokens = 9")
        changes += (f"Sampling.temperature = {naive.TEMPERATURE}",)
        config, engine = quick_config(llama_folder, *changes), Unpadded()
        (metrics,) = train(config, tmp_path, engine=engine, rewards=rewards, **objects).metrics

        policy, groups = load_reference(llama_folder), {}
        for job, tokens, *_ in engine.given:
            row = np.array([tokens])
            batch = naive.Batch([job.tokens], [0], row, row >= 0, None, None, None)
            new = naive.logprobs(policy, batch, 0)
            groups.setdefault(job.seed[3], []).append(((new + 3).exp(), tokens))
        assert list(map(len, groups.values())) == [3] * 4
        loss = sum(loss_of(*zip(*group, strict=True)) for group in groups.values()) / 4
        loss.backward()
        norm = torch.nn.utils.get_total_norm([x.grad for x in policy.parameters()]).item()
        assert norm > 0.01
        assert (metrics["loss"], metrics["grad_norm"]) == pytest.approx((loss.item(), norm), 1e-3)

    return check


# These two are the examples of docs/objectives.md, and users' programs have them.
def above_worst(rewards, groups):
    return rewards - groups.min(rewards)


def unclipped(log_ratio, advantage, mask):
    return -jnp.exp(log_ratio) * advantage[:, None]


SUMMED = Rule(unclipped, lambda mask, weight: weight[:, None] * mask / weight.sum())


@pytest.mark.parametrize(("name", "reduce"), [("unclipped", torch.mean), ("SUMMED", torch.sum)])
def test_hooks_that_ask_for_nothing_more(check, name, reduce):
    def loss_of(ratios, replies):
        advantages = np.array(total(replies)) - min(total(replies))
        return -sum(reduce(x) * a for x, a in zip(ratios, advantages, strict=True)) / 3

    check(
        loss_of,
        f"Objective.name = '{__name__}:{name}'",
        f"Objective.advantage = '{__name__}:above_worst'",
    )


def clipped(ratio, advantage):
    return -torch.minimum(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)


def test_an_advantage_may_ask_for_the_lengths_and_each_reward(check):
    def apart(rewards, groups, lengths, rewards_by_name):
        a, b = rewards_by_name["first"], rewards_by_name["total"]
        return (a - groups.mean(a)) / lengths + b - groups.max(b) + rewards / 5

    def loss_of(ratios, replies):
        a, b = np.array(first(replies)), np.array(total(replies))
        advantages = (a - a.mean()) / list(map(len, replies)) + b - b.max() + (a + 2 * b) / 5
        return sum(clipped(x, y).mean() for x, y in zip(ratios, advantages, strict=True)) / 3

    weights = "Data.reward_weights = {'total': 2}"
    check(loss_of, weights, rewards={"first": first, "total": total}, advantage=apart)


def test_dr_grpo_divides_by_the_limit_under_any_engine(check):
    def loss_of(ratios, replies):
        advantages = total(replies) - np.mean(total(replies))
        return sum(clipped(x, y).sum() for x, y in zip(ratios, advantages, strict=True)) / (3 * 9)

    check(loss_of, "Objective.name = 'dr_grpo'")


@pytest.mark.parametrize(
    ("advantage", "changes", "cause"),
    [
        (lambda rewards, groups, rewards_by_name: rewards_by_name["totl"], [], "advantage .*totl"),
        (lambda rewards, groups, length: rewards, [], "advantage .*'length'"),
        (lambda rewards, groups, mask: mask[:, :1], [], r"\[N\] or \[N, T\]"),
        (
            lambda rewards, groups, mask: mask * 1.0,
            [f"Objective.name = '{__name__}:unclipped'"],
            r"Objective.name .* advantage \[N, T\]",
        ),
    ],
)
def test_a_hook_that_cannot_work_is_refused_before_sampling(
    llama_folder, tmp_path, advantage, changes, cause
):
    config, engine = quick_config(llama_folder, *changes), Unpadded()
    with pytest.raises(InputError, match=cause):
        train(config, tmp_path, engine=engine, rewards={"total": total}, advantage=advantage)
    assert not engine.given
