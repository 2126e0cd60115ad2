import struct
import sys
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

from adaroll_jax import InputError, Objective, train
from adaroll_jax.training.trainer import Trainer
from tests.quick_runs import quick_config, untimed
from tests.training.test_trainer import start, take_step


def doubled(rewards, groups):
    return 2 * (rewards - groups.mean(rewards))


def reinforce(log_ratio, advantage, mask):
    return -log_ratio * advantage[:, None]


def misshapen(log_ratio, advantage, mask):
    return jnp.zeros(7)


def test_a_users_objective_and_advantage_are_named_in_a_config(llama_folder):
    def norm(*changes, **objects):
        trainer, state = start(llama_folder, *changes, **objects)
        return take_step(trainer, state)[1]["grad_norm"]

    own = norm(
        f"Objective.name = '{__name__}:reinforce'", f"Objective.advantage = '{__name__}:doubled'"
    )
    centred = norm(advantage=lambda rewards, groups: rewards - groups.mean(rewards))
    assert own == pytest.approx(2 * centred, rel=1e-4)
    assert own > 0


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (f"Objective.name = '{__name__}:misshapen'", r"Objective.name .* gives \[N, T\]"),
        (f"Objective.advantage = '{__name__}:reinforce'", "Objective.advantage .* of .rewards"),
        ("Objective.advantage = 'math:absent'", "cannot be imported"),
        ("Objective.overlong_tokens = 6", "at most Sampling.max_new_tokens = 5"),
    ],
)
def test_mistakes_are_named_before_any_sampling(llama_folder, change, cause):
    with pytest.raises(InputError, match=cause):
        Trainer(quick_config(llama_folder, change))


def test_dr_grpo_centres_its_advantage_unless_told_otherwise():
    assert Objective(name="dr_grpo").advantage_name == "centered"
    assert Objective(name="dr_grpo", advantage="grpo").advantage_name == "grpo"


def test_the_overlong_penalty_reaches_the_objective_and_not_the_allocator(llama_folder, scripted):
    trainer, state = start(llama_folder, "Objective.overlong_tokens = 3", rewards=lambda: 1)
    _, metrics, _ = take_step(trainer, state)
    assert (metrics["reward"], metrics["mixed_groups"]) == (1, 0)
    assert scripted[0].rows.advantage.any()


@pytest.mark.parametrize("strategy", ["reinforce_ada", "dynamic_sampling"])
def test_a_rival_is_charged_for_every_rollout_and_resumes(
    llama_folder, tmp_path, scripted, strategy
):
    def run(folder, rollouts):
        changes = f"Allocation.strategy = '{strategy}'", f"Run.rollouts = {rollouts}"
        changes += ("Run.steps = 50", "Run.eval_every = 0", "Run.checkpoint_every = 0")
        return train(quick_config(llama_folder, *changes), tmp_path / folder)

    with mock.patch(
        "tests.quick_runs.by_chance",
        autospec=True,
        side_effect=sys.modules["tests.quick_runs"].by_chance,
    ) as graded:
        unbroken = run("unbroken", 200)
    spent = np.cumsum([sum(row["group_sizes"]) for row in unbroken.metrics])
    assert graded.call_count == spent[-1] >= 200 > spent[-2]
    assert spent[0] > 32
    assert all(0 < np.count_nonzero(x.rows.advantage) <= 32 for x in scripted)
    run("broken", 1)
    assert untimed(run("broken", 200)) == untimed(unbroken)


def test_trackers_get_each_figure_and_the_profiler_a_trace(
    llama_folder, tmp_path, scripted, monkeypatch
):
    wandb = mock.MagicMock(__spec__=mock.sentinel.spec)
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    # Both starts then fall in one second, which is all that tensorboardX names a file by.
    monkeypatch.setattr("tensorboardX.event_file_writer.time", mock.Mock(time=lambda: 1.8e9))
    changes = "Run.tensorboard = True", "Run.wandb_project = 'p'", "Run.profile_step = 2"
    for steps in (1, 2):
        result = train(quick_config(llama_folder, *changes, f"Run.steps = {steps}"), tmp_path)
    expected = {row["step"]: row["tokens"] for row in result.metrics}

    logged = [call.args[0] for call in wandb.init.return_value.log.call_args_list]
    assert {x["step"]: x["train/tokens"] for x in logged if "train/tokens" in x} == expected
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
    assert dict(scalars(tmp_path / "tensorboard", "train/tokens")) == expected
    assert len(list((tmp_path / "profile").rglob("*.xplane.pb"))) == 1


def scalars(folder, tag):
    for file in folder.iterdir():
        records = file.read_bytes()
        while records:  # a length, its checksum, an event, its checksum
            (length,) = struct.unpack_from("<Q", records)
            event, records = Event.FromString(records[12 : 12 + length]), records[16 + length :]
            yield from ((event.step, x.simple_value) for x in event.summary.value if x.tag == tag)


def test_a_missing_extra_is_named(llama_folder, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(InputError, match=r"pip install .*\[wandb\]"):
        train(quick_config(llama_folder, "Run.wandb_project = 'p'"), tmp_path / "run")
    assert not (tmp_path / "run").exists()
