"""The same operations in plain torch, for a device without Triton. They decode a matrix for each use."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from schemes.codecs.scalar.scales import BlockScales
from schemes.codecs.scalar.values import Float8, Table
from schemes.hadamard.reference import rotate

from .activation import Activation
from .repack import PLAIN, Packed, scheme_of


def stored_weight(packed: Packed, slot: int) -> Tensor:
    """Float32, still balanced and rotated."""
    if packed.scheme == PLAIN:
        return packed.codes[slot].float()
    scheme, codes = scheme_of(packed.scheme), packed.codes[slot].view(torch.uint8)
    values, kind, scales = scheme.values, scheme.scales, packed.scales[slot]
    codes = codes[:, : packed.columns * values.bits // 8]
    weight = values._decode(codes.view(torch.float8_e4m3fn) if isinstance(values, Float8) else codes)
    if not isinstance(kind, BlockScales):
        neutral = {"weight_exponent": torch.tensor(0), "weight_global_scale": torch.tensor(1.0)}
        scales = kind._decode({"weight_scale": scales.view(kind._dtype), **neutral})
    if kind.group:
        weight *= scales.repeat_interleave(kind.group, 1)[:, : packed.columns]
    return weight.mul_(packed.factors[slot, :, None] / (values.unit if isinstance(values, Table) else 1))


def linear(x: Tensor, packed: Packed, slot: int = 0) -> Tensor:
    x = x.float()
    if packed.rotated:
        x = rotate(x / packed.balance[slot % len(packed.balance)])
    return F.linear(x, stored_weight(packed, slot))


def routed_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Sequence[tuple[Packed, Tensor]],
    down: Sequence[tuple[Packed, Tensor]],
    local: Tensor,
    activation: Activation,
) -> Tensor:
    def through(banks: Sequence[tuple[Packed, Tensor]], expert: int, inputs: Tensor) -> Tensor:
        packed, slots = next(bank for bank in banks if bank[1][expert] >= 0)
        return linear(inputs, packed, int(slots[expert]))

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if expert >= 0 and local[expert] >= 0:
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            results = through(down, expert, activation.apply(through(gate_up, expert, x[tokens])))
            out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out.to(x.dtype)
