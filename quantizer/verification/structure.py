"""Whether config, index and tensors agree, and nothing is missing."""

from collections.abc import Iterator
from typing import Any

from model_registry import expand, module_name
from quantizer.checkpoint import Checkpoint, module_matcher, quantization_config
from quantizer.core import some
from quantizer.formats import INDEX, PLUGIN_METHOD, Manifest, digest, read_plugin_config
from quantizer.model import find_gaps, read_model

from .settings import edited_settings


def check_structure(checkpoint: Checkpoint, manifest: Manifest | None) -> list[str]:
    problems = list(_index(checkpoint))
    entry = quantization_config(checkpoint.config)
    if manifest is None:
        problems += find_gaps(read_model(checkpoint))
    else:
        written = set(expand(manifest.names))
        if missing := written - checkpoint.stored.keys():
            return [*problems, f"missing tensors: {some(missing)}"]
        if extra := checkpoint.stored.keys() - written:
            problems.append(f"tensors that were not written with this model: {some(extra)}")
        problems += edited_settings(checkpoint, manifest)
        if (digest(entry) if entry else None) != manifest.config_digest:
            problems.append("the quantization_config in config.json is not the one that was written with these tensors")
    return [*problems, *_config(checkpoint, entry)]


def _index(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.index is None:
        return
    listed = checkpoint.index["weight_map"]
    if wrong := [name for name, stored in checkpoint.stored.items() if listed.get(name) != stored.file]:
        yield f"{INDEX} omits {some(wrong)}, or gives the wrong shard"


def _config(checkpoint: Checkpoint, entry: dict[str, Any]) -> Iterator[str]:
    matrices = {module_name(name): t for name, t in checkpoint.tensors.items() if len(t.shape) == 2}
    quantized = {name for name, tensor in matrices.items() if not tensor.is_plain}
    method = entry.get("quant_method")
    if method == PLUGIN_METHOD:
        modules = read_plugin_config(entry).modules
        declared = set(modules)
        if other := [name for name in declared & quantized if matrices[name].encoding.scheme != modules[name]]:
            yield f"config.json gives {some(other)} another scheme than the tensors have"
    elif method == "compressed-tensors":
        groups = entry.get("config_groups") or {}
        targets = [target for group in groups.values() for target in group.get("targets", ())]
        if "Linear" in targets:  # Only the model's code knows which matrices that means.
            return
        targeted, ignored = module_matcher(targets), module_matcher(entry.get("ignore") or ())
        declared = {name for name in matrices if targeted(name) and not ignored(name)}
    elif method == "quark":
        excluded = module_matcher(entry.get("exclude") or ())
        declared = {name for name in quantized if not excluded(name)}
    else:
        declared = quantized if method or "quantization" in checkpoint.config else set()
    if absent := declared - quantized:
        yield f"config.json calls {some(absent)} quantized, but no such quantized tensor is there"
    if undeclared := quantized - declared:
        yield f"config.json does not declare the quantized {some(undeclared)}"
