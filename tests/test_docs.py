import ast
import json
import re
import shlex
from pathlib import Path

import nbclient
import nbformat
import pytest

import adaroll_jax
from adaroll_jax import Config
from adaroll_jax.cli.main import COMMANDS
from adaroll_jax.config.gin_loader import load_config
from adaroll_jax.runs.folder import RunFolder
from tests.cli.commands import adaroll

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]
TUTORIAL = "docs/index.md"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.mark.slow
@pytest.mark.parametrize("page", [x for x in pages_with("python") if x != TUTORIAL])
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks(page, "python")), {})


def test_every_config_loads_and_every_command_parses(tmp_path, monkeypatch):
    for text in (x for page in pages_with("gin") for x in blocks(page, "gin")):
        (tmp_path / "example.gin").write_text(text)
        assert load_config(tmp_path / "example.gin") != Config()

    parsed, lines = [], []
    for command in COMMANDS:
        monkeypatch.setattr(command, "run", parsed.append)
    for text in (x for page in pages_with("sh") for x in blocks(page, "sh")):
        lines += re.findall(r"^adaroll .*", text.replace("\\\n", " "), re.MULTILINE)
    for line in lines:
        adaroll(*shlex.split(re.split(" [|>&]", line)[0], comments=True)[1:])
    assert len(parsed) == len(lines) > 15


@pytest.mark.slow
@pytest.mark.parametrize("page", ["long_replies", "method", "strategies", "teachers"])
def test_a_recipes_command_trains_a_small_model(page, llama_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("small.gin").write_text("".join(blocks(page := f"docs/{page}.md", "gin")))
    commands = "".join(blocks(page, "sh")).replace("\\\n", " ")
    words = shlex.split(re.findall(r"^adaroll (train .*)", commands, re.MULTILINE)[-1])
    smaller = {"Model.source": str(llama_folder), "Sampling.max_new_tokens": 4}
    smaller |= {"WarmStart.steps": 0, "Run.steps": 1, "Run.eval_every": 0}
    if "teachers" in page:
        smaller |= {"Teacher.source": str(llama_folder), "Data.source": "arithmetic"}
    status, _, errors = adaroll(*words, *(f"--gin_param={k} = {x!r}" for k, x in smaller.items()))
    assert status == 0, errors
    assert len(RunFolder(words[words.index("--workdir") + 1]).metrics.rows()) == 1


def test_every_setting_that_a_page_names_exists():
    text = "".join((ROOT / page).read_text("utf-8") for page in PAGES)
    settings = Config().bindings().keys()
    sections = "|".join({name.partition(".")[0] for name in settings})
    assert set(re.findall(rf"\b(?:{sections})\.\w+", text)) == settings


@pytest.mark.slow
def test_a_short_tutorial_runs_in_a_notebook_and_its_run_opens_elsewhere(tmp_path, monkeypatch):
    task, training, looking = blocks(TUTORIAL, "python")
    sizes = '"WarmStart.steps = 10", "Data.eval_size = 16", "Run.steps = 2"'
    short = training.replace('"Run.steps = 150"', sizes)
    short = short.replace("**task", "**task, reuse=reuse")  # so the resume traces nothing again
    longer = short.replace("Run.steps = 2", "Run.steps = 3")
    set_up = "import gc, adaroll_jax; gc.disable(); reuse = adaroll_jax.Reuse()"
    cells = [set_up, task, short, longer, looking]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    *_, trained, resumed, _ = (
        json.dumps(x.outputs) for x in nbclient.execute(notebook, tmp_path).cells
    )
    assert "image/png" in trained
    assert ("Resuming after step 2" in resumed, "has changed" in resumed) == (True, False)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("my_rewards.py").write_text(task)
    for line in blocks(TUTORIAL, "sh")[0].splitlines():
        status, output, errors = adaroll(*shlex.split(line)[1:])
        assert status == 0, errors
    last = RunFolder("runs/backwards").evaluations.rows()[-1]
    assert last["reward"] > 0
    assert f"reward    {last['reward']:.3f}" in output


def test_the_reference_lists_every_export_and_each_has_a_docstring():
    listed = re.findall(r"^::: adaroll_jax\.(\w+)", (ROOT / "docs/reference.md").read_text(), re.M)
    assert sorted(listed) == adaroll_jax.__all__
    for file in (*ROOT.glob("adaroll_jax/**/*.py"), *ROOT.glob("solver/**/*.py")):
        for node in ast.parse(file.read_text("utf-8")).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                assert ast.get_docstring(node), f"{file}: {node.name}"


def test_every_setting_is_listed_with_its_default():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    listed = dict(re.findall(r"^\| `(\w+\.\w+)` \| `(.*?)` \|", page, re.MULTILINE))
    assert listed == {name: repr(value) for name, value in Config().bindings().items()}
