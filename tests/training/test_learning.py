import numpy as np
import pytest

from adaroll_jax import train
from adaroll_jax.config.gin_loader import load_config


@pytest.mark.slow
@pytest.mark.usefixtures("optimised")
def test_tiny_learns(tmp_path, unsaved):
    changes = ["Run.steps = 200", "Run.eval_every = 200"]
    result = train(load_config("tiny", changes), tmp_path)
    before, after = result.evaluations[0], result.evaluations[-1]
    assert after["pass@1"] >= before["pass@1"] + 0.3
    by_level = before["pass@1_by_level"].values()
    assert min(by_level) < 0.1
    assert max(by_level) > 0.45
    assert {sum(row["group_sizes"]) for row in result.metrics} == {256}
    assert {row["allocator"] for row in result.metrics} == {"auto"}
    assert result.metrics[-1]["likeness"] > 0.9
    assert np.mean([row["free_entropy"] for row in result.metrics]) < 0.5  # one reply is right
