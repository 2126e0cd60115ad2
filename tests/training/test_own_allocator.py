"""A user's allocator, named in a config."""

import numpy as np
import pytest

from adaroll_jax import Allocator, Feedback, InputError, TrainingSet, train
from adaroll_jax.config.gin_loader import load_config
from adaroll_solver import Outcomes
from adaroll_solver.allocation.driver import AllocatorStep, initial_state
from tests.quick_runs import quick_config
from tests.scripted import scripted_engine
from tests.training.test_trainer import start, take_step


class Rotating(Allocator):
    """An allocator with a memory: the larger group moves on by `stride` places a step."""

    def __init__(self, *, batch_size, group_size, min_group, stride):
        super().__init__(batch_size=batch_size, group_size=group_size)
        self.least, self.stride = min_group, stride

    def init(self, questions):
        return {"sizes": np.array([11, self.least, 7, 7]), "steps": np.array(0)}

    def plan(self, state, questions, tally):
        tally.open([5, 0, 9, 2], state["sizes"])
        return state

    def update(self, state, questions, tally, outcomes):
        feedback = Feedback(np.full(len(outcomes.reward), 2), metrics={"asked": tally.questions})
        return {
            "sizes": np.roll(tally.sizes, self.stride).tolist(),
            "steps": state["steps"] + 1,
        }, feedback


def test_its_settings_state_baselines_and_metrics_reach_the_run(llama_folder, tmp_path):
    changes = [f"Allocation.strategy = '{__name__}:Rotating'", "Allocation.options = {'stride': 3}"]
    changes += ["Allocation.min_group = 4", "Run.eval_every = 0"]
    train(quick_config(llama_folder, *changes, "Run.steps = 1"), tmp_path)
    rows = train(load_config(str(tmp_path / "config.gin"), ["Run.steps = 3"]), tmp_path).metrics
    assert [row["group_sizes"] for row in rows] == [[11, 4, 7, 7], [4, 7, 7, 11], [7, 7, 11, 4]]
    assert (rows[2]["asked"], rows[2]["accuracy"]) == ([5, 0, 9, 2], None)
    assert rows[2]["loss"] == pytest.approx(2 - rows[2]["reward"], abs=1e-4)
    assert not (tmp_path / "eval.jsonl").exists()


def test_single_rollouts_without_a_baseline_get_a_warning(llama_folder, caplog):
    changes = "Allocation.strategy = 'adaroll_jax:Allocator'", "Allocation.group_size = 1"
    with scripted_engine():
        trainer, state = start(llama_folder, *changes)
    assert take_step(trainer, state)[1]["grad_norm"] == 0
    assert "Every group is one rollout" in caplog.text


def giving(feedback):
    return {"update": lambda self, state, *_: (state, feedback)}


@pytest.mark.parametrize(
    ("methods", "cause"),
    [
        ({"init": lambda *_: {"seen": []}}, "a dict of NumPy arrays"),
        ({"init": lambda *_: {"seen": np.zeros(0)}}, "none empty"),
        ({"plan": lambda *_: None}, "that init gave, {}, not NoneType"),
        ({"plan": lambda self, state, *_: state}, "at least one rollout"),
        ({"choose": lambda *_: [2]}, "of the 2 groups that are open"),
        ({"choose": lambda *_: [0.0]}, "of the 2 groups that are open"),
        ({"choose": lambda *_: [0] * 9}, "at most 8"),
        ({"choose": lambda *_: [0] * 5}, "most_rollouts is 4"),
        ({"choose": lambda self, s, q, tally, n: tally.open([0, 1, 2])}, "most_groups is 4"),
        ({"update": lambda self, state, *_: state}, r"\(state, Feedback\)"),
        ({"update": lambda *_: ({"new": np.ones(2)}, Feedback())}, r"float64\[2\]"),
        (giving(Feedback([0.5, 0.5])), "4 finite baselines"),
        (giving(Feedback(weights=[1, 1, np.inf, 1])), "4 finite weights"),
        (giving(Feedback(metrics={"x": np.nan})), "metrics that JSON can hold"),
    ],
)
def test_a_mistake_is_named(methods, cause):
    allocator, questions = (
        type("Mine", (Allocator,), methods)(batch_size=2, group_size=2),
        TrainingSet(9),
    )

    def run():
        step = AllocatorStep(allocator, initial_state(allocator, questions), questions, 1)
        step.finish(Outcomes(step.choose(step.tally, 8), *np.ones((3, 4))))

    with pytest.raises(InputError, match=cause):
        run()
