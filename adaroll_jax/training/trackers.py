"""Copies of the logs for TensorBoard and Weights & Biases. The run's own files are the record."""

import contextlib
import importlib.util
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import in_bucket, local_folder, resolved, upload, write_text
from adaroll_jax.config.config import Config
from adaroll_jax.config.settings import Run
from adaroll_jax.runs.logs import UPLOAD_SECONDS, Row
from adaroll_jax.training.callbacks import Callback, Step


class Tracker(Callback):
    """A service that shows a run's logs."""

    def __call__(self, step: Step) -> None:
        self.numbers("train", step.metrics)
        if snapshot := step.snapshot:
            self.histogram("train/beliefs", step.number, snapshot["beliefs"]["counts"])
            self.table("train/samples", step.number, snapshot["samples"])
            self.table("train/never_solved", step.number, snapshot["never_solved"])

    def on_evaluation(self, step: Step) -> None:
        self.numbers("eval", step.evaluation or {})

    def numbers(self, prefix: str, row: Row) -> None:
        """Logs every number of a log's row, under "PREFIX/NAME"."""

    def histogram(self, name: str, step: int, counts: list[int]) -> None:
        """Logs the counts of equal bins from 0 to 1."""

    def table(self, name: str, step: int, rows: list[Row]) -> None:
        """Logs rows that share their keys, and keeps their text as text."""

    def mark_preempting(self) -> None:
        """Says that the run is about to stop, and will be resumed."""


def check_trackers(run: Run) -> None:
    for setting, module, extra in (
        ("tensorboard", "tensorboardX", "tensorboard"),
        ("wandb_project", "wandb", "wandb"),
    ):
        if getattr(run, setting) and not importlib.util.find_spec(module):
            raise InputError(f'Run.{setting} needs {module}: run pip install ".[{extra}]"')


def trackers(stack: contextlib.ExitStack, config: Config, folder: Path, step: int) -> list[Tracker]:
    """Opens those that the config asks for, for a run that goes on after `step`."""
    opened: list[Tracker] = []
    if config.run.tensorboard:
        opened.append(_TensorBoard(stack, folder, step))
    if config.run.wandb_project:
        opened.append(_WeightsAndBiases(stack, folder, config))
    return opened


class _TensorBoard(Tracker):
    def __init__(self, stack: contextlib.ExitStack, folder: Path, step: int) -> None:
        import tensorboardX

        self._target = folder / "tensorboard"
        self._local = stack.enter_context(local_folder(self._target))
        self._writer = tensorboardX.SummaryWriter(
            str(self._local),
            purge_step=step + (step > 0),  # hides what was logged after the resumed checkpoint
            filename_suffix=f".{time.time_ns()}",  # or a start in the same second replaces the file
        )
        stack.callback(self._writer.close)
        self._uploaded = time.monotonic()

    def numbers(self, prefix: str, row: Row) -> None:
        for name, value in _numbers(prefix, row):
            self._writer.add_scalar(name.replace("@", "_at_"), value, row["step"])  # tags lack @
        if in_bucket(self._target) and time.monotonic() - self._uploaded > UPLOAD_SECONDS:
            self._writer.flush()
            upload(self._local, self._target)
            self._uploaded = time.monotonic()

    def histogram(self, name: str, step: int, counts: list[int]) -> None:
        edges = np.linspace(0, 1, len(counts) + 1)
        middles = (edges[:-1] + edges[1:]) / 2
        self._writer.add_histogram_raw(
            name,
            min=0,
            max=1,
            num=sum(counts),
            sum=middles @ counts,
            sum_squares=middles**2 @ counts,
            bucket_limits=edges[1:].tolist(),
            bucket_counts=counts,
            global_step=step,
        )

    def table(self, name: str, step: int, rows: list[Row]) -> None:
        text = "\n\n".join("\n".join(f"{k}: {_cell(x)}" for k, x in row.items()) for row in rows)
        # TensorBoard reads Markdown, in which indented lines are shown as they are.
        self._writer.add_text(name, "\n".join(f"    {line}" for line in text.splitlines()), step)

    def mark_preempting(self) -> None:
        """TensorBoard keeps no state of a run, but the machine may soon be gone."""
        self._writer.flush()


class _WeightsAndBiases(Tracker):
    def __init__(self, stack: contextlib.ExitStack, folder: Path, config: Config) -> None:
        import wandb

        if not (stored := folder / "wandb-id").exists():
            write_text(stored, uuid.uuid4().hex)
        sections: dict[str, Row] = {}  # a dot in a key means nesting there, so none may hold one
        for name, value in config.bindings().items():
            section, _, setting = name.partition(".")
            sections.setdefault(section, {})[setting] = value
        try:
            self._run = wandb.init(
                project=config.run.wandb_project,
                name="/".join(resolved(folder).parts[-2:]),
                id=stored.read_text().strip(),
                resume="allow",
                dir=None if in_bucket(folder) else folder,
                config=sections,
            )
        except wandb.Error as error:
            raise InputError(f"Run.wandb_project cannot be used: {first_line(error)}") from None
        self._wandb = wandb
        stack.push(self._finish)
        # Its own step may never go back, which a resumed run's does.
        self._run.define_metric("*", step_metric="step")

    def numbers(self, prefix: str, row: Row) -> None:
        self._run.log({"step": row["step"], **dict(_numbers(prefix, row))})

    def histogram(self, name: str, step: int, counts: list[int]) -> None:
        edges = np.linspace(0, 1, len(counts) + 1).tolist()
        self._run.log({"step": step, name: self._wandb.Histogram(np_histogram=(counts, edges))})

    def table(self, name: str, step: int, rows: list[Row]) -> None:
        cells = [[_cell(x) for x in row.values()] for row in rows]
        table = self._wandb.Table(columns=list(rows[0]) if rows else [], data=cells)
        self._run.log({"step": step, name: table})

    def mark_preempting(self) -> None:
        """Without it, a run that ends with a status other than 0 shows as failed."""
        self._run.mark_preempting()

    def _finish(self, _: object, failure: BaseException | None, __: object) -> None:
        """The run's own context manager would print a traceback, even for a preemption."""
        self._run.finish(exit_code=int(failure is not None))


def _numbers(prefix: str, row: Row) -> Iterator[tuple[str, float]]:
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _numbers(f"{prefix}/{name}", value)
        elif isinstance(value, int | float) and name != "step":
            yield f"{prefix}/{name}", value


def _cell(value: object) -> object:
    """A number, or text that UTF-8 can hold: a row may have half a surrogate pair."""
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, list):  # a transcript
        value = "\n".join(f"[{x['role']}] {x['content']}" for x in value)
    return str(value).encode(errors="backslashreplace").decode()
