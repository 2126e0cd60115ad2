"""Episodes on the real engine, against one pass of transformers over the whole transcript."""

import chex
import numpy as np
import pytest
import torch

from adaroll_jax import train
from adaroll_jax.base.progress import Progress
from adaroll_jax.config.components import Objects
from adaroll_jax.grpo.experience import Minibatch
from adaroll_jax.training.trainer import Trainer
from tests.grpo import naive
from tests.model.families import rounding, write_family
from tests.models import WORDS, load_reference
from tests.quick_runs import quick_config, untimed

ROWS = [{"n": n} for n in range(10)]
SETTINGS = [
    *("Data.reward = None", "Allocation.strategy = 'uniform'", "Allocation.batch_size = 2"),
    *("Allocation.group_size = 4", "Sampling.slots = 4", "Sampling.decode_steps = 2"),
    *(
        "Sampling.halvings = 1",
        "Sampling.max_episode_tokens = 96",
        "Sampling.stop = ['7', '1', '3', '*']",
    ),
]


class ThreeTurns:
    def __init__(self, row):
        self.n, self.replies = row["n"], []

    def prompt(self):
        return "hi " + "1" * self.n

    def step(self, reply):
        self.replies.append(reply)
        if len(self.replies) < 3:
            return f"{self.n} + " + "2" * (len(reply) % 8)
        return len("".join(self.replies)) / 10


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text", "qwen3_moe", "smollm3"])
def folder(request, llama_folder, tmp_path_factory):
    if request.param == "llama":
        return llama_folder
    return write_family(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def stepped(folder, llama_folder):
    # Each size of the pool is compiled, and one family is enough to show that it may shrink.
    config = quick_config(folder, *SETTINGS, f"Sampling.halvings = {int(folder == llama_folder)}")
    trainer = Trainer(config, Objects(data=ROWS, environment=ThreeTurns))
    state, seen = trainer.initial_state(Progress()), {"prefilled": 0}
    programs = trainer.collector.sampler.engine.programs

    def write(*arguments, write=programs.write):
        seen["prefilled"] += arguments[-1].count.sum()
        return write(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(programs, "write", write)
        collected = trainer.collector.collect(state)
    (examples,), shapes, _ = collected.experience
    batch = Minibatch.pad(examples, shapes)
    seen["metrics"], seen["gradient"], *_ = trainer.update.gradient(
        state.learner.params, None, batch
    )
    return trainer, collected.rollouts, seen


def test_log_probabilities_and_the_gradient_equal_a_naive_pass(stepped, folder, tmp_path):
    (trainer, rollouts, seen), reference, losses = stepped, load_reference(folder), []
    rewards = torch.tensor([rollout.reward for rollout in rollouts]).view(2, 4)
    advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
    for rollout, advantage in zip(rollouts, advantages.flatten(), strict=True):
        (sequence,) = rollout.sequences
        prompt, tokens, own = sequence.prompt, sequence.tokens.tolist(), sequence.mask
        assert (np.diff(own.astype(int)) == 1).sum() == 2  # three replies
        logits = reference(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        logprobs = logits[:, : len(WORDS)].log_softmax(-1)[range(len(tokens)), tokens][own]
        np.testing.assert_allclose(sequence.logprobs[own], logprobs.detach(), atol=1e-4)
        losses.append(-advantage * logprobs.mean())
    torch.stack(losses).mean().backward()
    expected = naive.gradient_of(reference, trainer.model.network, tmp_path)
    chex.assert_trees_all_close(seen["gradient"], expected, atol=rounding(trainer.model), rtol=1e-3)
    assert seen["metrics"]["logprob_gap"] < 2e-5
    assert not seen["metrics"].get("routing_gap")
    lengths = np.array([rollout.length for rollout in rollouts])
    trained = lengths[advantages.flatten().abs().numpy() > 1e-4].sum()
    assert trained <= seen["metrics"]["trained_tokens"] <= lengths.sum()


def test_only_the_given_tokens_are_prefilled_and_each_of_them_once(stepped):
    trainer, rollouts, seen = stepped
    given = sum((~rollout.sequences[0].mask).sum() for rollout in rollouts)
    given += sum(len(x) - 1 for x in {tuple(x.sequences[0].prompt) for x in rollouts})
    if trainer.model.network.shape.delta:  # but for the replies that ran past a stop string
        assert given < seen["prefilled"]
    else:
        assert seen["prefilled"] == given > 0


@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(llama_folder, tmp_path):
    def run(folder, steps):
        config = quick_config(llama_folder, *SETTINGS, f"Run.steps = {steps}", "Run.eval_every = 0")
        return untimed(train(config, tmp_path / folder, data=ROWS, environment=ThreeTurns))

    run("broken", 1)
    assert run("broken", 2) == run("whole", 2)
