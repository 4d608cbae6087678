"""A GEMM's prologue: the experts' activation, then balancing and rotation, in one pass."""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard

from .pdl import pdl_wait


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


@triton.jit
def input_kernel(
    X: tl.tensor,  # [M, K], or gate and up [M, 2K] with a gated activation
    Out: tl.tensor,  # [M, K]
    Balance: tl.tensor,  # [B, K]
    TopkIds: tl.tensor,  # [M]
    Slots: tl.tensor,  # [experts]
    K: tl.constexpr,
    ACT: tl.constexpr,  # an Activation, or None
    RUNS: tl.constexpr,
    ROTATION: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One row a program. With `Slots`, a row is an expert's: it has its own balance, or belongs to another bank."""
    row = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * ROTATION + tl.arange(0, ROTATION)[None, :]
    inside, slot = column < K, 0
    pdl_wait(PDL, True)
    if Slots is not None:
        expert = tl.load(TopkIds + row)
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        if slot < 0:
            return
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
        x = hadamard(x / tl.load(Balance + slot * K + column, mask=inside, other=1.0).to(tl.float32))
    tl.store(Out + row * K + column, x.to(Out.dtype.element_ty), mask=inside)
