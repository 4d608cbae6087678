"""Launches the kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
from torch import Tensor
from torch.torch_version import TorchVersion

from schemes.backends import INTERPRETED

from .configs import MAX_SPLIT_K_TILES, GemmConfig, Problem, config_for, m_bucket
from .device import architecture, has_pdl, has_wgmma, vendor
from .hopper import launchers as hopper
from .hopper.configs import MAX_FUSED_ROTATION_M
from .moe import Activation, Experts
from .repack import TRELLIS, Packed, panel_count
from .triton.dequant import dequantize_kernel
from .triton.gemm import gemm_kernel
from .triton.inputs import input_kernel
from .triton.routing import combine_kernel, route_kernel

# For fewer rows, Triton uses the older MMA on Hopper too.
_LEAST_WGMMA_M = 8 if TorchVersion(triton.__version__) >= "3.8" else 16


class WeightLayout(NamedTuple):
    """All that dequantizing is compiled for, as one constexpr. The first five are a `KernelFormat`."""

    kind: str  # not `values`, which Triton's own tuples have
    bits: int
    scales: str
    group: int
    table: tuple[int, ...]
    k: int
    panels: int  # along K, or 0 if whole rows follow each other
    words: int  # of codes in a row
    groups: int  # scales in a row
    vendor: str


class Routes(NamedTuple):
    experts: Tensor  # [M tiles]
    pairs: Tensor | None  # [M tiles * block_m]; None if each pair has a tile of its own


def _layout(packed: Packed) -> WeightLayout:
    format, k, (_, n, words) = packed.format, packed.in_features, packed.codes.shape
    panels = panel_count(format, n, k)
    return WeightLayout(*format, k, panels, words, packed.scales.shape[2], vendor(packed.codes.device))


def _weights(packed: Packed) -> tuple[Tensor | None, ...]:
    output_balance = packed.output_balance if packed.output_balance.numel() else None
    return packed.codes, packed.scales, packed.row_scales, output_balance


def _pdl(x: Tensor, wanted: bool) -> dict[str, bool]:
    """A decode GEMM has so many small programs that an early start spreads them unevenly over the SMs."""
    return {"PDL": True, "launch_pdl": True} if wanted and has_pdl(x.device) else {"PDL": False}


def _mma_run(packed: Packed, config: GemmConfig, x: Tensor) -> int:
    """How many neighbouring columns Triton gives one thread of NVIDIA's MMA. It bears on speed only."""
    bits = packed.format.bits
    if vendor(x.device) != "nvidia" or x.dtype == torch.float32 or bits == 16 or config.block_k % 128:
        return 0
    by_warpgroup = config.warps % 4 == 0 and config.block_n >= 64
    if by_warpgroup and architecture(x.device).name in ("sm100", "sm103"):  # Its MMA reads no operand from registers.
        return 0
    if by_warpgroup and config.block_m >= _LEAST_WGMMA_M and has_wgmma(x.device):
        return 2
    if packed.format.values == TRELLIS:
        return 4
    narrowest_plane = {2: 2, 3: 1, 4: 4, 5: 1, 6: 2, 8: 8}[bits]
    return max(4, 8 // min(narrowest_plane, packed.scales.itemsize))


def dequantize(packed: Packed, dtype: torch.dtype, in_panels: bool = True) -> Tensor:
    """[B, N, K], still balanced and rotated on the input side."""
    out = packed.row_scales.new_empty(*packed.row_scales.shape, packed.in_features, dtype=dtype)
    tile = (256, 256) if INTERPRETED else (64, 128) if packed.format.values == TRELLIS else (8, 512)
    rows, (block_n, block_k) = packed.row_scales.numel(), tile
    launch = dequantize_kernel[(triton.cdiv(rows, block_n) * triton.cdiv(packed.in_features, block_k),)]
    layout = _layout(packed) if in_panels else _layout(packed)._replace(panels=0)
    launch(*_weights(packed), out, rows, layout, block_n, block_k)
    return out


def _prepare_input(
    x: Tensor, packed: Packed, out: Tensor, pdl: bool, gating: tuple[Activation, Tensor, Tensor] | None = None
) -> Tensor:
    """`gating` is for the experts' down GEMM: the activation, topk_ids, and the bank's slots."""
    (m, k), (activation, topk_ids, slots) = out.shape, gating or (None, None, None)
    block = min(triton.next_power_of_2(max(k, 32)), 256 if m <= 256 and not INTERPRETED else 1024)
    size, warps = 64 if packed.format.values == TRELLIS else 32, 1 if block <= 256 else 4
    launch, balance = input_kernel[m, triton.cdiv(k, block)], packed.balance if packed.rotated else None
    launch(x, out, balance, topk_ids, slots, k, activation, block // size, size, num_warps=warps, **_pdl(x, pdl))
    return out


def _rotated(x: Tensor, packed: Packed, pdl: bool) -> Tensor:
    return _prepare_input(x, packed, torch.empty_like(x), pdl) if packed.rotated else x


def gemm(
    x: Tensor,  # [M, K], or [M / top_k, K] for the experts' gate and up
    packed: Packed,
    out: Tensor,  # [M, N]
    config: GemmConfig,
    bias: Tensor | None = None,
    counters: Tensor | None = None,  # without them there is no split-K
    routes: Routes | None = None,
    slots: Tensor | None = None,
) -> Tensor:
    (m, n), config = out.shape, config.fitted(packed.format)
    tiles = (len(routes.experts) if routes else triton.cdiv(m, config.block_m)) * triton.cdiv(n, config.block_n)
    splits = counters is not None and tiles <= MAX_SPLIT_K_TILES and architecture(x.device).coherent
    split_k = config.split_k if splits else 1
    partials = x.new_empty(tiles, split_k, config.block_m, config.block_n, dtype=torch.float32) if split_k > 1 else None
    gemm_kernel[tiles, 1, split_k](
        x, *_weights(packed), bias, out, partials, counters if split_k > 1 else None, *(routes or (None, None)),
        slots, m, n, m // len(x), _layout(packed), *config[:3], split_k, _mma_run(packed, config, x),
        num_warps=config.warps, num_stages=config.stages, **_pdl(x, slots is None),
    )  # fmt: skip
    return out


def linear_problem(packed: Packed, m: int) -> Problem:
    return Problem(packed.format, packed.out_features, packed.in_features, max(8, m_bucket(m)))


def linear(
    x: Tensor, packed: Packed, bias: Tensor | None, counters: Tensor, config: GemmConfig | None = None
) -> Tensor:
    if config is None and (own := hopper.linear_config(x, packed, bias)):
        if len(x) > MAX_FUSED_ROTATION_M and packed.rotated:
            x, packed = _rotated(x, packed, pdl=True), packed._replace(balance=packed.balance[:0])
        bias = None if bias is None else bias.contiguous()
        return hopper.gemm(x, packed, x.new_empty(len(x), packed.out_features), own, bias=bias)
    x = _rotated(x, packed, pdl=len(x) > 8)
    config = config or config_for(linear_problem(packed, len(x)), x.device, x.dtype)
    if not config.block_m:
        return F.linear(x, dequantize(packed, x.dtype)[0], bias)
    return gemm(x, packed, x.new_empty(len(x), packed.out_features), config, bias, counters)


def expert_problem(packed: Packed, topk_ids: Tensor, experts: int) -> Problem:
    tokens, top_k = topk_ids.shape
    return Problem(packed.format, packed.out_features, packed.in_features, m_bucket(tokens, 4096), experts, top_k)


def route(topk_ids: Tensor, experts: int, block_m: int) -> Routes:
    if len(topk_ids) == 1:
        return Routes(topk_ids.flatten(), None)
    pairs = topk_ids.numel()
    tiles = min(pairs, pairs // block_m + experts)
    routes = Routes(*(topk_ids.new_empty(size, dtype=torch.int32) for size in (tiles, tiles * block_m)))
    block, warps = (128, 1) if pairs <= 128 else (1024, 4)
    route_kernel[(experts,)](topk_ids, *routes, pairs, tiles, block_m, block, num_warps=warps)
    return routes


def routed_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    (tokens, top_k), hidden, inner = topk_ids.shape, x.shape[1], experts.down[0][0].in_features
    if experts.activation.gated and hopper.takes_experts(x, top_k, experts):
        return hopper.routed_experts(x, topk_weights, topk_ids, experts)
    routes: dict[int, Routes] = {}

    def grouped_gemm(x: Tensor, packed: Packed, slots: Tensor, out: Tensor) -> None:
        config = config_for(expert_problem(packed, topk_ids, len(slots)), x.device, x.dtype)
        if config.block_m not in routes:
            routes[config.block_m] = route(topk_ids, len(slots), config.block_m)
        gemm(x, packed, out, config, routes=routes[config.block_m], slots=slots)

    sizes = experts.gate_up[0][0].out_features, inner, hidden
    projected, activated, results = (x.new_empty(tokens * top_k, size) for size in sizes)
    for packed, slots in experts.gate_up:
        grouped_gemm(_rotated(x, packed, pdl=tokens > 8), packed, slots, projected)
    for packed, slots in experts.down:
        _prepare_input(projected, packed, activated, pdl=False, gating=(experts.activation, topk_ids, slots))
        grouped_gemm(activated, packed, slots, results)
    out, block = torch.empty_like(x), 256
    launch = combine_kernel[tokens, triton.cdiv(hidden, block)]
    launch(results, topk_weights, topk_ids, experts.local, out, hidden, top_k, triton.next_power_of_2(top_k), block)
    return out
