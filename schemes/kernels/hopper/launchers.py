"""Launches the CUDA kernels, and says which products they take."""

import ctypes
import math
import os
from functools import cache

import torch
from torch import Tensor

from schemes.codecs.base import KernelFormat
from schemes.kernels.activation import Activation
from schemes.kernels.device import has_warp_groups, processors, vendor
from schemes.kernels.repack import PANEL_ROWS, Packed, format_of, in_panels

from . import runtime
from .blocks import DOWN, GATE_UP, MOST_IN_CLUSTER, STAGES, STEP, Blocks, scale_bytes
from .choice import cut_for
from .tiles import STAGES as TILED_STAGES
from .tiles import Tiles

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


def _cut(x: Tensor, packed: Packed) -> Blocks | Tiles | None:
    return cut_for(format_of(packed.scheme), len(x), packed.factors.shape[1], packed.columns, processors(x.device))


def takes_linear(x: Tensor, packed: Packed, bias: Tensor | None = None) -> bool:
    return _takes(x, packed) and (bias is None or bias.dtype == x.dtype) and _cut(x, packed) is not None


def takes_experts(x: Tensor, gate_up: Packed, down: Packed, top: int, experts: int) -> bool:
    """It reads an expert once for each token that chose it, so only where few will share one."""
    few = len(x) == 1 or len(x) * top <= experts // 8
    return few and top <= MOST_IN_CLUSTER and _takes(x, gate_up) and _takes(x, down)


def _defined(
    name: str, format: KernelFormat, inputs: int, dtype: torch.dtype, rows: int, **own: object
) -> runtime.Kernel:
    sums, operands = rows // 2, [f"%{number}" for number in range(rows // 2 + 5)]
    constants: dict[str, object] = {
        "BFLOAT16": int(dtype == torch.bfloat16),
        "SCALES": f"scales_{format.scales}",
        "GROUP": format.group,
        "PANELS": int(in_panels(format.bits, PANEL_ROWS, inputs)),
        "SCALE_ALIGNMENT": math.gcd(scale_bytes(format), scale_bytes(format, inputs)),
        "ROWS": rows,
        "SHAPE": f'"m64n{rows}k16"',
        "OPERANDS": '"{{{}}}, {{{}}}, {}"'.format(",".join(operands[:sums]), ",".join(operands[sums:-1]), operands[-1]),
        "SUMS": ",".join(f'"+f"(sums[{number}])' for number in range(sums)),
        **{key.upper(): int(value) if isinstance(value, bool) else value for key, value in own.items()},
    }
    return runtime.Kernel(name, "".join(f"#define {key} {value}\n" for key, value in constants.items()))


@cache
def _kernel(
    format: KernelFormat,
    inputs: int,
    dtype: torch.dtype,
    blocks: Blocks,
    role: str,
    rotated: bool,
    activation: Activation,
) -> runtime.Kernel:
    constants = dict(zip(("activation", "limit", "alpha", "beta"), activation, strict=True))
    constants |= {name: getattr(blocks, name) for name in ("across", "deep", "resident", "rounds", "grouped")}
    constants |= {"role": role, "rotated": rotated, "stages": STAGES, "shared_bytes": blocks.shared_bytes(format)}
    return _defined("product", format, inputs, dtype, blocks.rows, lane_rows=4, **constants)


@cache
def _tiled_kernel(format: KernelFormat, inputs: int, dtype: torch.dtype, tiles: Tiles) -> runtime.Kernel:
    constants = {"slots": tiles.slots(format), "stages": TILED_STAGES, "shared_bytes": tiles.shared_bytes(format)}
    return _defined("tiled", format, inputs, dtype, lane_rows=2, grouped=True, **tiles._asdict(), **constants)


def _arguments(x: Tensor, packed: Packed, out: Tensor, top: int = 0, **others: Tensor | None) -> Arguments:
    tensors = {"x": x, "out": out, **packed._asdict(), **others}
    pointers = (None if tensors.get(name) is None else tensors[name].data_ptr() for name in _POINTERS)
    return Arguments(*pointers, *out.shape, packed.columns, top, format_of(packed.scheme).table[4:])


def tiled_product(x: Tensor, packed: Packed, out: Tensor, tiles: Tiles, bias: Tensor | None = None) -> Tensor:
    format = format_of(packed.scheme)
    runtime.launch(
        _tiled_kernel(format, packed.columns, x.dtype, tiles),
        [_arguments(x, packed, out, bias=bias), runtime.tensor_map(x, tiles.rows, STEP // 2)],
        x.device,
        tiles.grid(*out.shape),
        tiles.warps,
        tiles.shared_bytes(format),
    )
    return out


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
    format = format_of(packed.scheme)
    runtime.launch(
        _kernel(format, packed.columns, x.dtype, blocks, role, packed.rotated, activation or Activation("none")),
        [_arguments(x, packed, out, top, **others)],
        x.device,
        blocks.grid(*out.shape),
        blocks.across * blocks.deep,
        blocks.shared_bytes(format) + blocks.inbox_bytes,
    )
    return out


def linear(x: Tensor, packed: Packed, bias: Tensor | None) -> Tensor:
    cut, out = _cut(x, packed), x.new_empty(len(x), packed.factors.shape[1])
    bias = None if bias is None else bias.contiguous()
    assert cut is not None
    return (
        tiled_product(x, packed, out, cut, bias) if isinstance(cut, Tiles) else product(x, packed, out, cut, bias=bias)
    )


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
