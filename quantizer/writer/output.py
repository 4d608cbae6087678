"""What the workers do not write: the shards' headers before them, and every other file after them."""

import os
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from model_registry import compress, defining_settings
from quantizer.core import VERSION, QuantizeError, file_checksum, size, sync_file
from quantizer.formats import CONFIG, INDEX, MANIFEST, digest, json_bytes
from quantizer.formats.manifest import FORMAT_VERSION, Manifest, Run, Stack
from quantizer.planning import Shard

from .checksums import shard_checksums
from .journal import Journal, UnitResult
from .staging import Staging

_SIDE_FILE_ROOM = 1 << 20


def open_shards(shards: list[Shard], staging: Staging, other_bytes: int) -> Journal:
    check_disk(shards, staging, other_bytes)
    staging.begin()
    _create(shards, staging.files, staging.work / "journal")
    return Journal(staging.work / "journal", staging.files)


def check_disk(shards: list[Shard], staging: Staging, other_bytes: int) -> None:
    written = sum(path.stat().st_blocks * 512 for path in staging.work.rglob("*") if path.is_file())
    needed = sum(shard.size for shard in shards) + other_bytes + _SIDE_FILE_ROOM - written
    if needed > (free := shutil.disk_usage(staging.files).free):
        raise QuantizeError(
            f"the output needs {size(needed)} more disk space, and {staging.output.parent} has {size(free)} free; "
            "free some space or choose another --output"
        )


def _create(shards: list[Shard], folder: Path, journal: Path) -> None:
    """Makes the shards that are not there. A journal cannot vouch for those."""
    missing = [s for s in shards if not (folder / s.file).exists() or (folder / s.file).stat().st_size != s.size]
    if missing:
        journal.unlink(missing_ok=True)
    for shard in missing:
        with (folder / shard.file).open("wb") as stream:
            stream.write(shard.header)
            stream.flush()
            os.fsync(stream.fileno())
            stream.truncate(shard.size)  # Last, so that the right size implies a header.
    sync_file(folder)


def write_side_files(
    folder: Path,
    shards: list[Shard],
    results: Iterable[UnitResult],
    config: dict[str, Any],
    files: Mapping[str, Path | bytes],
    stacks: dict[str, Stack],
    run: Run,
) -> None:
    slots = [slot for shard in shards for slot in shard.slots]
    index = {
        "metadata": {"total_size": sum(slot.nbytes for slot in slots)},
        "weight_map": dict(sorted((slot.name, shard.file) for shard in shards for slot in shard.slots)),
    }
    files = {**files, INDEX: json_bytes(index), CONFIG: json_bytes(config)}
    for name, content in files.items():
        _write(folder / name, content)
    entry = config.get("quantization_config")
    manifest = Manifest(
        format_version=FORMAT_VERSION,
        version=VERSION,
        config_digest=entry and digest(entry),
        settings=defining_settings(config),
        names=compress(slot.name for slot in slots),
        stacks=stacks,
        shards=shard_checksums(shards, results),
        files={name: file_checksum(folder / name) for name in sorted(files)},
        run=run,
    )
    _write(folder / MANIFEST, manifest.to_bytes())


def _write(path: Path, content: Path | bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, bytes):
        path.write_bytes(content)
    else:
        shutil.copyfile(content, path)
    sync_file(path)
