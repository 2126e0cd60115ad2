"""A stored run gives its own weights and figures, or a refusal, whatever has happened to it."""

import json
import shutil
import signal
from pathlib import Path

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from adaroll_jax import InputError, Optimizer, export, load_model
from adaroll_jax.config.components import optimizer_of
from adaroll_jax.grpo.update import Update
from adaroll_jax.runs.folder import RunFolder
from adaroll_jax.study.report import write_report
from tests.models import load
from tests.quick_runs import untimed
from tests.rewards.test_success import correct

BRIEF = ("Run.steps = 2", "Run.eval_every = 0")
BEST = ("Run.eval_every = 1", "Run.keep_best = 'reward'", "Run.keep_checkpoints = 1")


def saved(folder):
    return sorted(int(x.name) for x in (folder / "checkpoints").glob("[0-9]*"))


def flip_a_bit_when_read(monkeypatch, step, item):
    """Orbax compresses its files, so only here can a test be sure to hit the bits of an array."""
    restore = ocp.AsyncCheckpointer.restore

    def flipping(self, path, args):
        items = dict(restore(self, path, args=args))
        if path.name == str(step) and item in items.get("state", {}):
            (first, *rest), tree = jax.tree.flatten(items["state"][item])
            bits = np.array(first)
            bits.reshape(-1).view(np.uint8)[0] ^= 1
            items["state"] = items["state"] | {item: tree.unflatten([bits, *rest])}
        return items

    monkeypatch.setattr(ocp.AsyncCheckpointer, "restore", flipping)


@pytest.mark.parametrize("item", ["params", "optimizer", "allocator"])
def test_a_flipped_bit_is_noticed_and_the_checkpoint_before_is_resumed(
    run, tmp_path, monkeypatch, caplog, item
):
    settings = (*BRIEF, "Run.checkpoint_every = 1", "Allocation.strategy = 'auto'")
    whole = run(*settings, folder="run", rewards=correct)
    flip_a_bit_when_read(monkeypatch, 2, item)
    if item == "params":
        with pytest.raises(InputError, match="step 2, is damaged"):
            load_model(tmp_path / "run")
    assert untimed(run(*settings, folder="run", rewards=correct)) == untimed(whole)
    assert f"step 2, is damaged: {item!r}" in caplog.text
    assert len(list(tmp_path.glob("run/checkpoints/damaged-2-*"))) == 1


