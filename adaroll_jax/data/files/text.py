"""Text files, read however they were saved."""

import json
from pathlib import Path

from adaroll_jax.base.errors import InputError, first_line

LARGEST_ROW = 1_000_000  # characters of question and answer
DEEPEST = 50  # levels of brackets in a row or a config
OTHER_ENCODING = (
    "Save it as UTF-8, or name its encoding in Data.encoding or with --encoding. "
    "Excel on Windows often writes cp1252."
)


def read_text(path: Path, encoding: str | None = None, remedy: str = "Save it as UTF-8.") -> str:
    """With plain newlines. The default is UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        content = path.read_bytes()
        text = content.decode(encoding or json.detect_encoding(content))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path} line {line} is not {encoding or 'UTF-8'} text. {remedy}"
        ) from None
    except (LookupError, ValueError) as error:
        raise InputError(f"{encoding!r} cannot be used: {first_line(error)}") from None
    return plain_newlines(text.removeprefix("\ufeff"))


def plain_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
