import json
import os
import shutil
import signal

import chex
import datasets
import pytest
import transformers
import trl

from adaroll_jax import Data, InputError, load_model, train
from adaroll_jax.base.signals import Signals
from adaroll_jax.base.thinking import spoken
from adaroll_jax.data.demonstrations import read_demonstrations
from adaroll_jax.training.trainer import Trainer
from adaroll_jax.training.warm_start import WarmStarter
from tests.episodes.test_formats import tokenizers_for
from tests.grpo import naive
from tests.models import load, load_reference
from tests.runs import REUSE, ROWS, quick_config
from tests.scripted import ScriptedGradient

MARKED = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }} {% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<turn>{% endgeneration %}{% else %}{{ m.content }}<turn>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}assistant {% endif %}"
)


def chat(*texts):
    roles = ["user", "assistant"] * len(texts)
    return {"messages": [{"role": r, "content": x} for r, x in zip(roles, texts, strict=False)]}


CHATS = [chat("1+1", "2", "3*4", "1 2"), chat("hi", "hi hi"), chat("9", "8", "7", "6-5", "4", "3")]
PAIRS = [{"prompt": f"{n}*2", "completion": f"{n}+{n} = {2 * n}"} for n in range(30)]


def read(rows, tokenizer, reserved=()):
    return read_demonstrations(rows, tokenizer, Data(), None, positions=4000, reserved=reserved)


@pytest.mark.filterwarnings("ignore")
def test_the_loss_and_gradient_equal_those_of_sft_trainer(llama_folder, tmp_path):
    folder = shutil.copytree(llama_folder, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(MARKED)
    settings = trl.SFTConfig(
        str(tmp_path), use_cpu=True, bf16=False, report_to="none", assistant_only_loss=True
    )
    tokenizer, reference = (
        transformers.AutoTokenizer.from_pretrained(folder),
        load_reference(folder),
    )
    theirs = trl.SFTTrainer(
        reference,
        settings,
        train_dataset=datasets.Dataset.from_list(CHATS),
        processing_class=tokenizer,
    )
    expected = theirs.compute_loss(reference, theirs.data_collator(list(theirs.train_dataset)))
    expected.backward()

    model, params = load(folder)
    shown = read(CHATS, model.tokenizer)
    starter = WarmStarter(
        model, shown, quick_config(folder, "WarmStart.batch_size = 4"), REUSE, Signals()
    )
    batch = starter.experience(shown.training)
    _, gradient, logprobs = starter.update().gradient(params, None, batch, first=True)
    assert len(shown.training) == len(CHATS)
    assert -logprobs[batch.mask].mean() == pytest.approx(expected.item(), rel=1e-5)
    wanted = [(name, weight.grad) for name, weight in reference.named_parameters()]
    chex.assert_trees_all_close(
        gradient, naive.as_params(wanted, model.network, tmp_path), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "qwen3_5_nothink", "smollm2"])
def test_every_turn_of_the_assistant_is_learnt_with_its_calls_and_no_other(family):
    call = {"type": "function", "function": {"name": "look_up", "arguments": {"key": "k7"}}}
    messages = chat("QUESTION", "")["messages"]
    messages[1]["tool_calls"] = [call]
    messages += [
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "add them #### 5"},
    ]
    messages += chat("AGAIN", "last")["messages"]
    tokenizer = tokenizers_for(family)[0]
    learnt = [
        token
        for x in read([{"messages": messages}], tokenizer).training
        for token, is_own in zip(x.tokens, x.is_own, strict=True)
        if is_own
    ]
    text = tokenizer.decode_reply(learnt)
    assert [text.count(x) for x in ("look_up", "k7", "add them #### 5", "last")] == [1] * 4
    assert not any(x in text for x in ("QUESTION", "RESULT", "AGAIN", "assistant"))
    assert learnt.count(tokenizer.stop_ids[0]) == 3


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_think", "deepseek_r1_distill"])
@pytest.mark.parametrize("thought", ["", "add them"])
def test_a_reply_is_learnt_after_its_thinking(family, thought):
    tokenizer, row = tokenizers_for(family)[0], chat("2+3", "five")
    tokenizer.backend.add_tokens(["\n\n"])  # one token, as in Qwen's vocabulary
    row["messages"][1]["reasoning_content"] = thought
    (shown,) = read([row], tokenizer).training
    text = tokenizer.decode_reply(shown.tokens)
    assert spoken(text, tokenizer.opens_thinking(shown.prompt)).strip() == "five"
    assert thought in text


