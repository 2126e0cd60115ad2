"""Times steps on random weights and prompts, against the best that the devices can do."""

import dataclasses
import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.base.errors import check_name
from adaroll_jax.base.timing import CompileTimer, Stopwatch
from adaroll_jax.devices.made_up import experience_of, run_jobs
from adaroll_jax.grpo.experience import Shapes
from adaroll_jax.grpo.settings import Objective, Optimizer
from adaroll_jax.grpo.update import Update
from adaroll_jax.model import known_shapes
from adaroll_jax.model.mesh import device_memory, make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.settings import Mesh, Model
from adaroll_jax.model.sharding import bytes_a_chip
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.engine import Job
from adaroll_jax.sampling.paged.engine import PagedEngine
from adaroll_jax.sampling.paged.programs import Programs
from adaroll_jax.sampling.paged.sizes import Sizes
from adaroll_jax.sampling.prompts import PromptShape
from adaroll_jax.sampling.settings import Sampling

GROUP_SIZE = 8
# Each with the GiB from which it is the default. Training holds 16 bytes a weight, and needs room
# for its cache and its activations.
MODELS = {
    "tiny": (known_shapes.TINY_ARCHITECTURE, 0),
    "smollm2-135m": (known_shapes.SMOLLM2_135M, 0),
    "qwen3-0.6b": (known_shapes.QWEN_3_0_6B, 28),
    "qwen2.5-1.5b": (known_shapes.QWEN_2_5_1_5B, 48),
    "qwen3-1.7b": (known_shapes.QWEN_3_1_7B, 60),
    "llama3.2-3b": (known_shapes.LLAMA_3_2_3B, 70),
}


def benchmark(
    name: str | None,
    layers: int | None,
    attention: str,
    *,
    questions: int,
    new_tokens: int,
    slots: int | None,
    micro_batch: int | None,
    rounds: int,
) -> dict[str, Any]:
    """A figure that was timed is [median, least, most] over the rounds."""
    devices, mesh, on_cpu = jax.device_count(), make_mesh(Mesh()), jax.default_backend() == "cpu"
    gib = (device_memory(mesh) or 0) * devices / 2**30
    name = name or [x for x, (_, least) in MODELS.items() if gib >= least][-1]
    check_name("--model", name, MODELS)
    shape = dataclasses.replace(MODELS[name][0], layers=layers or MODELS[name][0].layers)
    model = Model(dtype="float32" if on_cpu else "bfloat16", remat=not on_cpu, attention=attention)
    matmul, memory = devices * matmul_rate(model.dtype), devices * memory_rate()
    sampling = Sampling(slots=slots, max_new_tokens=new_tokens)
    lengths = uneven_lengths(0.3 * new_tokens, new_tokens)
    endless = random_steps(Network(shape, model, mesh), sampling, lengths, questions, micro_batch)
    steps = list(itertools.islice(endless, 1, rounds + 1))

    def spread(figure: Callable[[dict[str, Any]], float]) -> list[float]:
        return [pick(list(map(figure, steps))) for pick in (statistics.median, min, max)]

    return {
        "model": name,
        "device": jax.devices()[0].device_kind,
        "devices": devices,
        "dtype": model.dtype,
        "tokens": steps[0]["tokens"],
        "occupancy": steps[0]["occupancy"],
        "matmul_rate": matmul,
        "memory_rate": memory,
        "compile_seconds": spread(lambda x: x["compile"]),
        "tokens_per_second": spread(
            lambda x: x["tokens"] / (x["prefill"] + x["decode"] + x["update"])
        ),
        "decode_tokens_per_second": spread(lambda x: x["tokens"] / x["decode"]),
        "update_share": spread(lambda x: x["update_operations"] / x["update"] / matmul),
        "decode_share": spread(lambda x: x["decode_bytes"] / x["decode"] / memory),
    }


def uneven_lengths(median: float, most: int) -> np.ndarray:
    """Log-normal: a tenth are under 0.4 of the median, and a tenth over 2.5 times it."""
    drawn = np.random.default_rng(0).lognormal(np.log(median), 0.7, 10_000)
    return drawn.clip(1, most).astype(int)


def random_steps(
    network: Network,
    sampling: Sampling,
    lengths: np.ndarray,
    questions: int,
    micro_batch: int | None,
) -> Iterator[dict[str, Any]]:
    """Each step has new prompts and lengths of answer, as in a run, so a later one may compile."""
    shape, rng, prompt_shape = network.shape, np.random.default_rng(0), PromptShape(512)
    distribution = TokenDistribution(shape.vocab_size)
    shapes = Shapes(prompt_shape, questions, questions * GROUP_SIZE, sampling.max_new_tokens)
    update = Update(network, distribution, Objective(), Optimizer(micro_batch=micro_batch))
    held = bytes_a_chip(update.descent.resident)
    sizes = Sizes(network, prompt_shape, sampling.max_new_tokens, held)
    programs = Programs(network, distribution, (-1,), sampling)
    engine = PagedEngine(programs, sizes.with_slots(sampling.slots, shapes.sequences))
    learner = update.descent.init(network.random_params(0))
    layers, logits = shape.weights_multiplied
    replicas = network.decoding_mesh.shape["data"]
    while True:
        asked = rng.choice(uneven_lengths(90, 512), questions)
        ids = [rng.integers(shape.vocab_size, size=int(size)).tolist() for size in asked]
        length, timed = rng.choice(lengths, shapes.sequences), Stopwatch()
        jobs = [
            Job(ids[n // GROUP_SIZE], limit, (0, 0, 0, 0, n, 0), distribution)
            for n, limit in enumerate(length.tolist())
        ]
        with CompileTimer() as compiling:
            sequences = run_jobs(engine, learner.weights, jobs, timed)
        experience = experience_of(sequences, np.arange(len(jobs)) % 2 - 0.5, shapes)
        with timed("update"), compiling:
            learner = update.learn(learner, experience).learner

        tokens = int(length.sum())
        cached = (asked.repeat(GROUP_SIZE) * length + length**2 / 2).sum()
        cached *= 2 * shape.layers * shape.kv_heads * shape.head_size
        # The least that decoding can read: each replica's weights once for full slots, and
        # each rollout's own cache.
        read = (layers + logits) * replicas * tokens / engine.capacity + cached
        yield {
            **timed.seconds,
            "compile": compiling.seconds,
            "tokens": tokens,
            "occupancy": tokens / engine.slot_steps,
            "decode_bytes": read * network.dtype.itemsize,
            "update_operations": 6 * (int(asked.sum()) * layers + tokens * (layers + logits)),
        }


def matmul_rate(dtype: str) -> float:
    """Operations a second on one device, in a large square product."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x = jax.random.normal(jax.random.key(0), (size, size), dtype)
    square = jax.jit(lambda x: jnp.matmul(x, x, precision="highest"))
    return 2 * size**3 / _best_seconds(lambda _: square(x), x)


def memory_rate() -> float:
    """Bytes a second on one device, read and written in place."""
    x = jnp.zeros(2**28)
    return 2 * x.nbytes / _best_seconds(jax.jit(lambda x: x + 1, donate_argnums=0), x)


def _best_seconds(function: Callable[[jax.Array], jax.Array], x: jax.Array) -> float:
    times = []
    for _ in range(8):
        started = time.perf_counter()
        x = function(x).block_until_ready()
        times.append(time.perf_counter() - started)
    return min(times)
