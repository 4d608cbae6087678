"""What one tensor parallel rank of vLLM holds."""

import math
from collections import Counter

from model_registry import ATTENTION, TABLES, KvCache, Target
from quantizer.core import Options, QuantizeError
from quantizer.layouts import Layout
from quantizer.model import Group, Model, Schemes, expert_count, rank_shape
from schemes import Scheme

from .goals import Goal, kept_bytes

_CUT_BY_THE_SERVER = ("embedding", "head", "attention")
# A GEMV's measured time on an H100, over that of a 4-bit table: by bits, and for a trellis, whose bits hardly matter.
_TIMES, _TRELLIS_TIME = {2: 0.7, 3: 0.8, 4: 1.0, 5: 1.1, 6: 1.3, 8: 1.6}, 1.2

# A layer's number, a table's role, or None for what every pipeline stage holds.
Place = int | str | None


def place_of(target: Target) -> Place:
    return target.place.layer if target.place.stack == "layers" else target.role if target.role in TABLES else None


class OnCards(Goal):
    """Sizes are those on one card."""

    def __init__(self, model: Model, options: Options, layout: Layout, tp: int) -> None:
        super().__init__(model, options)
        self.tp, self._experts, self._our_kernels = tp, model.expert_counts(), layout.needs_plugin
        self._least_expert_share = 0 if layout.needs_plugin else model.family.least_expert_share
        widths = {(g.columns, g.source_scheme) for g in model.groups if _is_expert_down(g)}
        multiples = ((width, scheme.column_alignment if scheme else 1) for width, scheme in widths)
        least = 64 if layout.needs_plugin else 32  # So that the trellis codes can be chosen.
        uneven = any(width % (tp * max(math.gcd(width, least), 32, multiple)) for width, multiple in multiples)
        self.expert_parallel = 1 < tp <= expert_count(model) and (options.expert_parallel or uneven)

    def size_of(self, group: Group, scheme: Scheme | None) -> float:
        if group.target.role == "mtp":  # Loaded only for speculative decoding.
            return 0
        rows, columns = rank_shape(self.model, group, self.tp, self.expert_parallel)
        own = scheme.nbytes(rows, columns) if scheme else rows * columns * 2
        if group.target.expert is None:
            return own
        matrix = group.members[0].matrix
        width = matrix.columns if group.target.rule.part == "down" else matrix.rows
        padding = max(1, self._least_expert_share * self.tp / width) if self.tp > 1 else 1
        count = self._experts[group.target.place.prefix]
        return own * padding * (math.ceil(count / self.tp) / count if self.expert_parallel else 1)

    def slowness(self, scheme: Scheme) -> float:
        if not self._our_kernels or not (format := scheme.codec.kernel_format):
            return 1.0
        return math.sqrt(_TRELLIS_TIME if format.values == "trellis" else _TIMES[format.bits])

    def held(self, fixed: Schemes) -> tuple[Counter[Place], int]:
        """The bytes of all that is not chosen for, and of the vision tower among them."""
        sizes = [(group.target, self.size_of(group, scheme)) for group, scheme in fixed.items()]
        sizes += [
            (target, kept_bytes(tensor) / (self.tp if target.role in _CUT_BY_THE_SERVER else 1))
            for tensor, target in self.model.ungrouped()
            if target.role != "mtp"
        ]
        held = Counter[Place]()
        for target, size in sizes:
            held[place_of(target)] += round(size)
        return held, round(sum(size for target, size in sizes if target.role == "vision"))


def _is_expert_down(group: Group) -> bool:
    return group.target.expert == 0 and group.target.rule.part == "down"


def kv_cache_of(model: Model) -> KvCache:
    layers: dict[int, list[tuple[Target, int]]] = {
        target.place.layer: []
        for target in model.targets.values()
        if target.place.stack == "layers" and target.role != "mtp"
    }
    for group in (group for group in model.groups if group.target.role in ATTENTION):
        layers[group.target.place.layer] += [(target, matrix.rows) for matrix, target in group.members]
    for tensor, target in model.ungrouped():
        if target.role in ATTENTION and target.rule.part and target.rule.quantize == "never" and target.place.stack:
            layers[target.place.layer].append((target, tensor.shape[0]))
    if not any(layers.values()):
        raise QuantizeError("--fit found no attention layers to size the KV cache by; use --target-size")

    def rows_of(name: str) -> int:
        return tensor.shape[0] if (tensor := model.checkpoint.tensors.get(name)) else 0

    return KvCache(model.checkpoint.sizes.served, layers, rows_of)
