"""The size of a model's KV cache."""

from collections import defaultdict

from model_registry import ATTENTION, Target, Workload, layer_cache_bytes
from quantizer.core import QuantizeError

from .model import Model


def cache_bytes(model: Model, tp: int, workload: Workload) -> int:
    """On one card."""
    layers: dict[int, list[tuple[Target, int]]] = defaultdict(list)
    for group in (group for group in model.groups if group.target.role in ATTENTION):
        layers[group.target.place.layer] += [(target, matrix.rows) for matrix, target in group.members]
    if not layers:
        raise QuantizeError("--fit found no attention layers to size the KV cache by; use --target-size")

    def rows_of(name: str) -> int:
        return tensor.shape[0] if (tensor := model.checkpoint.tensors.get(name)) else 0

    return sum(layer_cache_bytes(model.checkpoint.sizes, own, rows_of, tp, workload) for own in layers.values())
