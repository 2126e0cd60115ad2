"""The one distribution over next tokens that the sampler draws from and the update scores."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp

BLOCK = 512  # tokens


@dataclass(frozen=True)
class TokenDistribution:
    """The model's distribution after temperature, top-k, top-p and min-p."""

    vocab_size: int  # the real ids; logits beyond them are padding
    temperature: float = 1.0  # 0 is greedy decoding
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0

    @property
    def is_truncated(self) -> bool:
        return bool(self.top_p < 1 or self.top_k or self.min_p)

    def sample(self, logits: jax.Array, keys: jax.Array) -> tuple[jax.Array, jax.Array]:
        """A token [R] and its log-probability, from logits [R, V] and a key for each row."""
        if self.temperature == 0:
            return logits[:, : self.vocab_size].argmax(axis=-1), jnp.zeros(len(logits))
        scaled = self._scaled(logits)
        if self.is_truncated:
            scaled = jnp.where(self._kept(scaled), scaled, -jnp.inf)
        return jax.vmap(_draw)(keys, scaled)

    def log_prob(self, logits: jax.Array, tokens: jax.Array) -> jax.Array:
        """Of tokens [...] under logits [..., V]."""
        scaled = self._scaled(logits)
        if self.is_truncated:
            # A sampled token stays in: rounding, or other weights, may have moved the edge past it.
            sampled = jnp.arange(scaled.shape[-1]) == tokens[..., None]
            scaled = jnp.where(self._kept(scaled) | sampled, scaled, -jnp.inf)
        return _log_softmax_at(scaled, tokens)

    def entropy(self, logits: jax.Array) -> jax.Array:
        """At this temperature, and as in TRL before any truncation."""
        logprobs = jax.nn.log_softmax(logits[..., : self.vocab_size] / self.temperature)
        return -(jnp.exp(logprobs) * logprobs).sum(axis=-1)

    def _scaled(self, logits: jax.Array) -> jax.Array:
        if logits.shape[-1] == self.vocab_size:
            return logits / self.temperature
        real = jnp.arange(logits.shape[-1]) < self.vocab_size
        return jnp.where(real, logits / self.temperature, -jnp.inf)

    def _kept(self, scaled: jax.Array) -> jax.Array:
        """Top-k, top-p and min-p, in that order, as in transformers."""
        scaled = jax.lax.stop_gradient(scaled)
        kept = jnp.ones(scaled.shape, bool)
        if self.top_k:
            kept = scaled >= jax.lax.top_k(scaled, min(self.top_k, self.vocab_size))[0][..., -1:]
        if self.top_p < 1:
            kept = self._nucleus(jnp.where(kept, scaled, -jnp.inf))
        if self.min_p:
            kept &= scaled >= scaled.max(axis=-1, keepdims=True) + math.log(self.min_p)
        return kept

    def _nucleus(self, scaled: jax.Array) -> jax.Array:
        """The fewest likeliest tokens whose chances reach top_p, with any that tie the last.

        Finds the least chance kept a bit at a time, with no sort of the vocabulary: positive
        floats order as their bit patterns do.
        """
        chances = jax.nn.softmax(scaled)
        bits = jax.lax.bitcast_convert_type(chances, jnp.int32)

        def try_bit(done: jax.Array, least: jax.Array) -> jax.Array:
            higher = least | (1 << (29 - done))  # chances are below 2.0, whose pattern is 1 << 30
            mass = jnp.where(bits >= higher, chances, 0).sum(axis=-1, keepdims=True)
            return jnp.where(mass >= self.top_p, higher, least)

        return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.zeros_like(bits[..., :1]))


def _draw(key: jax.Array, logits: jax.Array) -> tuple[jax.Array, jax.Array]:
    """First a block of tokens and then one of them, which takes far fewer random numbers."""
    if len(logits) <= BLOCK:
        token = jax.random.categorical(key, logits)
        return token, _log_softmax_at(logits, token)
    blocks = jnp.pad(logits, (0, -len(logits) % BLOCK), constant_values=-jnp.inf).reshape(-1, BLOCK)
    masses, (first, second) = jax.nn.logsumexp(blocks, axis=1), jax.random.split(key)
    block = jax.random.categorical(first, masses)
    token = block * BLOCK + jax.random.categorical(second, blocks[block])
    return token, logits[token] - jax.nn.logsumexp(masses)


def _log_softmax_at(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    # A gather's gradient is a scatter, which would take a pass of its own over the logits.
    picked = jnp.where(jnp.arange(logits.shape[-1]) == tokens[..., None], logits, 0).sum(axis=-1)
    return picked - jax.nn.logsumexp(logits, axis=-1)
