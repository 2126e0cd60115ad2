"""TRL's GRPOTrainer or DistillationTrainer, a step at a time."""

import tempfile
from typing import Any

import datasets
import torch
import transformers
import trl

from experiments.speed.job import LEARNING_RATE, Baton, Job, MixedRewards


def main() -> None:
    job, baton = Job.given(), Baton()
    assert job.micro_batch
    mixed = MixedRewards(job)

    def reward(answer: list[str], **_: Any) -> list[float]:
        return [mixed(gold) for gold in answer]

    class TakeTurns(transformers.TrainerCallback):
        def on_step_begin(self, *_: Any, **__: Any) -> None:
            baton.take()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            mean_length = trainer._metrics["train"]["completions/mean_length"][-1]
            tokens = round(mean_length * job.questions * job.group_size)
            baton.hand_back(tokens=tokens, version=trl.__version__)

    rows = [row | {"prompt": [{"role": "user", "content": row["question"]}]} for row in job.rows]
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "output_dir": folder,
            "use_cpu": not torch.cuda.is_available(),
            "bf16": job.dtype == "bfloat16",
            "model_init_kwargs": {"dtype": "float32"},
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "per_device_train_batch_size": job.micro_batch,
            "gradient_accumulation_steps": job.questions * job.group_size // job.micro_batch,
            "max_completion_length": job.new_tokens,
            "learning_rate": LEARNING_RATE,
            "max_steps": job.steps,
            "shuffle_dataset": False,
            "save_strategy": "no",
            "logging_strategy": "no",
            "report_to": "none",
            "disable_tqdm": True,
        }
        dataset, callbacks = datasets.Dataset.from_list(rows), [TakeTurns()]
        trainer: Any
        if job.teacher:
            dtype = {"dtype": job.dtype}
            own = trl.DistillationConfig(**settings, beta=1.0, teacher_model_init_kwargs=dtype)
            trainer = trl.DistillationTrainer(
                job.model, job.teacher, own, dataset, callbacks=callbacks
            )
        else:
            grpo = trl.GRPOConfig(
                **settings, num_generations=job.group_size, loss_type="grpo", beta=0.0
            )
            trainer = trl.GRPOTrainer(job.model, reward, grpo, dataset, callbacks=callbacks)
        trainer.train()


if __name__ == "__main__":
    main()
