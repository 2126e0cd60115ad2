"""Run by `accelerate launch`. Each process writes what it sampled, and the shared gradient."""

import json
import sys
from pathlib import Path

import torch

from tests.trl.runs import logged, make

CONFIG = {
    "per_device_train_batch_size": 3,  # so that no wave of N/4 would divide between the processes
    "gradient_accumulation_steps": 3,
    "num_generations": 6,
    "learning_rate": 0,
    "save_strategy": "steps",
    "save_steps": 1,
}

if __name__ == "__main__":
    model, folder = map(Path, sys.argv[1:])
    for strategy in ("curriculum", "adaroll", "auto"):
        report, config, settings = {}, CONFIG, {}
        if strategy == "auto":  # replies this short turn it to until solved in the second step
            config, settings = CONFIG | {"max_completion_length": 2}, {"waves": 4}
        for name, start in (("unbroken", None), ("resumed", f"{folder}/{strategy}/checkpoint-1")):
            trainer = make(
                model, folder / strategy, strategy, config=config, strategy_kwargs=settings
            )
            trainer.train(resume_from_checkpoint=start)
            report[name] = trainer.record.waves[:-1]
        report["gradient"] = trainer.record.gradients[-1].tolist()
        report["advantages"] = list(trainer._logs["advantages"])
        report["entropies"] = logged(trainer, "adaroll/free_entropy")
        rank = trainer.accelerator.process_index
        (folder / f"{strategy}-{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()
