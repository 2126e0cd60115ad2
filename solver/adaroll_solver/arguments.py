"""Checks that turn a caller's value into a plain one, or raise an error that names it."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from adaroll_solver.errors import InputError

LARGEST = 2**53


def is_torch(array: Any) -> bool:
    return hasattr(array, "new_tensor")  # the solver does not import torch


def from_torch(array: Any) -> Any:
    """A tensor as a NumPy array, and anything else as it is.

    `tolist` reads any tensor: on a GPU, in bfloat16, or with a gradient.
    """
    return np.array(array.tolist()) if is_torch(array) else array


def whole_number(name: str, value: object, at_least: int, at_most: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < at_least:
        raise InputError(f"{name} must be a whole number, {at_least} or more, not {value!r}")
    if at_most is not None and int(value) > at_most:
        raise InputError(f"{name} must be at most {at_most:,}, not {int(value):,}")
    return int(value)


def numbers(
    name: str,
    values: ArrayLike,
    *,
    shape: tuple[int, ...] | None = None,
    at_least: float = 0,
    at_most: float = LARGEST,
    whole: bool = False,
    or_nan: bool = False,
) -> np.ndarray:
    """Numbers in that range, as int64 or float64. Without a `shape`, any non-empty list."""
    wanted = f"{'whole ' * whole}numbers from {at_least:,} to {at_most:,}{', or NaN' * or_nan}"
    try:
        array = np.asarray(from_torch(values))
    except ValueError:  # rows of unequal length
        raise InputError(f"{name} must be a regular array of {wanted}") from None
    if shape is not None and array.shape != shape:
        found = array.shape if array.ndim else f"be {values!r:.60}"
        raise InputError(f"{name} must have shape {shape}, not {found}")
    if shape is None and (array.ndim != 1 or not array.size):
        raise InputError(f"{name} must be a list of one or more numbers, not shape {array.shape}")
    if not np.can_cast(array.dtype, float, "same_kind"):
        raise InputError(f"{name} must hold {wanted}, not {np.array2string(array, threshold=8)}")
    real = array.astype(np.float64)
    fits = (real >= at_least) & (real <= at_most) & (real == np.floor(real) if whole else True)
    fits |= or_nan & np.isnan(real)
    if not fits.all():
        place = np.argwhere(~fits)[0]
        raise InputError(f"{name} must hold {wanted}, not {array[*place]} at {place.tolist()}")
    return real.astype(np.int64) if whole and not or_nan else real
