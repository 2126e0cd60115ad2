"""Figures as the docs show them."""

import statistics
from collections.abc import Iterable, Sequence


def print_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """In Markdown, and each row as soon as it is measured."""
    print(f"\n| {' | '.join(heading)} |\n{'| --- ' * len(heading)}|")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median, and the range if there is one."""
    listed = list(values)
    low, middle, high = (format(pick(listed), form) for pick in (min, statistics.median, max))
    return f"{middle} ({low} to {high})" if low != high else middle
