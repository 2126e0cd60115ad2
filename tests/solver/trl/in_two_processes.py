"""Forks two processes, so that they share the imports. Each writes what it sampled and learnt."""

import gc
import json
import os
import sys
from pathlib import Path

import torch
import transformers

from tests.solver.trl.runs import logged, make

CONFIG = {
    "per_device_train_batch_size": 3,  # so that no wave of N/4 would divide between the processes
    "gradient_accumulation_steps": 3,
    "num_generations": 6,
    "learning_rate": 0,
    "save_strategy": "steps",
    "save_steps": 1,
}


def train_each_strategy(rank, model, folder):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    for strategy in ("curriculum", "adaroll", "auto"):
        report, config = {}, CONFIG
        if strategy == "auto":  # so that its second step has groups of other sizes than the first
            config = CONFIG | {"max_completion_length": 2}
        for name, start in (("unbroken", None), ("resumed", f"{folder}/{strategy}/checkpoint-1")):
            trainer = make(model, folder / strategy, strategy, config=config, success="right")
            trainer.train(resume_from_checkpoint=start)
            report[name] = trainer.record.waves[:-1]
        report["gradient"] = trainer.record.gradients[-1].tolist()
        report["advantages"] = list(trainer._logs["advantages"])
        report["entropies"] = logged(trainer, "adaroll/free_entropy")
        (folder / f"{strategy}-{rank}.json").write_text(json.dumps(report))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    paths = tuple(map(Path, sys.argv[1:]))
    transformers.AutoModelForCausalLM.from_pretrained(paths[0])  # a process's first load is slow
    gc.freeze()  # each `train()` runs the garbage collector
    torch.multiprocessing.start_processes(train_each_strategy, paths, 2, start_method="fork")
