"""Tells which way round stacked experts lie."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from model_registry import DERIVED, Classifier, Shapes, Target
from quantizer.checkpoint import Checkpoint, Logical


class Orientation(NamedTuple):
    """Whether a stack is [experts, in_features, out_features], as it is stored and as plain floats."""

    stored: bool = False
    plain: bool = False
    doubt: str = ""  # why the shapes do not bear it out


class _Stack(NamedTuple):
    tensor: Logical
    target: Target
    is_down: bool

    def lies(self, flipped: bool) -> bool:
        """A family's `transposed` describes the unquantized tensor only."""
        return (self.target.rule.transposed and self.tensor.is_plain) != flipped

    def widths(self, flipped: bool) -> tuple[int, int]:
        """On the side of the residual stream, and on the inner side."""
        _, rows, columns = self.tensor.shape
        return (rows, columns) if self.is_down != self.lies(flipped) else (columns, rows)


def first_matrix(target: Target, classify: Classifier) -> Target:
    return classify(target.place.prefix + target.rule.split[0].replace("{E}", "0"))


def orient(checkpoint: Checkpoint, targets: Mapping[str, Target], classify: Classifier) -> dict[str, Orientation]:
    """By the shapes of a layer's stacks, then by the hidden size. The family's rule only breaks a tie."""
    layers: dict[str, list[_Stack]] = defaultdict(list)
    routers = {}
    for name, target in targets.items():
        tensor = checkpoint.tensors[name]
        if target.rule.split and len(tensor.shape) == 3:
            is_down = first_matrix(target, classify).rule.part == "down"
            layers[target.place.prefix].append(_Stack(tensor, target, is_down))
        elif target.rule.role == "router" and len(tensor.shape) == 2:
            routers[target.place.prefix] = tensor.shape[1]
    found = {}
    for prefix, stacks in layers.items():
        first = stacks[0].target
        hidden = Shapes(checkpoint.sizes, first.place.layer).expert_input.lengths or {routers.get(prefix)}
        fitting = [flip for flip in ((False,) if first.rule.foreign else (False, True)) if _agree(stacks, flip)]
        fitting = [flip for flip in fitting if stacks[0].widths(flip)[0] in hidden] or fitting
        for stack in stacks:
            stored = stack.lies(fitting == [True])
            plain = stored or (stack.target.rule.transposed and not stack.tensor.is_plain)
            doubt = _doubt(checkpoint, stack, fitting, classify.family.name in ("decoder", DERIVED))
            found[stack.tensor.name] = Orientation(stored, plain, doubt)
    return found


def _agree(stacks: list[_Stack], flipped: bool) -> bool:
    """Whether they can be one MLP: gate and up may share a stack, and even a matrix."""
    inner = next((stack.widths(flipped)[1] for stack in stacks if stack.is_down), None)
    return len({stack.widths(flipped)[0] for stack in stacks}) == 1 and all(
        inner is None or stack.is_down or stack.widths(flipped)[1] in (len(stack.target.rule.split) * inner, 2 * inner)
        for stack in stacks
    )


def _doubt(checkpoint: Checkpoint, stack: _Stack, fitting: list[bool], generic: bool) -> str:
    if not fitting:
        return "fits its layer's other stacked experts in neither orientation"
    if generic and len(fitting) > 1:
        return "may be [experts, out_features, in_features] or its transpose"
    # As in gpt-oss, whose rows alternate.
    if generic and len(stack.target.rule.split) > 1 and f"{stack.tensor.name}_bias" in checkpoint.tensors:
        return "may hold gate and up in halves or in alternate rows"
    return ""