@pytest.mark.parametrize(
    ("rows", "cause"),
    [
        ([{"question": "1", "answer": "2"}], "row 1 must have 'messages', or a 'prompt'"),
        ([PAIRS[0], chat("1")], "row 2 must have a user's turn, and then a reply"),
        ([chat("1 " * 5000, "2")], "passes the model's 4000 positions"),
        ([chat("1", "2", "3", None)], "row 1 has an empty reply"),
        ([{"prompt": "1", "completion": "[{'role': 'assistant'}]"}], "written out as text"),
        ([], "no demonstration"),
    ],
)
def test_a_bad_demonstration_is_named(llama, rows, cause):
    with pytest.raises(InputError, match=cause):
        read(rows, llama[0].tokenizer)


def test_a_held_out_question_is_not_demonstrated(llama_folder, tmp_path, caplog):
    rows = [{"prompt": x["question"], "completion": x["answer"]} for x in ROWS]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    trainer = Trainer(
        quick_config(
            llama_folder, "WarmStart.steps = 1", f"WarmStart.source = '{tmp_path}/a.jsonl'"
        )
    )
    prompts = {tuple(x.prompt) for part in trainer.demonstrations[:2] for x in part}
    assert prompts == set(map(tuple, trainer.training.prompts))
    assert len(trainer.lineage._replace(rows=[]).trained()) == len(prompts)
    assert "Left out 5 demonstrations" in caplog.text


def test_fine_tuning_alone_lowers_the_held_out_loss(llama_folder, tmp_path):
    changes = ["WarmStart.steps = 12", "WarmStart.batch_size = 8", "Model.lora_rank = 2"]
    config = quick_config(
        llama_folder, *changes, "Run.steps = 0", "Run.eval_every = 0", "Run.checkpoint_every = 0"
    )
    log = train(config, tmp_path, demonstrations=PAIRS).warm_start
    assert [row["step"] for row in log] == list(range(13))
    assert log[-1]["held_out_loss"] < log[0]["held_out_loss"] - 0.3
    assert (os.listdir(tmp_path / "checkpoints"), (tmp_path / "warm_start").exists()) == (
        ["0"],
        False,
    )


def test_fine_tuning_resumes_exactly_and_only_with_its_own_rows(
    llama_folder, tmp_path, scripted, monkeypatch
):
    gradient = ScriptedGradient.__call__

    def interrupted(*arguments, **options):
        if len(scripted) == 3:
            signal.raise_signal(signal.SIGINT)
        return gradient(*arguments, **options)

    monkeypatch.setattr(ScriptedGradient, "__call__", interrupted)
    config = quick_config(
        llama_folder,
        "WarmStart.steps = 5",
        "WarmStart.batch_size = 4",
        "Run.steps = 1",
        "Run.checkpoint_every = 0",
    )
    with pytest.raises(KeyboardInterrupt):
        train(config, tmp_path / "a", demonstrations=PAIRS)
    assert os.listdir(tmp_path / "a/warm_start") == ["3"]
    with pytest.raises(InputError, match="have since changed"):
        train(config, tmp_path / "a", demonstrations=PAIRS[1:])
    resumed, unbroken = (train(config, tmp_path / x, demonstrations=PAIRS) for x in "ab")
    assert resumed.warm_start == unbroken.warm_start
    chex.assert_trees_all_equal(*(load_model(tmp_path / x)._model.load_params() for x in "ab"))
