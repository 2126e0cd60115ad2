"""Trainers in processes of their own, taking turns so that a busy machine slows all alike."""

import contextlib
import dataclasses
import json
import mmap
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from experiments.speed.job import ANSWER, Job

ROOT = Path(__file__).parents[2]
Figures = dict[str, Any]  # of one step


class WorkerFailedError(Exception):
    pass


def race(jobs: Sequence[Job], turns: int, memory_cap: float | None) -> list[list[Figures]]:
    """The figures of each job's first steps. Only one computes at a time."""
    steps: list[list[Figures]] = [[] for _ in jobs]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        workers = []
        for number, job in enumerate(jobs):
            file, log = Path(folder, f"{number}.json"), Path(folder, f"{number}.log")
            given = dataclasses.asdict(job)
            root = Path(given.pop("checkout") or ROOT).absolute()
            if not job.teacher:
                del given["teacher"]  # which another commit's Job may lack
            file.write_text(json.dumps(given))
            process = subprocess.Popen(
                [sys.executable, "-m", f"experiments.speed.{job.worker}_worker", file],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stack.enter_context(log.open("w")),
                text=True,
                cwd=root,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (root, root / "solver")))},
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            if memory_cap:
                threading.Thread(target=_cap, args=(process, memory_cap, log), daemon=True).start()
            workers.append((process, log))
            _answer(process, log)  # it is ready, and so will not disturb another's turn

        for _ in range(turns):
            for (process, log), taken in zip(workers, steps, strict=True):
                print(file=process.stdin, flush=True)
                taken.append(_answer(process, log))
    return steps


def _cap(process: subprocess.Popen[str], most: float, log: Path) -> None:
    """By resident memory: JAX reserves far more addresses than it uses."""
    with contextlib.suppress(OSError):  # it has ended, or this is not Linux
        while pages := int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]):
            if pages * mmap.PAGESIZE > most:
                log.write_text(f"it passed --memory-cap, {most / 1e9:g} GB")
                process.kill()
            time.sleep(0.1)


def _answer(process: subprocess.Popen[str], log: Path) -> Figures:
    for line in process.stdout or ():
        if line.startswith(ANSWER):
            return json.loads(line.removeprefix(ANSWER))
    raise WorkerFailedError(
        f"a worker ended with status {process.wait()}:\n{log.read_text()[-2000:]}"
    )
