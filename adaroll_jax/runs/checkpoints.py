"""Orbax checkpoints of a run's whole state."""

import contextlib
import functools
import hashlib
import json
import logging
import os
import re
import shutil
import sys
import time
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from adaroll_jax.base import hosts
from adaroll_jax.base.errors import InputError, first_line
from adaroll_jax.base.paths import in_bucket, plainly_named
from adaroll_jax.grpo.learner import Learner
from adaroll_jax.model import lora
from adaroll_jax.model.base_model import BaseModel
from adaroll_jax.model.network import Network, Params
from adaroll_jax.model.weights import checksum
from adaroll_jax.runs.folder import is_whole, saved_steps
from adaroll_solver.allocation.auto import with_current_layout
from adaroll_solver.allocation.protocol import State

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
WITHOUT_BASE = 2  # the version of a LoRA checkpoint that holds only a checksum of the frozen base
# Of the allocator's state. In version 1, which was not written down, "auto" had other arrays.
ALLOCATOR_VERSION = 2
# Orbax needs a deadline for the whole write. A large state on a slow disk can take hours.
SAVE_SECONDS = 7 * 24 * 3600
LAGGED = "behind"  # the stored name of `RunState.lagged_params`
POLL_SECONDS = 0.02
_UNFINISHED = ".orbax-checkpoint-tmp"

Notes = dict[str, Any]


class RunState(NamedTuple):
    """All that a run carries forwards. Its data position and randomness follow from `step`."""

    step: int
    learner: Learner
    allocator: State
    rollouts: int | None = 0  # generated so far; None in a checkpoint that did not record them
    lagged_params: Params | None = None  # under Run.lag, those a step ago, which sample the next


class Damaged(InputError):
    """A checkpoint cannot be read, or is not what was written."""


class _Saving(NamedTuple):
    step: int
    shapes: dict[str, tuple[int, ...]]  # of the weights that learn
    best: Sequence[int]
    written: Future[None]


