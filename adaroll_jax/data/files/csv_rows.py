"""Reads rows from CSV or TSV, keeping each value as text."""

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
LARGEST_ROW = 1_000_000  # characters of question and answer
IF_MEANT = "If the rows are as you meant them, set Data.as_written = True, or pass --as-written."
# Where a delimiter is a part of the text: in brackets, a formula, a sum of money or a long number.
_NO_CELLS = re.compile(
    r"[([{][^][(){}\n]*[])}]|\$\$?[^$\n]+\$(?!\d)|[$€£>]\d[\d,]*,\d{3}\b|\d(?:,\d{3})++(?![\d\n])"
)
_QUOTED = re.compile(r' *+"(?:[^"]|"")*+"')


class TableRow(dict[str, str]):
    """A row of a table. Its delimiter hints at how its numbers are written."""

    delimiter = ","
    untrimmed: dict[str, str]  # with any spaces that start a cell, unless they are only padding


def csv_rows(
    text: str, path: Path, is_header: Callable[[Iterable[str]], bool], wanted: str, as_written: bool
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row, after where it stands.

    The header is the first line that `is_header` under some delimiter, which settles both the
    delimiter and where a title ends. `wanted` describes it, for the error.
    """
    lines = io.StringIO(text.replace("\n\ufeff", "\n")).readlines()
    found = _find_header(lines, is_header)
    if found is None:
        start = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(f"{path} needs a header with {wanted}, but starts {start[:100]!r}")
    above, delimiter, header = found
    names = [name for name in header if name.strip()]
    if len(set(names)) < len(names):
        raise InputError(f"{path.name} line {above + 1} names a column twice: rename one")
    width = header.index(names[-1]) + 1
    for number, line in enumerate(lines[:above], start=1):
        if _looks_like_data(next(csv.reader([line[:10_000]], delimiter=delimiter), []), width):
            raise InputError(f"{path.name} line {number} looks like a row, but is above the header")
    body = lines[above + 1 :]
    body = _with_stray_quotes_kept(body, header) if delimiter == "\t" else body
    reader, lengths, is_padded = _reader(body, delimiter), set(), f"{delimiter} " in lines[above]
    while True:
        origin = f"{path.name} line {above + 2 + (first := reader.line_num)}"
        try:
            if (cells := _next_row(reader)) is None:
                return
        except csv.Error as error:
            end = f" by line {above + 1 + reader.line_num}" * (reader.line_num > first + 1)
            raise InputError(
                f"{origin} is not valid CSV ({error}{end}): check its quotes"
            ) from None
        has_padding = is_padded or f'"{delimiter} ' in body[reader.line_num - 1]
        if not as_written and _takes_in_rows(cells, delimiter, has_padding):
            raise InputError(
                f"{origin} opens a quote that only line {above + 1 + reader.line_num} closes, and "
                "the lines between look like rows. A quote in a cell must be doubled, and that "
                f"cell must be in quotes. {IF_MEANT}"
            )
        if not "".join(cells).strip() or cells == header:  # joined files repeat the header
            continue
        # An empty cell too many is harmless only if every row has it.
        lengths.add(max(len(cells), len(header)))
        uneven = len(lengths) > 1
        if len(cells) < width or "".join(cells[width:]).strip() or uneven:
            raise InputError(
                f"{origin} has {len(cells)} cells, unlike the header or a row above it. "
                f"A cell that holds {delimiter!r} must be in quotes."
            )
        row = TableRow((name, x) for name, x in zip(header, cells, strict=False) if name.strip())
        written = _next_row(csv.reader(body[first : reader.line_num], delimiter=delimiter))
        # The two readings differ by more than spaces if there is padding before a quote.
        if is_padded or not written or _trimmed(written) != _trimmed(cells):
            written = cells
        row.delimiter, row.untrimmed = delimiter, dict(zip(header, written, strict=False))
        yield origin, row


def _takes_in_rows(cells: list[str], delimiter: str, is_padded: bool) -> bool:
    """Whether a cell of several lines is rather the rows between two stray quotes.

    Each of its lines then has just the delimiters that complete a row. Prose may have as many by
    chance, but it puts a space or a line break after them.
    """
    mark = re.escape(delimiter)
    before_a_cell = re.compile(rf"{mark}(?! |$|\\\W)")
    for column, cell in enumerate(cells):
        first, *rest = cell.split("\n")
        if not (rest and rest[-1]):
            continue
        if not is_padded:  # the quote may have been meant to protect these
            first = first.replace(f"{delimiter} ", " ")
        lines = [first, *filter(str.strip, rest)]
        needed = [len(cells) - 1 - column, *[len(cells) - 1] * (len(lines) - 2), column]
        plain = [_NO_CELLS.sub("0", f"{x}\n") for x in lines[:-1]] + [_NO_CELLS.sub("0", lines[-1])]
        counts = (
            (a.count(delimiter), b.count(delimiter)) for a, b in zip(lines, plain, strict=True)
        )
        if all(count in either for count, either in zip(needed, counts, strict=False)):
            found = sum(len(before_a_cell.findall(line)) for line in plain)
            if sum(needed) and (is_padded or 2 * found >= sum(needed)):
                return True
    return False


def _with_stray_quotes_kept(lines: list[str], header: list[str]) -> list[str]:
    """Many TSV files quote nothing. If each line is a whole row, an unpaired quote is only text."""
    width = max(index for index, name in enumerate(header) if name.strip())
    counts = ((x.rstrip().count("\t"), x.count("\t")) for x in lines if x.strip())
    if any(not filled <= width <= tabs for filled, tabs in counts):
        return lines

    def quoted(cell: str) -> str:
        is_stray = cell.lstrip(" ").startswith('"') and not _QUOTED.fullmatch(cell)
        return '"' + cell.replace('"', '""') + '"' if is_stray else cell

    return ["\t".join(map(quoted, line.removesuffix("\n").split("\t"))) + "\n" for line in lines]


def _trimmed(cells: list[str]) -> list[str]:
    return [cell.lstrip(" ") for cell in cells]


def _looks_like_data(cells: list[str], width: int) -> bool:
    filled = [cell.strip() for cell in cells if cell.strip()]
    return len(filled) == width and any(re.fullmatch(r"-?\d+(\.\d+)?", cell) for cell in filled)


def _next_row(reader: Any) -> list[str] | None:
    limit = csv.field_size_limit(LARGEST_ROW)  # a global, so it is put back
    try:
        return next(reader, None)
    finally:
        csv.field_size_limit(limit)


def _find_header(
    lines: list[str], is_header: Callable[[Iterable[str]], bool]
) -> tuple[int, str, list[str]] | None:
    for (above, line), delimiter in itertools.product(
        enumerate(lines[: LINES_ABOVE_HEADER + 1]), DELIMITERS
    ):
        with contextlib.suppress(csv.Error):
            (cells,) = _reader([line], delimiter)
            if is_header(cells):
                return above, delimiter, cells
    return None


def _reader(lines: list[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True)
