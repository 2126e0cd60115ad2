"""The versions that pyproject.toml admits."""

import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def admits(python, **versions):
    own = (x for x in map(Requirement, PROJECT["dependencies"]) if x.name in versions)
    applying = (x for x in own if not x.marker or x.marker.evaluate({"python_version": python}))
    return all(versions[x.name] in x.specifier for x in applying)


@pytest.mark.parametrize(
    ("python", "flax", "jax", "imports"),
    [
        ("3.11", "0.12.8", "0.10.2", True),
        ("3.12", "0.12.8", "0.11.1", False),
        ("3.12", "0.12.9", "0.11.2", False),
        ("3.12", "0.12.10", "0.11.2", True),
        ("3.12", "0.12.12", "0.12.1", True),
        ("3.12", "0.12.12", "0.12.2", False),
    ],
)
def test_flax_is_admitted_only_beside_a_jax_that_it_imports_with(python, flax, jax, imports):
    assert admits(python, flax=flax, jax=jax) == imports
