"""How weights get from the devices that learn to those that sample."""

import contextlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from adaroll_jax.base import hosts
from adaroll_jax.grpo.learner import Learner
from adaroll_jax.model import lora
from adaroll_jax.model.network import Network, Params


class WeightSync:
    """The two networks are one object if the same devices do both."""

    def __init__(self, learning: Network, sampling: Network) -> None:
        self.is_apart, self._layout = sampling is not learning, lora.split(sampling.param_shardings)
        shapes = lora.split(sampling.param_shapes)[0]
        self.shapes = jax.tree.map(lambda x, s: x.update(sharding=s), shapes, self._layout[0])
        self._copy = jax.jit(lambda x: jax.tree.map(jnp.copy, x), out_shardings=self._layout[0])
        self._whole = jax.jit(jnp.copy, out_shardings=jax.NamedSharding(learning.mesh, jax.P()))
        self._frozen: Params | None = None
        # Two threads could start their collectives in different orders on devices that they share.
        self.can_overlap = self.is_apart or learning.mesh.size == 1
        self._mesh = sampling.mesh

    @contextlib.contextmanager
    def on_sampling_devices(self) -> Iterator[None]:
        """So that messages and small programs do not queue behind the update."""
        messengers = hosts.talking_through(list(self._mesh.devices.flat))
        with messengers, jax.default_device(self._mesh.local_devices[0]):
            yield

    def copied(self, params: Params) -> Params:
        """The weights that learn, on the sampling devices, where no update consumes them."""
        return self._sent(params, self._layout[0]) if self.is_apart else self._copy(params)

    def weights(self, learner: Learner, copy: Params | None = None) -> Params:
        """What to sample from: the learner's weights, or an earlier `copy` of them."""
        if not self.is_apart:
            return lora.join(copy or learner.params, learner.frozen)
        if learner.frozen and self._frozen is None:
            self._frozen = self._sent(learner.frozen, self._layout[1])
        return lora.join(copy or self.copied(learner.params), self._frozen)

    def _sent(self, weights: Params, layout: Params | None) -> Params:
        def send(x: jax.Array, to: jax.NamedSharding) -> jax.Array:
            """One array at a time is made whole, so each process has what its samplers need."""
            local = self._whole(x).addressable_data(0)
            parts = to.addressable_devices_indices_map(x.shape).items()
            shards = [jax.device_put(local[index], device) for device, index in parts]
            return jax.make_array_from_single_device_arrays(x.shape, to, shards).block_until_ready()

        return jax.tree.map(send, weights, layout)
