import json
import shutil

import huggingface_hub
import pytest
import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto

from adaroll_jax import Data
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.tokenizer import Tokenizer
from tests.models import encode_prompts

TEXTS = ["What is 12 + 30?", "Café costs $3.50\nso what?", "hi"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}<go>"


def llama_style(folder, kind, **config):
    """As Llama 2's, with bytes to fall back on and no tokenizer.json. Ours, and sentencepiece's."""
    with (folder / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([f"user: What is {n} + {3 * n}? so what" for n in range(200)]),
            model_writer=file,
            model_type=kind,
            vocab_size=300,
            byte_fallback=True,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
        )
    config |= {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    config["added_tokens_decoder"] = {"300": {"content": "<go>", "special": True}}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    return Tokenizer.from_folder(ModelFolder(folder)), reference


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_prompts_and_replies_equal_those_of_sentencepiece(tmp_path, kind):
    ours, reference = llama_style(tmp_path, kind)
    assert (ours.vocab_size, ours.stop_ids) == (301, (2,))
    plain = encode_prompts(ours, TEXTS, chat=False)
    assert plain == reference.encode(TEXTS, add_bos=True)
    assert [ours.decode_reply([*ids[1:], 300, 2]) for ids in plain] == [f"{x}<go>" for x in TEXTS]
    literal = encode_prompts(ours, [ours.as_plain_text("hi<go></s>")], chat=False)
    assert literal == reference.encode(["hi<go></s>"], add_bos=True)


@pytest.mark.parametrize("legacy", [False, True])
def test_only_a_legacy_model_puts_a_space_after_a_control_token(tmp_path, legacy):
    ours, reference = llama_style(tmp_path, "bpe", legacy=legacy)
    described = ModelProto.FromString(reference.serialized_model_proto())
    described.normalizer_spec.add_dummy_prefix = legacy
    reference = sentencepiece.SentencePieceProcessor(model_proto=described.SerializeToString())
    expected = [1, *reference.encode(f"user: {TEXTS[0]}"), 2, 300]
    assert encode_prompts(ours, TEXTS[:1], chat=True) == [expected]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_reply_that_is_scored_gains_no_space_after_its_prompt(tmp_path, monkeypatch, legacy):
    monkeypatch.setattr(f"{__name__}.TEMPLATE", TEMPLATE.replace("<go>", "<go>:"))
    ours, _ = llama_style(tmp_path, "bpe", legacy=legacy)
    reply = Renderer(ours, Data()).reply(Question("hi", "", ""), "What is")
    assert "".join(map(ours.backend.id_to_token, reply)) == "What▁is</s>"


@pytest.mark.slow
def test_t5s_model_gives_the_ids_of_its_tokenizer_json(tmp_path):
    try:
        model, converted = (
            huggingface_hub.hf_hub_download("google-t5/t5-small", name)
            for name in ("spiece.model", "tokenizer.json")
        )
    except OSError as error:
        pytest.skip(f"the hub did not supply t5-small: {error}")
    shutil.copy(model, tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"add_eos_token": true}')
    ours = Tokenizer.from_folder(ModelFolder(tmp_path))
    expected = [x.ids for x in tokenizers.Tokenizer.from_file(converted).encode_batch(TEXTS)]
    assert encode_prompts(ours, TEXTS, chat=False) == expected
    assert ours.decode_reply(expected[0]) == TEXTS[0]
