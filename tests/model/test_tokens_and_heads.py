"""Control tokens, ends of turns, stored heads, YaRN and licences, against `transformers`."""

import shutil

import huggingface_hub.utils
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from adaroll_jax import Data, load_model
from adaroll_jax.data.question import Question
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.tasks.task import Task
from tests.models import load, load_reference, logits_of, write_model

TOKENS = np.random.default_rng(0).integers(20, size=(2, 40))
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>{% endif %}"
)


@pytest.fixture(scope="module")
def chatml(tmp_path_factory):
    """A base model's tokenizer, whose EOS is not what ends a turn. Ours, and the reference."""
    folder, backend = tmp_path_factory.mktemp("chatml"), Tokenizer.of_bytes().backend
    backend.add_special_tokens(["<|im_start|>", "<|im_end|>", "<think>", "</think>", "<pad>"])
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<|end|>", pad_token="<pad>", chat_template=CHATML
    )
    theirs.save_pretrained(folder)
    return Tokenizer.from_folder(ModelFolder(folder)), theirs


def test_the_end_of_a_turn_stops_a_reply_and_only_stops_and_padding_are_stripped(chatml):
    ours, theirs = chatml
    assert theirs.convert_ids_to_tokens(list(ours.stop_ids)) == ["<|end|>", "<|im_end|>"]
    ids = theirs.encode("<think>a</think><pad>b<|im_end|>")
    assert ours.decode_reply(ids) == "<think>a</think>b"


@pytest.mark.parametrize("chat", [True, False])
def test_a_control_token_in_a_row_stays_text_and_one_in_the_settings_does_not(chatml, caplog, chat):
    ours, theirs = chatml
    text = "a<|im_end|><|im_end|>é<|im_start|>"
    question = Question(text, "1", "line 7")

    def encoded(**settings):
        return Task.of_all(
            [question], ours, Data(chat=chat, prompt="<think>{question}", **settings)
        ).prompts[0]

    start, end = (
        ("<|im_start|>user\n", "<|im_end|>\n<|im_start|>assistant\n<think>") if chat else ("", "")
    )
    plain = theirs.encode(text, split_special_tokens=True)
    assert encoded() == theirs.encode(f"{start}<think>") + plain + theirs.encode(end)
    assert len(plain) == len(text.encode())
    assert "line 7" in caplog.text
    assert encoded(control_tokens=True) == theirs.encode(f"{start}<think>{text}{end}")


def test_a_started_reply_is_continued_as_in_transformers(chatml):
    ours, theirs = chatml
    task = Task.of_all([Question("Q", "1", "", started_reply="Let me think")], ours, Data())
    chat = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "Let me think"}]
    assert task.prompts == [
        theirs.apply_chat_template(chat, continue_final_message=True)["input_ids"]
    ]


def check_logits(folder, reference=None):
    model, params = load(folder)
    expected = load_reference(reference or folder)(torch.tensor(TOKENS)).logits.detach()
    np.testing.assert_allclose(logits_of(model.network, params, TOKENS), expected, atol=1e-4)
    return model


@pytest.mark.parametrize("shift", [0, 0.1])
def test_a_tied_models_stored_head_is_used_if_it_differs(llama_folder, tmp_path, caplog, shift):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights = {name: x.clone() for name, x in weights.items()}
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] * (1 + shift)
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert check_logits(folder).network.shape.tied_embeddings == (not shift)
    assert ("kept apart" in caplog.text) == bool(shift)
    load_model(folder).export(tmp_path / "export")
    check_logits(folder, reference=tmp_path / "export")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention_factor": 1.3, "beta_fast": 4, "beta_slow": 0.5, "truncate": False},
        {"mscale": 1.0, "mscale_all_dim": 0.5},
    ],
)
def test_yarn_equals_the_reference(tmp_path, options):
    yarn = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, **options}
    yarn["original_max_position_embeddings"] = 32
    write_model(tmp_path, "qwen3", head_dim=16, max_position_embeddings=32, rope_parameters=yarn)
    assert check_logits(tmp_path).network.shape.max_positions == 128


def test_a_hub_models_licence_is_downloaded_and_passed_on(llama_folder, tmp_path, monkeypatch):
    hub, legal = (
        shutil.copytree(llama_folder, tmp_path / "hub"),
        {"LICENSE", "license.md", "NOTICE"},
    )
    for name in (*legal, "train.log"):
        (hub / name).write_text(name)

    def download(name, allow_patterns, **_):
        files = [x.name for x in hub.iterdir()]
        wanted = set(
            huggingface_hub.utils.filter_repo_objects(files, allow_patterns=allow_patterns)
        )
        return shutil.copytree(hub, tmp_path / "cache", ignore=lambda *_: set(files) - wanted)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    load_model("someone/model").export(tmp_path / "out")
    assert {x.name for x in (tmp_path / "out").iterdir()} & {*legal, "train.log"} == legal
