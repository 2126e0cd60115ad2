"""Sampling that runs a step ahead of the update."""

import os
import sys
import threading

import chex
import jax
import numpy as np
import pytest
import torch

from adaroll_jax import InputError, Objective, load_model, train
from adaroll_jax.config.allocation import STRATEGIES
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.model.weights import checksum
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.sampling.distribution import TokenDistribution
from tests.grpo import naive
from tests.models import WORDS, load_reference
from tests.quick_runs import by_chance, quick_config, untimed, without_checkpoints
from tests.scripted import ScriptedEngine, ScriptedGradient
from tests.training import in_two_processes, with_a_lag
from tests.training.test_processes import ends, outcomes, pair

LAG = "Run.lag = 1"


def test_a_stale_gradient_equals_a_loop_with_truncated_importance_weights(
    llama, llama_folder, tmp_path
):
    (model, params), reference = llama, load_reference(llama_folder)
    batch = naive.random_batch([4, 4])
    minibatch, loss, ratios = batch.minibatch(), 0, []
    for row, advantage in enumerate(minibatch.rows.advantage):
        now = naive.logprobs(reference, batch, row)
        ratio = (now.detach() - torch.tensor(batch.logprobs[row][batch.mask[row]])).exp()
        loss -= float(advantage) * (ratio.clamp(max=2) * now).mean() / 8  # and nothing is clipped
        ratios += ratio.tolist()
    loss.backward()
    assert min(ratios) < 0.8 < 2 < max(ratios)
    distribution = TokenDistribution(len(WORDS), naive.TEMPERATURE)
    stale = Gradient(model.network, distribution, Objective(), 4, is_stale=True)
    expected = [(name, weight.grad) for name, weight in reference.named_parameters()]
    chex.assert_trees_all_close(
        stale(params, None, minibatch, first=True)[1],
        naive.as_params(expected, model.network, tmp_path),
        atol=1e-5,
        rtol=1e-3,
    )


def test_each_step_is_sampled_from_the_weights_of_two_steps_before(
    llama_folder, tmp_path, scripted
):
    sampled_from = []

    class Watched(ScriptedEngine):
        def load(self, params):
            sampled_from.append(checksum(params))
            super().load(params)

    for steps in (3, 5):
        changes = [f"Run.steps = {steps}", "Run.checkpoint_every = 1", "Run.keep_checkpoints = 9"]
        config = quick_config(llama_folder, LAG, "Run.eval_every = 0", *changes)
        train(config, tmp_path, engine=Watched(8))
    models = [load_model(llama_folder)] * 2 + [load_model(tmp_path, step=n) for n in (1, 2, 3)]
    assert sampled_from == [checksum(model._model.load_params()) for model in models]
    assert len(set(sampled_from)) == 4


def test_the_update_runs_while_the_next_step_is_graded(
    llama_folder, tmp_path, scripted, monkeypatch
):
    learning, graded, gradient = threading.Event(), threading.Event(), ScriptedGradient.__call__
    seen = []

    def held_up(*arguments):
        learning.set()
        assert graded.wait(60)
        return gradient(*arguments)

    def reward(response, answer):
        seen.append(response)
        if len(seen) == 33:
            assert learning.wait(60)
            graded.set()
        return by_chance(response, answer)

    monkeypatch.setattr(ScriptedGradient, "__call__", held_up)
    config = quick_config(llama_folder, LAG, "Run.eval_every = 0", "Run.steps = 2")
    assert len(train(config, tmp_path, rewards=reward).metrics) == 2


@pytest.mark.parametrize("strategy", sorted(STRATEGIES))
def test_a_failure_while_sampling_ahead_loses_no_step(llama_folder, tmp_path, scripted, strategy):
    def reward(completions, trainer_state):
        if trainer_state.global_step == 2 and not (tmp_path / "mended").exists():
            raise OSError
        return [len(text) % 2 for text in completions]

    changes = [
        f"Allocation.strategy = '{strategy}'",
        "Run.eval_every = 0",
        "Run.checkpoint_every = 0",
    ]
    config = quick_config(llama_folder, LAG, *changes)
    with pytest.raises(InputError, match="raised OSError"):
        train(config, tmp_path / "broken", rewards=reward)
    assert os.listdir(tmp_path / "broken/checkpoints") == ["2"]
    (tmp_path / "mended").touch()
    with without_checkpoints():
        resumed, unbroken = (train(config, tmp_path / x, rewards=reward) for x in ("broken", "new"))
    assert untimed(resumed) == untimed(unbroken)


def test_episodes_resume_exactly(llama_folder, tmp_path):
    def run(name, steps):
        changes = LAG, "Optimizer.learning_rate = 0.01", f"Run.steps = {steps}"
        return untimed(in_two_processes.episodes(llama_folder, tmp_path / name, *changes))

    run("resumed", 2)
    assert run("resumed", 4) == run("unbroken", 4)


@pytest.fixture(scope="module")
def alone(llama_folder, tmp_path_factory):
    config = quick_config(llama_folder, *with_a_lag.SETTINGS)
    with without_checkpoints():
        return train(config, tmp_path_factory.mktemp("alone")).metrics


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, 2])
def test_devices_that_only_sample_give_the_run_of_one_and_resume_exactly(
    alone, llama_folder, tmp_path, processes
):
    words = [sys.executable, "-m", with_a_lag.__name__, llama_folder, tmp_path]
    devices = os.environ | {"JAX_NUM_CPU_DEVICES": str(4 // processes)}
    with pair(words, processes, env=devices) as running:
        statuses, outputs = ends(running)
    assert not any(statuses), outputs
    assert "Resuming after step 2" in outputs[0]
    unbroken = RunFolder(tmp_path / "unbroken").metrics.rows()
    assert outcomes(unbroken) == outcomes(alone)
    assert all(row["grad_norm"] for row in alone)
    norms = [[row["grad_norm"] for row in log] for log in (unbroken, alone)]
    np.testing.assert_allclose(*norms, rtol=0.01)
    weights = (load_model(tmp_path / x)._model.load_params() for x in ("unbroken", "resumed"))
    chex.assert_trees_all_equal(*jax.device_get(list(weights)))
