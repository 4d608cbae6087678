"""A layer's routed experts as the kernels take them, and their specification in plain torch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .repack import Packed


class Activation(NamedTuple):
    kind: str = "silu"  # or capped_silu, gelu, gelu_tanh, situ; or relu2, for experts with no gate
    limit: float = 0.0  # 0 is none
    alpha: float = 1.0
    beta: float = 0.0

    @property
    def gated(self) -> bool:
        return self.kind != "relu2"

    def apply(self, gate_up: Tensor) -> Tensor:
        if not self.gated:
            return gate_up.float().relu().square()
        gate, up = gate_up.float().chunk(2, -1)
        up = up.clamp(-self.limit, self.limit) if self.limit else up
        if self.kind == "silu":
            gate = gate.clamp(max=self.limit) if self.limit else gate
            return gate * torch.sigmoid(self.alpha * gate) * (up + self.beta)
        if self.kind == "capped_silu":
            return F.silu(gate).clamp(max=self.limit) * up
        if self.kind == "situ":
            up = self.beta * torch.tanh(up / self.beta) if self.beta else up
            return self.alpha * torch.tanh(gate / self.alpha) * torch.sigmoid(gate) * up
        return F.gelu(gate, approximate={"gelu": "none", "gelu_tanh": "tanh"}[self.kind]) * up


class Experts(NamedTuple):
    """For each of the two GEMMs, its banks, each with its slots [experts]: where an expert lies in it, or -1."""

    gate_up: Sequence[tuple[Packed, Tensor]]  # [B, 2 * intermediate, hidden]
    down: Sequence[tuple[Packed, Tensor]]  # [B, hidden, intermediate]
    local: Tensor  # [experts], negative where another rank holds the expert
    activation: Activation


class Gating(NamedTuple):
    """For the experts' down GEMM, whose input is the gate's and up's output."""

    activation: Activation
    topk_ids: Tensor
    slots: Tensor


class Inputs(NamedTuple):
    """What a GEMM reads of its tokens."""

    x: Tensor  # [M, K]
    scales: Tensor | None = None  # [M], in int8
    sums: Tensor | None = None  # [M, K / PROLOGUE_COLUMNS], for `without_offset`


class Routes(NamedTuple):
    """A grouped GEMM's M tiles. A pair is one token's choice of one expert."""

    experts: Tensor  # [M tiles]
    pairs: Tensor | None = None  # [M tiles * block_m]; None if each pair has a tile of its own
    positions: Tensor | None = None  # [pairs]: where each lies once they are sorted by expert


def reference(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    """On unquantized banks, for a device without Triton."""

    def gemm(banks: Sequence[tuple[Packed, Tensor]], expert: int, x: Tensor) -> Tensor:
        packed, slots = next(bank for bank in banks if bank[1][expert] >= 0)
        return F.linear(x.float(), packed.codes[slots[expert]].float())

    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        if expert >= 0 and experts.local[expert] >= 0:
            tokens, choices = (topk_ids == expert).nonzero(as_tuple=True)
            results = gemm(experts.down, expert, experts.activation.apply(gemm(experts.gate_up, expert, x[tokens])))
            out.index_add_(0, tokens, results * topk_weights[tokens, choices, None])
    return out.to(x.dtype)
