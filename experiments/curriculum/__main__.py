"""Runs the tasks that are named, and prints every table. The same command resumes.

python -m experiments.curriculum tiny long endless arithmetic recurring --workdir runs/study
python -m experiments.curriculum   # only the tables and the figure, from results/
"""

import os

os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1")

import argparse
from pathlib import Path

from experiments.curriculum import plan, summary
from experiments.curriculum.questions import write_questions
from experiments.curriculum.results import write_results
from experiments.curriculum.running import run_seed, step_seconds
from experiments.study.running import run_jobs


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m experiments.curriculum", description="Compares the curriculum with GRPO."
    )
    parser.add_argument("tasks", nargs="*", help=f"any of {', '.join(plan.TASKS)}")
    parser.add_argument("--workdir", type=Path, default=Path("runs/study"))
    arguments = parser.parse_args()
    if unknown := set(arguments.tasks) - plan.TASKS.keys():
        parser.error(f"there is no task {min(unknown)!r}")

    workdir = arguments.workdir.resolve()
    for task in arguments.tasks:
        write_questions(workdir / "data")
        run_jobs(plan.tuning_jobs(task if plan.TASKS[task].rates else "tiny"), workdir, run_seed)
        jobs = list(plan.testing_jobs(task, workdir))
        run_jobs(jobs, workdir, run_seed)
        timed = {job.arm: job for job in reversed(jobs) if plan.TASKS[task].timed_steps}
        write_results(
            task, workdir, {arm: step_seconds(job, workdir) for arm, job in timed.items()}
        )

    for task in plan.TASKS:
        heading, *rows = summary.table(task)
        print(f"\n{task}\n")
        for row in (heading, ["---"] * len(heading), *rows):
            print(f"| {' | '.join(row)} |")
    summary.draw(Path(__file__).parents[2] / "docs/study.png")


if __name__ == "__main__":
    main()
