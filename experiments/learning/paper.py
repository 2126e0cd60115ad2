"""The paper's method against plain GRPO, its rivals and variants of GRPO. See docs/method.md.

paper_results.csv has the figures on `tiny`. A difference is from its study's first arm, on the
seeds that both have, with the half-width of its 95% interval.
"""

from experiments.learning.studies import TINY, UTILITIES, VARIANTS, Study

RIVALS = ["reinforce_ada", "knapsack", "dynamic_sampling"]
MAIN = ["uniform-8", "uniform-16", *UTILITIES, *RIVALS]
REMEDIES = ["mixed+by_rollout", "mixed+following", "solved+maxrl", "sum_advantage+centered"]
SAVED = {"Run.checkpoint_every": 25}  # a pod can be preempted
STUDIES = {
    "paper": Study(
        "tiny",
        TINY,
        [*MAIN, *REMEDIES, "uniform-4", "mixed+wide"],
        seeds=range(20, 30),
        rates=(2.5e-4, 5e-4, 1e-3, 2e-3),
        tuning_seeds=2,
    ),
    # At the preset's rate, which is the one that `solved` is tuned to.
    "coverage": Study(
        "tiny", TINY, ["uniform-8", "solved", "uniform-8+maxrl", "solved+maxrl"], range(30, 36)
    ),
    "history": Study(  # which needs a second epoch
        "tiny",
        TINY | {"Run.steps": 400, "Optimizer.learning_rate": 1e-3},
        ["uniform-8", "mixed", "mixed+following", "knapsack"],
        range(20, 25),
    ),
    **{  # at the rate that plain GRPO is tuned to
        variant: Study(
            "tiny",
            TINY | {"Run.steps": 100, "Optimizer.learning_rate": 1e-3},
            [f"uniform-8+{variant}", f"mixed+{variant}"],
            range(25, 28),
        )
        for variant in VARIANTS
    },
    "smollm2": Study("smollm2-arithmetic", {}, ["uniform-8", "mixed"], seeds=1),
    "llama-paper": Study(
        "llama3.1-8b-math-paper", {}, ["equal", "exact", "equal+paper-dapo", "exact+paper-dapo"], 3
    ),
    "llama-math": Study("llama3.2-3b-math-adaroll", SAVED, MAIN, seeds=3),
    "llama-gsm8k": Study("llama3.2-3b-gsm8k-adaroll", SAVED, MAIN, seeds=3),
}
