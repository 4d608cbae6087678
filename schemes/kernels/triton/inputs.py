"""What happens to a product's input: the experts' activation, then balancing and rotation, in one pass."""

import triton
import triton.language as tl

from schemes.hadamard.gpu import hadamard32

from .pdl import await_inputs


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _gated(
    gate: tl.tensor, up: tl.tensor, KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, BETA: tl.constexpr
) -> tl.tensor:
    """`Activation.apply` is the specification."""
    if LIMIT > 0:
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    if KIND == "silu":
        gate = tl.minimum(gate, LIMIT) if LIMIT > 0 else gate
        result = gate * tl.sigmoid(ALPHA * gate) * (up + BETA)
    elif KIND == "capped_silu":
        result = tl.minimum(gate * tl.sigmoid(gate), LIMIT) * up
    elif KIND == "gelu":
        result = 0.5 * gate * (1 + tl.erf(gate * 0.7071067811865476)) * up
    elif KIND == "gelu_tanh":
        result = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate)) * up
    else:
        result = ALPHA * _tanh(gate / ALPHA) * tl.sigmoid(gate) * (BETA * _tanh(up / BETA) if BETA > 0 else up)
    return result


@triton.jit
def input_kernel(
    X: tl.tensor, Out: tl.tensor, Balance: tl.tensor, Experts: tl.tensor, Slots: tl.tensor, K: tl.constexpr,
    KIND: tl.constexpr, LIMIT: tl.constexpr, ALPHA: tl.constexpr, BETA: tl.constexpr, RUNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """One row a program. With `Slots`, a row is an expert's: it has its own balance, or belongs to another bank."""
    row = tl.program_id(0).to(tl.int64)
    column = (tl.program_id(1) * RUNS + tl.arange(0, RUNS))[:, None] * 32 + tl.arange(0, 32)[None, :]
    inside, slot = column < K, 0
    await_inputs(OVERLAP, True)
    if Slots is not None:
        expert = tl.load(Experts + row)
        slot = tl.load(Slots + expert, mask=expert >= 0, other=-1)
        if slot < 0:
            return
    if KIND is None:
        x = tl.load(X + row * K + column, mask=inside, other=0.0).to(tl.float32)
    else:
        gate = tl.load(X + row * 2 * K + column, mask=inside, other=0.0).to(tl.float32)
        up = tl.load(X + row * 2 * K + K + column, mask=inside, other=0.0).to(tl.float32)
        x = _gated(gate, up, KIND, LIMIT, ALPHA, BETA)
    if Balance is not None:
        x = hadamard32(x / tl.load(Balance + slot * K + column, mask=inside, other=1.0).to(tl.float32))
    tl.store(Out + row * K + column, x.to(Out.dtype.element_ty), mask=inside)
