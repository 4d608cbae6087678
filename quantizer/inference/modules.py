"""Makes transformers' linear layers, embeddings and experts run on packed weights.

Each module keeps its class, with ours put in behind it, so that a subclass's own scaling still applies.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from schemes.kernels.moe import Activation
from schemes.nn import QuantizedExperts, QuantizedLinear


class PackedLinear(nn.Linear):
    quantized: QuantizedLinear
    like: Tensor

    def forward(self, x: Tensor) -> Tensor:
        return self.quantized(x, self.bias)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Decoded for each use, for the few models that read it."""
        return self.quantized(torch.eye(self.in_features, dtype=self.like.dtype, device=self.like.device)).T


class PackedEmbedding(nn.Embedding):
    quantized: QuantizedLinear
    like: Tensor

    def forward(self, ids: Tensor) -> Tensor:
        return self.quantized.rows(ids, self.like.dtype)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return PackedEmbedding.forward(self, torch.arange(self.num_embeddings, device=self.like.device))


class PackedExperts(nn.Module):
    quantized: QuantizedExperts

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.quantized(hidden_states, top_k_weights.float(), top_k_index.int())


@cache
def _packed_class(kind: type) -> type:
    bases: tuple[type, ...] = PackedExperts, kind
    for stock, ours in ((nn.Linear, PackedLinear), (nn.Embedding, PackedEmbedding)):
        if issubclass(kind, stock):
            bases = (ours,) if kind is stock else (kind, ours)
    return type(f"Packed{kind.__name__}", bases, {})


def install(module: Any, quantized: nn.Module, like: Tensor) -> None:
    """`like` has the dtype and the device of the activations."""
    for name, _ in list(module.named_parameters(recurse=False)):
        if name != "bias":
            delattr(module, name)
    module.__class__ = _packed_class(module.__class__)
    module.quantized = quantized
    module.register_buffer("like", like.new_empty(0), persistent=False)
    # accelerate's hook for a model on several devices holds on to the old method.
    if hasattr(module, "_old_forward"):
        module._old_forward = type(module).forward.__get__(module)  # noqa: SLF001


def activation_of(experts: Any, config: Any) -> Activation | None:
    """The kernels' activation that computes what this module does, if there is one."""
    if getattr(experts, "has_bias", True) or not getattr(experts, "is_concatenated", False):
        return None
    numbers = [getattr(owner, key, None) for owner in (experts, config) for key in ("limit", "swiglu_limit")]
    limits = [float(number) for number in numbers if isinstance(number, int | float) and number < 1e4]
    kinds = [Activation(kind) for kind in ("silu", "gelu", "gelu_tanh", "relu2")]
    kinds += [Activation(kind, limit) for limit in limits for kind in ("silu", "capped_silu")]
    kinds += [Activation("silu", limit, 1.702, 1.0) for limit in limits]
    steps = torch.linspace(-1, 1, 41, device="cpu", dtype=torch.float32) ** 5 * 4 * max(limits, default=8.0)
    x = torch.cartesian_prod(steps, steps)
    expected = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)  # noqa: SLF001
    fitting = (kind for kind in kinds if kind.gated == experts.has_gate)
    return next((kind for kind in fitting if torch.allclose(kind.apply(x), expected, 1e-5, 1e-5)), None)
