"""What a run's folder records of its trainer."""

import json

import jax

from adaroll_jax.runs.fingerprints import Described, describe
from adaroll_jax.runs.folder import Record
from adaroll_jax.runs.logs import Row
from adaroll_jax.training.trainer import Trainer
from adaroll_solver import Policy


def record_of(trainer: Trainer) -> Record:
    objects = trainer.objects
    described: dict[str, Described] = {}
    if objects.rewards is not None or trainer.config.data.reward:
        for name, function in trainer.rewards.functions.items():
            described[f"rewards/{name}"] = describe(function, passed=objects.rewards is not None)
    for role in ("data", "eval_data", "demonstrations"):  # their contents are in the fingerprint
        if getattr(objects, role) is not None:
            described[role] = describe(None, passed=True) | {"name": "rows"}
    if harness := trainer.training.harness:
        for name, tool in harness.own_tools.items():
            described[f"tools/{name}"] = describe(tool.function, passed=objects.tools is not None)
        if harness.environment:
            passed = objects.environment is not None
            described["environment"] = describe(harness.environment.make, passed=passed)
    if agent := trainer.training.agent:
        described["agent"] = describe(agent.function, passed=objects.agent is not None)
    if objects.advantage is not None:
        described["advantage"] = describe(objects.advantage, passed=True)
    if objects.allocator is not None:
        described["allocator"] = describe(trainer.collector.allocator, passed=True)
    if isinstance(policy := objects.allocator, Policy):  # every policy has the same class
        limits = f"groups of {policy.min_group} to {policy.max_group}"
        name = f"({policy.method} for {policy.utility}, {policy.prior}, {limits})"
        described["allocator"]["name"] = name
    if trainer.optimizer is not None:
        optimizer = describe(trainer.optimizer, passed=objects.optimizer is not None)
        described["optimizer"] = optimizer | {"name": _kinds_of_state(trainer)}
    fingerprint = trainer.rows_fingerprint()
    fingerprint += trainer.demonstrations.fingerprint() if trainer.demonstrations else ""
    revision = trainer.model.folder.revision if trainer.model.folder else None
    versions = (trainer.model.tokenizer.text_version, trainer.start.rows_version)
    record = Record(trainer.config.bindings(), fingerprint, described, *versions)
    record = record._replace(taught_stops=trainer.model.tokenizer.taught_stops)
    origin = trainer.origin._asdict() if trainer.origin.run else None
    return record._replace(base=trainer.model.description(), revision=revision, started_from=origin)


def rows_to_store(trainer: Trainer) -> list[Row]:
    """The first held-out set, if it came from memory and JSON can hold it as it is."""
    questions = next(iter(trainer.held_out.sets.values())).questions
    if any(question.from_file for question in questions):
        return []
    rows = [dict(question.row or {}) for question in questions]
    try:
        return rows if all(rows) and json.loads(json.dumps(rows)) == rows else []
    except (TypeError, ValueError):
        return []


def _kinds_of_state(trainer: Trainer) -> str:
    """An Optax optimiser has no name, but the classes of its state do."""

    def is_named(node: object) -> bool:
        return hasattr(node, "_fields")

    _, *own = jax.tree.leaves(trainer.update.descent.shapes.optimizer, is_named)  # after the clip's
    return "+".join(type(node).__name__ for node in own if is_named(node))
