"""The options of a `GRPOTrainer` that need TRL's own groups, and the strategies that each stops."""

from datasets import Dataset
from trl import GRPOTrainer


def obstacle(trainer: GRPOTrainer, strategy: str, *, has_rows: bool) -> str:
    """Why the strategy cannot allocate this trainer's rollouts, or "" if it can."""
    args = trainer.args
    chooses_rows, until_solved = strategy != "adaroll", strategy in ("auto", "until_solved")
    is_auto = strategy == "auto"
    causes = {
        "there is no train_dataset": not has_rows,
        "rows are taken by their index, which needs a Dataset and not an IterableDataset": (
            chooses_rows and not isinstance(trainer.train_dataset, Dataset)
        ),
        "shuffle_dataset=False asks for TRL's own order of rows": (
            until_solved and not args.shuffle_dataset
        ),
        # Any prompt or tool could then bring an image, so no one column or row can tell.
        "processing_class takes images (for text alone, pass its tokenizer)": (
            until_solved and trainer._is_vlm
        ),
        # A baseline from earlier steps need not be near the rewards when their spread is small.
        "scale_rewards='batch' needs TRL's own advantages": (
            chooses_rows and args.scale_rewards == "batch"
        ),
        "multi_objective_aggregation='normalize_then_sum' needs TRL's own advantages": (
            chooses_rows and args.multi_objective_aggregation == "normalize_then_sum"
        ),
        "every rollout of a question would be the same, since each is a request of its own to "
        "vLLM. Remove 'seed' from generation_kwargs": (
            trainer.use_vllm and (args.generation_kwargs or {}).get("seed") is not None
        ),
        # These two may work, but only their author can tell, by naming a strategy.
        "there are several rewards": is_auto and trainer.reward_weights.count_nonzero() > 1,
        "rollout_func may expect equal groups": is_auto and trainer.rollout_func is not None,
    }
    return next((cause for cause, holds in causes.items() if holds), "")
