"""Small JSON files that carry a version."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import naming, write_text

FORMAT_VERSION = 1


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1) + "\n")


def read_record(
    path: Path, check: Callable[[dict[str, Any]], Any], remedy: str = "remove it"
) -> dict[str, Any] | None:
    """None if there is no such file. `check` raises if an entry is missing or cannot be used."""
    if not path.exists():
        return None
    with naming(path, "read"):  # a file that cannot be read may well be whole
        text = path.read_bytes()
    try:
        record = json.loads(text)
        if (version := record["format_version"]) == FORMAT_VERSION:
            check(record)
            return record
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged ({first_line(error)}): {remedy}") from None
    raise InputError(
        f"{path} has format version {version!r}, and this release reads version "
        f"{FORMAT_VERSION}: upgrade adaroll-jax"
    )
