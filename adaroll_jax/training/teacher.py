"""Finds a run's teacher, and checks that the student can learn from it."""

import dataclasses

from adaroll_jax.base.errors import InputError
from adaroll_jax.base.reuse import Reuse
from adaroll_jax.config.config import Config
from adaroll_jax.grpo.teacher import Distillation, FrozenTeacher
from adaroll_jax.model.base_model import BaseModel, open_model
from adaroll_jax.model.tokenizer import Tokenizer
from adaroll_jax.runs.stored_model import find_run, open_stored, teacher_config


def open_teacher(
    config: Config, student: BaseModel, reuse: Reuse, revision: str | None
) -> FrozenTeacher:
    """On the student's mesh. `revision` is the one on the hub that the run began with."""
    source = str(config.teacher.source)
    try:
        own = teacher_config(config)
        if run := find_run(source):
            model = open_stored(dataclasses.replace(own, mesh=config.mesh), run, reuse=reuse)
        else:
            mesh, seed = student.network.mesh, config.run.seed
            model = open_model(own.model, mesh, seed, reuse, revision=revision, is_frozen=True)
    except InputError as error:
        cause = str(error).removeprefix(f"Model.source {source!r} cannot be loaded: ")
        raise InputError(f"Teacher.source {source!r} cannot be loaded: {cause}") from None
    if difference := _difference(student.tokenizer, model.tokenizer):
        raise InputError(
            f"Teacher.source {source!r} has another vocabulary than the student: {difference}. "
            "Choose a teacher with the student's tokenizer."
        )
    models = (student, model)
    shared = min(min(x.tokenizer.vocab_size, x.network.shape.vocab_size) for x in models)
    stops = tuple(sorted({stop for x in models for stop in x.tokenizer.stop_ids}))
    distillation = Distillation(model.network, config.teacher.weight, shared, stops)
    revision = model.folder.revision if model.folder else None
    return FrozenTeacher(distillation, model.load_params, **model.description(), revision=revision)


def _difference(student: Tokenizer, teacher: Tokenizer) -> str:
    """The first id that they read differently. Padding after those in use does not count."""
    for number in range(max(student.ids_in_use, teacher.ids_in_use)):
        ours, theirs = (x.backend.id_to_token(number) for x in (student, teacher))
        if ours != theirs:
            return f"the id {number} is {theirs!r} to it, and {ours!r} to the student"
    return ""
