"""A step's rewards, and TRL's advantages for groups of unequal size."""

from typing import NamedTuple

import numpy as np

from adaroll_solver.allocation.protocol import is_graded

EPSILON = 1e-4  # TRL's, beside a standard deviation


class StepRewards(NamedTuple):
    """What the reward functions gave N rollouts. NaN stands for a function's `None`."""

    by_function: np.ndarray  # [N, functions]
    weights: np.ndarray  # [functions]
    success_column: int
    is_named: bool = False  # whether the user said that that function decides success

    @property
    def total(self) -> np.ndarray:
        """[N]: the weighted sum, or NaN if no function graded the rollout."""
        return self._weighted_sum(self.by_function)

    @property
    def success(self) -> np.ndarray:
        """[N]: 1 or 0, or NaN if ungraded. One that only other functions graded has failed.

        So has one whose penalty reached 1, if that decides.
        """
        is_penalty = self.weights[self.success_column] < 0
        passed = self._deciding < 1 if is_penalty else self._deciding >= 1
        return np.where(np.isnan(self.total), np.nan, passed)

    @property
    def is_graded(self) -> bool:
        """As in `Outcomes`."""
        return not self.is_named and is_graded(self._deciding, self.success)

    def success_tells_nothing(self) -> bool:
        """Whether the reward that decides success tells rollouts apart, and success does not."""
        values = np.unique(self._deciding[~np.isnan(self._deciding)])
        return len(values) > 1 and not values[0] < 1 <= values[-1]

    def group_advantages(self, group_id: np.ndarray, scale: str, aggregation: str) -> np.ndarray:
        """[N], under TRL's `scale_rewards` and `multi_objective_aggregation`. Ungraded gives 0."""
        everyone = np.zeros_like(group_id)
        if aggregation == "normalize_then_sum":
            columns = [_standardised(column, group_id) for column in self.by_function.T]
            result = _standardised(self._weighted_sum(np.transpose(columns)), everyone)
        else:
            result = self.total - _mean(self.total, group_id)
            if scale != "none":
                among = {"group": group_id, "batch": everyone}[scale]
                result /= _deviation(self.total, among) + EPSILON
        return np.where(np.isnan(result), 0, result)

    def share_without_spread(self, group_id: np.ndarray) -> float:
        """The share of groups whose rewards are all equal."""
        _, first = np.unique(group_id, return_index=True)
        return float(np.isclose(_deviation(self.total, group_id)[first], 0).mean())

    def metrics(self, names: list[str]) -> dict[str, float]:
        """TRL's figures of the rewards, over the whole step."""
        keys = [
            ("reward", "reward_std"),
            *((f"rewards/{x}/mean", f"rewards/{x}/std") for x in names),
        ]
        everyone, figures = np.zeros(len(self.by_function), int), {}
        for (mean, std), values in zip(keys, [self.total, *self.by_function.T], strict=True):
            figures[mean] = float(_mean(values, everyone)[0])
            figures[std] = float(_deviation(values, everyone)[0])
        return figures

    @property
    def _deciding(self) -> np.ndarray:
        return self.by_function[:, self.success_column]

    def _weighted_sum(self, columns: np.ndarray) -> np.ndarray:
        ungraded = np.isnan(self.by_function).all(axis=1)
        return np.where(ungraded, np.nan, np.nansum(columns * self.weights, axis=1))


def _mean(values: np.ndarray, group_id: np.ndarray, ddof: int = 0) -> np.ndarray:
    """[N]: Σ/(n − ddof) over the n numbers in each rollout's group, or NaN if n ≤ ddof."""
    known = ~np.isnan(values)
    total, count = (np.bincount(group_id, x) for x in (np.where(known, values, 0), known))
    return (total / np.where(count > ddof, count - ddof, np.nan))[group_id]


def _deviation(values: np.ndarray, group_id: np.ndarray) -> np.ndarray:
    return np.sqrt(_mean((values - _mean(values, group_id)) ** 2, group_id, ddof=1))


def _standardised(values: np.ndarray, group_id: np.ndarray) -> np.ndarray:
    return (values - _mean(values, group_id)) / (_deviation(values, group_id) + EPSILON)
