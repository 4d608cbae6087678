"""Writes everything beside the shards: copies, index, config and manifest."""

import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from model_registry import compress
from quantizer.core import VERSION, sync_file
from quantizer.formats import CONFIG, INDEX, MANIFEST, digest, json_bytes
from quantizer.formats.manifest import FORMAT_VERSION, Manifest, Run, Stack
from quantizer.planning import Shard

from .checksums import file_checksum, shard_checksums
from .journal import UnitResult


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
