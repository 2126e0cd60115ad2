import shutil

import jax
import jax.flatten_util
import numpy as np
import pytest

from adaroll_jax import Objective, Sampling, load_config
from adaroll_jax.base import machine
from adaroll_jax.grpo.gradient import Gradient
from adaroll_jax.model.lora import split
from adaroll_jax.model.paged_attention import over_the_pool
from adaroll_jax.model.weights import checksum, hugging_face_tensors
from adaroll_jax.sampling.distribution import TokenDistribution
from adaroll_jax.sampling.paged.programs import Programs
from experiments.speed.programs import OF_THE_MODEL, rehearse
from tests.models import WORDS, load, load_reference, sample


@pytest.mark.slow
def test_long_replies_waste_little_work_on_an_accelerator():
    changes = ["Model.source = 'Qwen/Qwen3-1.7B'", "Sampling.max_new_tokens = 8192"]
    found = rehearse(load_config("qwen3-4b-math-long", changes), mean_length=3000, steps=1)
    counts = found.counts
    assert counts["decoded"] == pytest.approx(512 * 3000, rel=0.1)
    assert 0.75 * counts["computed"] < counts["needed"] < counts["computed"]
    assert counts["live"] < counts["read"] < 1.3 * counts["live"]
    assert counts["prefilled"] < 0.3 * counts["decoded"]
    assert sum(name in OF_THE_MODEL for _, name in found.programs) < 50


def programs_of(network):
    sampling = Sampling(slots=8, max_new_tokens=40, decode_steps=4, halvings=2)
    return Programs(network, TokenDistribution(len(WORDS)), (1,), sampling)


def test_an_accelerators_shapes_give_the_same_rollouts(llama, llama_folder):
    model, params = load(llama_folder)
    model.network.on_cpu, model.network.kernels = (
        False,
        model.network.kernels._replace(paged=over_the_pool),
    )
    prompts = [[4 + n % 9] * n for n in (3, 70, 20, 140)]
    coarse, usual = (sample(programs_of(x.network), params, prompts, 4) for x in (model, llama[0]))
    np.testing.assert_array_equal(coarse.tokens, usual.tokens)
    np.testing.assert_allclose(coarse.logprobs, usual.logprobs, atol=1e-4)


def test_a_bfloat16_base_is_held_once_and_gives_what_a_float32_one_does(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "narrow")
    load_reference(llama_folder).bfloat16().save_pretrained(folder)
    (narrow, held), (wide, as_float32) = (
        load(folder, lora_rank=2, dtype=x) for x in ("bfloat16", "float32")
    )
    base = jax.tree.leaves(split(held)[1])
    assert sum(x.nbytes for x in base) < 2.1 * sum(x.size for x in base)
    assert checksum(split(held)[1]) == checksum(split(as_float32)[1])
    exports = [
        hugging_face_tensors(*x) for x in [(narrow.network, held), (wide.network, as_float32)]
    ]
    np.testing.assert_equal(*map(dict, exports))

    prompts, plain = [[0, 7, 8, 9, 10, 11], [5], [0, 2, 1, 12]], TokenDistribution(len(WORDS))
    theirs = sample(programs_of(wide.network), as_float32, prompts, 2)
    batch = theirs.minibatch(np.linspace(-1, 1, 6))
    found, expected = (
        jax.flatten_util.ravel_pytree(
            Gradient(x.network, plain, Objective(name="gspo"), 4)(*split(params), batch, True)[1]
        )[0]
        for x, params in [(narrow, held), (wide, as_float32)]
    )
    assert np.linalg.norm(found - expected) < 0.1 * np.linalg.norm(expected)

    narrow.network.on_cpu = False
    programs = programs_of(narrow.network)
    decoding = {id(x) for x in jax.tree.leaves(programs.weights(held))}
    assert all(id(x) in decoding for x in base if x.dtype == "bfloat16")
    ours = sample(programs, held, prompts, 2)
    np.testing.assert_allclose(ours.logprobs[:, 0], theirs.logprobs[:, 0], atol=0.1)


@pytest.mark.parametrize(
    ("visible", "processes", "own"),
    [("0,1,2,3", "4(x2)", [1]), ("0,1,2,3", "2", [2, 3]), ("5", "4", None), ("0,1", "1", None)],
)
def test_the_processes_of_one_machine_divide_its_gpus(monkeypatch, visible, processes, own):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", processes)
    monkeypatch.setenv("SLURM_LOCALID", "1")
    assert machine.own_gpus() == own
