"""A run that began from a PEFT folder needs only that adapter's base."""

import shutil

import numpy as np
import peft
import pytest
import transformers

from adaroll_jax import InputError, export, load_model, train
from adaroll_jax.config.gin_loader import load_config
from tests.model.test_peft_folders import (
    OTHER_TEMPLATE,
    edit,
    move_template_into_config,
    their_logits,
    write_adapter,
)
from tests.models import load_reference, write_tokenizer
from tests.quick_runs import quick_config
from tests.runs.test_bucket import bucket  # noqa: F401

pytestmark = pytest.mark.usefixtures("scripted")
EXPORTED = ("adapter_config.json", "adapter_model.safetensors", "tokenizer_config.json")


@pytest.fixture
def base(llama_folder, tmp_path):
    return shutil.copytree(llama_folder, tmp_path / "base")


@pytest.fixture
def adapter(base, tmp_path):
    write_adapter(folder := tmp_path / "peft", load_reference(base), use_rslora=True)
    write_tokenizer(folder)
    move_template_into_config(folder, OTHER_TEMPLATE)
    return folder


def config_of(source, steps):
    return quick_config(source, f"Run.steps = {steps}", "Run.eval_every = 0")


def exported(run, out, **options):
    export(run, out, adapter=True, **options)
    return [(out / name).read_bytes() for name in EXPORTED]


@pytest.mark.parametrize(
    "change",
    [lambda folder: edit(folder / "adapter_config.json", lora_alpha=50), shutil.rmtree],
    ids=["edited", "deleted"],
)
def test_it_exports_resumes_and_branches_as_if_the_folder_were_unchanged(
    adapter, base, tmp_path, change
):
    run, branch = tmp_path / "run", tmp_path / "branch"
    expected = their_logits(peft.PeftModel.from_pretrained(load_reference(base), adapter))
    train(config_of(adapter, 1), tmp_path / "unbroken")
    unbroken = exported(tmp_path / "unbroken", tmp_path / "a")
    result = train(config_of(adapter, 0), run)
    change(adapter)

    result.model.export(whole := tmp_path / "whole")
    np.testing.assert_allclose(their_logits(load_reference(whole)), expected, atol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(whole).chat_template == OTHER_TEMPLATE
    train(config_of(adapter, 1), branch, start_from=run)
    train(load_config(str(run / "config.gin"), ["Run.steps = 1"]), run)
    assert exported(run, tmp_path / "b") == unbroken
    shutil.rmtree(run)
    assert exported(branch, tmp_path / "c") == unbroken


def test_its_base_may_move(adapter, base, tmp_path):
    train(config_of(adapter, 0), run := tmp_path / "run")
    before, moved = exported(run, tmp_path / "a"), base.rename(tmp_path / "moved")
    with pytest.raises(InputError, match=r"set Model\.source if it has moved"):
        load_model(run)
    assert exported(run, tmp_path / "b", base=str(moved))[1:] == before[1:]
    assert [row["step"] for row in train(config_of(moved, 1), run).metrics] == [1]
    assert exported(run, tmp_path / "c")[0] == before[0].replace(bytes(base), bytes(moved))


def test_a_run_that_kept_nothing_of_the_folder_does_so_when_it_resumes(adapter, tmp_path):
    train(config_of(adapter, 0), run := tmp_path / "run")
    shutil.rmtree(run / "source_adapter")  # as an earlier release left it
    before = exported(run, tmp_path / "a")
    train(config_of(adapter, 1), run)
    shutil.rmtree(adapter)
    assert exported(run, tmp_path / "b", step=0) == before


def test_a_start_that_saved_nothing_leaves_no_adapter_behind(adapter, base, tmp_path):
    train(config_of(adapter, 0), run := tmp_path / "run")
    shutil.rmtree(run / "checkpoints")
    train(config_of(base, 0), run)
    with pytest.raises(InputError, match="no adapter to export"):
        exported(run, tmp_path / "out")


@pytest.mark.usefixtures("bucket")
def test_a_bucket_keeps_the_adapter_too(adapter, tmp_path):
    train(config_of(adapter, 0), run := "gs://bucket/adapted")
    before = exported(run, tmp_path / "a")
    shutil.rmtree(adapter)
    assert exported(run, tmp_path / "b") == before
