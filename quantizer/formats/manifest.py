"""`nibblewise.json`: what an output holds, for verify, dequantize and --overwrite."""

import base64
import hashlib
import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from quantizer.checkpoint.checkpoint import read_json
from quantizer.checkpoint.side_files import MANIFEST
from quantizer.checkpoint.store import Store
from quantizer.core.errors import QuantizeError

FORMAT_VERSION = 1


@dataclass(kw_only=True)
class Manifest:
    version: str
    # Of the quantization_config that was written; None for a dequantized copy.
    config_digest: str | None
    names: list[str]  # every tensor, as brace patterns
    # Each source tensor that was cut into experts: its `experts` count, `parts` and whether `transposed`.
    stacks: dict[str, dict[str, Any]]
    shards: dict[str, dict[str, Any]]  # `header`: a CRC-32; `tensors`: one for each, in file order
    files: dict[str, int]  # the CRC-32 of every other file
    run: dict[str, Any] = field(default_factory=dict)  # source, options, sizes and errors

    def to_bytes(self) -> bytes:
        return json_bytes({"format_version": FORMAT_VERSION, **asdict(self)})


def read_manifest(store: Store) -> Manifest | None:
    if MANIFEST not in store.files:
        return None
    raw = read_json(store, MANIFEST)
    if (version := raw.pop("format_version", None)) != FORMAT_VERSION:
        raise QuantizeError(f"{MANIFEST} has format_version {version!r}, unknown here; upgrade nibblewise")
    try:
        manifest = Manifest(**raw)
        for shard in manifest.shards.values():
            unpack_checksums(shard["tensors"]), int(shard["header"])
        for stack in manifest.stacks.values():
            int(stack["experts"]), list(stack["parts"]), bool(stack["transposed"])
        list(map(int, manifest.files.values())), "".join(manifest.names), dict(manifest.run)
        list(map(float, dict(manifest.run.get("worst", ())).values()))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QuantizeError(f"{MANIFEST} is damaged ({error}); restore it or quantize again") from error
    return manifest


def json_bytes(value: Any) -> bytes:
    return (json.dumps(value, indent=2) + "\n").encode()


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def pack_checksums(checksums: Iterable[int]) -> str:
    return base64.b64encode(np.array(list(checksums), "<u4").tobytes()).decode()


def unpack_checksums(text: str) -> list[int]:
    return list(np.frombuffer(base64.b64decode(text), "<u4").tolist())
