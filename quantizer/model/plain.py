"""A quantized checkpoint seen as the plain one that transformers loads."""

from dataclasses import replace

from model_registry.classifier import Classifier, module_name
from model_registry.family import built_in, find_family
from quantizer.checkpoint.checkpoint import Checkpoint
from quantizer.checkpoint.stacks import Restored, restore
from quantizer.formats.manifest import read_manifest


def plain_tensors(checkpoint: Checkpoint) -> dict[str, Restored]:
    manifest = read_manifest(checkpoint.store)
    tensors = restore(checkpoint.tensors, manifest.stacks if manifest else {})
    classify = Classifier(find_family(checkpoint.config) or built_in("decoder"), checkpoint.tensors, None)
    for name, tensor in checkpoint.tensors.items():
        if len(tensor.shape) != 3:
            continue
        target = classify(module_name(name))
        tensors[name] = Restored.of(tensor, target.rule.transposed)
        if target.rule.foreign:
            del tensors[name]
            for expert in range(tensor.shape[0]):
                own = f"{target.place.prefix}{target.rule.split[0].replace('{E}', str(expert))}.weight"
                parts = {suffix: part.at(expert) for suffix, part in tensor.parts.items()}
                tensors[own] = Restored.of(
                    replace(tensor, name=f"{name}[{expert}]", shape=tensor.shape[1:], parts=parts)
                )
    return tensors
