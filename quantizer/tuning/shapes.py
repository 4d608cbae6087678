"""The GEMMs that one rank runs."""

from typing import NamedTuple

from quantizer.model.assignment import Assignment
from quantizer.model.model import Group, Model
from quantizer.model.parallel import Splits, rank_shape
from schemes import Scheme


class Shape(NamedTuple):
    scheme: Scheme
    out_features: int
    in_features: int
    # For routed experts: how many the layer has, how many this rank holds, and how many a token chooses.
    experts: int = 0
    local: int = 0
    top_k: int = 0
    down: bool = False


def shapes_of(model: Model, tp: int, expert_parallel: bool) -> list[Shape]:
    quantized = Assignment.keeping(model).quantized()
    Splits(model, quantized).require(tp, expert_parallel)
    counts, top_k = model.expert_counts(), model.checkpoint.sizes.top_k or 1

    def shape(group: Group, scheme: Scheme) -> Shape:
        own = Shape(scheme, *rank_shape(model, group, tp, expert_parallel))
        if group.target.expert is None:
            return own
        count = counts[group.target.place.prefix]
        local = -(-count // tp) if expert_parallel else count
        return own._replace(experts=count, local=local, top_k=top_k, down=group.target.rule.part == "down")

    return list(dict.fromkeys(shape(group, scheme) for group, scheme in quantized if scheme.has_kernels))
