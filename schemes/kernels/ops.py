"""The kernels as torch ops, which torch.compile treats as opaque."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .configs import MAX_SPLIT_K_TILES
from .device import uses_triton
from .moe import Activation, Experts, reference
from .repack import PLAIN, Packed, gathered, scheme_of

_PER_BANK = len(Packed._fields[2:]) + 1  # its tensors, and its slots
_SEPARATOR = "|"


def split_k_counters(device: torch.device) -> Tensor:
    """A split-K GEMM leaves them at zero. Layers that may run at the same time each need their own."""
    return torch.zeros(MAX_SPLIT_K_TILES, dtype=torch.int32, device=device)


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
def _linear(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, counters: Tensor) -> Tensor:
    packed, rows = Packed(scheme, x.shape[-1], *tensors), x.reshape(-1, x.shape[-1]).contiguous()
    from . import dispatch  # It needs Triton, which only a GPU build of torch brings.

    out = dispatch.linear(rows, packed, bias, counters) if len(rows) else rows.clone()
    return out.view(*x.shape[:-1], packed.out_features)


@_linear.register_fake
def _(x: Tensor, tensors: Sequence[Tensor], scheme: str, bias: Tensor | None, counters: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], tensors[0].shape[1])


def linear(x: Tensor, packed: Packed, bias: Tensor | None, counters: Tensor) -> Tensor:
    """x [..., K] to [..., N]."""
    if x.shape[-1] != packed.in_features:
        raise ValueError(f"the input is {x.shape[-1]} wide, and the matrix {packed.in_features}")
    if packed.scheme == PLAIN:
        weight = packed.codes[0]
        return F.linear(x.to(weight.dtype), weight, None if bias is None else bias.to(weight.dtype)).to(x.dtype)
    return _linear(x, packed.tensors(), packed.scheme, bias, counters)


@torch.library.custom_op("nibblewise::rows", mutates_args=())
def rows(ids: Tensor, tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    """[ids, K]: an embedding's look-up in a repacked matrix."""
    from .triton.launchers import dequantize

    packed = Packed(scheme, columns, *tensors)
    if not len(ids):
        return packed.row_scales.new_empty(0, columns, dtype=dtype)
    found, transform = (
        dequantize(gathered(packed, ids), torch.float32, in_panels=False)[0],
        scheme_of(scheme).input_transform,
    )
    return (transform.inverse(found, packed.balance[0]) if transform else found).to(dtype)


@rows.register_fake
def _(ids: Tensor, tensors: Sequence[Tensor], scheme: str, columns: int, dtype: torch.dtype) -> Tensor:
    return tensors[0].new_empty(ids.shape[0], columns, dtype=dtype)


@torch.library.custom_op("nibblewise::routed_experts", mutates_args=())
def _routed_experts(
    x: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    tensors: Sequence[Tensor],
    schemes: str,
    gate_up_banks: int,
    local: Tensor,
    kind: str,
    constants: Sequence[float],
) -> Tensor:
    banks, activation = [], Activation._make([kind, *constants])
    for number, scheme in enumerate(schemes.split(_SEPARATOR)):
        *own, slots = tensors[number * _PER_BANK : (number + 1) * _PER_BANK]
        in_features = x.shape[1] if number < gate_up_banks else tensors[0].shape[1] // (1 + activation.gated)
        banks.append((Packed(scheme, in_features, *own), slots))
    run = reference
    if uses_triton(x.device) and len(x):
        from .dispatch import routed_experts as run
    experts = Experts(banks[:gate_up_banks], banks[gate_up_banks:], local, activation)
    return run(x.contiguous(), topk_weights.contiguous(), topk_ids.contiguous(), experts)


@_routed_experts.register_fake
def _(x: Tensor, *_others: object) -> Tensor:
    return x.new_empty(x.shape)


def routed_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    """The weighted sum of each token's local experts. x and the result are [tokens, hidden], topk_* [tokens, top_k]."""
    gate_up, down, local, (kind, *constants) = experts
    tensors = [tensor for packed, slots in (*gate_up, *down) for tensor in (*packed.tensors(), slots)]
    schemes = _SEPARATOR.join([packed.scheme for packed, _ in (*gate_up, *down)])
    return _routed_experts(x, topk_weights, topk_ids, tensors, schemes, len(gate_up), local, kind, constants)
