"""The options of a `GRPOTrainer` that need TRL's own groups, and the strategies that each stops."""

from datasets import Dataset
from trl import GRPOTrainer


def obstacle(trainer: GRPOTrainer, strategy: str, *, has_rows: bool, knows_success: bool) -> str:
    """Why the strategy cannot allocate this trainer's rollouts, or "" if it can."""
    args = trainer.args
    chooses_rows, reads_replies = strategy != "adaroll", strategy in ("auto", "until_solved")
    causes = {
        "there is no train_dataset": not has_rows,
        "rows are taken by their index, which needs a Dataset and not an IterableDataset": (
            chooses_rows and not isinstance(trainer.train_dataset, Dataset)
        ),
        "shuffle_dataset=False asks for TRL's own order of rows": (
            reads_replies and not args.shuffle_dataset
        ),
        # Any prompt or tool could then bring an image, so no one column or row can tell.
        "processing_class takes images (for text alone, pass its tokenizer)": (
            reads_replies and trainer._is_vlm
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
        f"any of the reward functions {', '.join(trainer.reward_func_names)} could decide "
        "success. Name one in success=": not knows_success,
        # It may work, but only its author can tell, by naming a strategy.
        "rollout_func may expect equal groups": strategy == "auto"
        and trainer.rollout_func is not None,
    }
    return next((cause for cause, holds in causes.items() if holds), "")
