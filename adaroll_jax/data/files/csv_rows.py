"""Reads rows from CSV or TSV, keeping each value as text."""

import contextlib
import csv
import io
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError

logger = logging.getLogger(__name__)

DELIMITERS = ",;\t|"
LINES_ABOVE_HEADER = 20
LARGEST_ROW = 1_000_000  # characters of question and answer
_QUOTED = re.compile(r' *+"(?:[^"]|"")*+"')


class TableRow(dict[str, str]):
    """A row of a table. Its delimiter hints at how its numbers are written."""

    delimiter = ","
    untrimmed: dict[str, str]  # with any spaces that start a cell, unless they are only padding


def csv_rows(
    text: str, path: Path, is_header: Callable[[Iterable[str]], bool], wanted: str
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
        if (cells := _next_row(reader, origin)) is None:
            return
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
        if delimiter == "\t" and any("\t" in cell and "\n" in cell for cell in cells):
            logger.warning("%s has a quote that takes in whole lines: is it a stray one?", origin)
        row = TableRow((name, x) for name, x in zip(header, cells, strict=False) if name.strip())
        written = _next_row(csv.reader(body[first : reader.line_num], delimiter=delimiter), origin)
        # The two readings differ by more than spaces if there is padding before a quote.
        if is_padded or not written or _trimmed(written) != _trimmed(cells):
            written = cells
        row.delimiter, row.untrimmed = delimiter, dict(zip(header, written, strict=False))
        yield origin, row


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


def _next_row(reader: Any, origin: str) -> list[str] | None:
    limit = csv.field_size_limit(LARGEST_ROW)  # a global, so it is put back
    try:
        return next(reader, None)
    except csv.Error as error:
        raise InputError(f"{origin} is not valid CSV ({error}): check its quotes") from None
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
