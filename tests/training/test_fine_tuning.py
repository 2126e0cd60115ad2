import json
import os
import shutil
import signal

import chex
import datasets
import optax
import pytest
import transformers
import trl

from adaroll_jax import InputError, load_model, train
from adaroll_jax.config.components import Objects
from adaroll_jax.grpo.experience import Minibatch
from adaroll_jax.runs.checkpoints import RunState
from adaroll_jax.training.fine_tuning import FineTuning
from adaroll_jax.training.trainer import Trainer
from tests.grpo import naive
from tests.models import load_reference
from tests.quick_runs import REUSE, ROWS, quick_config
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

    changes = "WarmStart.steps = 1", "WarmStart.batch_size = 3", "Data.prompt = '{question}'"
    config = quick_config(folder, *changes)
    trainer = Trainer(config, Objects(demonstrations=CHATS))
    model, shown = trainer.model, trainer.demonstrations
    tuning = FineTuning(model, shown, config.warm_start, config.run, config.optimizer, None, REUSE)
    (examples,), shapes, _ = tuning.collect(RunState(0, None, None)).experience
    batch = Minibatch.pad(examples, shapes)
    _, gradient, logprobs, _ = tuning.update.gradient(model.load_params(), None, batch, first=True)
    assert len(shown.training) == len(CHATS)
    assert -logprobs[batch.rows.mask].mean() == pytest.approx(expected.item(), rel=1e-5)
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
    assert os.listdir(tmp_path / "a/warm_start") == ["4"]
    with pytest.raises(InputError, match="have since changed"):
        train(config, tmp_path / "a", demonstrations=PAIRS[1:])
    resumed, unbroken = (train(config, tmp_path / x, demonstrations=PAIRS) for x in "ab")
    assert resumed.warm_start == unbroken.warm_start
    chex.assert_trees_all_equal(*(load_model(tmp_path / x)._model.load_params() for x in "ab"))


def tuned(llama_folder, folder, *changes, **objects):
    settings = ["WarmStart.steps = 4", "WarmStart.batch_size = 4", "WarmStart.learning_rate = 0.1"]
    config = quick_config(llama_folder, *settings, "Run.steps = 0", "Run.eval_every = 0", *changes)
    return train(config, folder, demonstrations=PAIRS, **objects)


@pytest.mark.parametrize(
    ("changes", "optimizer", "clip"),
    [
        ([], optax.adamw(0.1, b2=0.98, weight_decay=0), 1),
        (
            ["Optimizer.weight_decay = 0.5", "Optimizer.beta2 = 0.5"],
            optax.adamw(0.1, b2=0.5, weight_decay=0.5),
            1,
        ),
        (["Optimizer.name = 'optax:sgd'", "Optimizer.max_grad_norm = 9"], optax.sgd(0.1), 9),
        (
            ["Optimizer.name = 'optax:sgd'", "Optimizer.schedule = 'linear'"],
            optax.sgd(optax.linear_schedule(0.1, 0, 4)),
            1,
        ),
    ],
)
def test_fine_tuning_follows_the_optimisers_settings(
    llama, llama_folder, tmp_path, scripted, changes, optimizer, clip
):
    tuned(llama_folder, tmp_path, *changes)
    params, optimizer = llama[1], optax.chain(optax.clip_by_global_norm(clip), optimizer)
    state = optimizer.init(params)
    for batch in scripted[:]:
        updates, state = optimizer.update(ScriptedGradient()(params, None, batch)[1], state, params)
        params = optax.apply_updates(params, updates)
    chex.assert_trees_all_close(load_model(tmp_path)._model.load_params(), params, atol=1e-5)


def test_an_optimiser_that_has_the_rate_of_rl_is_not_used_for_fine_tuning(
    llama_folder, tmp_path, scripted
):
    tuned(llama_folder, tmp_path / "a", optimizer=optax.sgd(1e-6))
    tuned(llama_folder, tmp_path / "b")
    chex.assert_trees_all_equal(*(load_model(tmp_path / x)._model.load_params() for x in "ab"))


def test_a_damaged_checkpoint_of_fine_tuning_gives_way_to_the_one_before(
    llama_folder, tmp_path, scripted, monkeypatch, caplog
):
    gradient, every_step = ScriptedGradient.__call__, "Run.checkpoint_every = 1"

    def failing(*arguments):
        if len(scripted) == 3:
            raise InputError("a failure")
        return gradient(*arguments)

    monkeypatch.setattr(ScriptedGradient, "__call__", failing)
    with pytest.raises(InputError, match="a failure"):
        tuned(llama_folder, tmp_path / "a", every_step)
    monkeypatch.setattr(ScriptedGradient, "__call__", gradient)
    files = (x for x in (tmp_path / "a/warm_start/3").rglob("*") if x.is_file())
    largest = max(files, key=os.path.getsize)
    flipped = bytearray(largest.read_bytes())
    flipped[len(flipped) // 2] ^= 1
    largest.write_bytes(flipped)

    resumed, unbroken = (tuned(llama_folder, tmp_path / x, every_step) for x in "ab")
    assert len(scripted) == 3 + 2 + 4
    assert resumed.warm_start == unbroken.warm_start
    chex.assert_trees_all_equal(*(load_model(tmp_path / x)._model.load_params() for x in "ab"))


@pytest.mark.parametrize("period", [0, 1])
def test_fine_tuning_with_no_finite_gradient_is_never_taken_for_done(
    llama_folder, tmp_path, scripted, monkeypatch, period
):
    def not_finite(self, params, *others):
        not_a_number = optax.tree.full_like(params, float("nan"))
        return gradient(self, params, *others)._replace(gradient=not_a_number)

    gradient = ScriptedGradient.__call__
    changes = "Run.max_failed_steps = 3", f"Run.checkpoint_every = {period}"
    monkeypatch.setattr(ScriptedGradient, "__call__", not_finite)
    for _ in range(2):
        with pytest.raises(InputError, match="In steps 1 to 3, the gradient was not finite"):
            tuned(llama_folder, tmp_path, *changes)
    assert sorted(os.listdir(tmp_path / "warm_start")) == ["1", "2"] * period
