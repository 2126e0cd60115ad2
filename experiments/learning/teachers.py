"""Distillation, and fine-tuning on the teacher's replies, against GRPO on the study `explained`.

    python -m experiments.learning.teachers --workdir runs/teachers

The teacher is SmolLM2-360M, fine-tuned on other sums to give its answer first. As it comes, it
seldom reaches one within the limit.

GRPO's accuracy is that study's stored one, and a few of its steps are timed again. The other two
arms get an eighth of its rollouts, and their times include the teacher's work. It resumes.
"""

import argparse
import json
import os
import random
import time
from pathlib import Path
from typing import Any

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

from adaroll_jax import Config, LanguageModel, Result, Reuse, load_model, train
from adaroll_jax.base.timing import CompileTimer
from adaroll_jax.study.run_log import RunLog
from adaroll_jax.study.statistics import estimate
from adaroll_jax.study.wording import describe
from adaroll_jax.training.trainer import Trainer
from experiments.learning.__main__ import RESULTS
from experiments.learning.rows import OPERATIONS, mental_arithmetic
from experiments.learning.studies import STUDIES
from experiments.tables import print_table

GRPO = STUDIES["explained"].config("uniform-4").replace({"Run.eval_every": 0})
ROLLOUTS = GRPO.allocation.budget // 8  # in a step
# On a tuning seed at 3e-5, 1e-4, 3e-4 and 1e-3, the student ended at a pass@1 of 0.225, 0.512,
# 0.479 and 0.066.
DISTILLING_RATE = 1e-4
FINE_TUNING_RATE = 1e-3  # not tuned
TIMED_STEPS = 4
WORKED = (
    "{0} {1} {2} = {3}. I started from the first number, which is {0}, and then applied the "
    "operation with the second number, which is {2}."
)
Trained = tuple[Result, float]  # with its seconds, apart from compiling


def seconds_of(run: Path) -> float:
    return float(RunLog.read(run).spent("seconds")[-1])


def make_teacher(folder: Path) -> str:
    """It is shown no question of the task's."""
    rng, asked = random.Random(0), {row["question"] for row in mental_arithmetic()}
    sums = [(rng.randrange(20, 100), x, rng.randrange(2, 20)) for x in "+-*" * 40]
    shown = [
        {"question": f"{a} {x} {b}", "completion": WORKED.format(a, x, b, OPERATIONS[x](a, b))}
        for a, x, b in sums
        if f"{a} {x} {b}" not in asked
    ]
    changes = supervised(batch_size=8) | {"Model.source": "HuggingFaceTB/SmolLM2-360M-Instruct"}
    train(GRPO.replace(changes), folder, demonstrations=shown)
    return str(folder)


def supervised(batch_size: int) -> dict[str, Any]:
    return {
        "WarmStart.epochs": 1,
        "WarmStart.batch_size": batch_size,
        "WarmStart.learning_rate": FINE_TUNING_RATE,
        "Run.steps": 0,
    }


def distilled(config: Config, teacher: str, folder: Path, reuse: Reuse) -> Trained:
    """A group of one has no advantage, so the reward only reports."""
    changes = {
        "Teacher.source": teacher,
        "Allocation.batch_size": ROLLOUTS,
        "Allocation.group_size": 1,
        "Allocation.min_group": 1,
        "Optimizer.learning_rate": DISTILLING_RATE,
    }
    return train(config.replace(changes), folder, reuse=reuse), seconds_of(folder)


def fine_tuned(config: Config, teacher: str, folder: Path, reuse: Reuse) -> Trained:
    """Its seconds include the loading of both models."""
    questions, seed = Trainer(config, reuse=reuse).training.questions, config.run.seed
    asked = random.Random(seed).sample(questions, config.run.steps * ROLLOUTS)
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
        result = train(
            config.replace(supervised(ROLLOUTS)), folder, demonstrations=shown, reuse=reuse
        )
    return result, time.perf_counter() - started - compiling.seconds


def evaluated(model: LanguageModel, config: Config, **options: Any) -> dict[str, Any]:
    """On the questions that GRPO held out with this seed."""
    (held_out,) = Trainer(config).held_out.sets.values()
    rows = [{"question": x.text, "answer": x.answer} for x in held_out.questions]
    return model.evaluate(rows, **options)


def figures(arm: str, seed: int, teacher: str, workdir: Path, reuse: Reuse) -> dict[str, float]:
    if not (stored := workdir / f"{arm}-{seed}.json").exists():
        config = GRPO.replace({"Run.seed": seed})
        result, seconds = ARMS[arm](config, teacher, stored.with_suffix(""), reuse)
        stored.write_text(json.dumps(evaluated(result.model, config) | {"seconds": seconds}))
    return json.loads(stored.read_text())


ARMS = {"distilled": distilled, "fine-tuned": fine_tuned}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m experiments.learning.teachers")
    parser.add_argument("--workdir", type=Path, default=Path("runs/teachers"))
    workdir, reuse = parser.parse_args().workdir, Reuse()
    teacher = make_teacher(workdir / "teacher")
    print(
        f"The teacher's pass@1 is {evaluated(load_model(teacher), GRPO, samples=2)['pass@1']:.2f}"
    )

    grpo = json.loads((RESULTS / "explained.json").read_text())[0]["arms"]["uniform-4"]
    train(GRPO.replace({"Run.steps": TIMED_STEPS}), workdir / "grpo", reuse=reuse)
    seconds = seconds_of(workdir / "grpo") * GRPO.run.steps / TIMED_STEPS
    print(f"GRPO ends at a pass@1 of {describe(grpo['pass@1'], '.3f')}, after {seconds:.0f} s")

    def row(arm: str) -> list[str]:
        runs = [figures(arm, seed, teacher, workdir, reuse) for seed in grpo["seeds"]]
        changes = (
            [x[name] - theirs for x, theirs in zip(runs, grpo[f"{name}_by_seed"], strict=True)]
            for name in ("pass@1", "pass@8")
        )
        sooner = describe(estimate([seconds / x["seconds"] for x in runs]), ".2f")
        return [arm, *(describe(estimate(x), "+.3f") for x in changes), sooner]

    print_table(
        ["Arm", "Change in pass@1", "In pass@8", "GRPO's time over its own"], map(row, ARMS)
    )


if __name__ == "__main__":
    main()
