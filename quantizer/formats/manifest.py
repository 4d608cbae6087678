"""`nibblewise.json`: what an output holds, for verify, dequantize and --overwrite."""

import base64
from collections.abc import Iterable, Mapping
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, BaseModel

from quantizer.core import RoleSummary

from .documents import checked, json_bytes
from .names import MANIFEST

FORMAT_VERSION = 2
UNQUANTIZED = "unquantized"  # The scheme of a run whose model fitted as it was.
_FLAGS_OF_VERSION_1 = {"--calibrate": "calibrate", "--calibrate-text": "calibrate", "--family": "family"}


class Stack(BaseModel, frozen=True):
    """A source tensor that was cut into experts. With no experts, a matrix that was transposed to be quantized."""

    experts: int
    parts: tuple[str, ...]
    transposed: bool


class ShardChecksums(BaseModel, frozen=True):
    header: int  # a CRC-32
    tensors: Annotated[str, AfterValidator(lambda text: pack_checksums(unpack_checksums(text)))]  # in file order


class Source(BaseModel, frozen=True):
    name: str = ""
    repo: str | None = None
    revision: str | None = None


class Run(BaseModel, frozen=True):
    """A dequantized copy records none of this."""

    source: Source = Source()
    layers: int | None = None
    command: str = ""
    options: dict[str, Any] = {}  # those that shape the output and are not at their default
    scheme: str = ""
    layout: str = ""
    output_bytes: int = 0
    bits_per_weight: float = 0.0
    relative_mse: float | None = None
    roles: tuple[RoleSummary, ...] = ()
    worst: tuple[tuple[str, float], ...] = ()
    tensor_parallel: str = ""
    serve_flags: tuple[str, ...] = ()
    serve_variables: tuple[str, ...] = ()
    left_out: tuple[str, ...] = ()  # the source's tensors, as brace patterns


class Manifest(BaseModel, frozen=True):
    format_version: int
    version: str
    config_digest: str | None  # of the quantization_config that was written
    settings: dict[str, Any] | None = None  # those of config.json that say what the weights are
    names: list[str]  # every tensor, as brace patterns
    stacks: dict[str, Stack]
    shards: dict[str, ShardChecksums]
    files: dict[str, int]  # the CRC-32 of every other file
    run: Run = Run()

    def to_bytes(self) -> bytes:
        return json_bytes(self.model_dump(exclude_unset=True))


def parse_manifest(raw: Mapping[str, Any]) -> Manifest:
    manifest = checked(Manifest, raw, MANIFEST, FORMAT_VERSION, "restore it or quantize again")
    if manifest.format_version == 1:
        # Version 1 has the options only inside the command, and these are the ones that readers ask for.
        words = manifest.run.command.split()
        options = {name: True for flag, name in _FLAGS_OF_VERSION_1.items() if flag in words}
        return manifest.model_copy(update={"run": manifest.run.model_copy(update={"options": options})})
    return manifest


def pack_checksums(checksums: Iterable[int]) -> str:
    return base64.b64encode(np.array(list(checksums), "<u4").tobytes()).decode()


def unpack_checksums(text: str) -> list[int]:
    return list(np.frombuffer(base64.b64decode(text), "<u4").tolist())
