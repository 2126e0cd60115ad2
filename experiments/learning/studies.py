"""Each comparison's task, arms, seeds and learning rates."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from adaroll_jax import Comparison, Config, compare, load_config
from adaroll_solver.bamdp.utilities import PAPER_NAMES

Bindings = dict[str, Any]
ROWS, ABLATIONS = "experiments.learning.rows", "experiments.learning.ablations"
RIVALS = ("uniform-4", "until-solved")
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
    "baseline-only": {
        "Allocation.strategy": f"{ABLATIONS}:BaselineOnly",
        "Allocation.group_size": 4,
    },
    "allocation-only": {"Allocation.strategy": f"{ABLATIONS}:AllocationOnly"},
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
    "equal": {"Allocation.strategy": "uniform"},
    "exact": {},  # the policy of the preset `llama3.1-8b-math-paper`
    # DAPO's loss and its penalty on length. Its dynamic sampling would replace the allocator.
    "paper-dapo": {"Objective.name": "dapo", "Objective.overlong_tokens": 256},
    "lag": {"Run.lag": 1},
    "faster": {},  # only its rate differs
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
        contrast = functools.partial(
            compare,
            {arm: self.config(arm) for arm in self.arms},
            folder,
            seeds=self.seeds,
            learning_rates=None if isinstance(self.rates, dict) else self.rates,
            tuning_seeds=self.tuning_seeds,
        )
        rivals = [x for x in self.arms[1:] if x in RIVALS and "auto" in self.arms]
        return [contrast(baseline=x) for x in (self.arms[0], *rivals)]


# Groups of 4 did better than groups of 8 on the tuning seeds of tiny, rambling and explained.
PAIR = ["uniform-4", "auto"]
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
# On 5 tuning seeds at the RATES, groups of 8 ended at a pass@1 of 0.506, 0.507 and 0.470, and
# groups of 4 at 0.513, 0.531 and 0.510. "auto" is run at GRPO's best rate, and at twice that.
RAMBLING_RATES = dict.fromkeys(PAIR, 7e-4) | {"auto+faster": 1.4e-3}
RAMBLING_RATES |= dict.fromkeys(["baseline-only", "allocation-only"], 7e-4)
SHORT = TINY | {"Run.steps": 100}
DECIDED = {"Data.reward": {"right": f"{ROWS}:unless_decided"}}
FLIPPED = SHORT | {
    "Data.source": f"python:{ROWS}:noisy_labels",
    "Data.eval_source": f"python:{ROWS}:clean_labels",
    "Data.reward": f"{ROWS}:is_answer",
    "WarmStart.steps": 200,  # which imitate the noise, and so leave pass@1 near 0.7
    "WarmStart.until_accuracy": 1.0,
}
FORMATTED = RAMBLING | {
    "Data.reward": {"right": f"{ROWS}:starts_with_number", "format": f"{ROWS}:ends_in_a_vowel"},
    "Data.success": "right",
}
FIVE_ROWS = TINY | {
    "Data.source": f"python:{ROWS}:five_rows",
    "Data.eval_source": f"python:{ROWS}:like_five_rows",
    "Run.steps": 40,
    "Run.eval_samples": 64,
}
HALF_DEAD = RAMBLING | DECIDED | {"Data.source": f"python:{ROWS}:half_dead"}
IMPOSSIBLE = SHORT | DECIDED | {"Data.source": f"python:{ROWS}:half_impossible"}
STUDIES = {
    "tiny": Study(
        "tiny", TINY, ["uniform-4", "until-solved", "auto"], range(10, 15), (*RATES[1:], 2.8e-3)
    ),
    "rambling": Study("tiny", RAMBLING, list(RAMBLING_RATES), range(10, 20), RAMBLING_RATES),
    "half-dead": Study("tiny", HALF_DEAD, PAIR, range(10, 20), RAMBLING_RATES),
    # Tuning cannot choose: every arm ends above 0.99 at each rate from 3.5e-4 to 2.8e-3.
    "flipped": Study("tiny", FLIPPED, PAIR, range(10, 15), dict.fromkeys(PAIR, 1.4e-3)),
    "formatted": Study("tiny", FORMATTED, PAIR, range(10, 15), RAMBLING_RATES),
    "impossible": Study("tiny", IMPOSSIBLE, PAIR, range(10, 15), (*RATES, 2.8e-3)),
    "five-rows": Study("tiny", FIVE_ROWS, PAIR, range(10, 25), (*RATES, 2.8e-3, 5.6e-3)),
    "lag": Study(
        "tiny",
        TINY,
        ["until-solved", "until-solved+lag", "uniform-8", "uniform-8+lag"],
        seeds=5,
        rates={"until-solved": 1.4e-3, "until-solved+lag": 1.4e-3}
        | {"uniform-8": 1e-3, "uniform-8+lag": 1e-3},
    ),
    "hints": Study(
        "examples/hints.gin",
        {},
        ["uniform-8", "until-solved", "curriculum"],
        seeds=5,
        rates=dict.fromkeys(ARMS, 5e-4),
    ),
    "countdown": Study("examples/countdown.gin", {}, ["uniform-8", "auto"], 3, (5e-4, 1e-3, 2e-3)),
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
        ["until-solved", "auto"],
        seeds=3,
        rates={"until-solved": 2e-4, "auto": 2e-4},  # until-solved's best on a tuning seed
    ),
    "explained": Study(
        "smollm2-arithmetic",
        {
            "Model.lora_rank": 8,
            "Data.source": f"python:{ROWS}:mental_arithmetic",
            "Data.prompt": "Calculate {question}, and explain how you did it.",
            "Data.reward": f"{ROWS}:explains",
            "Sampling.temperature": 0.8,
            "Sampling.max_new_tokens": 40,
            "Sampling.halvings": 0,
            "Optimizer.micro_batch": 8,
            "Run.steps": 16,
            "Run.eval_every": 8,
        },
        ["uniform-4", "auto"],
        seeds=3,
        # On a tuning seed at 1e-4, 2e-4, 4e-4 and 8e-4, groups of 4 ended at a pass@1 of 0.439,
        # 0.535, 0.529 and 0.426. Groups of 8 ended at 0.508, at 4e-4. "auto" gets GRPO's rate.
        rates=dict.fromkeys(PAIR, 2e-4),
    ),
}
