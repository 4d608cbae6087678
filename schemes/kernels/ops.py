"""The kernels as torch ops, which torch.compile treats as opaque."""

from collections.abc import Sequence

import torch
from torch import Tensor

from schemes.hadamard.reference import rotate

from . import reference as fallback
from .activation import Activation
from .configs import MOST_SPLIT_TILES
from .device import uses_triton
from .repack import Packed

Bank = tuple[Packed, Tensor]  # with each expert's slot in it, or -1

_PER_BANK = 5
_SEPARATOR = "|"


def new_arrivals(device: torch.device) -> Tensor:
    """Counters that a product leaves at zero. Layers that may run at the same time each need their own."""
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)


@torch.library.custom_op("nibblewise::dequantize", mutates_args=())
def _dequantize(tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    packed = Packed._make([*tensors, scheme, columns])
    working = torch.float32 if packed.rotated else dtype
    if uses_triton(packed.codes.device):
        from .dispatch import stored_weights

        weights = stored_weights(packed, working)
    else:
        weights = torch.stack([fallback.stored_weight(packed, slot) for slot in range(len(packed.codes))])
    return (rotate(weights) / packed.balance[:, None] if packed.rotated else weights).to(dtype)


@_dequantize.register_fake
def _(tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty(*tensors[0].shape[:2], columns, dtype=dtype)


def dequantize(packed: Packed, dtype: torch.dtype) -> Tensor:
    """[B, N, K], as the scheme's `decode` gives it."""
    return _dequantize(packed[:4], packed.scheme, packed.columns, dtype)


@torch.library.custom_op("nibblewise::linear", mutates_args=())
def _linear(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    packed, rows = Packed._make([*tensors, scheme, x.shape[-1]]), x.reshape(-1, x.shape[-1]).contiguous()
    if uses_triton(x.device) and len(rows):
        from . import dispatch as launchers

        out = launchers.linear(rows, packed, bias, arrivals)
    else:
        out = (fallback.linear(rows, packed) + (0 if bias is None else bias)).to(x.dtype) if len(rows) else rows.clone()
    return out.view(*x.shape[:-1], packed.factors.shape[1])


@_linear.register_fake
def _(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], tensors[0].shape[1])


def linear(x: Tensor, packed: Packed, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    if x.shape[-1] != packed.columns:
        raise ValueError(f"the input is {x.shape[-1]} wide, and the matrix {packed.columns}")
    return _linear(x, list(packed[:4]), packed.scheme, bias, arrivals)


@torch.library.custom_op("nibblewise::routed_experts", mutates_args=())
def _routed_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    tensors: Sequence[Tensor],
    schemes: str,
    gate_up_banks: int,
    local: Tensor,
    kind: str,
    constants: Sequence[float],
) -> Tensor:
    banks = []
    for number, scheme in enumerate(schemes.split(_SEPARATOR)):
        *own, slots = tensors[number * _PER_BANK : (number + 1) * _PER_BANK]
        columns = x.shape[1] if number < gate_up_banks else tensors[0].shape[1] // 2
        banks.append((Packed._make([*own, scheme, columns]), slots))
    run = fallback.routed_experts
    if uses_triton(x.device) and len(x):
        from .dispatch import routed_experts as run
    inputs = x.contiguous(), weights.contiguous(), chosen.contiguous()
    return run(*inputs, banks[:gate_up_banks], banks[gate_up_banks:], local, Activation._make([kind, *constants]))


@_routed_experts.register_fake
def _(x: Tensor, *_others: object) -> Tensor:
    return x.new_empty(x.shape)


def routed_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Sequence[Bank],
    down: Sequence[Bank],
    local: Tensor,
    activation: Activation,
) -> Tensor:
    """The weighted sum of each token's chosen experts, of those with `local[expert] >= 0`."""
    banks = [*gate_up, *down]
    tensors = [tensor for packed, slots in banks for tensor in (*packed[:4], slots)]
    schemes = _SEPARATOR.join([packed.scheme for packed, _ in banks])
    return _routed_experts(
        x, weights, chosen, tensors, schemes, len(gate_up), local, activation.kind, list(activation[1:])
    )
