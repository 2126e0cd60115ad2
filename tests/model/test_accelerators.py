"""What can be known of GPUs and TPUs without one: from lowered programs and fake devices."""

import dataclasses
import itertools
import re

import jax
import numpy as np
import pytest

from adaroll_jax import Mesh, Objective, Sampling
from adaroll_jax.devices.targets import SLICES
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.grpo.scorer import Scorer
from adaroll_jax.model.known_shapes import LLAMA_3_2_3B
from adaroll_jax.model.lora import split
from adaroll_jax.model.mesh import fewest_that_hold, make_mesh
from adaroll_jax.model.paged_attention import over_the_pool
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged.decoding import Decoded
from adaroll_jax.sampling.paged.programs import Programs
from tests.models import WORDS, load, sample


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_under_bfloat16_no_product_is_float32(llama_folder, lora_rank):
    model, params = load(llama_folder, dtype="bfloat16", lora_rank=lora_rank)
    network, operands = model.network, {}
    network.on_cpu, network.kernels = False, network.kernels._replace(paged=over_the_pool)

    def lowering(function, **options):
        """A `jit` that runs nothing, and returns ones."""

        def call(*arguments):
            traced = jax.jit(function, **options).trace(*arguments)
            text = traced.lower(lowering_platforms=("cuda",)).as_text()
            found = re.findall(r"dot_general.*: \(tensor<.*?x(\D\w+)>, tensor<.*?x(\D\w+)>\)", text)
            assert len(found) == text.count("stablehlo.dot_general")
            if not found:
                return jax.jit(function, **options)(*arguments)
            operands[function.func.__name__] = set(itertools.chain(*found))
            if function.func.__name__ == "decode":
                tokens = np.ones((1, 4), np.int32)  # which stop every reply
                return arguments[0], Decoded(tokens[0], tokens, 0.0 * tokens, None)
            return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), traced.out_info)

        return call

    distribution, sampling = TokenDistribution(len(WORDS)), Sampling(slots=4, max_new_tokens=4)
    programs = Programs(model.network, distribution, (1,), sampling, lowering)
    prompts = [[*range(4, 14), *ids] for ids in ([7, 8, 9], [5], [2, 1])]
    batch = sample(programs, params, prompts, 1).minibatch(np.ones(3))
    scored = Scorer(model.network, distribution, 4, lowering)(params, batch)
    gradient = Gradient(model.network, distribution, Objective(kl=0.1), 4, jit=lowering)
    gradient(*split(params), batch.having(reference_logprobs=scored))
    names = ("prefill", "prefill_shared", "decode", "_score_bundle", "add_bundle", "add_shared")
    assert operands == {name: {"bf16"} for name in names}


@dataclasses.dataclass(frozen=True)
class FakeDevice:
    id: int
    platform: str
    device_kind: str
    process_index: int
    slice_index: int = 0
    coords: tuple = ()
    core_on_chip: int = 0


def tpu_slice(name):
    kinds = {"v4": "TPU v4", "v5e": "TPU v5 lite", "v5p": "TPU v5p", "v6e": "TPU v6 lite"}
    target = SLICES[name]
    sides = [*map(int, target.grid.split("x")), 1][:3]
    return [
        FakeDevice(n, "tpu", kinds[target.generation], n // 4, coords=place[::-1])
        for n, place in enumerate(itertools.product(*map(range, sides[::-1])))
    ]


@pytest.mark.parametrize("name", [name for name, x in SLICES.items() if x.chips >= 8])
def test_a_mesh_with_every_axis_above_1_is_built_for_each_tpu_slice(name):
    devices = tpu_slice(name)
    for settings in (Mesh(data=2, tensor=2), Mesh(tensor=8), Mesh(data=4), Mesh()):
        mesh = make_mesh(settings, devices)
        assert (mesh.shape["data"], mesh.shape["tensor"]) == (settings.data, settings.tensor)
        assert sorted(device.id for device in mesh.devices.flat) == list(range(len(devices)))


@pytest.mark.parametrize(
    ("settings", "across"),
    [(Mesh(data=2, tensor=2), 0), (Mesh(tensor=4), 1), (Mesh(), 1), (Mesh(tensor=16), 2)],
)
def test_the_link_between_two_gpu_nodes_goes_to_the_axis_that_talks_least(settings, across):
    devices = [FakeDevice(n, "gpu", "NVIDIA H100", n // 8, n // 8) for n in range(16)]
    nodes = np.vectorize(lambda x: x.slice_index)(make_mesh(settings, devices).devices)
    assert [axis for axis in range(3) if np.ptp(nodes, axis=axis).any()] == [across]


def test_decoding_shares_a_replica_only_between_devices_too_small_for_their_own():
    weight_bytes = 2 * sum(LLAMA_3_2_3B.weights_multiplied)
    assert [fewest_that_hold(weight_bytes, 8, n * 2**30) for n in (72, 16, 1)] == [1, 2, 8]
