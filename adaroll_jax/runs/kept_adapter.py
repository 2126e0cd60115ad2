"""What a run keeps of the PEFT folder that it began from, which may later change or go."""

from pathlib import Path
from typing import Any

from etils import epath

from adaroll_jax.base.paths import naming
from adaroll_jax.model.source_adapter import SourceAdapter
from adaroll_jax.runs.records import read_record, write_record

_FOLDER, _RECORD = "source_adapter", "adapter.json"


def keep_adapter(run: Path, adapter: SourceAdapter | None) -> None:
    """The record goes last, so a run that is killed meanwhile has kept all or nothing."""
    folder, record = run / _FOLDER, run / _FOLDER / _RECORD
    before = kept_adapter(run)
    if before and not (adapter and adapter.companions == before.companions):
        record.unlink()  # of a start that failed before its first checkpoint
        epath.Path(folder).rmtree()
    if adapter is None or adapter == before:
        return
    if not record.exists():
        with naming(folder):
            folder.mkdir(exist_ok=True)
            for name, content in adapter.companions.items():
                (folder / name).write_bytes(content)
    write_record(record, adapter._asdict() | {"companions": sorted(adapter.companions)})


def kept_adapter(run: Path) -> SourceAdapter | None:
    def adapter_of(record: dict[str, Any]) -> SourceAdapter:
        return SourceAdapter(*(record[name] for name in SourceAdapter._fields))

    if not (record := read_record(run / _FOLDER / _RECORD, adapter_of)):
        return None
    files = [run / _FOLDER / Path(name).name for name in record["companions"]]
    with naming(run / _FOLDER, "read"):
        return adapter_of(record | {"companions": {x.name: x.read_bytes() for x in files}})
