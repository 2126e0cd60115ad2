"""A strategy's state, as one file in each of TRL's checkpoints."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adaroll_solver.allocation.curriculum import LARGEST_FOCUS
from adaroll_solver.allocation.protocol import State
from adaroll_solver.archive import Format
from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.errors import InputError
from adaroll_trl.strategies import CurriculumStrategy, Strategy

logger = logging.getLogger(__name__)

FILE_NAME = "adaroll_state.npz"
REMEDY = "Delete that file to resume the model with an allocator that starts afresh."
FORMAT = Format("allocator", 2, REMEDY)
FOCUS_OF_VERSION_1 = 3.0  # the curriculum's default then. Those files do not hold the focus.


class Saved(NamedTuple):
    """What one file holds."""

    path: Path
    strategy: str
    fingerprint: str
    steps: int
    state: State
    focus: float | None  # of a curriculum


def save(strategy: Strategy, folder: Path) -> None:
    header = {
        "strategy": strategy.name,
        "fingerprint": strategy.fingerprint,
        "steps": strategy.steps,
        "arrays": list(strategy.state),
    }
    if isinstance(strategy, CurriculumStrategy):
        header["focus"] = strategy.allocator.focus
    FORMAT.write(folder / FILE_NAME, header, strategy.state)


def read(folder: Path) -> Saved | None:
    path = folder / FILE_NAME
    if not path.exists():  # as in a checkpoint of GRPOTrainer's
        logger.warning("%s has no %s, so the allocator starts afresh.", folder, FILE_NAME)
        return None
    return FORMAT.read(path, lambda header, array: _unpack(path, header, array))


def restore(strategy: Strategy, saved: Saved) -> None:
    if saved.strategy != strategy.name:
        raise InputError(
            f"{saved.path} is from strategy={saved.strategy!r}, not {strategy.name!r}. {REMEDY}"
        )
    if mismatch := _mismatch(strategy, saved):
        if strategy.name != "auto":
            raise InputError(f"{saved.path} {mismatch}. {REMEDY}")
        # GRPOTrainer would resume, and "auto" soon learns its state again.
        logger.warning("%s %s, so the allocator starts afresh.", saved.path, mismatch)
        strategy.start_afresh()
        return
    strategy.state, strategy.steps = saved.state, saved.steps
    if isinstance(strategy, CurriculumStrategy) and saved.focus is not None:
        strategy.inherit_focus(saved.focus)


def _mismatch(strategy: Strategy, saved: Saved) -> str:
    if saved.fingerprint != strategy.fingerprint:
        return "holds beliefs about another train_dataset, or its rows in another order"
    if _layout(saved.state) != _layout(strategy.state):
        return "was saved with other strategy_kwargs, or another generation_batch_size"
    return ""


def _unpack(path: Path, header: dict[str, Any], array: Callable[[str], np.ndarray]) -> Saved:
    state = {name: array(name) for name in header["arrays"]}
    if not all(np.isfinite(values).all() for values in state.values()):
        raise InputError("it holds numbers that are not finite")
    steps, focus = whole_number("steps", header["steps"], 0), None
    if header["strategy"] == CurriculumStrategy.name:
        focus = FOCUS_OF_VERSION_1 if header["format_version"] == 1 else header["focus"]
        focus = float(numbers("focus", focus, shape=(), at_most=LARGEST_FOCUS))
    return Saved(path, str(header["strategy"]), header["fingerprint"], steps, state, focus)


def _layout(state: State) -> dict[str, object]:
    return {name: (values.shape, values.dtype) for name, values in state.items()}
