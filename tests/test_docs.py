import re
from pathlib import Path

import pytest

from adaroll_jax import Config
from adaroll_jax.config.gin_loader import load_config

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/solver.md",
        "docs/other-trainers.md",
        "docs/grading.md",
        "docs/objectives.md",
        "docs/allocators.md",
        "docs/training.md",
    ],
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    examples = blocks(page, "python")
    assert examples
    exec("\n".join(examples), {})


def test_the_config_example_loads(tmp_path):
    (example,) = blocks("docs/training.md", "gin")
    (tmp_path / "example.gin").write_text(example)
    assert load_config(str(tmp_path / "example.gin")).objective.kl == 0.04


def test_every_setting_is_listed_with_its_default():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", page, re.MULTILINE))
    assert listed == {name: repr(value) for name, value in Config().bindings().items()}
