"""A strategy's state, as one file in each of TRL's checkpoints."""

import logging
from pathlib import Path
from typing import NamedTuple

from adaroll_solver.allocation.auto import with_current_layout
from adaroll_solver.allocation.curriculum import LARGEST_FOCUS
from adaroll_solver.allocation.driver import layout_of
from adaroll_solver.allocation.protocol import State
from adaroll_solver.archive import Format
from adaroll_solver.arguments import numbers, whole_number
from adaroll_solver.errors import InputError
from adaroll_trl.strategies import CurriculumStrategy, Strategy

logger = logging.getLogger(__name__)

FILE_NAME = "adaroll_state.npz"
REMEDY = "Delete that file to resume the model with an allocator that starts afresh."
FORMAT = Format("allocator", 3, REMEDY)
FOCUS_OF_VERSION_1 = 3.0  # the curriculum's default then. Those files do not hold the focus.


class Saved(NamedTuple):
    """What one file holds."""

    path: Path
    strategy: str
    fingerprint: str
    steps: int
    state: State
    focus: float  # of a curriculum, and otherwise 0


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
    with FORMAT.reading(path) as (header, arrays):
        state = {name: arrays[name] for name in header["arrays"]}
        steps, focus = whole_number("steps", header["steps"], 0), 0.0
        if header["strategy"] == CurriculumStrategy.name:
            focus = FOCUS_OF_VERSION_1 if header["format_version"] == 1 else header["focus"]
            focus = float(numbers("focus", focus, shape=(), at_most=LARGEST_FOCUS))
        return Saved(path, str(header["strategy"]), header["fingerprint"], steps, state, focus)


def restore(strategy: Strategy, saved: Saved) -> None:
    if saved.strategy != strategy.name:
        raise InputError(
            f"{saved.path} is from strategy={saved.strategy!r}, not {strategy.name!r}. {REMEDY}"
        )
    if strategy.fingerprint and not saved.fingerprint:  # it had only followed GRPOTrainer
        return
    saved = saved._replace(state=with_current_layout(saved.state, strategy.state))
    if mismatch := _mismatch(strategy, saved):
        if strategy.name != "auto":
            raise InputError(f"{saved.path} {mismatch}. {REMEDY}")
        # GRPOTrainer would resume, and "auto" soon learns its state again.
        logger.warning("%s %s, so the allocator starts afresh.", saved.path, mismatch)
        strategy.start_afresh()
        return
    strategy.state, strategy.steps = saved.state, saved.steps
    if isinstance(strategy, CurriculumStrategy) and "focus" not in strategy.given:
        strategy.allocator.focus = saved.focus


def _mismatch(strategy: Strategy, saved: Saved) -> str:
    if saved.fingerprint != strategy.fingerprint:
        return "holds beliefs about another train_dataset, or its rows in another order"
    if layout_of(saved.state) != layout_of(strategy.state):
        return "was saved with other strategy_kwargs, or another generation_batch_size"
    return ""
