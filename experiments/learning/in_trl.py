"""`AdaRollTrainer` against `GRPOTrainer`, from the warm starts of a study on `tiny`.

    python -m experiments.learning.in_trl tiny runs/in-trl

A reply is right if it starts with the answer, so pass rates are exact: they are that start's
probability. Each run's figures are stored, and the same command resumes.
"""

import argparse
import functools
import json
import os
import time
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", HF_HUB_DISABLE_TELEMETRY="1")

import datasets
import numpy as np
import torch
import transformers
import trl

from adaroll_jax import Reuse, train
from adaroll_jax.study.statistics import estimate
from adaroll_jax.study.tuning import FIRST_TUNING_SEED
from adaroll_jax.study.wording import describe
from adaroll_jax.training.trainer import Trainer
from adaroll_trl import AdaRollTrainer
from experiments.learning.studies import STUDIES
from experiments.tables import print_table

BUDGET, STEPS, EVAL_EVERY, SEEDS = 128, 60, 5, range(10, 15)
RATES = (1.75e-4, 3.5e-4, 7e-4, 1.4e-3, 2.8e-3)
ARMS = {  # the class, and G
    "groups of 8": (trl.GRPOTrainer, 8),
    "groups of 4": (trl.GRPOTrainer, 4),
    "auto": (AdaRollTrainer, 8),
}
REUSE = Reuse()


@functools.cache
def warm_start(study: str, seed: int, folder: Path) -> tuple[Path, list[Any], list[Any]]:
    """The model's folder, the training rows and the held-out rows."""
    config = STUDIES[study].config("auto")
    config = config.replace({"Run.seed": seed, "Run.steps": 0, "Run.eval_every": 0})
    if not (model := folder / f"model-{seed}").exists():
        train(config, folder / f"warm-start-{seed}", reuse=REUSE).model.export(model)
    trainer = Trainer(config, reuse=REUSE)
    training, held_out = (
        [{"prompt": f"{x.text}=", "number": x.answer.split()[0]} for x in task.questions]
        for task in (trainer.training, *trainer.held_out.sets.values())
    )
    return model, training, held_out


def right(completions: list[str], number: list[str], **_: Any) -> list[float]:
    return [float(x.split(" ")[0] == gold) for x, gold in zip(completions, number, strict=True)]


class Evaluating(transformers.TrainerCallback):
    """Keeps (pass@1, pass@8, the seconds of training so far)."""

    def __init__(self, rows: list[Any]) -> None:
        self._rows, self._seconds, self.curve = rows, 0.0, list[list[float]]()

    def on_train_begin(self, *_: Any, model: Any, processing_class: Any, **__: Any) -> None:
        self._evaluate(model, processing_class)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started = time.perf_counter()

    def on_step_end(self, args: Any, state: Any, *_: Any, model: Any, **more: Any) -> None:
        self._seconds += time.perf_counter() - self._started
        if state.global_step % EVAL_EVERY == 0:
            self._evaluate(model, more["processing_class"])

    @torch.no_grad()
    def _evaluate(self, model: Any, tokenizer: Any) -> None:
        texts = [row["prompt"] + row["number"] for row in self._rows]
        batch = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
        chances, rates = model(**batch).logits.softmax(-1), []
        ends = [tokenizer.eos_token_id, *tokenizer.encode(" ")]
        for row, text, ids, own in zip(self._rows, texts, batch.input_ids, chances, strict=True):
            at = torch.arange(len(row["prompt"]), len(text))  # a token is a character
            rates.append(float(own[at - 1, ids[at]].prod() * own[len(text) - 1, ends].sum()))
        misses = 1 - np.array(rates)
        self.curve.append([1 - misses.mean(), 1 - (misses**8).mean(), self._seconds])


def curve(study: str, arm: str, rate: float, seed: int, folder: Path) -> np.ndarray:
    """[evaluations, 3], as `Evaluating` keeps them."""
    if not (stored := folder / f"{arm}@{rate:g}-{seed}.json").exists():
        (model, rows, held_out), (kind, size) = warm_start(study, seed, folder), ARMS[arm]
        settings = trl.GRPOConfig(
            output_dir=str(folder),
            seed=seed,
            use_cpu=True,
            bf16=False,
            gradient_checkpointing=False,
            report_to="none",
            disable_tqdm=True,
            save_strategy="no",
            logging_strategy="no",
            max_steps=STEPS,
            learning_rate=rate,
            lr_scheduler_type="constant",
            num_generations=size,
            per_device_train_batch_size=BUDGET,
            max_completion_length=STUDIES[study].config("auto").sampling.max_new_tokens,
        )
        evaluating, dataset = Evaluating(held_out), datasets.Dataset.from_list(rows)
        kind(str(model), right, settings, dataset, callbacks=[evaluating]).train()
        stored.write_text(json.dumps(evaluating.curve))
    return np.array(json.loads(stored.read_text()))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.learning.in_trl")
    parser.add_argument("study", choices=["tiny", "rambling"])
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    run = functools.partial(curve, arguments.study, folder=arguments.folder / arguments.study)

    rates = {x: max(RATES, key=lambda r: run(x, r, FIRST_TUNING_SEED)[-1, 0]) for x in ARMS}
    by_seed = [[run(arm, rate, seed) for arm, rate in rates.items()] for seed in SEEDS]
    curves = dict(zip(ARMS, np.swapaxes(by_seed, 0, 1), strict=True))
    baseline = max(list(curves.values())[:2], key=lambda x: x[:, -1, 0].mean())

    def cells(arm: str) -> list[str]:
        def reached(runs: np.ndarray) -> np.ndarray:
            """The steps and the seconds at which the mean curve reaches the baseline's last."""
            passed, _, seconds = runs.mean(axis=0).T
            costs, goal = (np.arange(len(passed)), seconds), baseline[:, -1, 0].mean()
            best = np.maximum.accumulate(passed)
            return np.array([np.interp(goal, best, x, right=np.inf) for x in costs])

        changes = (curves[arm] - baseline)[:, -1, :2].T.tolist()
        ratios = reached(baseline) / reached(curves[arm])
        figures = [f"{x:.2f}" for x in ratios] + [describe(estimate(x), "+.3f") for x in changes]
        return [arm, f"{rates[arm]:g}", *figures]

    heading = ["Arm", "Rate", "Speed-up in rollouts", "In time", "pass@1", "pass@8"]
    print_table(heading, map(cells, ARMS))


if __name__ == "__main__":
    main()
