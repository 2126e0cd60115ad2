"""Trials of this machine's devices. Each gives (whether it holds, what it found)."""

import importlib.metadata
import platform
import tempfile

import jax
import jax.numpy as jnp
import numpy as np

from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.model import attention
from adaroll_jax.model.attention import Context, KeyValues
from adaroll_jax.model.kernels import Kernels, choose_kernels
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.settings import Mesh
from adaroll_jax.model.weights import checksum
from adaroll_jax.runs.stored_model import find_run, open_stored
from adaroll_jax.training.start import train

Verdict = tuple[bool, str]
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
    """Each kernel that a run would get by default, against plain attention in float32."""
    mesh, errors = make_mesh(Mesh()), dict[str, float]()
    for head_size in (64, 128, 256):
        chosen = choose_kernels("auto", jnp.dtype("bfloat16"), head_size, mesh, mesh)
        if chosen != Kernels():
            found = kernel_errors(chosen, head_size, 2 * mesh.size)
            errors |= {f"{name} at {head_size}": error for name, error in found.items()}
    if not errors:
        return True, "these devices have no kernel of their own, so there is nothing to compare"
    failed = [f"{name} by {x:.1%}" for name, x in errors.items() if not x < TOLERANCE]
    if failed:
        return False, f"these differ from plain attention: {', '.join(failed)}"
    return True, f"{len(errors)} results are within {max(errors.values()):.1%} of plain attention"


def kernel_errors(chosen: Kernels, head_size: int, rows: int) -> dict[str, float]:
    """On packed rows after prompts of uneven lengths, and on a cache that is partly filled."""
    rng, length = np.random.default_rng(0), 256
    shapes = [(rows, heads, length, head_size) for heads in (4, 2, 2, 2, 2, 4)]
    *arrays, cotangent = (jnp.asarray(rng.normal(size=x), jnp.bfloat16) for x in shapes)
    lengths = rng.integers(1, length, rows, np.int32)
    offsets = np.arange(length, dtype=np.int32) % lengths[:, None]

    def results(kernels: Kernels, arrays: list[jax.Array]) -> dict[str, jax.Array]:
        def of_rows(queries: jax.Array, *stored: jax.Array) -> jax.Array:
            prompt = Context(KeyValues(*stored[2:]), jnp.asarray(lengths), jnp.arange(rows))
            own = KeyValues(*stored[:2])
            return attention.attend_rows(
                queries, own, offsets=jnp.asarray(offsets), prompt=prompt, kernel=kernels.rows
            )[0]

        attended, backward = jax.vjp(of_rows, *arrays)
        names = ["queries", "keys", "values", "prompts' keys", "prompts' values"]
        gradients = zip(names, backward(cotangent.astype(attended.dtype)), strict=True)
        decoded = kernels.cache(arrays[0][:, :, :1], KeyValues(*arrays[1:3]), jnp.asarray(lengths))
        return {"rows": attended, "decoding": decoded} | {f"{k}' gradient": x for k, x in gradients}

    found = jax.jit(lambda x: results(chosen, x))(arrays)
    exact = jax.jit(lambda x: results(Kernels(), x))([x.astype(jnp.float32) for x in arrays])
    return {k: float(jnp.abs(found[k] - x).max() / jnp.abs(x).max()) for k, x in exact.items()}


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
