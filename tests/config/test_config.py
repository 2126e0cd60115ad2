import dataclasses
from pathlib import Path

import numpy as np
import pytest

import adaroll_jax
from adaroll_jax import Allocation, Beta, Config, Data, Optimizer, Run, Sampling


def test_every_export_resolves():
    assert all(getattr(adaroll_jax, name).__name__ == name for name in adaroll_jax.__all__)


def test_settings_are_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        Config().run.steps = 1


def test_a_notebooks_values_become_plain_ones():
    config = Config(
        run=Run(steps=np.int64(3)),
        data=Data(source=Path("a.jsonl")),
        sampling=Sampling(temperature=1),
        allocation=Allocation(prior=Beta(np.float32(2), 3)),
    )
    lines = {
        "Run.steps = 3",
        "Data.source = 'a.jsonl'",
        "Sampling.temperature = 1.0",
        "Allocation.prior = (2.0, 3.0)",
    }
    assert lines <= set(config.to_gin().splitlines())


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Run(steps=2.5), "Run.steps = 2.5: .* valid integer"),
        (lambda: Run(steps=True), "Run.steps = True: .* valid integer"),
        (lambda: Run(steps=-1), "Run.steps = -1: .* greater than or equal to 0"),
        (lambda: Optimizer(learning_rate=np.inf), "learning_rate = inf: .* finite number"),
        (lambda: Sampling(temperature=0), "Sampling.temperature = 0: .* above 0"),
        (lambda: Sampling(top_p=1.5), "Sampling.top_p"),
        (lambda: Data(prompt="Solve this."), "holds {question}"),
        (lambda: Data(prompt="{question} \boxed{}"), "double each backslash"),
        (lambda: Data(reward="grade"), "module:function"),
        (lambda: Config(run=Data()), "Config.run = Data.* an instance of Run"),
    ],
)
def test_bad_values_are_named(make, cause):
    with pytest.raises(ValueError, match=cause):
        make()
