"""Trials of this machine's devices. Each gives (whether it holds, what it found)."""

import dataclasses
import importlib.metadata
import platform
import tempfile
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.grpo.learner import Descent
from adaroll_jax.grpo.settings import Optimizer
from adaroll_jax.model.attention import (
    CausalKernel,
    Context,
    KeyValues,
    Span,
    attend_rows,
    between,
    plain_attention,
)
from adaroll_jax.model.decoder import attend_pages
from adaroll_jax.model.kernels import CUDNN, cudnn_attention, on_each_device
from adaroll_jax.model.known_shapes import TINY_ARCHITECTURE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.paged_attention import over_a_window
from adaroll_jax.model.settings import Mesh, Model
from adaroll_jax.model.weights import checksum
from adaroll_jax.runs.stored_model import find_run, open_stored
from adaroll_jax.sampling.paged.sizes import ACCELERATOR_PAGE
from adaroll_jax.training.start import train

Verdict = tuple[bool, str]
Pair = tuple[jax.Array, jax.Array]  # a kernel's result, and plain attention's
WIDTH, WINDOW = 640, 200  # tokens
TOLERANCE = 0.03  # of an array's largest value. bfloat16 keeps 8 bits.
LEAST_GAIN = 0.05  # in held-out pass@1
TINY = ["Model.dtype = 'bfloat16'", f"Data.reward = '{__name__}:is_answer'"]


def is_answer(response: str, answer: str) -> bool:
    """In place of the maths grader, whose libraries a bare machine may lack."""
    return response == answer


def devices() -> Verdict:
    versions = [f"{x} {importlib.metadata.version(x)}" for x in ("jax", "jaxlib", "flax")]
    first = jax.devices()[0]
    kind = f"{jax.device_count()} × {first.device_kind} ({first.client.platform_version.strip()})"
    return (
        True,
        f"{' '.join(kind.split())}, Python {platform.python_version()}, {', '.join(versions)}",
    )


def kernels() -> Verdict:
    """Each kernel that a run would get, compiled as a run does, against plain attention."""
    mesh, errors = make_mesh(Mesh()), dict[str, float]()
    for head_size in (64, 128, 256):
        shape = dataclasses.replace(TINY_ARCHITECTURE, head_size=head_size)
        found = kernel_errors(Network(shape, Model(dtype="bfloat16"), mesh))
        errors |= {f"{name} at {head_size}": error for name, error in found.items()}
    if failed := [f"{name} by {x:.1%}" for name, x in errors.items() if not x < TOLERANCE]:
        return False, f"these differ from plain attention: {', '.join(failed)}"
    return True, f"{len(errors)} results are within {max(errors.values()):.1%} of plain attention"


def kernel_errors(network: Network) -> dict[str, float]:
    """Plain attention is in float32. Each kernel is tried without a window, and with one."""
    pairs, causal = dict[str, Pair](), network.kernels.causal
    for window, label in ((None, ""), (WINDOW, " in a window")):
        found = _on_long_rows(network, causal, window) | _on_pages(network, window)
        pairs |= {name + label: pair for name, pair in found.items()}
    if CUDNN in network.kernels.names:  # as it is called on rows of many thousand tokens
        found = _on_long_rows(network, partial(cudnn_attention, calls=2), None)
        pairs |= {f"{name} in two calls": pair for name, pair in found.items()}
    return {name: float(jnp.abs(x - y).max() / jnp.abs(y).max()) for name, (x, y) in pairs.items()}


def _on_long_rows(network: Network, causal: CausalKernel, window: int | None) -> dict[str, Pair]:
    """Rows of uneven lengths, after prompts of uneven lengths."""
    rng, rows, size = np.random.default_rng(0), 2 * network.mesh.size, network.shape.head_size
    shapes = [(rows, heads, WIDTH, size) for heads in (4, 2, 2, 2, 2, 4)]
    *arrays, cotangent = (jnp.asarray(rng.normal(size=x), jnp.bfloat16) for x in shapes)
    lengths, prompt_lengths = rng.integers(1, WIDTH, (2, rows), np.int32)
    is_real = np.arange(WIDTH)[:, None] < lengths[:, None, None, None]

    def results(layout: dict[str, Any], arrays: list[jax.Array]) -> list[jax.Array]:
        def attend(queries: jax.Array, *stored: jax.Array) -> jax.Array:
            prompt = Context(KeyValues(*stored[2:]), jnp.asarray(prompt_lengths), jnp.arange(rows))
            kernel = partial(on_each_device, causal, network.mesh)
            own, reach = KeyValues(*stored[:2]), jnp.asarray(window) if window else None
            attended, _ = attend_rows(
                queries, own, prompt=prompt, kernel=kernel, window=reach, **layout
            )
            return jnp.where(is_real, attended, 0)

        attended, backward = jax.vjp(attend, *arrays)
        return [attended, *backward(cotangent.astype(attended.dtype))]

    run = jax.jit(results, compiler_options=network.compiler_options)
    found = run({"lengths": lengths}, arrays)
    exact = run({"offsets": np.arange(WIDTH)[None]}, [x.astype(jnp.float32) for x in arrays])
    inputs = ["queries", "keys", "values", "prompts' keys", "prompts' values"]
    names = ["long rows", *(f"{name}' gradient" for name in inputs)]
    return dict(zip(names, zip(found, exact, strict=True), strict=True))


