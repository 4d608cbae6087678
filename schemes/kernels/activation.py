"""How an expert combines its gate and up outputs."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Activation(NamedTuple):
    kind: str = "silu"  # or capped_silu, gelu, gelu_tanh, situ
    limit: float = 0.0  # 0 is none
    alpha: float = 1.0
    beta: float = 0.0

    def apply(self, gate_up: Tensor) -> Tensor:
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
