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
from adaroll_jax.data.demonstrations import read_demonstrations
from adaroll_jax.training.trainer import Trainer
from adaroll_jax.training.warm_start import WarmStarter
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
