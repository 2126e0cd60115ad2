"""Our trainer, a step at a time."""

import itertools
import json
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

from adaroll_jax import Config, grade
from adaroll_jax.base.progress import Progress
from adaroll_jax.base.randomness import Stream
from adaroll_jax.config.components import Objects
from adaroll_jax.training.trainer import Trainer
from adaroll_solver.allocation.protocol import batch_at
from experiments.speed.hardware import CompileClock, step_operations
from experiments.speed.job import LEARNING_RATE, PHASES, Job, MixedRewards, Turns


def make_trainer(job: Job, folder: Path) -> Trainer:
    """Its steps take `job.rows` in order, as the peers' do."""
    data = folder / "rows.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in job.rows))
    held_out = folder / "held_out.jsonl"
    held_out.write_text(json.dumps({"question": "1 + 1?", "answer": "2"}))
    settings = {
        "Model.source": job.model,
        "Model.dtype": job.dtype,
        "Model.remat": False,
        "Data.source": str(data),
        "Data.eval_source": str(held_out),
        "Data.reward_workers": 0,
        "Allocation.batch_size": job.questions,
        "Allocation.group_size": job.group_size,
        "Sampling.max_new_tokens": job.new_tokens,
        "Optimizer.learning_rate": LEARNING_RATE,
        "Optimizer.micro_batch": job.micro_batch,
    }
    mixed = MixedRewards(job)

    def reward(response: str, answer: str) -> float:
        grade(response, answer)  # paid for, though the reward is arranged
        return mixed(answer)

    trainer = Trainer(Config.from_bindings(settings | job.options), Objects(rewards=reward))
    order = batch_at(0, Stream.TRAINING, 1, len(job.rows), len(job.rows))
    trainer.training = trainer.training.select(np.argsort(order))
    return trainer


def main() -> None:
    job, turns, compiling = Job.given(), Turns(), CompileClock()
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(job, Path(folder))
    state = jax.block_until_ready(trainer.initial_state(Progress()))
    with trainer.rewards:
        for _ in range(job.steps):
            turns.begin()
            began = time.time()
            state, metrics, _ = trainer.step(state)
            batch = batch_at(0, Stream.TRAINING, state.step, job.questions, len(job.rows))
            prompt_tokens = sum(map(len, trainer.training.select(batch).prompts))
            phases = {name: metrics[f"{name}_seconds"] for name in PHASES}
            marks = [
                began,
                began + phases["prefill"],
                began + metrics["sampling_seconds"],
                time.time(),
            ]
            for name, span in zip(
                ("prefill", "decode", "update"), itertools.pairwise(marks), strict=True
            ):
                phases[name] -= compiling.between(*span)
            turns.end(
                **phases,
                compile=compiling.between(began, marks[-1]),
                **{name: metrics[name] for name in ("tokens", "occupancy", "mixed_groups")},
                questions=len(metrics["group_sizes"]),
                operations=step_operations(
                    trainer.model.network.shape, prompt_tokens, metrics["tokens"]
                ),
                version=jax.__version__,
            )


if __name__ == "__main__":
    main()
