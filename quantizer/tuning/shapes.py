"""The products that one rank runs."""

from typing import NamedTuple

from quantizer.model.model import Group, Inventory
from quantizer.model.parallel import Splits, rank_shape
from schemes import Scheme


class Shape(NamedTuple):
    scheme: Scheme
    outputs: int
    inputs: int
    # For routed experts: how many the layer has, how many this rank holds, and how many a token chooses.
    experts: int = 0
    local: int = 0
    top: int = 0
    down: bool = False


def shapes_of(inventory: Inventory, tp: int, expert_parallel: bool) -> list[Shape]:
    for group in inventory.groups:
        group.held = group.source_scheme
    Splits(inventory).require(tp, expert_parallel)
    counts = inventory.expert_counts()
    top = inventory.checkpoint.count("num_experts_per_tok", "num_experts_per_token", "moe_top_k", "top_k_experts") or 1

    def shape(group: Group, scheme: Scheme) -> Shape:
        own = Shape(scheme, *rank_shape(inventory, group, tp, expert_parallel))
        if group.target.expert is None:
            return own
        count = counts[group.target.place.prefix]
        local = -(-count // tp) if expert_parallel else count
        return own._replace(experts=count, local=local, top=top, down=group.target.rule.part == "down")

    return list(dict.fromkeys(shape(group, group.held) for group in inventory.groups if group.held))
