import json
import subprocess

import jax
import numpy as np

from adaroll_jax import Mesh, Model
from adaroll_jax.cli import check
from adaroll_jax.devices import checks
from adaroll_jax.grpo import learner
from adaroll_jax.model.known_shapes import TINY_ARCHITECTURE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from adaroll_jax.model.paged_attention import over_the_pool
from tests.cli.commands import adaroll


def test_right_kernels_pass_and_one_that_reads_past_the_live_cache_fails():
    network = Network(TINY_ARCHITECTURE, Model(dtype="bfloat16"), make_mesh(Mesh()))
    network.kernels = network.kernels._replace(paged=lambda *x: over_the_pool(*x[:3], x[3] + 50))
    errors = checks.kernel_errors(network)
    assert (len(errors), min(errors.values()) > 0) == (14, True)
    assert [name for name, x in errors.items() if x > checks.TOLERANCE] == ["decoding"]


def test_moments_that_come_back_from_the_host_changed_are_noticed(monkeypatch):
    assert checks.offloading()[0]
    moved = learner._moved

    def zeros(x):
        return jax.device_put(np.zeros(x.shape, x.dtype), x.sharding)

    monkeypatch.setattr(learner, "_moved", lambda layout, x: moved(layout, jax.tree.map(zeros, x)))
    assert not checks.offloading()[0]


def test_the_command_goes_on_past_a_crash_and_a_hang(monkeypatch):
    def run(words, **_):
        if words[-1] == "learning":
            raise subprocess.TimeoutExpired(words, 1)
        status = -11 * (words[-1] == "kernels")
        return subprocess.CompletedProcess(words, status, '[true, "fine"]', "illegal address")

    monkeypatch.setattr(check.subprocess, "run", run)
    status, output, errors = adaroll("check", "--json")
    assert (status, "kernels, learning" in errors) == (1, True)
    assert [k for k, x in json.loads(output).items() if not x["holds"]] == ["kernels", "learning"]
    assert "illegal address" in adaroll("check")[1]
    assert adaroll("check", "devices", "speed")[0] == 0
