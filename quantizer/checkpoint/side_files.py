"""Sorts the files beside the weights into those to copy and those to skip."""

import re
from collections import defaultdict
from pathlib import PurePosixPath
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from quantizer.core import QuantizeError, some
from quantizer.formats import CONFIG, INDEX, KERNELS, MANIFEST, TUNING

from .checkpoint import PICKLES, Checkpoint, read_headers, shard_sets
from .header import DTYPES, FLOATS, Stored
from .store import VERSION_CONTROL, Folder, Store

_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".npz", ".ot", ".tflite", *PICKLES)
_STALE = (
    *(MANIFEST, TUNING, "hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("quantization_config.json", "jang_config.json", "recipe.yaml", "quant_log.csv"),
)
_COPY, _EXPORT, _TRAINING = "another copy of the weights", "the model in another format", "training state"
_OTHER_VALUES = "other values for the model's tensors"
# Only safetensors can be looked into, so the other formats are told by the names that their tools give them.
_FOLDERS = {
    _EXPORT: r"original|onnx|openvino|coreml|metal|gguf|tflite|.*\.mlpackage|.*\.mlmodelc",
    _TRAINING: r"checkpoint-\d+|global_step\d+",
}
_FILES = {
    _EXPORT: r"((pytorch_|tf_|flax_|rust_|openvino_)?model|consolidated)([-.]\d+|-of|\.(fp|bf)\d+)*"
    r"\.(bin|pth?|ckpt|h5|msgpack|ot|npz|tflite|xml)(\.index(\.\w+)?\.json)?"
    r"|consolidated[^/]*\.safetensors(\.index\.json)?|(decoder_)?model\w*\.onnx([._]data\w*)?|.*\.gguf",
    _TRAINING: r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.(pth?|bin|safetensors)",
    "an index of other shards": r"model\.safetensors\.index\.\w+\.json|model\.\w+\.safetensors\.index\.json",
    "macOS metadata": r"(.*/)?\._[^/]*",
}
_SAMPLED_TENSORS, _SAMPLED_BYTES = 64, 1024


class SideFiles(NamedTuple):
    copied: list[str]
    skipped: dict[str, str]  # with the reason
    notes: list[str]
    weights: list[str]  # those of the copied files that may be large

    def nbytes(self, store: Store) -> int:
        return sum(store.read(file, 0, 1)[1] for file in self.weights)


_found = WeakKeyDictionary[Checkpoint, SideFiles]()


def side_files(checkpoint: Checkpoint) -> SideFiles:
    """Every stage of a run asks, and answering may read files."""
    if checkpoint not in _found:
        _found[checkpoint] = _sorted_out(checkpoint)
    return _found[checkpoint]


def _sorted_out(checkpoint: Checkpoint) -> SideFiles:
    store, consumed = checkpoint.store, {CONFIG, INDEX, *checkpoint.shards}
    files = [file for file in store.files if file not in consumed]
    with_weights = {file.partition("/")[0] for file in files if "/" in file and file.endswith(_WEIGHTS)}
    skipped = {file: why for file in files if (why := _by_name(file, with_weights))}
    if "params.json" in files and any(file.startswith("consolidated") for file in skipped):
        skipped["params.json"] = _EXPORT  # Mistral's config for those weights, which vLLM would prefer to ours.
    skipped |= _by_content(checkpoint, [file for file in files if file not in skipped])
    copied, notes = [file for file in files if file not in skipped], []
    if isinstance(store, Folder):
        for file in copied:
            store.path(file)  # Refuses a broken link before the work.
    if weights := [file for file in copied if file.endswith(_WEIGHTS) and not file.startswith("token")]:
        notes.append(f"not among the model's tensors, so copied unchanged: {some(weights, 20)}")
    if others := [file for file, why in skipped.items() if why == _OTHER_VALUES]:
        notes.append(f"{some(others)} holds {_OTHER_VALUES} than {some(checkpoint.shards)}, and is not used")
    return SideFiles(copied, dict(sorted(skipped.items())), notes, weights)


def _by_name(file: str, folders_with_weights: set[str]) -> str | None:
    parts = PurePosixPath(file).parts
    if any(part in VERSION_CONTROL for part in parts):
        return "version control or cache"
    if file.endswith("/"):
        return "a link to a folder"
    if file in _STALE or file.startswith(f"{KERNELS}/nibblewise-"):
        return "stale quantization metadata"
    reasons = [
        why for why, name in _FOLDERS.items() if parts[0] in folders_with_weights and re.fullmatch(name, parts[0])
    ]
    reasons += [why for why, name in _FILES.items() if re.fullmatch(name, file)]
    return reasons[0] if reasons else None


def _by_content(checkpoint: Checkpoint, files: list[str]) -> dict[str, str]:
    folders, skipped = defaultdict[str, list[str]](list), dict[str, str]()
    for file in files:
        folders[file.rpartition("/")[0]].append(file)
    # What `open_checkpoint` has passed over repeats the model's names, and a loader might take it for the model.
    beside = [file for file in folders.pop("", []) if file.endswith(".safetensors") and not file.startswith("adapter_")]
    for shards in shard_sets(beside):
        skipped |= dict.fromkeys(shards, _COPY if _is_copy(checkpoint, shards, whole=False) else _OTHER_VALUES)
    for own in folders.values():
        shards = [file for file in own if file.endswith(".safetensors")]
        if shards and _is_copy(checkpoint, shards, whole=True):
            skipped |= {file: _COPY for file in own if file in shards or not file.endswith(_WEIGHTS)}
    return skipped


def _is_copy(checkpoint: Checkpoint, files: list[str], whole: bool) -> bool:
    """Whether they hold the model's tensors, at any precision. The values are sampled."""
    store, ours = checkpoint.store, checkpoint.stored
    try:
        theirs = [tensor for header in read_headers(store, files) for tensor in header]
    except QuantizeError:
        return False
    if whole and {tensor.name for tensor in theirs} != ours.keys():
        return False
    return all(tensor.name in ours and tensor.shape == ours[tensor.name].shape for tensor in theirs) and all(
        _start_alike(store, tensor, ours[tensor.name]) for tensor in theirs[:: len(theirs) // _SAMPLED_TENSORS + 1]
    )


def _start_alike(store: Store, a: Stored, b: Stored) -> bool:
    starts = [store.read(t.file, t.offset, min(t.nbytes, _SAMPLED_BYTES))[0] if t.nbytes else b"" for t in (a, b)]
    if a.dtype == b.dtype or a.dtype not in FLOATS or b.dtype not in FLOATS or not a.nbytes:
        return starts[0] == starts[1]
    x, y = (
        torch.frombuffer(bytearray(data), dtype=DTYPES[t.dtype])[: _SAMPLED_BYTES // 4].float()
        for data, t in zip(starts, (a, b), strict=True)
    )
    return torch.allclose(x, y, rtol=2**-7, atol=2**-24)  # BF16's rounding, and F16's least number
