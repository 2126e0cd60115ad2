"""A step's time by arithmetic, from a device's published rates. Nothing here is measured."""

import heapq
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from adaroll_jax.devices.targets import Target
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.model.architecture import Architecture
from adaroll_jax.model.network import Network
from adaroll_jax.sampling.paged.sizes import Sizes

BANDWIDTH_SHARE, MATMUL_SHARE = 0.8, 0.5  # of the published rates, which good kernels reach
HOST_BANDWIDTH = 25e9  # bytes a second, between a device and its host
SPREAD = 0.7  # of a reply's log-length
PROMPT_SHARE = 0.25  # of the longest prompt, for the usual one
PADDING = 1.2  # what rounding up to the next size adds: to a row, and to a pool that is read whole


def lengths_with_mean(mean: float, limit: int, count: int) -> np.ndarray:
    """Evenly spaced quantiles of a log-normal distribution that is cut off at the limit."""
    if mean >= limit:
        return np.full(count, limit)
    spread = np.exp(SPREAD * special.ndtri((np.arange(count) + 0.5) / count))
    scale = optimize.brentq(lambda x: np.minimum(x * spread, limit).mean() - mean, 0, 1e3 * limit)
    lengths = np.clip(np.rint(scale * spread), 1, limit).astype(int)
    return np.random.default_rng(0).permutation(lengths)


def estimate(
    network: Network,
    sizes: Sizes,
    shapes: Shapes,
    target: Target,
    mean: float,
    moved: int,
    teacher: Network | None = None,
) -> dict[str, float]:
    """For a step in which every rollout is learnt, and `moved` bytes go to the host and back."""
    lengths = lengths_with_mean(mean, shapes.tokens, shapes.sequences)
    step = _Step(network.shape, lengths, PROMPT_SHARE * shapes.prompt.longest)
    decoding, tokens = _decoding_seconds(step, sizes, target), int(lengths.sum())
    # A product runs forwards, perhaps again, and back to its input and to any weights that learn.
    # Attention has two products forwards, and five backwards.
    products = step.products(2 + network.remat + (not network.lora), 7 + 2 * network.remat)
    products += step._replace(shape=teacher.shape).products(1, 2) if teacher else 0
    update = 2 * products / network.mesh.size / (MATMUL_SHARE * target.matmul)
    update += 2 * moved / HOST_BANDWIDTH
    return {
        "mean_length": mean,
        "decode_seconds": decoding,
        "update_seconds": update,
        "step_seconds": decoding + update,
        "decode_tokens_per_second": tokens / decoding,
        "tokens_per_second": tokens / (decoding + update),
    }


class _Step(NamedTuple):
    shape: Architecture
    lengths: np.ndarray  # of its replies
    prompt: float

    @property
    def weights(self) -> tuple[int, int]:
        """Those that a token meets: in the layers, and in the logits."""
        shape, (layers, logits) = self.shape, self.shape.weights_multiplied
        unchosen = shape.routing.experts - shape.routing.chosen if shape.routing else 0
        return layers - 3 * unchosen * shape.layers * shape.mlp_size * shape.hidden_size, logits

    def keys_seen(self, window: int | None) -> float:
        """By all the tokens of all the replies, in one layer."""
        each = np.minimum(self.prompt + np.arange(self.lengths.max()), window or np.inf)
        return float(each.cumsum()[self.lengths - 1].sum())

    def keys_by_layer(self) -> np.ndarray:
        layers = self.shape.layers_of_kind(recurrent=False)
        return np.array([self.keys_seen(self.shape.window_of(n)) for n in layers])

    def products(self, passes: int, of_attention: int) -> float:
        """The multiplications of so many passes through the weights, and through the scores."""
        (layers, logits), tokens = self.weights, float(self.lengths.sum())
        computed = PADDING * tokens + self.prompt * len(self.lengths)
        scores = self.keys_by_layer().sum() * self.shape.heads * self.shape.head_size
        return passes * (layers * computed + logits * tokens) + of_attention * scores


def _decoding_seconds(step: _Step, sizes: Sizes, target: Target) -> float:
    """Each token reads its own cache, and shares a reading of the weights with the other slots."""
    network, tokens = sizes.network, float(step.lengths.sum())
    cache = step.keys_by_layer().mean() * sizes.page_bytes / sizes.page
    cache *= 1 if network.kernels.reads_live_pages else PADDING
    cache += 2 * tokens * sizes.state_bytes
    fitting = sizes.most_pages * sizes.page * sizes.replicas * tokens / step.keys_seen(None)
    ends = [0] * int(np.clip(fitting, 1, sizes.slots))
    for length in step.lengths.tolist():  # each starts when the earliest ends
        heapq.heapreplace(ends, ends[0] + length)

    bandwidth = BANDWIDTH_SHARE * target.bandwidth
    products = 2 * sum(step.weights) * tokens / network.mesh.size / (MATMUL_SHARE * target.matmul)
    weights = max(ends) * network.decoding_bytes / bandwidth
    return max(weights, products) + cache / sizes.replicas / bandwidth
