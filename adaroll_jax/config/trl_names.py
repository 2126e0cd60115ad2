"""Our names for TRL's settings, for the message that someone who ports a script gets."""

from adaroll_jax.base.errors import InputError

OUR_NAMES = {
    "num_generations": "Allocation.group_size",
    "generation_batch_size": "Allocation.batch_size, which counts questions",
    "gradient_accumulation_steps": "Allocation.batch_size, which counts a whole step's questions",
    "per_device_train_batch_size": "Optimizer.micro_batch, which changes only the memory",
    "max_steps": "Run.steps",
    "num_train_epochs": "Run.epochs",
    "save_steps": "Run.checkpoint_every",
    "save_total_limit": "Run.keep_checkpoints",
    "eval_steps": "Run.eval_every",
    "num_generations_eval": "Run.eval_samples",
    "report_to": "Run.tensorboard or Run.wandb_project",
    "max_prompt_length": "Data.max_prompt_tokens",
    "reward_funcs": "Data.reward, or rewards= in train",
    "max_completion_length": "Sampling.max_new_tokens",
    "max_tool_calling_iterations": "Sampling.max_turns",
    "loss_type": "Objective.name",
    "scale_rewards": "Objective.advantage",
    "importance_sampling_level": "Objective.name = 'gspo'",
    "beta": "Objective.kl",
    "epsilon": "Objective.clip_low",
    "epsilon_high": "Objective.clip_high",
    "mask_truncated_completions": "Objective.mask_cut_off",
    "num_iterations": "Optimizer.updates",
    "lr_scheduler_type": "Optimizer.schedule",
    "adam_beta1": "Optimizer.beta1",
    "adam_beta2": "Optimizer.beta2",
    "adam_epsilon": "Optimizer.epsilon",
    "gradient_checkpointing": "Model.remat",
    "bf16": "Model.dtype",
    "r": "Model.lora_rank",
    "target_modules": "Model.lora_targets",
}


def refuse_trls_name(name: str) -> None:
    """For a name that is not ours, with or without a class before it."""
    if (own := name.rpartition(".")[2]) in OUR_NAMES:
        raise InputError(f"{own!r} is TRL's name. Here it is {OUR_NAMES[own]}.")
