"""A quantized checkpoint seen as the plain one that transformers loads."""

import copy
from typing import Any

from quantizer.checkpoint import Checkpoint, Restored, read_manifest, restore
from quantizer.formats import NEEDS_PACKAGE, PLUGIN_METHOD, WEIGHTS_KEY

from .reading import read_tensors


def plain_tensors(checkpoint: Checkpoint) -> dict[str, Restored]:
    manifest = read_manifest(checkpoint.store)
    tensors = restore(checkpoint.tensors, manifest.stacks if manifest else {})
    reading = read_tensors(checkpoint)
    for name in reading.stacks:
        tensor, target = checkpoint.tensors[name], reading.targets[name]
        tensors[name] = reading.restored(name)
        if target.rule.foreign:
            del tensors[name]
            for expert in range(tensor.shape[0]):
                own = f"{target.place.prefix}{target.rule.split[0].replace('{E}', str(expert))}.weight"
                parts = {suffix: part.at(expert) for suffix, part in tensor.parts.items()}
                tensors[own] = Restored.of(
                    tensor._replace(name=f"{name}[{expert}]", shape=tensor.shape[1:], parts=parts)
                )
    return tensors


def with_quantization(config: dict[str, Any], entry: dict[str, Any] | None) -> dict[str, Any]:
    """The config with the source's quantization entries replaced, and nothing else changed."""
    config = copy.deepcopy(config)
    text_config = config.get("text_config")
    for section in (config, text_config) if isinstance(text_config, dict) else (config,):
        section.pop("quantization", None)  # MLX's
        section.pop("compression_config", None)
        if entry is None or section is not config:
            section.pop("quantization_config", None)
        section.pop(WEIGHTS_KEY, None)
        if entry and entry["quant_method"] == PLUGIN_METHOD:
            section[WEIGHTS_KEY] = NEEDS_PACKAGE
    if entry is not None:
        config["quantization_config"] = entry
    return config
