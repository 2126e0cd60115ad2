"""Each comparison's task, arms, seeds and learning rates."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from adaroll_jax import Comparison, Config, compare, load_config
from adaroll_jax.study.run_log import find_arms
from adaroll_jax.study.statistics import summarise
from adaroll_solver.bamdp.utilities import PAPER_NAMES

Bindings = dict[str, Any]
ROWS = "experiments.learning.rows"


def _until_solved(limit: int) -> Bindings:
    return {"Allocation.strategy": "until_solved", "Allocation.options": {"give_up_after": limit}}


UTILITIES = ["mixed", *PAPER_NAMES.values()]
VARIANTS: dict[str, Bindings] = {  # of GRPO. A clip or a cap acts only in a second update.
    "dapo": {"Objective.name": "dapo", "Objective.weighting": "rollout", "Optimizer.updates": 2},
    "dr_grpo": {"Objective.name": "dr_grpo", "Objective.advantage": "centered"},
    "gspo": {"Objective.name": "gspo", "Optimizer.updates": 2},
    "tic_grpo": {"Objective.name": "tic_grpo", "Optimizer.updates": 2},
    "mc_grpo": {"Objective.advantage": "median"},
    "krpo": {"Objective.advantage": "kalman"},
    "ms_grpo": {"Objective.advantage": "multi_scale"},
}
# An arm is one of these, or several joined by "+".
ARMS: dict[str, Bindings] = {
    "uniform-8": {"Allocation.strategy": "uniform"},
    "uniform-4": {"Allocation.strategy": "uniform", "Allocation.group_size": 4},
    "auto": {"Allocation.strategy": "auto"},
    "until-solved": {"Allocation.strategy": "until_solved"},
    "limit-4": _until_solved(4),
    "singles": _until_solved(1),
    "curriculum": {"Allocation.strategy": "curriculum"},
    "uniform-16": {"Allocation.strategy": "uniform", "Allocation.group_size": 16},
    **{x: {"Allocation.strategy": "adaroll", "Allocation.utility": x} for x in UTILITIES},
    "knapsack": {"Allocation.strategy": "knapsack"},
    "dynamic_sampling": {"Allocation.strategy": "dynamic_sampling"},
    "reinforce_ada": {  # rounds of 8, up to 32, training on 4
        "Allocation.strategy": "reinforce_ada",
        "Allocation.group_size": 4,
        "Allocation.max_group": 32,
        "Allocation.options": {"round_size": 8},
        "Objective.advantage": "centered",
    },
    "half-rate": {},  # a second rate for an arm whose tuned one was unstable
    "lag": {"Run.lag": 1},
    "wide": {"Allocation.group_size": 4},
    "following": {"Allocation.refit_every": 10, "Allocation.history_discount": 0.5},
    "by_rollout": {"Objective.weighting": "rollout"},
    "centered": {"Objective.advantage": "centered"},
    "maxrl": {"Objective.advantage": "maxrl"},
    **VARIANTS,
}


class Study(NamedTuple):
    """With one rate for each arm, or with the config's own, nothing is tuned."""

    source: str  # a preset or a gin file
    settings: Bindings
    arms: Sequence[str]  # the baseline first
    seeds: int | range
    rates: Sequence[float] | dict[str, float] | None = None
    tuning_seeds: int = 1

    def config(self, arm: str) -> Config:
        """Every arm generates the same number of rollouts, unless its groups are larger."""
        task = load_config(self.source).replace({"Run.checkpoint_every": 0} | self.settings)
        own = task.replace({k: x for part in arm.split("+") for k, x in ARMS[part].items()})
        changes: Bindings = {}
        if own.allocation.strategy in ("reinforce_ada", "dynamic_sampling"):  # with larger steps
            changes["Run.rollouts"] = task.run.steps * task.allocation.budget
        elif own.allocation.group_size < task.allocation.group_size:
            changes["Allocation.batch_size"] = task.allocation.budget // own.allocation.group_size
        if isinstance(self.rates, dict):
            changes["Optimizer.learning_rate"] = self.rates[arm]
        return own.replace(changes)

    def run(self, folder: str) -> list[Comparison]:
        """The comparison, and the same runs against each other arm that `auto` should match."""
        whole = compare(
            {arm: self.config(arm) for arm in self.arms},
            folder,
            seeds=self.seeds,
            learning_rates=None if isinstance(self.rates, dict) else self.rates,
            tuning_seeds=self.tuning_seeds,
        )
        runs = {name.partition("@")[0]: x for name, x in find_arms([folder]).items()}
        rivals = [x for x in ("uniform-4", "limit-4", "singles") if {x, "auto"} <= runs.keys()]
        return [whole, *(Comparison(summarise({x: runs[x], "auto": runs["auto"]})) for x in rivals)]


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
    "lag": Study(
        "tiny",
        TINY,
        ["auto", "auto+lag", "uniform-8", "uniform-8+lag"],
        seeds=5,
        rates={"auto": 1.4e-3, "auto+lag": 1.4e-3, "uniform-8": 1e-3, "uniform-8+lag": 1e-3},
    ),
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
        rates={"uniform-8": 4e-4, "uniform-4": 1e-4, "auto": 2e-4},  # chosen on a tuning seed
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
        ["uniform-8", "uniform-4", "uniform-4+half-rate", "auto"],
        seeds=range(3, 6),  # the first three showed that the default turned too late
        rates={
            "uniform-8": 8e-4,
            "uniform-4": 1.6e-3,
            "uniform-4+half-rate": 8e-4,
            "auto": 8e-4,
        },  # chosen on a tuning seed
    ),
}
