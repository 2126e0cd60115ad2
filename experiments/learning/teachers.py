"""Distillation, and fine-tuning on the teacher's replies, against GRPO on the study `explained`.

    python -m experiments.learning.teachers --workdir runs/learning

It reuses that study's runs of GRPO, and the same command resumes. The other two arms get a quarter
of GRPO's rollouts, and their times include the teacher's work.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

from adaroll_jax import Config, Reuse, compare, load_model, train
from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.study.statistics import estimate
from adaroll_jax.study.wording import describe
from adaroll_jax.training.trainer import Trainer
from experiments.learning.__main__ import store
from experiments.learning.studies import STUDIES

GRPO = STUDIES["explained"].config("uniform-4")
ROLLOUTS = GRPO.allocation.budget // 4  # in a step
RATE = 1e-3  # of both arms, and not tuned


def distilling(teacher: str) -> Config:
    """A group of one has no advantage, so the reward only reports."""
    return GRPO.replace(
        {
            "Teacher.source": teacher,
            "Allocation.batch_size": ROLLOUTS,
            "Allocation.group_size": 1,
            "Allocation.min_group": 1,
            "Optimizer.learning_rate": RATE,
        }
    )


def fine_tuned(teacher: str, seed: int, folder: Path, reuse: Reuse) -> dict[str, float]:
    """The last pass@1, and the seconds of sampling and fine-tuning, with the models' loading."""
    if (stored := folder / f"seed-{seed}.json").exists():
        return json.loads(stored.read_text())
    config = GRPO.replace({"Run.seed": seed})
    trainer = Trainer(config, reuse=reuse)
    asked = random.Random(seed).sample(trainer.training.questions, config.run.steps * ROLLOUTS)
    supervised = {
        "WarmStart.epochs": 1,
        "WarmStart.batch_size": ROLLOUTS,
        "WarmStart.learning_rate": RATE,
        "Run.steps": 0,
        "Run.eval_every": 0,
    }
    started = time.perf_counter()
    with CompileTimer() as compiling:
        replies = load_model(teacher).generate(
            [config.data.prompt.format(question=x.text) for x in asked],
            temperature=config.sampling.temperature,
            max_new_tokens=config.sampling.max_new_tokens,
            seed=seed,
        )
        shown = [
            {"question": x.text, "completion": reply}
            for x, reply in zip(asked, replies, strict=True)
        ]
        run = folder / f"seed-{seed}"
        result = train(config.replace(supervised), run, demonstrations=shown, reuse=reuse)
    seconds = time.perf_counter() - started - compiling.seconds
    (held_out,) = trainer.held_out.sets.values()
    rows = [{"question": x.text, "answer": x.answer} for x in held_out.questions]
    figures = {"pass@1": result.model.evaluate(rows)["pass@1"], "seconds": seconds}
    stored.write_text(json.dumps(figures))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.learning.teachers")
    parser.add_argument("--workdir", type=Path, default=Path("runs/learning"))
    parser.add_argument("--teacher", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    given, reuse = parser.parse_args(), Reuse()
    folder = given.workdir / "explained"

    arms = {"uniform-4": GRPO, "distilled": distilling(given.teacher)}
    comparison = compare(arms, folder, seeds=3, reuse=reuse)
    store("teachers", [comparison])
    print(comparison)

    folder = given.workdir / "fine-tuned"
    runs = [fine_tuned(given.teacher, seed, folder, reuse) for seed in range(3)]
    for name, form in (("pass@1", ".3f"), ("seconds", ".0f")):
        print(f"Fine-tuning's {name}: {describe(estimate([x[name] for x in runs]), form)}")


if __name__ == "__main__":
    main()
