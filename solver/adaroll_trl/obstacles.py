"""The options of a `GRPOTrainer` that need TRL's own groups."""

from datasets import Dataset
from trl import GRPOTrainer

SEED = (
    "every rollout of a question would be the same, since each is a request of its own to vLLM. "
    "Remove 'seed' from generation_kwargs"
)


def seeds_each_request(trainer: GRPOTrainer) -> bool:
    return trainer.use_vllm and (trainer.args.generation_kwargs or {}).get("seed") is not None


def obstacle(trainer: GRPOTrainer, *, is_auto: bool) -> str:
    """Why questions cannot be sampled until solved, or "" if they can.

    Several rewards and a `rollout_func` may work, but only their author can tell. So they stop
    "auto", and not "until_solved".
    """
    args = trainer.args
    causes = {
        "rows are taken by their index, which needs a Dataset and not an IterableDataset": (
            not isinstance(trainer.train_dataset, Dataset)
        ),
        "shuffle_dataset=False asks for TRL's own order of rows": not args.shuffle_dataset,
        # Any prompt or tool could then bring an image, so no one column or row can tell.
        "processing_class takes images (for text alone, pass its tokenizer)": trainer._is_vlm,
        "scale_rewards='batch' needs TRL's own advantages": args.scale_rewards == "batch",
        "multi_objective_aggregation='normalize_then_sum' needs TRL's own advantages": (
            args.multi_objective_aggregation == "normalize_then_sum"
        ),
        SEED: seeds_each_request(trainer),
        "there are several rewards": is_auto and trainer.reward_weights.count_nonzero() > 1,
        "rollout_func may expect equal groups": is_auto and trainer.rollout_func is not None,
    }
    return next((cause for cause, holds in causes.items() if holds), "")