def _on_pages(network: Network, window: int | None) -> dict[str, Pair]:
    """Rows of uneven lengths, whose pages lie in no order in a pool that is partly empty."""
    rng, mesh, size = np.random.default_rng(0), network.decoding_mesh, network.shape.head_size
    replicas, rows, pages = mesh.size, 4, WIDTH // ACCELERATOR_PAGE
    shapes: list[tuple[int, ...]] = [(replicas * rows, heads, 1, size) for heads in (4, 2, 2)]
    shapes += [(replicas, 2, 2 * rows * pages, ACCELERATOR_PAGE, size)] * 2
    queries, *stored = (jnp.asarray(rng.normal(size=x), jnp.bfloat16) for x in shapes)
    table = np.tile(rng.permutation(2 * rows * pages)[::2].reshape(rows, pages), (replicas, 1))
    at = rng.integers(WIDTH, size=len(table), dtype=np.int32)

    kernel = partial(over_a_window, window=window) if window else network.kernels.paged
    run = jax.jit(partial(attend_pages, kernel, mesh), compiler_options=network.compiler_options)
    found, pool = run(KeyValues(*stored[2:]), table, at, queries, KeyValues(*stored[:2]))
    replica = np.arange(len(table))[:, None] // rows
    whole = (np.asarray(x, np.float32)[replica, :, table].swapaxes(1, 2) for x in pool)
    own = KeyValues(*(jnp.reshape(x, (len(table), 2, WIDTH, size)) for x in whole))
    ends = jnp.asarray(at[:, None] + 1)
    span = Span(own, between(ends - (window or WIDTH), ends, WIDTH))
    return {"decoding": (found, plain_attention(queries.astype(jnp.float32), [span]))}


def offloading() -> Verdict:
    """Two updates, with the optimiser's moments on the host between them and without."""
    network = Network(TINY_ARCHITECTURE, Model(), make_mesh(Mesh()))

    def ends_as(memory: int | None) -> str:
        network.memory, rng = memory, np.random.default_rng(0)
        start, *gradients = (
            jax.tree.map(lambda x: rng.random(x.shape, np.float32), network.param_shapes)
            for _ in range(3)
        )
        descent = Descent(network, Optimizer(learning_rate=0.1), None, keeps_reference=False)
        assert descent.moments_on_host == bool(memory)
        learner = descent.init(start)
        for gradient in gradients:
            learner, _ = descent.apply(learner, gradient)
        return checksum(learner.params)

    is_exact = ends_as(None) == ends_as(1)
    return (
        is_exact,
        f"with the moments on the host, the weights {'agree' if is_exact else 'differ'}",
    )


def learning() -> Verdict:
    with tempfile.TemporaryDirectory() as folder:
        result = train(load_config("tiny", [*TINY, "Run.steps = 100"]), folder)
    before, after = (result.evaluations[at]["pass@1"] for at in (0, -1))
    found = f"in bfloat16, held-out pass@1 goes from {before:.3f} to {after:.3f}"
    return after > before + LEAST_GAIN, found


def resuming() -> Verdict:
    def ends_as(*stops: int) -> str:
        with tempfile.TemporaryDirectory() as folder:
            for steps in stops:
                changes = [f"Run.steps = {steps}", "Run.eval_every = 0", "WarmStart.steps = 100"]
                train(config := load_config("tiny", [*TINY, *changes]), folder)
            return checksum(open_stored(config, find_run(folder)).load_params())

    is_exact = ends_as(6) == ends_as(3, 6)
    return is_exact, f"a resumed run ends with {'the same' if is_exact else 'other'} weights"
