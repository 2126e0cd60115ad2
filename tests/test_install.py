"""The package as users get it, run away from the checkout. Dependencies come from this one's."""

import os
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
OFFLINE = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation"]


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def wheel(project):
    run(sys.executable, "-m", "pip", "wheel", *OFFLINE, "-w", "dist", ".", cwd=project)
    (built,) = (project / "dist").iterdir()
    packages = {name.partition("/")[0] for name in zipfile.ZipFile(built).namelist()}
    assert {name for name in packages if "-" not in name} == {"adaroll_jax", "adaroll_solver"}
    return built


def git_url(project):
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=project)
    return f"git+{project.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_the_installed_command_trains_tiny(tmp_path, package):
    project, venv = tmp_path / "project", tmp_path / "venv"
    for name in ("adaroll_jax", "solver"):
        shutil.copytree(ROOT / name, project / name)
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))

    python = venv / "bin" / "python"
    install = [python, "-m", "pip", "install", "--ignore-installed", *OFFLINE, package(project)]
    run(*install, cwd=tmp_path)
    shutil.rmtree(project)

    where = run(python, "-c", "import adaroll_jax; print(adaroll_jax.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    short = ["--gin_param", "WarmStart.steps = 0", "--gin_param", "Run.steps = 1"]
    command = [venv / "bin" / "adaroll", "train", "tiny", "--workdir", "run", *short]
    assert "after   pass@1" in run(*command, cwd=tmp_path)
