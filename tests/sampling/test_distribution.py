import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers
from scipy import special, stats

from adaroll_jax.sampling.distribution import TokenDistribution


def all_log_probs(distribution, logits):
    vocab = len(logits)
    return np.array(distribution.log_prob(jnp.tile(logits, (vocab, 1)), jnp.arange(vocab)))


def draw(distribution, logits, count=20_000):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(distribution.sample(jnp.tile(logits, (count, 1)), keys))


@pytest.mark.parametrize(
    ("temperature", "top_p", "top_k", "min_p"),
    [
        (1, 1, 0, 0),
        (0.5, 1, 0, 0),
        (1, 0.8, 0, 0),
        (1.3, 0.5, 0, 0),
        (1, 1, 5, 0),
        (1, 0.8, 6, 0),
        (0.7, 1, 0, 0.1),
        (1, 0.9, 20, 0.3),
    ],
)
def test_draws_and_scores_follow_the_distribution_of_transformers(temperature, top_p, top_k, min_p):
    logits = np.random.default_rng(0).normal(size=30).astype(np.float32)
    warped = transformers.TopKLogitsWarper(top_k or 30)(
        None, torch.tensor(logits)[None] / temperature
    )
    warped = transformers.TopPLogitsWarper(top_p)(None, warped)
    warped = transformers.MinPLogitsWarper(min_p)(None, warped)
    expected = warped[0].double().log_softmax(0).numpy()
    kept = np.isfinite(expected)

    distribution = TokenDistribution(30, temperature, top_p, top_k, min_p)
    tokens, logprobs = draw(distribution, logits)
    np.testing.assert_allclose(logprobs, expected[tokens], atol=1e-5)
    np.testing.assert_allclose(all_log_probs(distribution, logits)[kept], expected[kept], atol=1e-5)
    counts = np.bincount(tokens, minlength=30)[kept]
    assert stats.chisquare(counts, np.exp(expected[kept]) * len(tokens)).pvalue > 1e-3


def test_a_token_that_left_the_nucleus_keeps_a_finite_score():
    scores = all_log_probs(TokenDistribution(3, top_p=0.5), np.log([0.7, 0.2, 0.1]))
    np.testing.assert_allclose(np.exp(scores), [1, 2 / 9, 1 / 8], rtol=1e-5)


@pytest.mark.parametrize("top_p", [1, 0.8])
def test_logits_past_the_real_ids_are_never_sampled_and_are_masked_in_training(top_p):
    distribution, logits = TokenDistribution(10, top_p=top_p), jnp.zeros(16).at[15].set(50)
    assert set(draw(distribution, logits)[0]) == set(range(10))
    assert draw(TokenDistribution(10, temperature=0), logits, 1)[0] < 10
    score, gradient = jax.value_and_grad(distribution.log_prob)(logits, jnp.array(3))
    assert score == pytest.approx(np.log(0.1))
    np.testing.assert_allclose(gradient, np.r_[np.eye(10)[3] - 0.1, np.zeros(6)], atol=1e-6)


def test_drawing_in_blocks_follows_the_softmax(monkeypatch):
    monkeypatch.setattr("adaroll_jax.sampling.distribution.BLOCK", 4)
    logits = np.random.default_rng(0).normal(size=18).astype(np.float32)
    draws, distribution = 20_000, TokenDistribution(11, temperature=0.8)  # two blocks are padding
    keys = jax.random.split(jax.random.key(0), draws)
    tokens, logprobs = jax.jit(distribution.sample)(np.tile(logits, (draws, 1)), keys)
    chances = special.softmax(logits[:11].astype(float) / 0.8)
    assert stats.chisquare(np.bincount(tokens), draws * chances).pvalue > 0.01
    np.testing.assert_allclose(logprobs, np.log(chances)[tokens], atol=1e-5)
