"""Launches the kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from schemes.backends import INTERPRETED

from .activation import Activation
from .configs import MOST_SPLIT_TILES, Config, Problem, config_for, row_class
from .device import has_warp_groups, overlaps, vendor
from .hopper import launchers as hopper
from .hopper.blocks import MOST_TRANSFORMED_ROWS
from .repack import PANEL_COLUMNS, Packed, format_of, in_panels
from .triton.gemm import product_kernel
from .triton.inputs import input_kernel
from .triton.routing import combine_kernel, route_kernel
from .triton.tiles import dequantize_kernel


class Tiles(NamedTuple):
    experts: Tensor
    pairs: Tensor | None  # None if each pair has a tile of its own


def _constants(packed: Packed) -> tuple[Any, ...]:
    format, (_, rows, words) = format_of(packed.scheme), packed.codes.shape
    panels = packed.columns // PANEL_COLUMNS if in_panels(format.bits, rows, packed.columns) else 0
    return packed.columns, panels, words, packed.scales.shape[2], *format


def _overlap(x: Tensor, wanted: bool) -> dict[str, bool]:
    """A product of few rows has so many small programs that an early start spreads them unevenly."""
    return {"OVERLAP": True, "launch_pdl": True} if wanted and overlaps(x.device) else {"OVERLAP": False}


def _instruction_run(packed: Packed, config: Config, x: Tensor) -> int:
    """How many neighbouring columns Triton gives one thread of NVIDIA's matrix instruction. It bears on speed only."""
    bits = format_of(packed.scheme).bits
    if vendor(x.device) != "nvidia" or x.dtype == torch.float32 or bits == 16 or config.inputs % 128:
        return 0
    if config.warps % 4 == 0 and config.outputs >= 64 and has_warp_groups(x.device):
        return 2
    narrowest_plane = {2: 2, 3: 1, 4: 4, 5: 1, 6: 2, 8: 8}[bits]
    return max(4, 8 // min(narrowest_plane, packed.scales.itemsize))


def stored_weights(packed: Packed, dtype: torch.dtype) -> Tensor:
    """[B, N, K], still balanced and rotated."""
    out = packed.factors.new_empty(*packed.factors.shape, packed.columns, dtype=dtype)
    rows, (tall, wide) = packed.factors.numel(), (256, 256) if INTERPRETED else (8, 512)
    dequantize_kernel[(triton.cdiv(rows, tall) * triton.cdiv(packed.columns, wide),)](
        *packed[:3], out, rows, *_constants(packed), tall, wide, vendor(out.device)
    )
    return out


def prepare_input(
    x: Tensor,
    out: Tensor,
    balance: Tensor | None,
    activation: Activation | None = None,
    experts: Tensor | None = None,
    slots: Tensor | None = None,
    overlap: bool = False,
) -> Tensor:
    rows, columns = out.shape
    runs = min(triton.next_power_of_2(triton.cdiv(columns, 32)), 8 if rows <= 256 and not INTERPRETED else 32)
    input_kernel[rows, triton.cdiv(columns, 32 * runs)](
        x,
        out,
        balance,
        experts,
        slots,
        columns,
        *(activation or (None, 0, 0, 0)),
        runs,
        num_warps=1 if runs <= 8 else 4,
        **_overlap(x, overlap),
    )
    return out


def transformed(x: Tensor, packed: Packed, overlap: bool) -> Tensor:
    return prepare_input(x, torch.empty_like(x), packed.balance, overlap=overlap) if packed.rotated else x


def product(
    x: Tensor,
    packed: Packed,
    out: Tensor,
    config: Config,
    bias: Tensor | None = None,
    arrivals: Tensor | None = None,
    tiles: Tiles | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    rows, outputs = out.shape
    count = (len(tiles.experts) if tiles else triton.cdiv(rows, config.rows)) * triton.cdiv(outputs, config.outputs)
    split = config.split if arrivals is not None and count <= MOST_SPLIT_TILES else 1
    partials = x.new_empty(count, split, config.rows, config.outputs, dtype=torch.float32) if split > 1 else None
    product_kernel[count, 1, split](
        x, *packed[:3], bias, out, partials, arrivals if split > 1 else None, *(tiles or (None, None)), slots,
        rows, outputs, rows // len(x), *_constants(packed), *config[:3], split, _instruction_run(packed, config, x),
        vendor(x.device), num_warps=config.warps, num_stages=config.stages, **_overlap(x, slots is None),
    )  # fmt: skip
    return out


def linear_problem(packed: Packed, rows: int) -> Problem:
    return Problem(format_of(packed.scheme), packed.factors.shape[1], packed.columns, max(8, row_class(rows)))


def linear(x: Tensor, packed: Packed, bias: Tensor | None, arrivals: Tensor, config: Config | None = None) -> Tensor:
    if config is None and hopper.takes_linear(x, packed, bias):
        if len(x) > MOST_TRANSFORMED_ROWS and packed.rotated:
            x, packed = transformed(x, packed, overlap=True), packed._replace(balance=packed.balance[:0])
        return hopper.linear(x, packed, bias)
    x = transformed(x, packed, overlap=len(x) > 8)
    config = config or config_for(linear_problem(packed, len(x)), x.device, x.dtype)
    if not config.rows:
        return F.linear(x, stored_weights(packed, x.dtype)[0], bias)
    return product(x, packed, x.new_empty(len(x), packed.factors.shape[1]), config, bias, arrivals)


def expert_problem(packed: Packed, chosen: Tensor, experts: int) -> Problem:
    tokens, top = chosen.shape
    return Problem(
        format_of(packed.scheme), packed.factors.shape[1], packed.columns, row_class(tokens, 4096), experts, top
    )


def route(chosen: Tensor, experts: int, rows: int) -> Tiles:
    if len(chosen) == 1:
        return Tiles(chosen.flatten(), None)
    pairs = chosen.numel()
    count = min(pairs, pairs // rows + experts)
    tiles = Tiles(chosen.new_empty(count, dtype=torch.int32), chosen.new_empty(count * rows, dtype=torch.int32))
    block = 128 if pairs <= 128 else 1024
    route_kernel[(experts,)](chosen, *tiles, pairs, count, rows, block, num_warps=1 if block == 128 else 4)
    return tiles


def routed_experts(
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: Sequence[tuple[Packed, Tensor]],
    down: Sequence[tuple[Packed, Tensor]],
    local: Tensor,
    activation: Activation,
) -> Tensor:
    """Each bank comes with its slots: where each of the layer's experts lies in it, or -1."""
    (tokens, top), width, inner = chosen.shape, x.shape[1], down[0][0].columns
    if len(gate_up) == len(down) == 1 and hopper.takes_experts(x, gate_up[0][0], down[0][0], top, len(local)):
        return hopper.routed_experts(x, weights, chosen, gate_up[0], down[0], activation)
    routes: dict[int, Tiles] = {}

    def multiply(inputs: Tensor, packed: Packed, slots: Tensor, out: Tensor) -> None:
        config = config_for(expert_problem(packed, chosen, len(local)), x.device, x.dtype)
        if config.rows not in routes:
            routes[config.rows] = route(chosen, len(local), config.rows)
        product(inputs, packed, out, config, tiles=routes[config.rows], slots=slots)

    projected, activated, results = (x.new_empty(tokens * top, size) for size in (2 * inner, inner, width))
    for packed, slots in gate_up:
        multiply(transformed(x, packed, overlap=tokens > 8), packed, slots, projected)
    for packed, slots in down:
        prepare_input(projected, activated, packed.balance if packed.rotated else None, activation, chosen, slots)
        multiply(activated, packed, slots, results)
    out, block = torch.empty_like(x), 256
    combine_kernel[tokens, triton.cdiv(width, block)](
        results, weights, chosen, local, out, width, top, triton.next_power_of_2(top), block
    )
    return out