class Checkpoints:
    """A folder for each saved step. Each process writes and reads its own devices' part."""

    def __init__(self, folder: Path, keep: int | None, base: BaseModel | None = None) -> None:
        """With `keep` None it only reads, and so can be used beside a run.

        LoRA's frozen weights are left out if the `base` model has files to read them from.
        """
        self._base = base if base and base.folder else None
        _silence_closed_event_loops()
        self._folder, self._keep = folder, keep
        self._saving: _Saving | None = None
        self.weights_checksum: str | None = None  # of those that were last saved or read
        if keep is not None:
            hosts.on_leader(self._tidy)
        self._alias = contextlib.ExitStack()
        self._plain = self._alias.enter_context(plainly_named(folder))
        # A GPU's pool of pinned memory may hold only 64 GiB, or the state of 5.7B weights.
        arrays = ocp.PyTreeCheckpointHandler(enable_pinned_host_transfer=False)
        handlers = ocp.handlers.create_default_handler_registry(
            state=arrays, format=ocp.JsonCheckpointHandler()
        )
        # Not a CheckpointManager, which hides a failed write until every process gives up waiting.
        self._orbax = ocp.AsyncCheckpointer(
            ocp.CompositeCheckpointHandler(handler_registry=handlers),
            async_options=ocp.AsyncOptions(timeout_secs=SAVE_SECONDS),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        with self._alias:
            if failure and jax.process_count() > 1:
                return  # a save under way may be waiting for a process that has failed
            with contextlib.suppress(Exception) if failure else contextlib.nullcontext():
                self.wait()
                self._orbax.close()

    def save(self, state: RunState, best: Sequence[int] = (), notes: Notes | None = None) -> None:
        """Returns once the state is copied to the host, and writes it in the background.

        The checkpoints of the steps `best` are kept, however old. `notes` are stored as JSON.

        A run's first save is waited for: only so can a folder with later steps and no checkpoint
        be told from one whose checkpoints were removed.
        """
        self.wait()
        earlier, arrays = hosts.on_leader(self.steps), _arrays(state)
        if state.step in earlier:
            return
        described: dict[str, Any] = {"format_version": FORMAT_VERSION, "rollouts": state.rollouts}
        described["allocator_version"] = ALLOCATOR_VERSION
        described |= {name: x for name, x in (notes or {}).items() if x}
        if self._base and "frozen" in arrays:
            described |= {"format_version": WITHOUT_BASE, "base": checksum(arrays.pop("frozen"))}
        sums = _checksums(arrays | {"format": described})
        described["checksums"], self.weights_checksum = sums, sums["params"]
        items = ocp.args.Composite(
            state=ocp.args.PyTreeSave(arrays), format=ocp.args.JsonSave(described)
        )
        with self._writing():
            self._orbax.save(self._plain / str(state.step), args=items)
        thread = ThreadPoolExecutor(1, "adaroll-save")
        written = thread.submit(self._orbax.wait_until_finished)
        thread.shutdown(wait=False)
        self._saving = _Saving(state.step, _shapes(arrays["params"]), best, written)
        if not earlier:
            self.wait()

    def wait(self) -> None:
        while self.is_saving():
            time.sleep(POLL_SECONDS)

    def is_saving(self) -> bool:
        """Raises on every process if any has failed to write. A finished save prunes older ones."""
        if (saving := self._saving) is None:
            return False

        def is_writing() -> bool:
            if done := saving.written.done():
                self._saving = None if saving.written.exception() else saving
                with self._writing():
                    saving.written.result()
            return not done

        if any(hosts.from_each(is_writing)):
            return True
        self._saving = None
        hosts.on_leader(lambda: self._check_and_prune(saving))
        return False

    def restore(self, shapes: RunState) -> RunState | None:
        """The latest sound state, laid out as `shapes` is; None if nothing has been saved."""
        damaged: dict[int, Damaged] = {}
        for step in reversed(hosts.on_leader(self.steps)):
            try:
                state = self._restore(step, shapes)
            except Damaged as error:
                # Over a network, or on one process of several, a failed read may be no damage.
                if error.__cause__ and (in_bucket(self._folder) or jax.process_count() > 1):
                    raise
                damaged[step] = error
                continue
            hosts.on_leader(lambda: self._set_aside(damaged))
            return state
        if damaged:
            raise damaged[max(damaged)]
        return None

    def _set_aside(self, damaged: dict[int, Damaged]) -> None:
        for step, error in damaged.items():
            logger.warning("%s The run goes on from the checkpoint before it.", error)
            if in_bucket(path := self._folder / str(step)):
                _remove(path)
            else:
                path.rename(path.with_name(f"damaged-{step}-{uuid.uuid4().hex[:6]}"))

    def _restore(self, step: int, shapes: RunState) -> RunState:
        notes, wanted = self.notes(step), _arrays(shapes)
        if "base" in notes:
            del wanted["frozen"]
        else:  # a run that has stored its base goes on doing so, since the source may have changed
            self._base = None
        if notes.get("allocator_version", 1) < ALLOCATOR_VERSION:
            with self._reading(step):
                wanted["allocator"] = _stored_allocator(self._described(step))
        arrays = self._verified(step, notes, wanted)
        if "base" in notes:
            arrays["frozen"] = self._frozen(step, notes["base"])
        allocator, lagged = arrays.pop("allocator"), arrays.pop(LAGGED, None)
        allocator = with_current_layout(allocator, shapes.allocator)
        return RunState(step, Learner(**arrays), allocator, notes.get("rollouts"), lagged)

    def notes(self, step: int) -> Notes:
        """All that is stored as JSON. A format that this release cannot read is refused."""
        notes = self._read(step, "format", ocp.args.JsonRestore())
        expected = WITHOUT_BASE if "base" in notes else FORMAT_VERSION
        if (version := notes.get("format_version")) != expected:
            raise InputError(
                f"{self._folder / str(step)} has format version {version}, and this release reads "
                f"such checkpoints in version {expected}: upgrade adaroll-jax"
            )
        return notes

    def steps(self) -> list[int]:
        return saved_steps(self._folder)

    def weights(self, step: int, network: Network) -> Params:
        """The model alone, on the network's mesh."""
        base = (notes := self.notes(step)).get("base")
        shapes = jax.tree.map(
            lambda x, s: x.update(sharding=s), network.param_shapes, network.param_shardings
        )
        learned, frozen = lora.split(shapes)
        wanted = {"params": learned} | ({"frozen": frozen} if frozen and not base else {})
        with self._reading(step):
            described = self._described(step)
            stored = {name: described.get(name) for name in ("params", "frozen")}
        if _shapes(stored) != _shapes(wanted):  # a partial restore would not notice
            raise InputError(
                f"{self._folder / str(step)} holds weights of other shapes than its base model's. "
                "A branch keeps Model.lora_rank and Model.lora_targets. To change those, export "
                "the run, and use that folder as Model.source."
            )
        arrays = self._verified(step, notes, wanted, partly=True)
        frozen = self._frozen(step, base) if base else arrays.get("frozen")
        return lora.join(arrays["params"], frozen)

    def parts(self, step: int, shapes: RunState) -> dict[str, Any]:
        """The allocator's state as it was stored, and each other part that has these shapes."""
        with self._reading(step):
            stored = self._described(step)
        wanted = {
            name: part
            for name, part in _arrays(shapes).items()
            if name in ("optimizer", "reference", LAGGED)
            and part is not None
            and sorted(_shapes(part).values()) == sorted(_shapes(stored.get(name)).values())
        }
        wanted["allocator"] = _stored_allocator(stored)
        return self._verified(step, self.notes(step), wanted, partly=True)

    def _verified(
        self, step: int, notes: Notes, wanted: dict[str, Any], partly: bool = False
    ) -> dict[str, Any]:
        """Reads arrays and checks them. A checkpoint of an earlier release has no checksums."""
        layout = ocp.checkpoint_utils.construct_restore_args(wanted)
        how = ocp.args.PyTreeRestore(wanted, restore_args=layout, partial_restore=partly)
        arrays, notes = self._read(step, "state", how), dict(notes)
        if stored := notes.pop("checksums", None):
            for name, found in _checksums(arrays | {"format": notes}).items():
                if found != stored.get(name):
                    raise Damaged(
                        f"{self._folder / str(step)}, the checkpoint of step {step}, is damaged: "
                        f"{name!r} does not match its checksum."
                    )
        self.weights_checksum = stored and stored["params"]
        return arrays

    def _frozen(self, step: int, expected: str) -> Params:
        frozen = lora.split(self._base.load_params())[1] if self._base else None
        if frozen is None or checksum(frozen) != expected:
            raise InputError(
                f"{self._folder / str(step)} holds LoRA adapters for other weights than those "
                "that Model.source has now. Put back the model that the run began with."
            )
        return frozen

    def _described(self, step: int) -> Any:
        """The stored arrays' shapes. Finding them opens every array."""
        state = epath.Path(self._plain) / str(step) / "state"
        return ocp.StandardCheckpointHandler().metadata(state).tree

    def _tidy(self) -> None:
        with self._writing():
            self._folder.mkdir(parents=True, exist_ok=True)
            for unfinished in self._folder.glob("[0-9]*"):
                is_ours = re.fullmatch(rf"\d+(?:{_UNFINISHED}.*)?", unfinished.name)
                if is_ours and not is_whole(unfinished):
                    logger.warning("%s was only half written, and is removed.", unfinished)
                    _remove(unfinished)

    def _check_and_prune(self, saved: _Saving) -> None:
        try:
            if _shapes(self._described(saved.step)["params"]) != saved.shapes:
                raise ValueError("some weights are missing")
        except Exception as error:  # Orbax raises many types
            _remove(self._folder / str(saved.step))
            raise OSError(
                f"the checkpoint of step {saved.step} could not be read back from {self._folder} "
                f"({first_line(error)[:200]}), and was removed. The earlier ones are kept."
            ) from error
        with self._writing():
            for old in self.steps()[: -(self._keep or 1)]:
                if old not in saved.best:
                    _remove(self._folder / str(old))

    def _read(self, step: int, item: str, how: Any) -> Any:
        with self._reading(step):
            asked = ocp.args.Composite(**{item: how})
            return self._orbax.restore(self._plain / str(step), args=asked)[item]

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # TensorStore puts the system's reason in the middle of a long line.
            reason = re.search(r"(?:OS error |os_error_code=')(\d+)", str(error))
            cause = os.strerror(int(reason[1])) if reason else first_line(error)[:200]
            raise OSError(
                f"cannot save a checkpoint in {self._folder} ({cause}). The earlier ones are "
                "whole: once that is mended, the same command resumes."
            ) from error

    @contextlib.contextmanager
    def _reading(self, step: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Orbax raises many types, a bare Exception among them
            raise Damaged(
                f"{self._folder / str(step)}, the checkpoint of step {step}, cannot be restored "
                f"({first_line(error)[:200]})."
            ) from error


def _stored_allocator(described: Any) -> State:
    """Arrays of the shapes that a checkpoint has."""
    return {
        name: np.zeros(x.shape, x.dtype) for name, x in (described.get("allocator") or {}).items()
    }


def _remove(checkpoint: Path) -> None:
    """It first stops counting as whole, in case the run is killed meanwhile."""
    if in_bucket(checkpoint):
        (checkpoint / "commit_success.txt").unlink(missing_ok=True)
        epath.Path(checkpoint).rmtree()
    else:
        shutil.rmtree(checkpoint.rename(checkpoint.with_suffix(_UNFINISHED)))


@functools.cache
def _silence_closed_event_loops() -> None:
    """TensorStore may report to one of Orbax's event loops after it has closed. Nothing is lost."""
    earlier = sys.unraisablehook

    def hook(unraisable: Any) -> None:
        if unraisable.object is not None or str(unraisable.exc_value) != "Event loop is closed":
            earlier(unraisable)

    sys.unraisablehook = hook


def _checksums(items: dict[str, Any]) -> dict[str, str]:
    """The learner's are computed on the devices, and the others on the host."""

    def of(name: str, item: Any) -> str:
        if name == "format":
            return hashlib.sha256(json.dumps(item, sort_keys=True).encode()).hexdigest()
        if name == "allocator":
            leaves = (np.asarray(x).tobytes() for x in jax.tree.leaves(item))
            return hashlib.sha256(b"".join(leaves)).hexdigest()
        return checksum(item)

    return {name: of(name, item) for name, item in items.items() if item is not None}


def _shapes(tree: Any) -> dict[str, tuple[int, ...]]:
    return {jax.tree_util.keystr(at): tuple(x.shape) for at, x in jax.tree.leaves_with_path(tree)}


def _arrays(state: RunState) -> dict[str, Any]:
    arrays = {**state.learner._asdict(), "allocator": state.allocator}
    if state.learner.frozen is None:  # only a LoRA run's checkpoint has this entry
        del arrays["frozen"]
    return arrays | ({LAGGED: state.lagged_params} if state.lagged_params else {})
