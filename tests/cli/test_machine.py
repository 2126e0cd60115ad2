import os

import jax
import pytest

from tests.cli.commands import adaroll


@pytest.mark.parametrize(
    ("chosen", "changed"),
    [
        ({}, ["jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"]),
        ({"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "9"}, ["jax_compilation_cache_dir"]),
        ({"JAX_COMPILATION_CACHE_DIR": ""}, []),
    ],
)
def test_a_command_keeps_compiled_programs_unless_the_user_has_chosen(
    tmp_path, monkeypatch, chosen, changed
):
    settings, folder = {}, tmp_path / "adaroll" / "compiled"
    monkeypatch.setattr(os, "environ", {"XDG_CACHE_HOME": str(tmp_path), **chosen})
    monkeypatch.setattr(type(jax.config), "values", {"jax_compilation_cache_dir": None})
    monkeypatch.setattr("jax.config.update", settings.__setitem__)
    (tmp_path / "a.csv").write_text("question,answer\nA,1\n")
    assert adaroll("data", tmp_path / "a.csv")[0] == 0
    assert list(settings) == changed
    assert settings.get("jax_compilation_cache_dir") == (str(folder) if changed else None)
    assert folder.is_dir() == bool(changed)
    assert os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"] == "0.9"
