"""The KL from a teacher and its gradient, against torch and TRL."""

from functools import partial

import chex
import jax
import numpy as np
import pytest
import torch
from trl.trainer.distillation_trainer import _chunked_divergence_loss

from adaroll_jax import Objective
from adaroll_jax.grpo import logprobs
from adaroll_jax.grpo.gradient import Gradient, add_bundle, no_totals
from adaroll_jax.grpo.packing import plan_bundles
from adaroll_jax.grpo.teacher import Distillation, TeacherState
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.models import WORDS, load, load_reference, write_model

DISTRIBUTION = TokenDistribution(len(WORDS), naive.TEMPERATURE)


@pytest.fixture(scope="module")
def teacher_folder(tmp_path_factory):
    """Of another family and size, and with more padding after its vocabulary."""
    sizes = {"hidden_size": 48, "num_hidden_layers": 3, "vocab_size": 32, "head_dim": 8}
    return write_model(tmp_path_factory.mktemp("teacher"), "qwen3", **sizes)


def naive_kl(student, teacher, batch, stops):
    each, others = [], [x for x in range(len(WORDS)) if x not in stops]
    for row in range(len(batch.mask)):
        chances = (naive._distributions(x, batch, row).probs for x in (student, teacher))
        p, q = (torch.cat([x[:, others], x[:, stops].sum(1, True)], dim=1) for x in chances)
        each.append((p * (p / q.detach()).log()).sum(dim=1))
    return torch.cat(each).mean()


def trls_kl(student, teacher, batch, _):
    def hidden(model, row):
        prompt, tokens = batch.prompts[batch.group_id[row]], batch.tokens[row].tolist()
        return model.model(torch.tensor([prompt + tokens]))[0][0, len(prompt) - 1 : -1]

    models, rows = (student, teacher), range(len(batch.mask))
    ours, theirs = (torch.stack([hidden(model, row) for row in rows]) for model in models)
    heads = [model.lm_head.weight[: len(WORDS)] for model in models]
    given = (ours, theirs.detach(), heads[0], heads[1].detach(), torch.tensor(batch.mask))
    return _chunked_divergence_loss(*given, beta=1.0, temperature=naive.TEMPERATURE)[0]


@pytest.mark.parametrize(
    ("reference", "stops", "width"), [(naive_kl, [1, 2], 7), (trls_kl, [2], 300)]
)
def test_the_loss_is_the_objectives_plus_the_mean_reverse_kl(
    llama, llama_folder, teacher_folder, tmp_path, monkeypatch, reference, stops, width
):
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 24 * width)
    (student, params), (teacher, teacher_params) = llama, load(teacher_folder)
    start = [0, 4, 5, 6, 7, 8, 9, 10]  # which is computed once, by each model
    batch = naive.random_batch([3, 1, 2, 2], width=width)
    batch = batch._replace(prompts=[start + prompt for prompt in batch.prompts])
    batch.mask[0], batch.logprobs[0] = True, -3.3
    policy = load_reference(llama_folder)
    kl = reference(policy, load_reference(teacher_folder), batch, stops)
    (loss := naive.loss(policy, policy, batch, Objective()) + 0.5 * kl).backward()

    distillation = Distillation(teacher.network, 0.5, len(WORDS), tuple(stops))
    gradient = Gradient(student.network, DISTRIBUTION, Objective(), 2, distillation=distillation)
    metrics, found, *_ = gradient(params, None, batch.minibatch(), teacher_params=teacher_params)
    assert metrics["teacher_kl"] == pytest.approx(kl.item(), rel=1e-4)
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-4)
    wanted = naive.gradient_of(policy, student.network, tmp_path)
    chex.assert_trees_all_close(found, wanted, atol=2e-5, rtol=1e-3)


def test_no_array_holds_the_logits_of_all_the_tokens(tmp_path, monkeypatch):
    vocabulary, width = 4096, 1024
    monkeypatch.setattr(logprobs, "CHUNK_LOGITS", 32 * vocabulary)
    model, params = load(write_model(tmp_path, vocab_size=vocabulary))
    batch = naive.random_batch([1], width=width)
    batch = batch._replace(mask=np.ones_like(batch.mask), logprobs=np.zeros(batch.mask.shape))
    padded, network = batch.minibatch(), model.network
    ((rows, bundle),) = plan_bundles(padded, np.array([width]), network, 1)
    add = partial(
        add_bundle,
        network=network,
        distribution=TokenDistribution(vocabulary),
        objective=Objective(),
        distillation=Distillation(network, 1.0, vocabulary, (2,)),
    )
    totals, teacher = no_totals(params, rows, None, has_teacher=True), TeacherState(params, None)
    compiled = jax.jit(add).lower(totals, params, None, None, rows, bundle, True, teacher).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * vocabulary * width
