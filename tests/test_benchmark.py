import dataclasses

import numpy as np
import pytest

from adaroll_jax import Mesh, Model, Sampling
from adaroll_jax.devices.benchmark import random_steps
from adaroll_jax.model.known_shapes import LLAMA_3_2_3B, TINY_ARCHITECTURE
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from experiments.speed.job import PHASES, Job
from experiments.speed.race import WorkerFailedError, race
from tests.cli.commands import adaroll


def test_the_llama_shapes_have_the_published_number_of_weights():
    norms = (2 * LLAMA_3_2_3B.layers + 1) * LLAMA_3_2_3B.hidden_size
    assert sum(LLAMA_3_2_3B.weights_multiplied) + norms == 3_212_749_824


def test_random_weights_give_answers_of_the_lengths_asked_for():
    network = Network(TINY_ARCHITECTURE, Model(), make_mesh(Mesh()))
    sampling = Sampling(slots=8, max_new_tokens=6)
    step = next(random_steps(network, sampling, np.array([5]), questions=1, micro_batch=8))
    assert (step["tokens"], step["occupancy"]) == (40, 1)


def test_bench_reports_shares_of_the_rates_that_it_measures(monkeypatch):
    monkeypatch.setattr("adaroll_jax.devices.benchmark.matmul_rate", lambda _: 1e12)
    monkeypatch.setattr("adaroll_jax.devices.benchmark.memory_rate", lambda: 1e10)
    step = {"tokens": 600, "occupancy": 1, "prefill": 1, "decode": 2, "update": 3, "compile": 0}
    steps = [step | {"update_operations": n * 3e11, "decode_bytes": 5e9} for n in (9, 1, 4, 2)]
    monkeypatch.setattr("adaroll_jax.devices.benchmark.random_steps", lambda *_, **__: steps)
    status, output, _ = adaroll("bench")
    figures = [" ".join(line.split()[-4:]) for line in output.splitlines()[1:5]]
    assert (status, figures) == (
        0,
        ["100 (100 to 100)", "300 (300 to 300)", "20% (10% to 40%)", "25% (25% to 25%)"],
    )
    assert adaroll("bench", "--slots", 0)[0] == 2
    assert "one of tiny, smollm2-135m" in adaroll("bench", "--model", "llama")[2]


@pytest.mark.slow
def test_a_worker_reports_each_step_with_every_group_mixed(llama_folder):
    rows = [{"question": f"{n}+2", "answer": str(n)} for n in range(8)]
    sizes = {"new_tokens": 5, "micro_batch": 32}
    job = Job(str(llama_folder), rows, steps=2, dtype="float32", strategy="adaroll", **sizes)
    (steps,) = race([job], turns=2, memory_cap=None)
    assert [step["mixed_groups"] for step in steps] == [1, 1]
    assert steps[0]["compile"] > steps[1]["compile"] == 0
    assert sum(steps[1][phase] for phase in PHASES) <= steps[1]["seconds"]
    with pytest.raises(WorkerFailedError, match="No module named"):
        race([dataclasses.replace(job, worker="absent")], turns=1, memory_cap=None)
