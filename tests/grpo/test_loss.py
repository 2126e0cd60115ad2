import dataclasses
from functools import partial

import chex
import jax
import numpy as np
import pytest
import torch

from adaroll_jax import Model, Objective, Reuse
from adaroll_jax.data.rollout import TokenSequence
from adaroll_jax.grpo.experience import Example, Minibatch, Shapes
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.grpo.packing import plan_bundles, row_widths
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.prompts import PromptShape
from tests.grpo import formulas, naive
from tests.grpo.naive import Batch
from tests.models import WORDS, load_reference
from tests.quick_runs import REUSE

DISTRIBUTION = TokenDistribution(len(WORDS), naive.TEMPERATURE)


def gradient_of(network, objective, micro_batch, vocab_size=None):
    """Objectives that differ only in what a `Minibatch` already holds share their programs."""
    distribution = dataclasses.replace(DISTRIBUTION, vocab_size=vocab_size or len(WORDS))
    objective = dataclasses.replace(objective, advantage="auto", weighting="question")
    return REUSE.made(Gradient, network, distribution, objective, micro_batch, jax.jit)


def with_reference(batch, network, reference, micro_batch):
    scorer = REUSE.made(Scorer, network, DISTRIBUTION, micro_batch, jax.jit)
    return batch.having(reference_logprobs=scorer(reference, batch))


@pytest.fixture
def compare(llama, llama_folder, tmp_path):
    """Checks our loss and gradient against `expected(policy, reference)` in torch."""
    network, params = llama[0].network, llama[1]
    policy, reference = load_reference(llama_folder), load_reference(llama_folder)
    torch.manual_seed(1)
    for weight in reference.parameters():
        weight.data += 0.03 * torch.randn_like(weight)
    reference_params = naive.as_params(reference.named_parameters(), network, tmp_path)

    def check(batch, objective, micro_batch, expected):
        loss = expected(policy, reference)
        loss.backward()
        gradients = [(name, weight.grad) for name, weight in policy.named_parameters()]
        assert min(gradient.abs().max() for _, gradient in gradients) > 1e-3
        batch = batch if isinstance(batch, Minibatch) else batch.minibatch(objective)
        if objective.kl:
            batch = with_reference(batch, network, reference_params, micro_batch)
        metrics, gradient, *_ = gradient_of(network, objective, micro_batch)(params, None, batch)
        assert metrics["loss"] == pytest.approx(loss.item(), abs=1e-5)
        wanted = naive.as_params(gradients, network, tmp_path)
        chex.assert_trees_all_close(gradient, wanted, atol=1e-5, rtol=1e-4)
        return metrics

    return check


@pytest.mark.parametrize(
    ("objective", "micro_batch"),
    [
        (Objective(), 3),
        (Objective(weighting="rollout", kl=0.3), 3),
        (Objective(name="gspo", advantage="rloo"), 1),
        (Objective(name="dr_grpo"), 100),
        (Objective(name="dapo", advantage="centered", weighting="rollout", kl=0.3), 7),
    ],
)
def test_unequal_groups_equal_a_loop_over_whole_sequences(compare, objective, micro_batch):
    batch = naive.random_batch([7, 1, 2, 6])
    batch.valid[3], batch.rewards[3] = False, np.nan
    compare(batch, objective, micro_batch, partial(naive.loss, batch=batch, objective=objective))


def test_masked_first_tokens_are_read_and_the_others_are_learnt(compare):
    whole = naive.random_batch([7, 1, 2, 6])
    given = np.arange(16) % 3  # how many of each rollout's first tokens are masked
    batch = whole._replace(mask=whole.mask & (np.arange(7) >= given[:, None]))
    objective = Objective(name="dr_grpo")
    advantages = formulas.advantages("centered", batch.rewards, batch.group_id, batch.valid)

    def by_a_loop(policy, reference):
        losses = (
            naive.token_losses(policy, reference, whole, row, float(advantage))[given[row] :]
            for row, advantage in enumerate(advantages)
        )
        sizes = np.bincount(batch.group_id)[batch.group_id]
        return sum(x.sum() / (4 * size * 7) for x, size in zip(losses, sizes, strict=True))

    compare(batch, objective, 100, by_a_loop)


