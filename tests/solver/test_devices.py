"""The solver leaves the process to the caller. A second CPU device stands in for an accelerator."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
import jax
import numpy as np
from jax._src import xla_bridge
settings = dict(jax.config.values)
from adaroll_jax import Curriculum, solve_policy
from adaroll_solver import advantages

Curriculum(100, 32).step(lambda questions: questions % 2)
assert not xla_bridge.backends_are_initialized()

jax.config.update("jax_num_cpu_devices", 2)
cpu, accelerator = jax.devices()
jax.config.update("jax_default_device", accelerator)
used = set()


def note_devices(frame, event, _):
    if event == "return" and frame.f_globals.get("__name__", "").startswith("adaroll_solver"):
        used.update(*(array.devices() for array in jax.live_arrays()))


sys.setprofile(note_devices)
for work in (
    lambda: solve_policy(2, 8, method="index").choose([0, 0], [0, 0]),
    lambda: solve_policy(2, 8),
    lambda: advantages(np.arange(4), ["a", "b", "a", "b"]),
):
    used.clear()
    work()
    assert used == {cpu}, used

assert not {"flax", "datasets", "gin", "matplotlib"} & set(sys.modules)
changed = {name for name in settings if jax.config.values[name] != settings[name]}
assert changed == {"jax_num_cpu_devices", "jax_default_device"}, changed
"""


@pytest.mark.slow
def test_solving_keeps_off_the_default_device_imports_little_and_changes_no_setting():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
