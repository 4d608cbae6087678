"""Finds the files beside the shards that changed, went missing, or do not belong."""

from collections.abc import Iterable
from pathlib import PurePosixPath

from quantizer.checkpoint import Checkpoint, quantization_config
from quantizer.core import file_checksum
from quantizer.formats import CARD, CONFIG, INDEX, PLUGIN_METHOD, Manifest

# People adjust these on purpose; what in them bears on the weights is checked by its meaning.
_SETTINGS = (CONFIG, INDEX, "generation_config.json", "tokenizer_config.json", "chat_template.jinja")
_FREE_TO_CHANGE = (CARD, ".gitattributes")


def check_files(checkpoint: Checkpoint, manifest: Manifest, files: Iterable[str]) -> tuple[list[str], list[str]]:
    """Problems, and notes."""
    problems, notes = [], []
    for file in files:
        if file in _FREE_TO_CHANGE or file not in manifest.files:
            continue
        if file not in checkpoint.store.files:
            problems.append(f"{file} is missing")
        elif file_checksum(checkpoint.store.path(file)) != manifest.files[file]:
            if file in _SETTINGS:
                notes.append(f"{file} was changed after it was written")
            else:
                problems.append(f"{file} fails its checksum; download or copy it again")
    return problems, notes


def stray_weights(checkpoint: Checkpoint, manifest: Manifest | None) -> list[str]:
    """Files that a loader would take instead of the shards, or on top of them.

    transformers prefers model.safetensors to an index, and applies an adapter. vLLM prefers consolidated*.safetensors,
    wherever it lies. Without an index, and in some servers with one, every .safetensors file is loaded.
    """
    own = {*checkpoint.shards, *(manifest.files if manifest else ())}
    others = [PurePosixPath(file) for file in checkpoint.store.files if file not in own]
    weights = [path for path in others if path.suffix == ".safetensors" and not path.name.startswith("._")]
    if manifest or quantization_config(checkpoint.config).get("quant_method") == PLUGIN_METHOD:
        strays = [path for path in weights if len(path.parts) == 1 or path.name.startswith("consolidated")]
    else:  # Mistral's releases hold their weights twice.
        strays = [path for path in weights if len(path.parts) == 1 and not path.name.startswith("consolidated")]
        strays = [path for path in strays if checkpoint.index is None or path.name == "model.safetensors"]
    return [f"{path} is no part of this model, and a server would load it; move it away" for path in strays]
