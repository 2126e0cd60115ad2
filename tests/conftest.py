import importlib.metadata
import os

# Before JAX loads: stay on the CPU, and call nothing but the model hub.
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# Small models spend their time compiling. Tests that compute for long ask for `optimised`.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
os.environ["OMP_NUM_THREADS"] = "1"  # torch's idle threads would spin on the other worker's core
os.environ["XLA_FLAGS"] = "--xla_cpu_parallel_codegen_split_count=1"
if HAS_OLDER_EMITTERS := importlib.metadata.version("jaxlib").startswith("0.10."):
    os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
# Each worker keeps to its own cores, so that XLA's threads do not wait for a busy one.
if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
    cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
    os.sched_setaffinity(0, cores[int(worker.removeprefix("gw")) :: workers] or cores)

import contextlib
import gc
import itertools
from pathlib import Path

import jax
import pytest

from tests.own_rows import NO_EVALUATION, ROWS


@pytest.fixture(scope="session", autouse=True)
def _compile_each_program_once(tmp_path_factory):
    """Many tests build the same trainer, and compiling is most of their time."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "compiled"
    shared = {"compilation_cache_dir": str(folder), "persistent_cache_min_compile_time_secs": 0.02}
    for name, value in shared.items():
        jax.config.update(f"jax_{name}", value)
        os.environ[f"JAX_{name.upper()}"] = str(value)  # for child processes


@pytest.fixture(scope="session", autouse=True)
def _trace_each_program_once():
    """Runs share one `Reuse`, unless a test passes its own, and their policy."""
    from adaroll_solver import solve_policy
    from tests.quick_runs import REUSE

    policies = {}

    def solved(*arguments, **options):
        try:
            return policies[key := (arguments, *options.items())]
        except KeyError:
            return policies.setdefault(key, solve_policy(*arguments, **options))
        except TypeError:  # a prior for each question is no key
            return solve_policy(*arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        for module in ("training.trainer", "inference.evaluation", "study.compare"):
            patch.setattr(f"adaroll_jax.{module}.Reuse", lambda: REUSE)
        patch.setattr("adaroll_jax.inference.language_model.Reuse", lambda: REUSE)
        patch.setattr("adaroll_solver.allocation.adaroll.solve_policy", solved)
        yield


@pytest.fixture
def scripted(monkeypatch):
    """Runs then use `tests.scripted` in place of the model. Gives what they learn from."""
    from tests.scripted import scripting

    with scripting() as batches:
        yield batches
        monkeypatch.undo()  # first, since a test may have replaced the engine again


@pytest.fixture
def unsaved():
    from tests.quick_runs import without_checkpoints

    with without_checkpoints():
        yield


@pytest.fixture
def run(llama_folder, tmp_path, scripted):
    """`train` on the scripted engine, in a new folder and with no save unless one is named.

    The charts of any report are not rendered.
    """
    from adaroll_jax import train
    from tests.cli.commands import without_pictures
    from tests.quick_runs import quick_config, without_checkpoints

    numbers = itertools.count()

    def run(*changes, folder=None, data=ROWS, **objects):
        config = quick_config(
            llama_folder, "Data.reward = None", "Run.checkpoint_every = 0", *changes
        )
        with contextlib.nullcontext() if folder else without_checkpoints():
            return train(config, tmp_path / (folder or str(next(numbers))), data=data, **objects)

    with without_pictures():
        yield run


@pytest.fixture
def seen(run):
    """The rollouts of a run's one step."""

    def seen(*changes, **objects):
        steps = []
        run("Run.steps = 1", NO_EVALUATION, *changes, callbacks=[steps.append], **objects)
        return steps[0].rollouts

    return seen


@pytest.fixture(scope="module")
def optimised():
    """As users compile. The older emitters are the quicker only while nothing is optimised."""
    from adaroll_jax.model import network

    jax.config.update("jax_disable_most_optimizations", False)
    with pytest.MonkeyPatch.context() as patch:
        if HAS_OLDER_EMITTERS:
            patch.setitem(network._CPU_OPTIONS, "xla_cpu_use_fusion_emitters", True)
        yield
    jax.config.update("jax_disable_most_optimizations", True)


def pytest_collection_modifyitems(items):
    """Files with slow tests go first, so that no process is left running one alone at the end."""
    slow = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in slow)


def pytest_collection_finish():
    """Tracing makes many objects, and each collection would walk all of torch and JAX again."""
    gc.freeze()
    gc.set_threshold(50_000)


def _public_data(name):
    folder = Path(__file__).parents[2] / "shared" / "data" / name
    if not folder.is_dir():
        pytest.skip(f"the public files are not at ../shared/data/{name}")
    return folder


@pytest.fixture(scope="session")
def gsm8k():
    return _public_data("gsm8k")


@pytest.fixture(scope="session")
def math_data():
    return _public_data("math")


@pytest.fixture(scope="session")
def pass_rates():
    return _public_data("pass_rates")


@pytest.fixture(scope="session")
def llama_folder(tmp_path_factory):
    from tests.models import write_model

    return write_model(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def llama(llama_folder):
    """A small random Llama that transformers wrote, and its weights."""
    from tests.models import load

    return load(llama_folder)


@pytest.fixture
def compilations():
    """Grows by one for each program that is traced or compiled."""
    events = []

    def listen(event, duration, **_):
        if event.endswith(("jaxpr_trace_duration", "backend_compile_duration")):
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield events
    jax.monitoring.unregister_event_duration_listener(listen)
