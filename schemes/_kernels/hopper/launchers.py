"""Launches the CUDA kernel, and says which products it takes."""

import ctypes
import math
import os
from functools import cache

import torch
from torch import Tensor

from ..activation import Activation
from ..configs import row_class
from ..launch import has_warp_groups, processors, vendor
from ..packed import PANEL_ROWS, Format, Packed, format_of, in_panels
from . import runtime
from .blocks import DOWN, GATE_UP, MOST_IN_CLUSTER, STAGES, Blocks, blocks_for, scale_bytes

MOST_ROWS = 256  # Above that, decoding the whole matrix first is faster.
_POINTERS = ("x", "codes", "scales", "factors", "bias", "balance", "out", "chosen", "slots", "routing")


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in ("rows", "outputs", "inputs", "top")),
        ("table", ctypes.c_int * 6),
    )


@cache
def is_available(device: torch.device) -> bool:
    wanted = os.environ.get("NIBBLEWISE_TRITON_ONLY") != "1"
    return wanted and vendor(device) == "nvidia" and has_warp_groups(device) and runtime.has_compiler()


def _takes(x: Tensor, packed: Packed) -> bool:
    format = format_of(packed.scheme)
    return (
        is_available(x.device)
        and x.dtype in (torch.bfloat16, torch.float16)
        and x.data_ptr() % 16 == 0
        and len(format.table) > 4
        and format.group in (16, 32)
        and packed.factors.shape[1] % PANEL_ROWS == packed.columns % 32 == 0
    )


def takes_linear(x: Tensor, packed: Packed, bias: Tensor | None = None) -> bool:
    return len(x) <= MOST_ROWS and _takes(x, packed) and (bias is None or bias.dtype == x.dtype)


def takes_experts(x: Tensor, gate_up: Packed, down: Packed, top: int, experts: int) -> bool:
    """It reads an expert once for each token that chose it, so only where few will share one."""
    few = len(x) == 1 or len(x) * top <= experts // 8
    return few and top <= MOST_IN_CLUSTER and _takes(x, gate_up) and _takes(x, down)


@cache
def _kernel(
    format: Format, inputs: int, dtype: torch.dtype, blocks: Blocks, role: str, rotated: bool, activation: Activation
) -> runtime.Kernel:
    sums, operands = blocks.rows // 2, [f"%{number}" for number in range(blocks.rows // 2 + 5)]
    constants: dict[str, object] = {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "SCALES": f"scales_{format.scales}",
        "GROUP": format.group,
        "PANELS": int(in_panels(format.bits, PANEL_ROWS, inputs)),
        "SCALE_ALIGNMENT": math.gcd(scale_bytes(format), scale_bytes(format, inputs)),
        "ROLE": role,
        "ROTATED": int(rotated),
        **dict(zip(("ACTIVATION", "LIMIT", "ALPHA", "BETA"), activation, strict=True)),
        **{name.upper(): int(getattr(blocks, name)) for name in (*Blocks._fields[:4], "rounds", "grouped")},
        "STAGES": STAGES,
        "SHARED_BYTES": blocks.shared_bytes(format),
        "SHAPE": f'"m64n{blocks.rows}k16"',
        "OPERANDS": '"{{{}}}, {{{}}}, {}"'.format(",".join(operands[:sums]), ",".join(operands[sums:-1]), operands[-1]),
        "SUMS": ",".join(f'"+f"(sums[{number}])' for number in range(sums)),
    }
    return runtime.Kernel("product", "".join(f"#define {name} {value}\n" for name, value in constants.items()))


def product(
    x: Tensor,
    packed: Packed,
    out: Tensor,
    blocks: Blocks,
    role: str = "linear",
    activation: Activation | None = None,
    top: int = 0,
    **others: Tensor | None,
) -> Tensor:
    """If the matrix has a balance, the kernel transforms the inputs itself."""
    format, tensors = format_of(packed.scheme), {"x": x, "out": out, **packed._asdict(), **others}
    pointers = (None if tensors.get(name) is None else tensors[name].data_ptr() for name in _POINTERS)
    runtime.launch(
        _kernel(format, packed.columns, x.dtype, blocks, role, packed.rotated, activation or Activation("none")),
        Arguments(*pointers, *out.shape, packed.columns, top, format.table[4:]),
        x.device,
        blocks.grid(*out.shape),
        blocks.across * blocks.deep,
        blocks.shared_bytes(format) + blocks.inbox_bytes,
    )
    return out


def linear(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    outputs = packed.factors.shape[1]
    blocks = blocks_for(format_of(packed.scheme), row_class(len(x)), outputs, packed.columns, processors(x.device))
    return product(x, packed, x.new_empty(len(x), outputs), blocks, bias=None if bias is None else bias.contiguous())


def routed_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: tuple[Packed, Tensor],
    down: tuple[Packed, Tensor],
    activation: Activation,
) -> Tensor:
    """Two launches: the second applies the activation, and a cluster adds up each token's experts."""
    weights, chosen, top = weights.float(), chosen.int(), chosen.shape[1]
    projected, out = x.new_empty(chosen.numel(), 2 * down[0].columns), torch.empty_like(x)
    product(x, gate_up[0], projected, GATE_UP, "gate_up", None, top, chosen=chosen, slots=gate_up[1])
    blocks = DOWN._replace(split=top)
    return product(projected, down[0], out, blocks, "down", activation, chosen=chosen, slots=down[1], routing=weights)
