import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from adaroll_jax import Data, InputError
from adaroll_jax.data.question import Question
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.tasks.task import Task
from tests.models import WORDS, encode_prompts, write_tokenizer


def read(folder):
    return Tokenizer.from_folder(ModelFolder(folder))


@pytest.mark.parametrize("bos", [True, False], ids=["llama", "qwen"])
def test_a_prompt_has_one_bos_or_none_as_chat_and_as_plain_text(tmp_path, bos):
    reference = write_tokenizer(tmp_path, bos=bos)
    chat, plain = (encode_prompts(read(tmp_path), ["hi"], chat=chat)[0] for chat in (True, False))
    assert chat.count(WORDS.index("<s>")) == plain.count(WORDS.index("<s>")) == bos
    assert plain == reference("hi")["input_ids"]
    messages = [{"role": "user", "content": "hi"}]
    assert chat == reference.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_stop_ids_come_from_the_tokenizer_and_the_generation_config(llama):
    model, _ = llama
    assert model.tokenizer.stop_ids == (WORDS.index("</s>"), WORDS.index("<turn>"))


def test_a_template_cannot_reach_python(tmp_path):
    write_tokenizer(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ messages.__class__.__mro__ }}")
    with pytest.raises(InputError, match="unsafe"):
        encode_prompts(read(tmp_path), ["hi"], chat=True)


def test_a_template_has_no_clock_and_may_start_with_a_byte_order_mark(tmp_path):
    write_tokenizer(tmp_path)
    dated = "{% if strftime_now is defined %}{{ strftime_now('%Y') }}{% else %}7{% endif %}"
    (tmp_path / "chat_template.jinja").write_text(dated, "utf-8-sig")
    assert encode_prompts(read(tmp_path), ["hi"], chat=True) == [[WORDS.index("7")]]


def test_tokenizer_json_is_taken_as_it_is_and_the_folders_code_is_not_run(tmp_path):
    expected = write_tokenizer(tmp_path)("hi 12")["input_ids"]
    (tmp_path / "own.py").write_text("raise SystemExit('the folder was run')")
    file = tmp_path / "tokenizer_config.json"
    changes = {
        "tokenizer_class": "Qwen2Tokenizer",
        "auto_map": {"AutoTokenizer": ["own.Own", "own.Own"]},
        "add_bos_token": False,
        "pad_token": "<absent>",
    }
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    ours = read(tmp_path)
    assert (encode_prompts(ours, ["hi 12"], chat=False), ours.vocab_size) == (
        [expected],
        len(WORDS),
    )


WITHOUT_TORCH = """
import pathlib, sys
sys.modules["torch"] = None
from adaroll_jax import Data
from adaroll_jax.data.question import Question
from adaroll_jax.data.rendering import Renderer
from adaroll_jax.model.folder import ModelFolder
from adaroll_jax.model.tokenizer import Tokenizer

Renderer(Tokenizer.of_bytes(), Data()).prompts([Question("hi", "", "")])
assert "transformers" not in sys.modules
tokenizer = Tokenizer.from_folder(ModelFolder(pathlib.Path(sys.argv[1])))
print(Renderer(tokenizer, Data()).prompts([Question("hi", "", "")]))
"""


@pytest.mark.slow
def test_a_tokenizer_needs_no_torch_and_tinys_no_transformers(tmp_path):
    write_tokenizer(tmp_path)
    command = [sys.executable, "-c", WITHOUT_TORCH, tmp_path]
    # An accelerator's plug-in would print to standard error, which is to stay empty.
    folders = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = os.pathsep.join(x for x in folders if not Path(x, "jax_plugins").exists())
    environment = os.environ | {"PYTHONPATH": path}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    expected = [[WORDS.index(x) for x in ("<s>", "user", "hi", "<turn>", "assistant")]]
    assert (done.stdout, done.stderr) == (f"{expected}\n", "")


def test_a_question_stays_text_in_its_prompt():
    tokenizer = Tokenizer.of_bytes()
    question = Question("{0} {{ 1 + 1 }} é", "1", "line 1")
    task = Task.of_all([question], tokenizer, Data(prompt=r"{question} \boxed{}")).within_limit()
    assert tokenizer.decode_reply(task.prompts[0]) == r"{0} {{ 1 + 1 }} é \boxed{}"


def test_a_prompt_one_token_over_the_limit_is_named_and_counted(caplog):
    questions = [Question("x" * length, "1", f"line {length}") for length in (4, 5, 6)]
    task = Task.of_all(questions, Tokenizer.of_bytes(), Data(max_prompt_tokens=5)).within_limit()
    assert list(map(len, task.prompts)) == [4, 5]
    assert "1 questions with prompts over Data.max_prompt_tokens = 5: line 6 (6 tok" in caplog.text
    with pytest.raises(InputError, match="raise it to 6"):
        Task.of_all(questions, Tokenizer.of_bytes(), Data(max_prompt_tokens=3)).within_limit()
