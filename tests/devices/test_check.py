import json
import subprocess
from functools import partial

from adaroll_jax import Mesh
from adaroll_jax.cli import check
from adaroll_jax.devices import checks
from adaroll_jax.model import kernels
from adaroll_jax.model.attention import plain_cache_attention
from adaroll_jax.model.mesh import make_mesh
from tests.cli.commands import adaroll
from tests.model.stand_ins import through_xla


def test_a_right_kernel_passes_and_one_that_reads_past_the_live_cache_fails():
    fused = (kernels.cudnn_attention, kernels.cudnn_cache_attention)
    right = kernels.Kernels(*(partial(through_xla(x), mesh=make_mesh(Mesh())) for x in fused))
    assert 0 < max(checks.kernel_errors(right, 64, 2).values()) < checks.TOLERANCE
    wrong = kernels.Kernels(cache=lambda *x: plain_cache_attention(*x[:2], x[2] + 9))
    errors = checks.kernel_errors(wrong, 64, 2)
    assert [name for name, x in errors.items() if x > checks.TOLERANCE] == ["decoding"]


def test_the_command_goes_on_past_a_crash_and_a_hang(monkeypatch):
    def run(words, **_):
        if words[-1] == "learning":
            raise subprocess.TimeoutExpired(words, 1)
        status = -11 * (words[-1] == "kernels")
        return subprocess.CompletedProcess(words, status, '[true, "fine"]', "illegal address")

    monkeypatch.setattr(check.subprocess, "run", run)
    status, output, errors = adaroll("check", "--json")
    assert (status, "kernels, learning" in errors) == (1, True)
    assert [x["holds"] for x in json.loads(output).values()] == [True, False, False, True, True]
    assert "illegal address" in adaroll("check")[1]
    assert adaroll("check", "devices", "speed")[0] == 0
