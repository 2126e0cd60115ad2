import chex
import jax
import pytest

from adaroll_jax import Mesh, Model, Optimizer, Reuse, train
from adaroll_jax.grpo.learner import Descent
from adaroll_jax.model import known_shapes
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Network
from tests.quick_runs import quick_config, untimed


@pytest.mark.parametrize(
    ("shape", "cache_gib", "on_host"),
    [
        ("QWEN_3_4B", 0, True),
        ("QWEN_3_1_7B", 99, False),
        ("LLAMA_3_2_3B", 9, False),
        ("LLAMA_3_2_3B", 50, True),
    ],
)
def test_they_move_if_the_gradient_needs_the_room_or_a_large_cache_gains(shape, cache_gib, on_host):
    network = Network(getattr(known_shapes, shape), Model(), make_mesh(Mesh()), memory=72 * 2**30)
    assert Descent(network, Optimizer(), None, False, cache_gib * 2**30).moments_on_host == on_host


def test_a_run_learns_resumes_and_branches_as_if_they_stayed(
    llama_folder, tmp_path, scripted, monkeypatch
):
    def run(folder, steps, **objects):
        changes = [f"Run.steps = {steps}", "Run.eval_every = 0", "Optimizer.updates = 2"]
        config = quick_config(llama_folder, *changes)
        return train(config, tmp_path / folder, reuse=Reuse(), **objects)

    def noted(self, learner, gradient, apply=Descent.apply):
        kinds.update(x.sharding.memory_kind for x in jax.tree.leaves(learner.optimizer) if x.ndim)
        return apply(self, learner, gradient)

    expected, kinds = run("on the device", 3), set()
    monkeypatch.setattr("adaroll_jax.grpo.learner._lack_room", lambda *_: True)
    monkeypatch.setattr(Descent, "apply", noted)
    run("on the host", 2)
    branch, resumed = run("branch", 3, start_from=tmp_path / "on the host"), run("on the host", 3)
    assert kinds == {"pinned_host"}
    assert untimed(resumed) == untimed(expected)
    chex.assert_trees_all_equal(
        *(x.model._model.load_params() for x in (expected, resumed, branch))
    )
