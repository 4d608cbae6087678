"""Says which weights a plan leaves in 16 bits or more, and why, and which it should leave for vLLM."""

import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase

from model_registry import TABLES, UNSERVED, Target, why_not_quantized
from quantizer.model import Assignment, Model, has_tied_tables


def unquantized_shares(model: Model, assignment: Assignment) -> dict[str, float]:
    """Of all the weights, by cause, largest first."""
    counts, tied = Counter[str](), has_tied_tables(model)
    for group in (group for group, scheme in assignment.stored.items() if not scheme):
        counts[_cause(model, group.target, tied, grouped=True)] += group.weights
    for tensor, target in model.ungrouped():
        counts[_cause(model, target, tied, grouped=False)] += tensor.weights
    total = sum(model.checkpoint.tensors[name].weights for name in model.targets)
    return {cause: count / total for cause, count in counts.most_common() if count}


def unserved_notes(model: Model, assignment: Assignment, plugin: bool) -> Iterator[str]:
    """These are not refused, since transformers runs such an output."""
    quantized = assignment.quantized()
    for group, scheme in quantized:
        if reason := group.loader_fault(scheme):
            yield f"{group.name} cannot be served, since {reason}; to serve it, use a scheme like rfa_rot or rfi8"
            break
    fault = UNSERVED.get(model.checkpoint.sizes.model_type)
    if fault and (fault.in_plugin_layout or not plugin) and any(fnmatchcase(g.name, fault.glob) for g, _ in quantized):
        yield f"{fault.reason}, and will not load this output; to serve it there, pass --exclude '{fault.glob}'"


def _cause(model: Model, target: Target, tied: bool, grouped: bool) -> str:
    role = target.role
    if role in TABLES:
        return f"the {'tied embedding and head' if tied else role}, which --set {role}=rfi6 would take"
    if role == "unknown":
        return "tensors that no rule describes"
    if role == "vision" and not grouped:
        return "the vision tower, which --text-only would leave out"
    if role in ("norm", "router") or (target.rule.quantize != "never" and not grouped):
        return "norms, routers and biases"
    if not grouped:
        return f"{re.sub(r'[.][0-9]+', '.*', target.place.rest)}, which the family never quantizes"
    if target.rule.quantize == "by_name":
        reason = why_not_quantized(model.checkpoint.sizes.model_type, target.place.rest) or "it is small or sensitive"
        return f"{target.place.rest}, since {reason}"
    if target.rule.quantize == "with_plugin":
        return f"{target.place.rest}, which vLLM loads in few schemes; --set {role}=rfa_rot would take it"
    return f"{role}, which --set {role}=same would take"
