"""Paths that are local or in a Cloud Storage bucket, and reading and writing their text."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import cast

from adaroll_jax.base.errors import InputError, first_line

BUCKET = "gs://"
_PLAIN = re.compile(r"[A-Za-z0-9_./-]+")


def user_path(text: str | os.PathLike[str]) -> Path:
    """With ~ expanded where it names a home folder, and otherwise left for a "not found"."""
    return Path(os.path.expanduser(text))


def existing_file(name: str) -> Path:
    path = user_path(name)
    if not path.is_file():
        raise InputError(f"there is no file {name!r} (looked for {path.absolute()})")
    return path


def in_bucket(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).startswith(BUCKET)


def any_path(text: str | os.PathLike[str]) -> Path:
    """For a bucket, one of etils' paths: it has Path's methods, but cannot be appended to."""
    name = os.fspath(text)
    if not in_bucket(name):
        if "://" in name or not name:
            raise InputError(f"give a local path or gs://BUCKET/FOLDER, not {name!r}")
        return user_path(name)
    if not all(name.removeprefix(BUCKET).rstrip("/").partition("/")):
        raise InputError(f"give a folder in the bucket, as in gs://BUCKET/FOLDER, not {name!r}")

    if odd := re.search(r"[][*?]", name):
        raise InputError(f"{name} holds {odd[0]!r}, which a bucket's tools read as a pattern")

    import fsspec.config
    from etils import epath

    # By default gcsfs remembers listings for ever, and misses what other processes write.
    fsspec.config.conf.setdefault("gcs", {}).setdefault("use_listings_cache", False)
    path = epath.Path(name)
    try:
        list(path.glob("run*"))  # unlike `exists`, this fails for a bucket that is not there
    except Exception as error:  # its HTTP and credential errors share no base class
        raise InputError(
            f"{name} cannot be reached ({first_line(error)[:200]}). "
            "Check the bucket's name, and that this machine's account may use it."
        ) from None
    return cast(Path, path)


def resolved(path: Path) -> Path:
    """etils would take a bucket's path for a relative one."""
    return path if in_bucket(path) else path.resolve()


@contextlib.contextmanager
def plainly_named(path: Path, *, create: bool = False) -> Iterator[Path]:
    """`path`, or a link to it, for libraries that read a path as a pattern, a URL or UTF-8."""
    suffix, path = path.suffix, resolved(path)
    if in_bucket(path) or (_PLAIN.fullmatch(str(path)) and "orbax" not in str(path)):
        yield path
        return
    if create:
        path.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        link = Path(
            scratch, "linked" + (suffix if suffix[1:].isascii() and suffix[1:].isalnum() else "")
        )
        link.symlink_to(path)
        yield link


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


def write_text(path: Path, text: str) -> None:
    """Writes a file whole or not at all."""
    with naming(path):
        if in_bucket(path):  # where an object appears only once it is whole
            path.write_text(text, "utf-8")
            return
        draft = path.with_name(f".{path.name[:60]}.new")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink(missing_ok=True)


@contextlib.contextmanager
def naming(path: Path, verb: str = "write") -> Iterator[None]:
    """A full disk's error does not say which file it was, and a bucket's are not all OSErrors."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, OSError) and not in_bucket(path):
            raise
        cause = getattr(error, "strerror", None) or first_line(error)
        raise OSError(f"cannot {verb} {path}: {cause}") from error


@contextlib.contextmanager
def local_folder(path: Path) -> Iterator[Path]:
    """For a library that writes only to a disk. A bucket gets the files when the block ends."""
    if not in_bucket(path):
        with plainly_named(path, create=True) as plain:
            yield plain
        return
    with tempfile.TemporaryDirectory() as scratch:
        try:
            yield Path(scratch)
        finally:
            upload(Path(scratch), path)


def upload(folder: Path, to: Path) -> None:
    for file in filter(Path.is_file, folder.rglob("*")):
        with naming(target := to / file.relative_to(folder).as_posix()):
            target.write_bytes(file.read_bytes())