def test_a_flipped_bit_in_a_file_never_gives_other_weights(run, tmp_path):
    run(*BRIEF, folder="run", rewards=correct)
    own = load_model(tmp_path / "run")._model.load_params()
    largest = max(
        tmp_path.glob("run/checkpoints/2/state/ocdbt*/d/*"), key=lambda x: x.stat().st_size
    )
    whole, refused = largest.read_bytes(), 0
    for at in np.linspace(0, len(whole) - 1, 8, dtype=int):
        largest.write_bytes(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
        try:
            found = load_model(tmp_path / "run")._model.load_params()
        except InputError as error:
            refused += "step 2" in str(error)
        else:  # the bit was the optimiser's
            jax.tree.map(np.testing.assert_array_equal, found, own)
    assert refused


def test_a_result_never_gives_a_later_runs_model(run, tmp_path):
    first = run(*BRIEF, folder="run", rewards=correct)
    shutil.rmtree(tmp_path / "run")
    second = run(*BRIEF, "Optimizer.learning_rate = 0.1", folder="run", rewards=correct)
    assert second.model
    with pytest.raises(InputError, match="another run's step 2"):
        first.model  # noqa: B018


def peaking(at, scale=1):
    def reward(completions, trainer_state, **_):
        return [scale * (10 - abs(trainer_state.global_step - at))] * len(completions)

    return reward


def test_the_best_checkpoint_outlives_the_log_of_evaluations(run, tmp_path):
    run(*BEST, "Run.steps = 2", folder="run", rewards=peaking(1))
    (tmp_path / "run/eval.jsonl").unlink()
    run(*BEST, "Run.steps = 3", folder="run", rewards=peaking(1))
    assert saved(tmp_path / "run") == [1, 3]
    assert [row["step"] for row in RunFolder(tmp_path / "run").evaluations.rows()] == [1, 2, 3]


def test_figures_of_a_rescaled_reward_are_not_compared_with_the_earlier_ones(run, tmp_path):
    run(*BEST, "Run.steps = 2", folder="run", rewards=peaking(1))
    for steps in (4, 5):
        run(*BEST, f"Run.steps = {steps}", folder="run", rewards=peaking(3, scale=0.1))
    assert saved(tmp_path / "run") == [1, 3, 5]


@pytest.mark.parametrize(
    ("presses", "steps", "said"),
    [(2, [1, 3], "with step 3 saved"), (3, [1], "step 1 is the last that was saved")],
)
def test_a_second_ctrl_c_after_the_update_loses_nothing_and_a_third_says_what_is_saved(
    run, tmp_path, monkeypatch, capsys, presses, steps, said
):
    run(*BRIEF, "Run.steps = 1", folder="run", rewards=correct)
    learn, numbers = Update.learn, iter(range(2, 10))

    def interrupted(self, learner, experience):
        learnt = learn(self, learner, experience)
        for _ in range(presses * (next(numbers) == 3)):
            signal.raise_signal(signal.SIGINT)
        return learnt

    monkeypatch.setattr(Update, "learn", interrupted)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        run(*BRIEF, "Run.steps = 9", folder="run", rewards=correct)
    signal.signal(signal.SIGINT, earlier)
    assert (saved(tmp_path / "run"), said in capsys.readouterr().err) == (steps, True)


def test_a_run_that_an_async_callback_stopped_is_finished_until_its_limit_changes(run):
    async def stop(step):
        step.stop()

    def steps(limit):
        changes = (*BRIEF, f"Run.steps = {limit}")
        return len(run(*changes, folder="run", rewards=correct, callbacks=[stop]).metrics)

    assert [steps(5), steps(5), steps(6)] == [1, 1, 2]


def test_a_base_may_move_but_not_change(run, llama_folder, tmp_path):
    def train(base, steps):
        changes = (f"Model.source = '{base}'", "Model.lora_rank = 2", f"Run.steps = {steps}")
        return run(*BRIEF, *changes, folder="run", rewards=correct)

    train(shutil.copytree(llama_folder, tmp_path / "old"), 1)
    new = (tmp_path / "old").rename(tmp_path / "new")
    assert len(train(new, 2).metrics) == 2
    for name, old, edited, cause in (
        ("config.json", "10000.0", "500.0", "rope"),
        ("tokenizer.json", '"hi"', '"ho"', "tokenizer"),
    ):
        whole = (new / name).read_text()
        (new / name).write_text(whole.replace(old, edited))
        with pytest.raises(InputError, match=f"differs in its {cause}"):
            export(tmp_path / "run", tmp_path / "out")
        (new / name).write_text(whole)


def test_a_hub_models_revision_is_recorded_and_used(run, llama_folder, tmp_path, monkeypatch):
    asked = []

    def download(name, revision, **_):
        asked.append(revision)
        return shutil.copytree(llama_folder, tmp_path / "abc123", dirs_exist_ok=True)

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    for steps in (1, 2):
        changes = ("Model.source = 'some/model'", f"Run.steps = {steps}")
        run(*BRIEF, *changes, folder="run", rewards=correct)
    load_model(tmp_path / "run")
    assert asked == [None, "abc123", "abc123"]


def test_a_mistyped_run_is_not_looked_for_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("runs").mkdir()
    with pytest.raises(InputError, match="no such folder"):
        load_model("runs/typo")


@pytest.mark.usefixtures("unsaved")
def test_the_report_names_a_gap_in_the_log(run, tmp_path):
    run(folder="run", rewards=correct)
    lines = (log := tmp_path / "run/metrics.jsonl").read_text().splitlines(keepends=True)
    log.write_text("".join(lines[:1] + lines[3:]))
    write_report([str(tmp_path / "run")], tmp_path / "report.html")
    assert "lacks steps 2 to 3" in (tmp_path / "report.html").read_text()


def test_an_export_fills_the_folder_that_it_is_given(llama_folder, tmp_path, monkeypatch):
    def full_disk(*_):
        raise safetensors.SafetensorError("No space left on device")

    model, out = load_model(llama_folder), tmp_path / "out"
    out.mkdir(mode=0o700)
    made = out.stat()
    monkeypatch.chdir(out)
    with monkeypatch.context() as patch:
        patch.setattr("safetensors.numpy.save_file", full_disk)
        with pytest.raises(OSError, match=r"cannot write .*out: No space left"):
            model.export(".")
    model.export(".")
    assert (out.stat().st_ino, out.stat().st_mode) == (made.st_ino, made.st_mode)
    assert load_model(out)
    assert not list(out.glob(".*"))


def test_an_adapter_beside_the_weights_is_applied(llama, llama_folder, tmp_path):
    def write(module):
        factors = {f"base_model.model.{module}.lora_{x}.weight": y for x, y in (("A", a), ("B", b))}
        safetensors.numpy.save_file(factors, folder / "adapter_model.safetensors")

    folder, rng = shutil.copytree(llama_folder, tmp_path / "model"), np.random.default_rng(0)
    a, b = (rng.normal(size=x).astype(np.float32) for x in ((2, 32), (16, 2)))
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 6})
    )
    write("model.layers.1.self_attn.v_proj")
    before, after = (x["layers"]["value"]["kernel"] for x in (llama[1], load(folder)[1]))
    x = rng.normal(size=32)
    np.testing.assert_allclose(x @ after[1], x @ before[1] + 6 / 2 * b @ (a @ x), atol=1e-4)
    np.testing.assert_array_equal(after[0], before[0])
    write("lm_head")
    with pytest.raises(InputError, match="fits none of its layers"):
        load(folder)


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_another_optimiser_decays_as_the_config_says(decay):
    made = optimizer_of(Optimizer(learning_rate=1.0, weight_decay=decay), optax.lion)
    weights = np.ones(1, np.float32)
    assert made.update(0 * weights, made.init(weights), weights)[0] == -decay
