import shutil
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
import torch
import transformers

from adaroll_jax import InputError, train
from adaroll_jax.model import lora
from adaroll_jax.runs import export
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.stored_model import find_run, open_stored, stored_config
from tests.cli.commands import adaroll
from tests.models import encode_prompts, load, load_reference, logits_of, write_model
from tests.quick_runs import contents, quick_config
from tests.scripted import scripting

TOKENS = np.random.default_rng(0).integers(24, size=(2, 40))
QUICK = ("Run.eval_every = 0", "Optimizer.learning_rate = 3e-3")


def trained(run, step=None):
    model = open_stored(stored_config(str(run)), find_run(run), step)
    return model, model.load_params()


def exported_logits(folder):
    with torch.no_grad():
        return load_reference(folder)(torch.tensor(TOKENS)).logits


@pytest.fixture(scope="module")
def full_run(llama_folder, tmp_path_factory):
    run = tmp_path_factory.mktemp("full")
    with scripting():
        train(quick_config(llama_folder, *QUICK), run)
    return run


@pytest.fixture(scope="module")
def lora_run(tmp_path_factory):
    base = write_model(tmp_path_factory.mktemp("qwen"), "qwen2", tie_word_embeddings=False)
    config = quick_config(base, *QUICK, "Model.lora_rank = 2", "Objective.kl = 0.1")
    run = tmp_path_factory.mktemp("lora")
    return run, config, train(config, run)


@pytest.mark.parametrize("kind", ["full", "lora"])
def test_transformers_loads_the_trained_model(kind, full_run, lora_run, tmp_path, monkeypatch):
    run = full_run if kind == "full" else lora_run[0]
    monkeypatch.setattr(export, "SHARD_BYTES", 10**9 if kind == "full" else 20_000)
    before = contents(run)
    assert adaroll("export", run, "--out", tmp_path / "model")[0] == 0
    assert contents(run) == before
    assert (tmp_path / "model" / "model.safetensors.index.json").exists() == (kind == "lora")

    model, params = trained(run)
    logits = logits_of(model.network, params, TOKENS)
    np.testing.assert_allclose(exported_logits(tmp_path / "model"), logits, atol=1e-4)
    assert np.abs(exported_logits(model.folder.path).numpy() - logits).max() > 0.05
    if kind == "full":
        tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        chat = tokenizer.apply_chat_template(
            [{"role": "user", "content": "1+2"}], add_generation_prompt=True
        )
        assert [chat["input_ids"]] == encode_prompts(model.tokenizer, ["1+2"], chat=True)


def test_an_earlier_step_in_bfloat16_from_a_base_that_has_moved(lora_run, tmp_path):
    run, config, _ = lora_run
    model, params = trained(run, step=2)
    moved = Path(config.model.source).rename(tmp_path / "moved")
    try:
        words = ("export", run, "--out", tmp_path / "model", "--step", 2, "--dtype", "bfloat16")
        assert adaroll(*words)[0] == 2
        assert adaroll(*words, "--base", moved)[0] == 0
    finally:
        moved.rename(config.model.source)
    assert transformers.AutoModel.from_pretrained(tmp_path / "model").dtype == torch.bfloat16
    errors = [
        np.abs(exported_logits(tmp_path / "model").numpy() - logits_of(model.network, x, TOKENS))
        for x in (params, trained(run)[1])
    ]
    assert errors[0].mean() < 0.02 < errors[1].mean()


def test_tiny_is_exported_with_its_byte_tokenizer(tmp_path):
    train(quick_config("tiny", "Run.steps = 0", "Run.eval_every = 0"), tmp_path / "run")
    export.export(tmp_path / "run", tmp_path / "model")
    model, params = trained(tmp_path / "run")
    logits = logits_of(model.network, params, TOKENS)
    np.testing.assert_allclose(exported_logits(tmp_path / "model"), logits, atol=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    assert [tokenizer("é 1+2=")["input_ids"]] == encode_prompts(
        model.tokenizer, ["é 1+2="], chat=True
    )
    assert load(tmp_path / "model")[0].tokenizer.stop_ids == model.tokenizer.stop_ids


def test_lora_starts_as_the_base_trains_only_adapters_and_resumes(lora_run, tmp_path):
    run, config, result = lora_run
    adapters, frozen = lora.split(trained(run)[1])
    chex.assert_trees_all_equal(frozen, load(config.model.source)[1])
    assert len(jax.tree.leaves(adapters)) == 2 * 7
    assert all(np.abs(x).max() > 0 for x in jax.tree.leaves(adapters))
    assert result.metrics[0]["kl"] == 0 < result.metrics[-1]["kl"]
    assert max(row["logprob_gap"] for row in result.metrics if row["trained_tokens"]) < 1e-5

    shutil.rmtree(shutil.copytree(run, tmp_path / "run") / "checkpoints" / "4")
    train(config, tmp_path / "run")
    chex.assert_trees_all_equal(trained(tmp_path / "run")[1], trained(run)[1])


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--step", 3], "steps [2, 4], and none of step 3"),
        (["--out", "."], "already holds something"),
        (["--base", "tiny"], "differs in its vocab_size"),
        (["--base", "./absent"], "cannot be loaded"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(full_run, tmp_path, monkeypatch, words, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.txt").write_text("kept")
    status, _, errors = adaroll("export", full_run, "--out", "model", *words)
    assert (status, [path.name for path in tmp_path.iterdir()]) == (2, ["mine.txt"])
    assert cause in errors
    assert "not a run's folder" in adaroll("export", ".", "--out", "model")[2]


def test_a_lora_checkpoint_needs_its_own_base_unless_it_stored_that(tmp_path, scripted):
    base, new, old = write_model(tmp_path / "base"), tmp_path / "new", tmp_path / "old"
    config = quick_config(base, "Run.eval_every = 0", "Run.steps = 1", "Model.lora_rank = 2")
    train(config, new)
    with pytest.MonkeyPatch.context() as patch:  # as version 1 of the format did
        patch.setattr("adaroll_jax.training.start.Checkpoints", lambda *x: Checkpoints(*x[:2]))
        train(config, old)
    small, large = (
        sum(x.stat().st_size for x in run.glob("checkpoints/1/**/*")) for run in (new, old)
    )
    assert large - small > 0.9 * (base / "model.safetensors").stat().st_size

    frozen, other = load(base)[1], load_reference(base)
    other.model.norm.weight.data = other.model.norm.weight.data.roll(1)
    other.save_pretrained(base)
    status, _, errors = adaroll("export", new, "--out", tmp_path / "out")
    assert (status, "adapters for other weights" in errors) == (2, True)
    with pytest.raises(InputError, match="adapters for other weights"):
        train(config.replace({"Run.steps": 2}), new)
    train(config.replace({"Run.steps": 2}), old)
    chex.assert_trees_all_equal(lora.split(trained(old, 2)[1])[1], frozen)
