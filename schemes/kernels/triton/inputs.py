"""A GEMM's prologue: the experts' activation, balancing, rotation and rounding to int8, in one pass."""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard

from .convert import nearest_int8, reciprocal
from .pdl import pdl_wait
from .tiles import mma_order
from .trellis import BFLOAT16_INPUT_GAIN

PROLOGUE_COLUMNS = tl.constexpr(256)  # of one program, unless it rounds to int8


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _gated(gate: tl.tensor, up: tl.tensor, ACT: tl.constexpr) -> tl.tensor:
    """`Activation.apply` is the specification."""
    if ACT.limit > 0:
        up = tl.minimum(tl.maximum(up, -ACT.limit), ACT.limit)
    if ACT.kind == "silu":
        gate = tl.minimum(gate, ACT.limit) if ACT.limit > 0 else gate
        result = gate * tl.sigmoid(ACT.alpha * gate) * (up + ACT.beta)
    elif ACT.kind == "capped_silu":
        result = tl.minimum(gate * tl.sigmoid(gate), ACT.limit) * up
    elif ACT.kind == "gelu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif ACT.kind == "gelu_tanh":
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        result = ACT.alpha * _tanh(gate / ACT.alpha) * tl.sigmoid(gate)
        result *= ACT.beta * _tanh(up / ACT.beta) if ACT.beta > 0 else up
    return result


@triton.jit(do_not_specialize=["m"])
def input_kernel(
    X: tl.tensor,  # [M, K], or gate and up [M, 2K] with a gated activation
    Out: tl.tensor,  # [M, K]
    TokenScales: tl.tensor,  # [M] if Out is int8, else None
    Sums: tl.tensor,  # [M, K tiles] of Out, for `without_offset`, or None
    Balance: tl.tensor,  # [B, K]
    TopkIds: tl.tensor,  # [M]
    Slots: tl.tensor,  # [experts]
    m: tl.tensor,
    K: tl.constexpr,
    ACT: tl.constexpr,  # an Activation, or None
    BLOCK_M: tl.constexpr,
    BLOCK_K: tl.constexpr,
    ROTATION: tl.constexpr,
    MMAS: tl.constexpr,  # of `hadamard`
    RUN: tl.constexpr,  # of `mma_order`
    PDL: tl.constexpr,
) -> None:
    """With `Slots`, a row is an expert's: it has its own balance, or belongs to another bank and is left out."""
    row = (tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    column = (tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K))[None, :]
    used, slot = row < m, 0
    if Slots is not None:
        expert = tl.load(TopkIds + row, mask=used, other=-1, cache_modifier=".cg")
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        used, slot = slot >= 0, tl.maximum(slot, 0)
    if Balance is not None:
        inverse = reciprocal(tl.load(Balance + slot * K + column, mask=column < K, other=1.0))
    inside = used & (column < K)
    pdl_wait(PDL)
    if ACT is None:
        x = tl.load(X + row * K + column, mask=inside, other=0.0).to(tl.float32)
    elif ACT.kind == "relu2":
        x = tl.maximum(tl.load(X + row * K + column, mask=inside, other=0.0).to(tl.float32), 0.0)
        x *= x
    else:
        gate = tl.load(X + row * 2 * K + column, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(X + row * 2 * K + K + column, mask=inside, other=0.0).to(tl.float32)
        x = _gated(gate, up, ACT)
    if Balance is not None:
        x = tl.reshape(hadamard(tl.reshape(x * inverse, [BLOCK_M * BLOCK_K // ROTATION, ROTATION]), MMAS), x.shape)
    if TokenScales is not None:
        scale = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30) / 127
        # The sum passes on a NaN or an infinity, which rounding would hide.
        tl.store(TokenScales + row, scale + tl.sum(x * 0.0, 1, keep_dims=True), mask=used)
        x = nearest_int8(x * (1 / scale))
    if Sums is not None and tl.bfloat16 == Out.dtype.element_ty:
        x *= BFLOAT16_INPUT_GAIN
    x = x.to(Out.dtype.element_ty)
    tl.store(Out + row * K + column, mma_order(x, RUN), mask=inside)
    if Sums is not None:
        tl.store(Sums + row * tl.num_programs(1) + tl.program_id(1), tl.sum(x.to(tl.float32), 1, True), mask=used)
