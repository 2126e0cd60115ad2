"""A run that was trained on other devices opens on this CPU."""

import json
import shutil

import pytest

from adaroll_jax import evaluate, generate, load_model, train
from tests.cli.commands import adaroll
from tests.quick_runs import ROWS, quick_config

ON_GPUS = {"Model.attention": "cudnn", "Model.decode_tensor": 4, "Mesh.tensor": 2}
ON_GPUS |= {"Mesh.sampling": 4, "Mesh.fsdp": 2, "Model.deterministic": False}


def as_if_set(run, copy, settings):
    file = shutil.copytree(run, copy) / "run.json"
    record = json.loads(file.read_text())
    file.write_text(json.dumps(record | {"settings": record["settings"] | settings}))
    return copy


def test_every_way_of_opening_it_gives_what_a_run_of_this_cpu_gives(
    llama_folder, tmp_path, scripted
):
    config = quick_config(llama_folder, "Run.steps = 0", "Run.eval_every = 0")
    train(config, tmp_path / "cpu")
    (gin := tmp_path / "gpus.gin").write_text(config.replace(ON_GPUS).to_gin())

    def opened(run, *more):
        rows = ("--data", "arithmetic", "--limit", 3, "--samples", 2, "--json", *more)
        statuses, printed, _ = zip(
            adaroll("eval", run, *rows),
            adaroll("difficulty", run, *rows, "--out", run / "rates.csv"),
            adaroll("export", run, "--out", run / "model"),
            strict=True,
        )
        assert statuses == (0, 0, 0)
        weights = (run / "model/model.safetensors").read_bytes()
        return printed[:2], weights, generate(run, "1+2"), evaluate(run, ROWS[:3])

    gpus = as_if_set(tmp_path / "cpu", tmp_path / "gpus", ON_GPUS)
    assert opened(gpus, "--config", gin) == opened(tmp_path / "cpu")


@pytest.mark.usefixtures("scripted")
def test_plain_attention_is_kept(llama_folder, tmp_path):
    settings = ("Run.steps = 0", "Run.eval_every = 0", "Model.attention = 'plain'")
    train(quick_config(llama_folder, *settings), tmp_path)
    assert load_model(tmp_path).config.model.attention == "plain"
