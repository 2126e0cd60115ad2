"""The solver's files: a zip of NumPy arrays (.npz), one of which is a JSON header.

The zip's checksums catch damage, and reading runs no code from the file.
"""

import contextlib
import io
import json
import os
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from adaroll_solver.arguments import whole_number

LARGEST_CONTENT = 2**31  # bytes, unpacked: more than anything within the solver's limits

Header = dict[str, Any]
Arrays = dict[str, np.ndarray]


class Format(NamedTuple):
    """One kind of solver file, with the methods that write and read it."""

    holds: str  # such as "policy" or "curriculum"
    version: int
    remedy: str  # the advice in the error for a damaged file

    def write(self, path: str | os.PathLike[str], header: Header, arrays: dict[str, Any]) -> None:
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

    @contextlib.contextmanager
    def reading(self, path: str | os.PathLike[str]) -> Iterator[tuple[Header, Arrays]]:
        """Gives what the file holds. Any error in the caller's block is reported as damage."""
        with open(os.path.expanduser(path), "rb") as file:
            try:
                arrays = _arrays_in(file)
                header = json.loads(arrays.pop("header").item())
                if header["format"] != f"adaroll-{self.holds}":
                    raise ValueError(f"its format is {header['format']!r}")
                if whole_number("format_version", header["format_version"], 1) <= self.version:
                    if not all(np.isfinite(array).all() for array in arrays.values()):
                        raise ValueError("it holds numbers that are not finite")
                    yield header, arrays
                    return
            except Exception as error:  # zipfile, zlib, NumPy and json each have their own errors
                raise ValueError(
                    f"{path} is damaged, or is not a saved {self.holds} ({error}). {self.remedy}"
                ) from None
        raise ValueError(
            f"{path} has format version {header['format_version']}, and this release reads version "
            f"{self.version}: upgrade adaroll-jax or adaroll-solver"
        )


def _arrays_in(file: IO[bytes]) -> Arrays:
    with zipfile.ZipFile(file) as archive:
        if sum(member.file_size for member in archive.infolist()) > LARGEST_CONTENT:
            raise ValueError(f"it unpacks to more than {LARGEST_CONTENT:,} bytes")
        # Only a member that is read to its end has its checksum checked.
        return {
            name.removesuffix(".npy"): np.lib.format.read_array(
                io.BytesIO(archive.read(name)), allow_pickle=False
            )
            for name in archive.namelist()
        }
