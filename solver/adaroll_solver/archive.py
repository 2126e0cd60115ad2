"""The solver's files: a zip of NumPy arrays (.npz), one of which is a JSON header.

The zip's checksums catch damage, and reading runs no code from the file.
"""

import json
import os
import uuid
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import numpy as np

from adaroll_solver.arguments import whole_number

LARGEST_CONTENT = 2**31  # bytes, unpacked: more than anything within the solver's limits

T = TypeVar("T")
# (the header, a function that reads an array by its name) → what the file holds
Unpack = Callable[[dict[str, Any], Callable[[str], np.ndarray]], T]


class _NewerFormat(Exception):
    pass


class Format(NamedTuple):
    """One kind of solver file, with the methods that write and read it."""

    holds: str  # such as "policy" or "curriculum"
    version: int
    remedy: str  # the advice in the error for a damaged file

    def write(
        self, path: str | os.PathLike[str], header: dict[str, Any], arrays: dict[str, Any]
    ) -> None:
        """Writes the file atomically, so a failure never leaves a partial one."""
        header = {"format": f"adaroll-{self.holds}", "format_version": self.version, **header}
        target = Path(os.path.expanduser(path)).resolve()
        draft = target.parent / f".{uuid.uuid4().hex}.new"
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("wb") as file:
                np.savez_compressed(file, header=json.dumps(header), **arrays)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(target)
        except OSError as error:  # name the caller's file, and not the draft
            raise OSError(error.errno, error.strerror, os.fspath(path)) from None
        finally:
            if draft.exists():
                draft.unlink()

    def read(self, path: str | os.PathLike[str], unpack: Unpack[T]) -> T:
        """Reads the file through `unpack`. Any error from `unpack` is reported as damage."""
        with open(os.path.expanduser(path), "rb") as file:
            try:
                return self._read(file, unpack)
            except _NewerFormat as version:
                raise ValueError(
                    f"{path} has format version {version}, and this release reads version "
                    f"{self.version}: upgrade adaroll-jax or adaroll-solver"
                ) from None
            except Exception as error:  # zipfile, zlib, NumPy and json each have their own errors
                raise ValueError(
                    f"{path} is damaged, or is not a saved {self.holds} ({error}). {self.remedy}"
                ) from None

    def _read(self, file: IO[bytes], unpack: Unpack[T]) -> T:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > LARGEST_CONTENT:
                raise ValueError(f"it unpacks to more than {LARGEST_CONTENT:,} bytes")
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} fails its checksum")

            def array(name: str) -> np.ndarray:
                with archive.open(f"{name}.npy") as member:
                    return np.lib.format.read_array(member, allow_pickle=False)

            header = json.loads(array("header").item())
            if header["format"] != f"adaroll-{self.holds}":
                raise ValueError(f"its format is {header['format']!r}")
            if whole_number("format_version", header["format_version"], 1) > self.version:
                raise _NewerFormat(header["format_version"])
            return unpack(header, array)


def read_state(names: Iterable[str], array: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
    """For an `Unpack` whose file holds an allocator's state."""
    state = {name: array(name) for name in names}
    if not all(np.isfinite(values).all() for values in state.values()):
        raise ValueError("it holds numbers that are not finite")
    return state
