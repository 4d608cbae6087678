"""The kernels as torch ops, which torch.compile treats as opaque."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from . import reference
from .activation import Activation
from .configs import MOST_SPLIT_TILES
from .device import uses_triton
from .repack import PLAIN, Packed, scheme_of

Bank = tuple[Packed, Tensor]  # with each expert's slot in it, or -1

_PER_BANK = 5
_SEPARATOR = "|"


def new_arrivals(device: torch.device) -> Tensor:
    """Counters that a product leaves at zero. Layers that may run at the same time each need their own."""
    return torch.zeros(MOST_SPLIT_TILES, dtype=torch.int32, device=device)


@torch.library.custom_op("nibblewise::decode", mutates_args=())
def decode(tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    """[B, N, K], through the scheme's own `decode`."""
    own = scheme_of(scheme)
    named = dict(zip(own.tensors(own.row_alignment, columns), tensors, strict=True))
    slots = range(len(tensors[0]))
    return torch.stack([own.decode({s: t[slot % len(t)] for s, t in named.items()}).to(dtype) for slot in slots])


@decode.register_fake
def _(tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    rows, _ = scheme_of(scheme).matrix_shape(tensors[0].shape[1:])
    return tensors[0].new_empty(len(tensors[0]), rows, columns, dtype=dtype)


@torch.library.custom_op("nibblewise::linear", mutates_args=())
def _linear(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    packed, rows = Packed._make([*tensors, scheme, x.shape[-1]]), x.reshape(-1, x.shape[-1]).contiguous()
    from . import dispatch  # It needs Triton, which only a GPU build of torch brings.

    out = dispatch.linear(rows, packed, bias, arrivals) if len(rows) else rows.clone()
    return out.view(*x.shape[:-1], packed.factors.shape[1])


@_linear.register_fake
def _(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], tensors[0].shape[1])


def linear(x: Tensor, packed: Packed, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    if x.shape[-1] != packed.columns:
        raise ValueError(f"the input is {x.shape[-1]} wide, and the matrix {packed.columns}")
    if packed.scheme == PLAIN:
        weight = packed.codes[0]
        return F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).to(x.dtype)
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
    run = reference.routed_experts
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
