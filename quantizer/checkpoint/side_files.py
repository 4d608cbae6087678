"""Sorts the files beside the weights into those to copy and those to skip."""

from pathlib import PurePosixPath

from quantizer.formats import CONFIG, INDEX, KERNELS, MANIFEST, TUNING

from .checkpoint import PICKLES, Checkpoint
from .store import VERSION_CONTROL

_WEIGHTS = (".safetensors", ".gguf", ".onnx", ".onnx_data", ".h5", ".msgpack", ".npz", ".ot", ".tflite", *PICKLES)
_STALE = (
    *(MANIFEST, TUNING, "hf_quant_config.json", "quantize_config.json", "quant_config.json"),
    *("quantization_config.json", "jang_config.json", "recipe.yaml", "quant_log.csv"),
)


def _reason_to_skip(file: str) -> str | None:
    path = PurePosixPath(file)
    if any(part in VERSION_CONTROL for part in path.parts):
        return "version control or cache"
    if file.endswith("/"):
        return "a link to a folder"
    if path.name.removesuffix(".index.json").endswith(_WEIGHTS) and not path.name.startswith("token"):
        return "another copy of the weights"
    if file in _STALE or file.startswith(f"{KERNELS}/nibblewise-"):
        return "stale quantization metadata"
    return None


def side_files(checkpoint: Checkpoint) -> tuple[list[str], dict[str, str]]:
    """The files to copy, and the reason for each that is not."""
    consumed = {CONFIG, INDEX, *checkpoint.shards}
    reasons = {file: _reason_to_skip(file) for file in checkpoint.store.files if file not in consumed}
    return [file for file, why in reasons.items() if not why], {file: why for file, why in reasons.items() if why}
