"""A checkpoint is saved however slow its disk is."""

import itertools
import time
import types

from orbax.checkpoint._src.futures import future

from adaroll_jax import load_model, train
from tests.quick_runs import quick_config


def test_a_write_that_takes_hours_is_saved(llama_folder, tmp_path, scripted, monkeypatch):
    """Each reading of the clock that Orbax sets its deadline by is ten minutes later."""
    readings = itertools.count()
    clock = vars(time) | {"time": lambda: time.time() + 601 * next(readings)}
    monkeypatch.setattr(future, "time", types.SimpleNamespace(**clock))
    train(quick_config(llama_folder, "Run.steps = 1", "Run.eval_every = 0"), tmp_path)
    assert next(readings) > 2
    assert load_model(tmp_path, step=1)
