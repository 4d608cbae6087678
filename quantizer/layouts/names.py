"""Regular expressions that match a set of modules under the checkpoint's names and the server's."""

import re
from collections import defaultdict
from collections.abc import Iterable

from model_registry import ANY_BLOCK, Target, module_name
from quantizer.model import Assignment, Model


def regex_entry(pattern: str) -> str:
    """Anchored, because ATOM searches a name where the others match from its start.

    Dots are hidden, because ATOM and vLLM 0.35 rename the dotted names that they find in a pattern.
    """
    return "re:^" + pattern.replace(r"\.", "[.]")


HEADS = ("lm_head", regex_entry(r".*\.lm_head$"))


def _spellings(target: Target) -> set[str]:
    """Within a layer, as regular expressions."""
    names = {target.place.rest, *target.server_names}
    if target.rule.role != "routed_expert":
        return {re.escape(name).replace(re.escape(ANY_BLOCK), r"(?:\w+\.)*") for name in names}
    # Stock vLLM asks about the layer's module, or about expert 0 under either spelling of its projections.
    blocks = {re.sub(r"(\.\d+)?\.[^.]+$", "", target.place.rest), *target.rule.server}
    return {re.escape(block) + r"(?:\.\d+\.\w+|\.(?:gate_up|down)_proj)?" for block in blocks}


def module_patterns(model: Model, targets: Iterable[Target]) -> list[str]:
    """`re:` entries for modules that lie in a stack of layers."""
    family = model.family
    offset = model.checkpoint.sizes.layers or 0
    rests: dict[tuple[str, int], set[str]] = defaultdict(set)
    kinds = {(t.place.prefix, t.rule, t.place.rest if t.expert is None else ""): t for t in targets}
    for target in kinds.values():
        stack, layer = target.place.stack or "", target.place.layer
        rests[stack, layer] |= _spellings(target)
        if stack == "mtp" and family.mtp_continues_layers:
            rests["layers", offset + layer] |= _spellings(target)
    layers: dict[tuple[str, str], list[int]] = defaultdict(list)
    for (stack, layer), names in sorted(rests.items()):
        layers[stack, "|".join(sorted(names))].append(layer)
    return [
        regex_entry(
            rf"(?:{'|'.join(map(re.escape, family.prefixes[stack]))})\.(?:{'|'.join(map(str, numbers))})"
            rf"\.(?:mtp_block\.)?(?:{names})$"
        )
        for (stack, names), numbers in layers.items()
    ]


def kept_modules(model: Model, assignment: Assignment) -> dict[str, Target]:
    kept = {m.matrix.name: m.target for g, scheme in assignment.stored.items() if not scheme for m in g.members}
    for tensor, target in model.ungrouped():
        if len(tensor.shape) > 1 and tensor.name.endswith(".weight"):
            kept[module_name(tensor.name)] = target
    return kept


def unquantized_modules(model: Model, assignment: Assignment) -> list[str]:
    """Exact checkpoint names, which every reader understands, then patterns for the server's names."""
    kept = kept_modules(model, assignment)
    exact = [name for name, target in kept.items() if target.expert is None and target.role != "embedding"]
    in_layers = [target for target in kept.values() if target.place.stack]
    heads = () if any(group.target.role == "head" for group, _ in assignment.quantized()) else HEADS
    return [*dict.fromkeys([*heads[:1], *exact, *heads[1:]]), *module_patterns(model, in_layers)]
