"""What a calibration will take, from the headers alone."""

from collections import Counter
from typing import NamedTuple

import torch
from llvmlite.binding import get_host_cpu_features

from quantizer.checkpoint import Checkpoint
from quantizer.core import CalibrationCost, Options, allocates
from quantizer.core.devices import cpu_count
from quantizer.layerwise import choose_dtype
from quantizer.model import Group
from quantizer.planning import Plan

from .probe import groups_by_layer
from .stage import EXPERT_TOKENS
from .tokens import CONTEXT, MOST_OPENINGS, MOST_SEQUENCES, OPENING, RANDOM_SEQUENCES, SEQUENCES

_BFLOAT16_WIDTH = 512  # Narrower GEMMs gain nothing.
_CPU, _GPU = torch.device("cpu"), torch.device("cuda")


class _Rates(NamedTuple):
    """For each second."""

    bfloat16: float  # FLOP
    float32: float
    slow_weights: float
    fast_weights: float


_CORE, _DATA_CENTRE_GPU = _Rates(90e9, 45e9, 2e6, 5e6), _Rates(150e12, 20e12, 150e6, 400e6)


def rounds_with_ldlq(plan: Plan) -> bool:
    return any(scheme and scheme.codec.weighted for scheme in plan.assignment.requested.values())


def calibration_dtype(checkpoint: Checkpoint, device: torch.device, quick: bool) -> torch.dtype:
    """A CPU with instructions for bfloat16 multiplies it several times as fast."""
    wide = (checkpoint.sizes.count("hidden_size") or 0) >= _BFLOAT16_WIDTH
    if not quick and wide and device.type == "cpu" and get_host_cpu_features().get("avx512bf16"):
        return torch.bfloat16
    return choose_dtype(checkpoint, device, None)


def calibration_cost(plan: Plan, options: Options, tokens: int | None = None) -> CalibrationCost:
    """Without `tokens`, a user's text is taken to be as long as it can be, and the model to have no BOS."""
    sequences = MOST_SEQUENCES if options.calibrate_text else SEQUENCES - RANDOM_SEQUENCES
    tokens = tokens or CONTEXT * sequences + OPENING * MOST_OPENINGS * (not options.quick)
    checkpoint, layers = plan.model.checkpoint, groups_by_layer(plan.model)
    sizes, groups = checkpoint.sizes, [group for layer in layers.values() for group in layer]
    routed = (sizes.top_k or 1) / (sizes.experts or 1)
    full = not options.quick and (allocates(options) or rounds_with_ldlq(plan))
    # In forward passes. The backward pass repeats one, and the stages of the last pass add up to nearly two.
    passes = (0 if plan.measured else 1.3) + (6.7 if full else 2 if allocates(options) else 1)
    forward = 2 * tokens * sum(g.weights * (1 if g.target.expert is None else routed) for g in groups)
    encoded, algebra = Counter[bool](), 0.0
    for group in groups:
        if (scheme := plan.assignment.requested.get(group)) and scheme.codec.weighted:
            encoded[scheme.codec.slow] += group.weights
            algebra += _algebra(group, tokens if group.target.expert is None else min(EXPERT_TOKENS, tokens * routed))

    def seconds(rates: _Rates, device: torch.device) -> float:
        narrow = calibration_dtype(checkpoint, device, options.quick) == torch.bfloat16
        gemms = passes * forward / (rates.bfloat16 if narrow else rates.float32) + (1 + full) * algebra / rates.float32
        return gemms + encoded[True] / rates.slow_weights + encoded[False] / rates.fast_weights

    def memory(device: torch.device) -> int:
        itemsize = calibration_dtype(checkpoint, device, options.quick).itemsize
        layer = max((sum(group.weights for group in own) for own in layers.values()), default=0)
        hessians = 4 * (10 if full else 5) * max((group.columns**2 for group in groups), default=0)
        return itemsize * (layer + (12 if full else 4) * states) + hessians

    states = tokens * (sizes.count("hidden_size") or 0)
    spilled = states * len(layers) * calibration_dtype(checkpoint, _GPU, options.quick).itemsize
    return CalibrationCost(
        cpu_seconds=round(seconds(_CORE, _CPU) / cpu_count()),
        gpu_seconds=round(seconds(_DATA_CENTRE_GPU, _GPU)),
        cpu_bytes=memory(_CPU),
        gpu_bytes=memory(_GPU),
        disk_bytes=spilled if full or allocates(options) or options.save_statistics else 0,
    )


def _algebra(group: Group, tokens: float) -> float:
    """The FLOP of its Hessian, the factorization and LDLQ."""
    return group.columns * (group.columns * (2 * tokens + 3 * group.columns) + group.weights)
