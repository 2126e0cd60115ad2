"""Each comparison's task, arms, seeds and learning rates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from adaroll_jax import Config, load_config

Bindings = dict[str, Any]
ROWS = "experiments.learning.rows"


def _until_solved(limit: int) -> Bindings:
    return {"Allocation.strategy": "until_solved", "Allocation.options": {"give_up_after": limit}}


ARMS: dict[str, Bindings] = {
    "uniform-8": {"Allocation.strategy": "uniform"},
    "uniform-4": {"Allocation.strategy": "uniform", "Allocation.group_size": 4},
    "auto": {"Allocation.strategy": "auto"},
    "until-solved": {"Allocation.strategy": "until_solved"},
    "limit-4": _until_solved(4),
    "singles": _until_solved(1),
    "curriculum": {"Allocation.strategy": "curriculum"},
}


class Study(NamedTuple):
    """With one rate for each arm, nothing is tuned."""

    source: str  # a preset or a gin file
    settings: Bindings
    arms: Sequence[str]  # the baseline first
    seeds: int | range
    rates: Sequence[float] | dict[str, float]
    tuning_seeds: int = 1

    def config(self, arm: str) -> Config:
        """Every arm generates the same number of rollouts in a step."""
        task = load_config(self.source).replace(self.settings | {"Run.checkpoint_every": 0})
        own = task.replace(ARMS[arm])
        changes: Bindings = {
            "Allocation.batch_size": task.allocation.budget // own.allocation.group_size
        }
        if isinstance(self.rates, dict):
            changes["Optimizer.learning_rate"] = self.rates[arm]
        return own.replace(changes)


PAIR = ["uniform-8", "auto"]
SMOLLM2 = {
    "Model.lora_rank": 8,
    "Data.chat": False,
    "Data.reward": f"{ROWS}:is_answer",
    "Data.eval_size": 96,
    "Sampling.temperature": 1.0,
    "Optimizer.micro_batch": 24,
}
TINY = {"Run.steps": 200, "Run.eval_every": 20, "Sampling.slots": 256}
RATES = (3.5e-4, 7e-4, 1.4e-3)
RAMBLING = TINY | {
    "Data.source": f"python:{ROWS}:rambling",
    "Data.reward": {"right": f"{ROWS}:starts_with_number"},
    "WarmStart.steps": 600,
    "WarmStart.until_accuracy": 1.0,
    "Sampling.max_new_tokens": 14,
    "Run.steps": 100,
}
STUDIES = {
    "tiny": Study(
        "tiny",
        TINY,
        ["uniform-8", "uniform-4", "auto", "limit-4", "singles"],
        seeds=range(10, 20),  # the first ten helped to choose the worth of a success
        rates=(7e-4, 1e-3, 1.4e-3, 2e-3),
        tuning_seeds=3,
    ),
    "long": Study("tiny", TINY | {"Run.steps": 800, "Run.eval_every": 50}, PAIR, 3, RATES),
    "endless": Study("tiny", TINY | {"Data.source": f"python:{ROWS}:endless"}, PAIR, 3, RATES),
    "hints": Study("examples/hints.gin", {}, [*PAIR, "curriculum"], 5, dict.fromkeys(ARMS, 5e-4)),
    "rambling": Study("tiny", RAMBLING, [*PAIR, "until-solved"], 3, RATES),
    "countdown": Study("examples/countdown.gin", {}, PAIR, 3, (5e-4, 1e-3, 2e-3)),
    "digits": Study(
        "smollm2-arithmetic",
        SMOLLM2
        | {
            "Data.source": f"python:{ROWS}:two_digits",
            "Data.prompt": "To solve this problem, we calculate:\n\n{question}=",
            "Sampling.max_new_tokens": 2,
            "Run.steps": 40,
            "Run.eval_every": 8,
        },
        ["uniform-8", "uniform-4", "auto"],
        seeds=3,
        rates={"uniform-8": 4e-4, "uniform-4": 2e-4, "auto": 2e-4},  # chosen on a tuning seed
    ),
    "digits-rambling": Study(
        "smollm2-arithmetic",
        SMOLLM2
        | {
            "Data.source": f"python:{ROWS}:two_digits",
            "Data.prompt": "To solve this problem, we calculate:\n\n{question}=",
            "Data.reward": f"{ROWS}:starts_with_answer",
            "Data.eval_size": 16,
            "Allocation.batch_size": 4,
            "Sampling.max_new_tokens": 24,
            "Optimizer.micro_batch": 8,
            "Run.steps": 8,
            "Run.eval_every": 8,
        },
        PAIR,
        seeds=1,
        rates=dict.fromkeys(PAIR, 2e-4),
    ),
    "letters": Study(
        "smollm2-arithmetic",
        SMOLLM2
        | {
            "Data.source": f"python:{ROWS}:next_letters",
            "Data.prompt": "Next letters:\na k: b l\nr d: s e\n{question}:",
            "Sampling.max_new_tokens": 2,
            "Run.steps": 20,
            "Run.eval_every": 4,
        },
        ["uniform-8", "uniform-4", "auto"],
        seeds=range(3, 6),  # the first three showed that the default turned too late
        rates=(4e-4, 8e-4, 1.6e-3),
    ),
}
