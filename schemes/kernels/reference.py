"""Routed experts in plain torch, on unquantized banks, for a device without Triton."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .activation import Activation
from .repack import Packed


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
        return F.linear(inputs.float(), packed.codes[slots[expert]].float())

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        if expert >= 0 and local[expert] >= 0:
            tokens, choices = (chosen == expert).nonzero(as_tuple=True)
            results = through(down, expert, activation.apply(through(gate_up, expert, x[tokens])))
            out.index_add_(0, tokens, results * weights[tokens, choices, None])
    return out.to(x.dtype)
