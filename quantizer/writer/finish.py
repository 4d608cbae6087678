"""Writes everything beside the shards: copies, index, config and manifest."""

import shutil
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_registry.patterns import compress
from quantizer.checkpoint.checkpoint import CONFIG, INDEX
from quantizer.checkpoint.side_files import MANIFEST
from quantizer.core.files import sync_file
from quantizer.core.version import VERSION
from quantizer.execution.units import Outcome, Unit
from quantizer.formats.manifest import Manifest, digest, json_bytes, pack_checksums
from quantizer.planning.tasks import Shard

from .checksums import file_checksum, tensor_checksums


def shard_checksums(shards: list[Shard], units: list[Unit], outcomes: list[Outcome]) -> dict[str, dict[str, Any]]:
    spans: dict[str, list[tuple[int, int, int]]] = defaultdict(list)
    for unit, outcome in zip(units, outcomes, strict=True):
        spans[unit.output_file] += outcome.spans
    return {
        s.file: {"header": zlib.crc32(s.header), "tensors": pack_checksums(tensor_checksums(s, spans[s.file]))}
        for s in shards
    }


def write_side_files(
    folder: Path,
    shards: list[Shard],
    checksums: dict[str, dict[str, Any]],
    config: dict[str, Any],
    files: Mapping[str, Path | bytes],
    stacks: dict[str, dict[str, Any]],
    run: dict[str, Any],
) -> None:
    slots = [slot for shard in shards for slot in shard.slots]
    index = {
        "metadata": {"total_size": sum(slot.nbytes for slot in slots)},
        "weight_map": dict(sorted((slot.name, slot.file) for slot in slots)),
    }
    files = {**files, INDEX: json_bytes(index), CONFIG: json_bytes(config)}
    for name, content in files.items():
        _write(folder / name, content)
    entry = config.get("quantization_config")
    manifest = Manifest(
        version=VERSION,
        config_digest=entry and digest(entry),
        names=compress(slot.name for slot in slots),
        stacks=stacks,
        shards=checksums,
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