def test_chunked_logits_change_nothing(compare, monkeypatch):
    monkeypatch.setattr(
        "adaroll_jax.grpo.logprobs.CHUNK_LOGITS", 4 * 3 * 24
    )  # 7 tokens in 3 chunks
    monkeypatch.setattr(f"{__name__}.REUSE", Reuse())  # so that it is traced under that limit
    batch = naive.random_batch([7, 1, 2, 6])
    compare(batch, Objective(), 4, partial(naive.loss, batch=batch, objective=Objective()))


@pytest.mark.parametrize("weighting", ["question", "rollout"])
def test_equal_groups_give_plain_grpo(compare, weighting):
    batch = naive.random_batch([4] * 4)._replace(group_id=np.repeat(np.arange(4), 4))

    def plain_grpo(policy, reference):
        rewards = torch.tensor(batch.rewards).view(4, 4)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-6)
        losses = [
            naive.token_losses(policy, reference, batch, row, advantage, kl=0.3).mean()
            for row, advantage in enumerate(advantages.flatten())
        ]
        return torch.stack(losses).mean()

    compare(batch, Objective(weighting=weighting, kl=0.3), 3, plain_grpo)


@pytest.mark.parametrize(("name", "mean"), [("dapo", 0.25), ("grpo", 0.5)])
def test_rows_of_one_and_three_tokens_as_two_micro_batches(llama, llama_folder, name, mean):
    # Advantages of −1 and 0 give token losses of 1 and 0. The third row only sets a group's mean.
    model, params = llama
    batch = naive.random_batch([2, 1], width=3)._replace(
        group_id=np.array([0, 1, 0]),
        rewards=np.array([0.0, 1.0, 2.0]),
        mask=np.array([[1, 0, 0], [1, 1, 1], [0, 0, 0]], bool),
        logprobs=np.zeros((3, 3)),
    )
    batch.logprobs[0, 0] = naive.logprobs(load_reference(llama_folder), batch, 0).item()
    objective = Objective(name=name, advantage="centered", weighting="rollout")
    metrics, *_ = gradient_of(model.network, objective, micro_batch=1)(
        params, None, batch.minibatch(objective)
    )
    assert metrics["loss"] == pytest.approx(mean, abs=1e-5)


def test_a_batch_with_nothing_valid_gives_zero_and_zero(llama):
    model, params = llama
    batch = naive.random_batch([7, 1, 2, 6])._replace(valid=np.zeros(16, bool))
    batch = with_reference(batch.minibatch(), model.network, params, 3)
    metrics, gradient, *_ = gradient_of(model.network, Objective(kl=0.3), 3)(params, None, batch)
    assert metrics["loss"] == 0
    assert not any(x.any() for x in jax.tree.leaves(gradient))


def test_temporaries_stay_far_below_the_full_logits(llama):
    rows, length, vocab = 8, 1024, 151_936
    small = llama[0].network
    network = Network(dataclasses.replace(small.shape, vocab_size=vocab), Model(), small.mesh)
    tokens, each = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
    batch = Batch([[1]], each, tokens, tokens == 0, tokens * 1.0, each, each == 0).minibatch()
    gradient, params = gradient_of(network, Objective(), rows, vocab), network.param_shapes
    ((narrowed, bundle),) = plan_bundles(batch, each + length, network, rows)
    totals = jax.eval_shape(gradient.no_totals, params, batch.rows, None)
    lowered = gradient.add_bundle.lower(totals, params, None, None, narrowed, bundle, False)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 0.2 * 4 * rows * length * vocab


@pytest.mark.parametrize("kl", [0, 0.3])
def test_groups_without_an_advantage_are_skipped_unless_there_is_kl(compare, kl):
    batch, objective = naive.random_batch([7, 1, 2, 6]), Objective(kl=kl)
    batch.rewards[batch.group_id > 0] = 1
    metrics = compare(batch, objective, 3, partial(naive.loss, batch=batch, objective=objective))
    assert metrics["trained_tokens"] == batch.mask[(batch.group_id == 0) | (kl > 0)].sum()


def test_buckets_of_prompts_and_completions_change_nothing(compare):
    rng = np.random.default_rng(0)
    prompts = [rng.integers(20, size=size).tolist() for size in (4, 40, 1, 30)]
    batch = naive.random_batch([7, 3, 2, 6], width=50)._replace(prompts=prompts)
    batch.mask[:, 20:] = False
    compare(batch, Objective(), 3, partial(naive.loss, batch=batch, objective=Objective()))


