"""From run folders to a task's file in results/, from which its table and charts are made."""

import json
import re
from pathlib import Path
from typing import Any

from adaroll_jax.study.history import History
from experiments.curriculum.plan import TASKS, testing_jobs, tuning_results

RESULTS = Path(__file__).parent / "results"


def write_results(task: str, workdir: Path, seconds: dict[str, dict[int, float]]) -> None:
    arms: dict[str, Any] = {}
    for job in testing_jobs(task, workdir):
        run = History.read(job.folder(workdir))
        steps = [row["step"] for row in run.evaluations]
        arm = arms.setdefault(job.arm, {"rate": job.rate, "steps": steps, "seeds": {}})
        arm["seeds"][job.seed] = {
            "pass@1": [row["pass@1"] for row in run.evaluations],
            "pass@8": run.evaluations[-1]["pass@8"],
            "tokens": run.spent("tokens")[steps].tolist(),
            "trained_tokens": sum(row["trained_tokens"] for row in run.metrics),
            "groups": sum(len(row["group_sizes"]) for row in run.metrics),
            "unseen": run.metrics[-1].get("unseen"),
        }
        if job.arm in seconds:
            arm["timed_steps"], arm["seconds"] = map(
                list, zip(*seconds[job.arm].items(), strict=True)
            )
    found = {
        "budget": sum(run.metrics[0]["group_sizes"]),
        "tuning": tuning_results(task, workdir) if TASKS[task].rates else {},
        "arms": arms,
    }
    rounded = json.loads(json.dumps(found), parse_float=lambda x: float(f"{float(x):.4g}"))
    RESULTS.mkdir(exist_ok=True)
    text = re.sub(r'\}, "', '},\n"', json.dumps(rounded))  # a line a run
    (RESULTS / f"{task}.json").write_text(text + "\n")


def read_results(task: str) -> dict[str, Any]:
    return json.loads((RESULTS / f"{task}.json").read_text())
