"""A model to evaluate or export: a hub name, a model's folder, or a run's checkpoint."""

import dataclasses
import os
from functools import partial
from typing import Literal

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.paths import any_path, in_bucket, user_path
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.config import Config
from adaroll_jax.model.base_model import BaseModel, open_model
from adaroll_jax.model.mesh import make_mesh
from adaroll_jax.model.network import Params
from adaroll_jax.model.settings import Mesh, Model
from adaroll_jax.runs.checkpoints import Checkpoints
from adaroll_jax.runs.folder import RunFolder, saved_steps
from adaroll_jax.runs.logs import best_evaluations

StepChoice = int | Literal["best"] | None  # a run's checkpoint; None is the latest


def find_run(source: str | os.PathLike[str]) -> RunFolder | None:
    if in_bucket(source):
        if not (any_path(source) / "run.json").exists():
            raise InputError(f"{source} has no run.json: from a bucket, only a run can be read")
        return RunFolder(source)
    return RunFolder(source) if (user_path(source) / "run.json").is_file() else None


def stored_config(source: str) -> Config:
    """A run's own settings, on whatever devices there are now; for a model, the defaults."""
    if not (run := find_run(source)):
        return Config(model=Model(source=source))
    config = run.config()
    # Plain attention runs anywhere, and may have been chosen because a kernel failed its check.
    attention = "plain" if config.model.attention == "plain" else "auto"
    model = dataclasses.replace(config.model, attention=attention, decode_tensor=None)
    return dataclasses.replace(config, model=model, mesh=Mesh())


def teacher_config(student: Config) -> Config:
    """The teacher's own settings, with the student's arithmetic."""
    config = stored_config(str(student.teacher.source))
    attention = "plain" if student.model.attention == "plain" else "auto"
    return config.replace({"Model.dtype": student.model.dtype, "Model.attention": attention})


def open_stored(
    config: Config,
    run: RunFolder | None,
    step: StepChoice = None,
    reuse: Reuse | None = None,
    checksum: str | None = None,
) -> BaseModel:
    """With a `run`, its weights at `step` or at its latest checkpoint; the rest is its base's.

    Weights other than those of `checksum` are refused.
    """
    if run is None:
        if step is not None:
            raise InputError(f"a step was given, but {config.model.source!r} is not a run's folder")
        return open_model(config.model, make_mesh(config.mesh), config.run.seed, reuse)
    chosen = saved_step(run, step, config.run.keep_best)
    base = open_model(config.model, make_mesh(config.mesh), 0, reuse, *run.as_begun(config))
    run.check_base(base.description())
    base = base.stopping_also_at(run.record().taught_stops)
    return base._replace(load_params=partial(_weights, run, chosen, base, checksum))


def saved_step(run: RunFolder, step: StepChoice, best_by: str | None = None) -> int:
    if step == "best":
        figure = best_by or run.config().run.keep_best
        if not (best := best_evaluations(run.evaluations.rows(), figure)):
            raise InputError(f"{run.path} has no best checkpoint, which needs Run.keep_best")
        step = int(best[-1]["step"])
    if not (saved := saved_steps(run.checkpoints)):
        raise InputError(f"{run.path} has no checkpoint yet")
    if step is not None and step not in saved:
        raise InputError(f"{run.path} has checkpoints of steps {saved}, and none of step {step!r}")
    return saved[-1] if step is None else int(step)


def _weights(run: RunFolder, step: int, base: BaseModel, checksum: str | None) -> Params:
    with Checkpoints(run.checkpoints, keep=None, base=base) as checkpoints:
        weights = checkpoints.weights(step, base.network)
    if checksum not in (None, checkpoints.weights_checksum):
        raise InputError(f"{run.path} now holds another run's step {step}, so this model is gone")
    return weights
