"""Opens a checkpoint: its config, and the headers of its shards."""

import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from model_registry import ModelConfig, hub_id
from quantizer.core import QuantizeError, log, natural_key, some
from quantizer.formats import CONFIG, INDEX, MANIFEST, Manifest, parse_json, parse_manifest

from .detection import resolve
from .header import MAX_JSON_BYTES, Stored, read_header
from .store import Folder, Store
from .tensors import Logical

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_NUMBERED = re.compile(r"(.*?)(\d+)-of-(\d+)\.safetensors")


@dataclass(frozen=True, eq=False)
class Checkpoint:
    store: Store
    config: dict[str, Any]
    index: dict[str, Any] | None
    stored: dict[str, Stored]
    notes: tuple[str, ...]

    @cached_property
    def tensors(self) -> dict[str, Logical]:
        return resolve(self.stored, self.config)

    @cached_property
    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.stored.values()}, key=natural_key)

    @cached_property
    def sizes(self) -> ModelConfig:
        return ModelConfig(self.config)

    def paths(self) -> dict[str, Path]:
        return {file: self.store.path(file) for file in self.shards}


def open_store(model: str | Path, revision: str | None = None) -> Store:
    path = Path(model)
    if str(model).strip() and path.is_dir():
        if revision:
            raise QuantizeError(f"--revision applies to Hub models, but {model} is a local folder")
        return Folder(path)
    if path.is_file():
        _refuse_other_weights([path.name], str(path))
        raise QuantizeError(f"{model} is a file; pass the folder that holds config.json and the weights")
    from .hub import open_repository, parse_reference  # The Hub client is slow to import.

    reference = None if isinstance(model, Path) else parse_reference(hub_id(model) or model)
    if reference is None:
        raise QuantizeError(f"{model} is not a folder, a Hub id (ORG/NAME) or a name in `quantize list`")
    if revision and reference[1] not in (None, revision):
        log.warning(f"--revision {revision} is used, not the {reference[1]} in the address")
    return open_repository(reference[0], revision or reference[1])


def open_checkpoint(model: str | Path, revision: str | None = None) -> Checkpoint:
    store = open_store(model, revision)
    shards = [file for file in store.files if file.endswith(".safetensors") and "/" not in file]
    if not shards and INDEX not in store.files:
        _refuse_other_weights(store.files, str(model))
        unfinished = "an unfinished run; run its command again" if ".partial/" in store.files else ""
        raise QuantizeError(f"{model} holds {unfinished or 'no .safetensors file; pass a model folder'}")
    if CONFIG not in store.files:
        raise QuantizeError(f"{model} has no {CONFIG}; it is unfinished, or not a model folder")
    config = read_json(store, CONFIG)
    index = read_json(store, INDEX, unique_keys=True) if INDEX in store.files else None
    listed = _listed_shards(index, store) if index is not None else _unindexed_shards(shards)
    stored = _read_shards(store, listed)
    if index is not None and (absent := index["weight_map"].keys() - stored.keys()):
        raise QuantizeError(f"{INDEX} lists {some(absent)}, which no shard holds; download the model again")
    notes = _adopt_omitted(store, [file for file in shards if file not in listed], stored)
    if not stored:
        raise QuantizeError(f"{model} holds no tensors; download it again")
    return Checkpoint(store, config, index, stored, tuple(notes))


def read_json(store: Store, file: str, unique_keys: bool = False) -> dict[str, Any]:
    path = store.path(file)
    if path.stat().st_size > MAX_JSON_BYTES:
        raise QuantizeError(f"{file} is above the limit of {MAX_JSON_BYTES >> 20} MiB; download it again")
    return parse_json(path.read_bytes(), file, unique_keys)


def read_manifest(store: Store) -> Manifest | None:
    return parse_manifest(read_json(store, MANIFEST)) if MANIFEST in store.files else None


def _refuse_other_weights(files: list[str], where: str) -> None:
    if gguf := [file for file in files if file.endswith(".gguf")]:
        raise QuantizeError(f"{where} holds GGUF ({gguf[0]}), which cannot be read; use the original safetensors")
    if pickles := [file for file in files if file.endswith(PICKLES)]:
        raise QuantizeError(
            f"{where} holds only pickles ({pickles[0]}), which can run code and are never opened; "
            "use or convert to a safetensors copy"
        )


def _listed_shards(index: dict[str, Any], store: Store) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise QuantizeError(f"{INDEX} has no weight_map of tensor names to files; mend or remove it")
    files, present = sorted(set(weight_map.values())), set(store.files)
    for file in files:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or "\\" in file:
            raise QuantizeError(f"{INDEX} names the shard {file!r}, outside the model's folder; mend the index")
        if path.as_posix() not in present:
            raise QuantizeError(f"the shard {file} is missing, though {INDEX} lists it; download it")
    return sorted({PurePosixPath(file).as_posix() for file in files})


def _unindexed_shards(files: list[str]) -> list[str]:
    if "model.safetensors" in files:
        return ["model.safetensors"]
    numbered = [match for file in files if (match := _NUMBERED.fullmatch(file))]
    if not numbered:
        return files
    # Totals in names are unreliable (MiniMax-M2.7's is), but without an index they are all there is.
    numbers, total = {int(match[2]) for match in numbered}, int(numbered[0][3])
    last = max(numbers) if 0 in numbers else min(total, 100_000)
    if missing := [number for number in range(1, last + 1) if number not in numbers]:
        name = f"{numbered[0][1]}{missing[0]:0{len(numbered[0][2])}}-of-{numbered[0][3]}.safetensors"
        raise QuantizeError(f"the shard {name} is missing; download it, or the index that says it is not needed")
    return [match[0] for match in numbered]


def _headers(store: Store, files: Iterable[str]) -> list[list[Stored]]:
    with ThreadPoolExecutor(1 if isinstance(store, Folder) else 8) as pool:
        return list(pool.map(lambda file: read_header(file, partial(store.read, file)), files))


def _read_shards(store: Store, files: list[str]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for header in _headers(store, files):
        for tensor in header:
            if (first := stored.setdefault(tensor.name, tensor)) is not tensor:
                raise QuantizeError(f"{tensor.name} is in both {first.file} and {tensor.file}; remove the stale shard")
    return stored


def _adopt_omitted(store: Store, files: list[str], stored: dict[str, Stored]) -> list[str]:
    """A file outside the index is either more of the model, such as an MTP head, or another copy of it."""
    notes = []
    for file in files:
        if file.startswith(("consolidated", "adapter_")):
            continue
        header = read_header(file, partial(store.read, file))
        known = [tensor.name for tensor in header if tensor.name in stored]
        if 2 * len(known) > len(header) and not any("mtp" in t.name for t in header if t.name not in stored):
            continue
        stored |= {tensor.name: tensor for tensor in header if tensor.name not in stored}
        repeats = f", except the repeated {some(known)}" if known else ""
        notes.append(f"{file} is not in the source's index; its tensors are included{repeats}")
    return notes
