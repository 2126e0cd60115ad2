import json
from functools import partial

import chex
import jax
import numpy as np
import pytest
import torch

from adaroll_jax import InputError, Objective, export, train
from adaroll_jax.runs.stored_model import find_run, open_stored
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.grpo.test_loss import gradient_of
from tests.models import WORDS, load, load_reference, logits_of, make_sampler, sample, write_model
from tests.runs import quick_config

TOKENS = np.random.default_rng(0).integers(4, len(WORDS), size=(2, 12))


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """Its window of 3 is shorter than most of the prompts and replies here."""
    return write_model(
        tmp_path_factory.mktemp("gemma"),
        "gemma3_text",
        num_hidden_layers=3,
        head_dim=16,
        query_pre_attn_scalar=9,
        sliding_window=3,
        pad_token_id=23,
        layer_types=["sliding_attention", "full_attention", "sliding_attention"],
        rope_parameters={
            "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 3000.0},
        },
    )


def assert_logits_match(folder, network, params):
    expected = load_reference(folder)(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(logits_of(network, params, TOKENS), expected, atol=2e-4)


def edited(source, folder, changes, without=()):
    folder.mkdir()
    for file in source.iterdir():
        (folder / file.name).write_bytes(file.read_bytes())
    config = json.loads((source / "config.json").read_text()) | changes
    config = {key: x for key, x in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_logits_equal_those_of_transformers(gemma):
    model, params = load(gemma)
    assert_logits_match(gemma, model.network, params)


def test_a_config_in_the_published_models_spelling_loads(gemma, tmp_path):
    published = {
        "sliding_window_pattern": 3,
        "rope_theta": 900.0,
        "rope_local_base_freq": 20.0,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }
    newer = ["rope_parameters", "layer_types", "_sliding_window_pattern"]
    folder = edited(gemma, tmp_path / "model", published, without=newer)
    model, params = load(folder)
    assert model.network.shape.window.layers == (0, 1)
    assert_logits_match(folder, model.network, params)


def test_the_gradient_equals_that_of_transformers(gemma, tmp_path):
    (model, params), reference = load(gemma), load_reference(gemma)
    batch = naive.random_batch([5, 1, 2, 4])
    naive.loss(reference, reference, batch, Objective()).backward()
    expected = [(name, weight.grad) for name, weight in reference.named_parameters()]
    _, gradient, _ = gradient_of(model.network, Objective(), 4)(params, None, batch.experience())
    wanted = naive.as_params(expected, model.network, tmp_path)
    chex.assert_trees_all_close(gradient, wanted, atol=2e-5, rtol=1e-3)


def test_sampling_past_the_window_has_the_log_probabilities_of_transformers(gemma):
    (model, params), reference = load(gemma), load_reference(gemma)
    prompts = [[*TOKENS[0, :9].tolist(), *ids] for ids in ([5], [6, 7, 8])]  # with a shared start
    sampler = make_sampler(model, TokenDistribution(len(WORDS)), stop_ids=(23,))
    _, rollouts = sample(sampler, params, prompts, 2)
    for index, group in enumerate(rollouts.group_id):
        reply = rollouts.completion(index)
        logits = reference(torch.tensor([prompts[group] + reply])).logits[0, -9:-1, : len(WORDS)]
        expected = logits.log_softmax(-1)[range(8), reply].detach()
        np.testing.assert_allclose(rollouts.logprobs[index], expected, atol=2e-4)


def test_a_lora_run_exports_a_model_that_transformers_loads(gemma, tmp_path, scripted):
    config = quick_config(gemma, "Model.lora_rank = 2", "Optimizer.learning_rate = 0.01")
    train(config, tmp_path / "run")
    export(tmp_path / "run", tmp_path / "out")
    trained = open_stored(config, find_run(tmp_path / "run"))
    logits = partial(logits_of, trained.network, tokens=TOKENS)
    assert_logits_match(tmp_path / "out", trained.network, params := trained.load_params())
    untrained = jax.tree.map_with_path(lambda at, x: x * (at[-1].key != "lora_b"), params)
    assert np.abs(logits(params) - logits(untrained)).max() > 0.01


@pytest.mark.parametrize(
    ("changes", "cause"),
    [({"model_type": "gemma3"}, "reads images"), ({"attn_logit_softcapping": 50}, "softcapping")],
)
def test_what_is_not_implemented_is_refused(gemma, tmp_path, changes, cause):
    with pytest.raises(InputError, match=cause):
        load(edited(gemma, tmp_path / "model", changes))
