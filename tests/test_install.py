"""The package as users get it, run away from the checkout. Dependencies come from this one's."""

import json
import os
import shutil
import site
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.agents.runs import post, user

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
# pip builds a wheel from a git URL, so that one install checks both.
INSTALL = [
    "-m",
    "pip",
    "install",
    "--no-index",
    "--no-deps",
    "--no-build-isolation",
    "--no-compile",
]
SOLVER_PACKAGES = ("solver/adaroll_solver", "solver/adaroll_trl")
SOLVER_PROGRAM = """
import importlib.util
import adaroll_solver as solver

assert not any(map(importlib.util.find_spec, ["flax", "torch", "matplotlib", "adaroll_jax"]))
policy = solver.solve_policy(16, 128)
assert policy.value > policy.uniform_value
assert solver.Curriculum(100, 32).step(lambda questions: questions % 2).advantages.any()
assert solver.advantages([1, 0], ["a", "a"], kind="centered").tolist() == [0.5, -0.5]
for attempt in (policy.plot, lambda: __import__("adaroll_trl")):
    try:
        attempt()
    except ImportError as error:
        print(error)
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A repository that holds only what an install needs."""
    if not shutil.which("git"):
        pytest.skip("git is not installed")
    project = tmp_path_factory.mktemp("project")
    for name in ("adaroll_jax", "solver"):
        shutil.copytree(ROOT / name, project / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, project)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-gpg-sign", "-m", "Test"]):
        run("git", *command, cwd=project)
    return project


@pytest.fixture
def venv(tmp_path):
    """An empty environment, and its folder of packages."""
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv, cwd=tmp_path)
    (packages,) = venv.glob("lib/*/site-packages")
    return venv, packages


def link_requirements(distribution, packages):
    """Puts what `distribution` declares that it needs, and nothing else, into `packages`."""
    for requirement in map(Requirement, distribution.requires or []):
        if requirement.marker and not requirement.marker.evaluate({"extra": ""}):
            continue
        needed = metadata.distribution(requirement.name)
        assert needed.version in requirement.specifier
        for name in {file.parts[0] for file in needed.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(needed.locate_file(name))
        link_requirements(needed, packages)


def assert_installed(packages, sources):
    """The folder holds every file of these packages, and no other package."""

    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}

    installed = {x.name: files(x) for x in packages.iterdir() if not x.suffix}
    assert installed == {source.name: files(source) for source in sources}


def test_the_solver_runs_with_its_own_requirements_alone(tmp_path, project, venv):
    venv, packages = venv
    url = f"git+{project.as_uri()}#subdirectory=solver"
    run(sys.executable, *INSTALL, "--target", packages, url, cwd=tmp_path)
    assert_installed(packages, [project / name for name in SOLVER_PACKAGES])
    link_requirements(*metadata.distributions(path=[str(packages)]), packages)

    plotting, training = run(venv / "bin/python", "-c", SOLVER_PROGRAM, cwd=tmp_path).splitlines()
    assert "pip install matplotlib" in plotting
    assert 'pip install "trl' in training


def test_the_installed_command_trains_tiny_and_serves_it(tmp_path, project, venv):
    venv, packages = venv
    (packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    python = venv / "bin" / "python"
    run(python, *INSTALL, "--ignore-installed", f"git+{project.as_uri()}", cwd=tmp_path)
    assert_installed(packages, [project / name for name in ("adaroll_jax", *SOLVER_PACKAGES)])

    where = run(python, "-c", "import adaroll_jax; print(adaroll_jax.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(packages)
    short = [f"--gin_param={x}" for x in ("WarmStart.steps=0", "Run.steps=1", "Run.eval_every=0")]
    run(venv / "bin" / "adaroll", "train", "tiny", "--workdir", "run", *short, cwd=tmp_path)
    assert json.loads((tmp_path / "run/metrics.jsonl").read_text())["tokens"] > 0

    serve = [venv / "bin" / "adaroll", "serve", "run", "--port", "0"]
    with subprocess.Popen(serve, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            _, url, key = (server.stdout.readline().split()[-1] for _ in range(3))
            status, answer = post(url, key, {"messages": [user("1+1=")]})
        finally:
            server.terminate()
    assert (status, answer["usage"]["completion_tokens"] > 0) == (200, True)