@pytest.mark.parametrize("objective", [Objective(), Objective(name="gspo", kl=0.3)])
def test_a_shared_start_changes_nothing(compare, objective):
    prompts = [[0, 4, 5, 6, 7, 8, 9, 9, 3, *ids] for ids in naive.PROMPTS]
    batch = naive.random_batch([7, 1, 2, 6])._replace(prompts=prompts)
    assert len(batch.minibatch().prompts.shared) == 9
    compare(batch, objective, 1, partial(naive.loss, batch=batch, objective=objective))


def test_short_groups_get_narrow_rows_which_changes_nothing(compare):
    batch, lengths = (
        naive.random_batch([2, 2, 2, 2], width=130),
        np.array([9, 20, 30, 31, 40, 125, 1, 3]),
    )
    batch = batch._replace(
        group_id=np.arange(8) // 2,
        mask=np.arange(130) < lengths[:, None],
        logprobs=np.full((8, 130), -3.3),
        rewards=np.arange(8) % 2.0,
    )
    assert row_widths(batch.group_id, lengths, 130)[::2].tolist() == [32, 64, 128, 32]
    compare(batch, Objective(), 2, partial(naive.loss, batch=batch, objective=Objective()))


def of_lengths(prompts, group_id, lengths):
    mask = np.arange(lengths.max()) < lengths[:, None]
    batch = Batch(prompts, group_id, mask * 1, mask, mask * 1.0, lengths, lengths >= 0)
    return batch.minibatch()


def test_each_rollout_is_planned_once_in_a_row_that_holds_it(llama):
    rng = np.random.default_rng(0)
    ids = [[number] * rng.integers(2, 200) for number in range(40)]
    group_id, lengths = rng.integers(40, size=320), rng.integers(1, 65, size=320)
    lengths[group_id % 3 == 0] = 0
    planned, rows = [], 0
    batch = of_lengths(ids, group_id, lengths)
    for narrowed, bundle in plan_bundles(batch, lengths, llama[0].network, 8):
        assert bundle.prompts.prefix.size <= 2 * 8 * 64  # whatever N is
        assert (bundle.prompts.last_token % 3 > 0).all()
        assert (bundle.members[bundle.used :] == -1).all()
        for prompt, row in zip(bundle.prompt.ravel(), np.concatenate(bundle.members), strict=True):
            members = row[row >= 0]
            assert (group_id[members] == bundle.prompts.last_token[prompt]).all()
            assert lengths[members].sum() <= narrowed.mask.shape[1] <= 64
            planned += members.tolist()
        rows += 8 * bundle.used
    assert sorted(planned) == np.flatnonzero(lengths).tolist()
    assert rows < 0.8 * len(planned)


def test_single_rollouts_shorter_than_their_prompts_fill_their_micro_batches(llama):
    lengths = np.full(64, 4)
    batch = of_lengths([[number] * 9 for number in range(64)], np.arange(64), lengths)
    assert sum(x.used for _, x in plan_bundles(batch, lengths, llama[0].network, 16)) == 4


@pytest.mark.parametrize("micro_batch", [None, 1])
def test_each_long_reply_has_one_row_that_it_mostly_fills_whatever_the_limit(llama, micro_batch):
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(6, 1, 200).astype(int).clip(1, 4000)
    asked = [TokenSequence([3 + n % 17] * (2 + n)) for n in rng.integers(40, size=200)]
    examples = [
        Example(x.with_reply(np.ones(n)), np.ones(()), np.ones(n))
        for x, n in zip(asked, lengths, strict=True)
    ]

    def planned(limit):
        batch = Minibatch.pad(examples, Shapes(PromptShape(42), 40, 200, limit))
        for rows, bundle in plan_bundles(batch, lengths, llama[0].network, micro_batch):
            for prompt, members in zip(
                bundle.prompt.ravel(), np.vstack(bundle.members), strict=True
            ):
                for member in members[members >= 0]:
                    assert bundle.prompts.prefix_length[prompt] == len(asked[member].prompt) - 1
                    yield member, rows.mask.shape[1], len(members)

    placed, widths, places = np.array(sorted(planned(4096))).T
    assert placed.tolist() == list(range(200))
    assert ((places == 1) == (lengths > 256)).all()
    assert (lengths <= widths).all()
    assert lengths[places == 1].sum() > 0.8 * widths[places == 1].sum()
    assert list(planned(40_960)) == list(planned(4096))
