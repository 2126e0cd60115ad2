"""One step of the allocator protocol. The allocator may be a user's, so each answer is checked."""

import json
from typing import NoReturn

import numpy as np

from adaroll_solver import Allocator, Feedback, Outcomes, Tally, TrainingSet
from adaroll_solver.allocation.protocol import State
from adaroll_solver.errors import InputError


def initial_state(allocator: Allocator, questions: TrainingSet) -> State:
    state = allocator.init(questions)
    if not isinstance(state, dict) or not all(map(_can_be_saved, state.items())):
        _refuse(
            allocator.init, f"a dict of NumPy arrays of numbers, none empty, not {state!r:.200}"
        )
    return state


class AllocatorStep:
    """One step, for any trainer: make it, call `choose` until it gives nothing, and `finish`.

    Making one plans the step. The state that it is given stays as it is.

    Attributes:
        rule: the allocator whose attributes hold for this step.
        tally: the step's groups. The trainer records in it each rollout's start and outcome.
    """

    def __init__(self, allocator: Allocator, state: State, questions: TrainingSet, step: int):
        self._allocator, self._questions, self._layout = allocator, questions, layout_of(state)
        self.rule = allocator.in_charge(state)
        self.tally = Tally(questions.size, step)
        self._state = allocator.plan(state, questions, self.tally)
        self._check_state(allocator.plan, self._state)

    def choose(self, tally: Tally, count: int) -> np.ndarray:
        allocator = self._allocator
        groups = np.asarray(allocator.choose(self._state, self._questions, tally, count))
        known = groups.dtype.kind in "iu" and ((groups >= 0) & (groups < len(tally))).all()
        if groups.ndim != 1 or len(groups) > count or (len(groups) and not known):
            _refuse(
                allocator.choose,
                f"at most {count} numbers of the {len(tally)} groups that are open, not {groups!r}",
            )
        started = int(tally.sizes.sum()) + len(groups)
        if not started:
            _refuse(allocator.choose, "at least one rollout in a step")
        for name, used in (("most_groups", len(tally)), ("most_rollouts", started)):
            if used > (most := getattr(allocator, name)):
                raise InputError(
                    f"{type(allocator).__name__} reached {used} in step {tally.step}, and its "
                    f"{name} is {most}. Raise that in its constructor."
                )
        return groups

    def finish(self, outcomes: Outcomes) -> tuple[State, Feedback]:
        """The next state, and the feedback with float arrays and metrics that a log can hold."""
        update = self._allocator.update
        result = update(self._state, self._questions, self.tally, outcomes)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Feedback)):
            _refuse(update, f"(state, Feedback), not {result!r:.200}")
        state, feedback = result
        self._check_state(update, state)

        def checked(name: str) -> np.ndarray | None:
            if (given := getattr(feedback, name)) is None:
                return None
            values, graded = np.asarray(given, float), ~np.isnan(outcomes.reward)
            if values.shape != graded.shape or not np.isfinite(values[graded]).all():
                _refuse(
                    update, f"{len(graded)} finite {name}, one for each rollout, not {values!r}"
                )
            return np.where(graded, values, 0)

        try:
            text = json.dumps(dict(feedback.metrics), allow_nan=False, default=lambda x: x.tolist())
        except (TypeError, ValueError, AttributeError) as error:
            _refuse(update, f"metrics that JSON can hold: {error}")
        self._state = state = _as_restored(state)
        arrays = {name: checked(name) for name in ("baselines", "weights", "chances")}
        return state, feedback._replace(metrics=json.loads(text), **arrays)  # type: ignore[arg-type]

    def measure(self, outcomes: Outcomes, scores: np.ndarray) -> State:
        """The next state again, for a trainer that has the rollouts' scores after `finish`."""
        state = self._allocator.measure(self._state, self.tally, outcomes, scores)
        self._check_state(self._allocator.measure, state)
        return _as_restored(state)

    def _check_state(self, method: object, state: object) -> None:
        if layout_of(state) != self._layout:
            _refuse(
                method,
                f"a state with the names, shapes and types that init gave, {self._layout}, "
                f"not {layout_of(state)}",
            )


def _as_restored(state: State) -> State:
    """As a checkpoint gives it back."""
    return {name: np.asarray(x) for name, x in state.items()}


def _can_be_saved(entry: tuple[object, object]) -> bool:
    name, x = entry
    return (
        isinstance(name, str)
        and isinstance(x, np.ndarray)
        and x.dtype.kind in "biuf"
        and x.size > 0
    )


def layout_of(state: object) -> object:
    """The names, shapes and types of a state's arrays, which must never change."""
    if not isinstance(state, dict):
        return type(state).__name__
    return {name: f"{np.asarray(x).dtype}{list(np.shape(x))}" for name, x in state.items()}


def _refuse(method: object, wanted: str) -> NoReturn:
    raise InputError(
        f"The allocator's {getattr(method, '__qualname__', method)} must give {wanted}"
    )
