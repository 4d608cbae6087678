"""A checkpoint's tensors as a family's rules name them. Nothing here refuses a model."""

from collections.abc import Mapping
from dataclasses import dataclass

from model_registry import Classifier, Family, Target, built_in, extended, find_family, module_name
from quantizer.checkpoint import Checkpoint, Restored
from quantizer.core import natural_key

from .orientation import Orientation, orient


@dataclass(frozen=True, eq=False)
class Reading:
    checkpoint: Checkpoint
    classify: Classifier
    targets: Mapping[str, Target]  # by logical tensor, in natural order
    stacks: Mapping[str, Orientation]

    @property
    def family(self) -> Family:
        return self.classify.family

    @property
    def is_stock(self) -> bool:
        """Whether it is the family's own architecture, and not some other class under its model type."""
        named = self.checkpoint.config.get("architectures")
        own = self.family.architectures
        return bool(own) and (not isinstance(named, list) or any(name in own for name in named))

    def restored(self, name: str) -> Restored:
        """The tensor as plain floats hold it."""
        tensor, (stored, plain, _) = self.checkpoint.tensors[name], self.stacks.get(name, Orientation())
        if len(tensor.shape) == 2 and self.targets[name].rule.inputs_first and not tensor.is_plain:
            return Restored(tensor.shape[::-1], [tensor], True)
        shape = tensor.shape if stored == plain else (tensor.shape[0], tensor.shape[2], tensor.shape[1])
        return Restored(shape, [tensor], stored != plain, plain)


def read_tensors(checkpoint: Checkpoint, family: Family | None = None) -> Reading:
    family = family or find_family(checkpoint.config) or built_in("decoder")
    family = extended(family, built_in("decoder")) if family.derives else family
    classify = Classifier(family, checkpoint.tensors, checkpoint.sizes.layers)
    targets = {name: classify(module_name(name)) for name in sorted(checkpoint.tensors, key=natural_key)}
    return Reading(checkpoint, classify, targets, orient(checkpoint, targets, classify))
