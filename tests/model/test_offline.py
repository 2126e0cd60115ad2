"""A hub's model from the cache, when the hub is out of reach."""

import json
import shutil

import numpy as np
import pytest

from adaroll_jax import InputError, Mesh, Model
from adaroll_jax.model.base_model import open_model
from adaroll_jax.model.mesh import make_mesh
from tests.models import load, load_reference

NAME, COMMIT = "someone/model", "a" * 40


@pytest.fixture
def snapshot(llama_folder, tmp_path, monkeypatch):
    """The cache lists every file of the model, and holds those that transformers fetches."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    cache = tmp_path / "models--someone--model"
    snapshot = shutil.copytree(llama_folder, cache / "snapshots" / COMMIT)
    names = ["LICENSE", "original/tokenizer.model", *(x.name for x in snapshot.iterdir())]
    tree = {"format_version": 1, "files": {x: {"size": 1, "blob_id": "b" * 40} for x in names}}
    for name, text in (("refs/main", COMMIT), (f"trees/{COMMIT}.json", json.dumps(tree))):
        (cache / name).parent.mkdir()
        (cache / name).write_text(text)
    return snapshot


@pytest.mark.parametrize("revision", [None, COMMIT], ids=["new", "as a run records it"])
def test_what_transformers_has_cached_loads(snapshot, revision):
    expected = load_reference(NAME).model.norm.weight.detach()
    model = open_model(Model(source=NAME), make_mesh(Mesh()), revision=revision)
    np.testing.assert_array_equal(model.load_params()["final_norm"]["scale"], expected)
    assert model.folder.revision == COMMIT


@pytest.mark.parametrize(
    "name", ["chat_template.jinja", "generation_config.json", "model.safetensors"]
)
def test_a_missing_file_that_would_change_the_model_is_named(snapshot, name):
    (snapshot / name).unlink()
    with pytest.raises(InputError, match=name):
        load(NAME)


@pytest.mark.usefixtures("snapshot")
def test_a_model_that_is_not_cached_names_the_offline_mode():
    with pytest.raises(InputError, match="HF_HUB_OFFLINE"):
        load("someone/other")
