"""Opens a checkpoint: its config, and the headers of its shards."""

import re
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from model_registry import ModelConfig, hub_id
from quantizer.core import QuantizeError, log, natural_key, some
from quantizer.formats import (
    CONFIG,
    INDEX,
    MANIFEST,
    NEEDS_PACKAGE,
    WEIGHTS_KEY,
    Manifest,
    digest,
    parse_json,
    parse_manifest,
)

from .detection import resolve
from .header import MAX_JSON_BYTES, Stored, read_header
from .integrity import Integrity
from .store import Folder, Store
from .tensors import Logical

PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
# These work with files of their own, and are part of the model only if nothing else is there.
_SEPARATE = ("consolidated", "adapter_", "optimizer.safetensors")
_SINGLE = "model.safetensors"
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

    @cached_property
    def integrity(self) -> Integrity:
        return Integrity(self.store.name, read_manifest(self.store), self.stored.values())

    def paths(self) -> dict[str, Path]:
        """Of every shard, once its checksums have passed."""
        self.integrity.require(paths := {file: self.store.path(file) for file in self.shards})
        return paths

    def stamp(self) -> str:
        """Changes when the tensors may have."""
        return digest([self.store.stamp(), self.shards, self.config])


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
    shards = [file for file in store.files if re.fullmatch(r"(?!\._)[^/]*\.safetensors", file)]
    shards = [file for file in shards if not file.startswith(_SEPARATE)] or shards
    if not shards and INDEX not in store.files:
        _refuse_other_weights(store.files, str(model))
        unfinished = "an unfinished run; run its command again" if ".partial/" in store.files else ""
        raise QuantizeError(f"{model} holds {unfinished or 'no .safetensors file; pass a model folder'}")
    if CONFIG not in store.files:
        raise QuantizeError(f"{model} has no {CONFIG}; it is unfinished, or not a model folder")
    config = read_json(store, CONFIG)
    index = read_json(store, INDEX, unique_keys=True) if INDEX in store.files else None
    stored, notes = _read_indexed(store, index, shards) if index is not None else (_read_unindexed(store, shards), [])
    read = {tensor.file for tensor in stored.values()}
    for files in shard_sets(file for file in shards if file not in read and not file.startswith(_SEPARATE)):
        more, own = _omitted(store, files, stored)
        stored, notes = stored | more, notes + own
    # transformers would look for that file in the output.
    if (named := config.pop(WEIGHTS_KEY, None)) and named != NEEDS_PACKAGE:
        notes.append(f"{WEIGHTS_KEY} ({named}) in {CONFIG} is left out; the weights are those of {some(read)}")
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


def _listed_shards(index: dict[str, Any]) -> list[str]:
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise QuantizeError(f"{INDEX} has no weight_map of tensor names to files; mend or remove it")
    files = sorted(set(weight_map.values()))
    for file in files:
        path = PurePosixPath(file)
        if path.is_absolute() or ".." in path.parts or "\\" in file:
            raise QuantizeError(f"{INDEX} names the shard {file!r}, outside the model's folder; mend the index")
    return sorted({PurePosixPath(file).as_posix() for file in files})


def _read_indexed(store: Store, index: dict[str, Any], shards: list[str]) -> tuple[dict[str, Stored], list[str]]:
    listed = _listed_shards(index)
    if not (missing := sorted(set(listed) - set(store.files))):
        stored = _read_shards(store, listed)
        if absent := index["weight_map"].keys() - stored.keys():
            raise QuantizeError(f"{INDEX} lists {some(absent)}, which no shard holds; download the model again")
        return stored, []
    # Saving a model again in other shards leaves the old index behind.
    fault = f"the shard {missing[0]} is missing, though {INDEX} lists it"
    others = [file for file in shards if file not in listed and (file == _SINGLE or _NUMBERED.fullmatch(file))]
    if not others:
        raise QuantizeError(f"{fault}; download it")
    stored = _read_unindexed(store, others)
    files, held, wanted = some({t.file for t in stored.values()}), _modules(stored), _modules(index["weight_map"])
    if (lacking := wanted - held) and (wanted & held or len(missing) < len(listed)):
        raise QuantizeError(f"{fault}, and {files} lacks {some(lacking)}; download it, or remove the index if stale")
    return stored, [f"{INDEX} is stale and is ignored ({missing[0]} is not there); the weights are those of {files}"]


def _modules(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[0] or name for name in names}


def _read_unindexed(store: Store, files: list[str]) -> dict[str, Stored]:
    return _read_shards(store, _unindexed_shards(files))


def _unindexed_shards(files: list[str]) -> list[str]:
    if _SINGLE in files:
        return [_SINGLE]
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


def shard_sets(files: Iterable[str]) -> list[list[str]]:
    """Numbered shards belong together; any other file stands alone."""
    sets = defaultdict(list)
    for file in files:
        sets[_NUMBERED.sub(r"\1/\3", file)].append(file)
    return list(sets.values())


def read_headers(store: Store, files: Iterable[str]) -> list[list[Stored]]:
    with ThreadPoolExecutor(1 if isinstance(store, Folder) else 8) as pool:
        return list(pool.map(lambda file: read_header(file, partial(store.read, file)), files))


def _read_shards(store: Store, files: list[str]) -> dict[str, Stored]:
    stored: dict[str, Stored] = {}
    for header in read_headers(store, files):
        for tensor in header:
            if (first := stored.setdefault(tensor.name, tensor)) is not tensor:
                raise QuantizeError(f"{tensor.name} is in both {first.file} and {tensor.file}; remove the stale shard")
    return stored


def _omitted(store: Store, files: list[str], stored: dict[str, Stored]) -> tuple[dict[str, Stored], list[str]]:
    """Files outside the index are either more of the model, such as an MTP head, or another version of it."""
    tensors = _read_shards(store, files)
    new = {name: tensor for name, tensor in tensors.items() if name not in stored}
    known = tensors.keys() - new.keys()
    repeated = _modules(known)
    # By module, since a quantized version has several tensors for each weight.
    if not new or (2 * len(repeated) > len(_modules(tensors)) and not any("mtp" in name for name in new)):
        return {}, [f"{some(files)} mostly repeats the model, so its {some(new)} is left out too"] if new else []
    repeats = f", except the repeated {some(known)}" if known else ""
    return new, [f"{some(files)} is not in the source's index; its tensors are included{repeats}"]
