"""Launches the kernels. Nothing here waits for the device, so all of it can be captured in a graph."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion
from triton.tools.tensor_descriptor import TensorDescriptor

from schemes.backends import INTERPRETED
from schemes.int8 import LEAST_EXPERT_TOKENS, LEAST_TOKENS

from .configs import MAX_SPLIT_K_TILES, GemmConfig, Problem, config_for, int8_config, m_bucket
from .device import architecture, has_pdl, has_wgmma, vendor
from .hopper import launchers as hopper
from .hopper.configs import MAX_FUSED_ROTATION_M
from .moe import Activation, Experts
from .repack import PLAIN, TRELLIS, Packed, panel_count, plane_count
from .triton.dequant import dequantize_kernel
from .triton.gemm import gemm_kernel
from .triton.inputs import PROLOGUE_COLUMNS, input_kernel
from .triton.int8_gemm import int8_gemm_kernel
from .triton.pdl import OFF, TRIGGERS, WAITS
from .triton.routing import combine_kernel, route_kernel
from .triton.tiles import FROM_MEMORY

# For fewer rows, Triton uses the older MMA on Hopper too.
_LEAST_WGMMA_M = 8 if TorchVersion(triton.__version__) >= "3.8" else 16
# A larger matrix loses more by an uneven spread over the SMs than it gains by an early start. A trellis,
# which is bound by arithmetic, does so at a quarter of the size.
_MOST_TRIGGERING_WEIGHTS = 1 << 24


class WeightLayout(NamedTuple):
    """All that dequantizing is compiled for, as one constexpr. The first five are a `KernelFormat`."""

    kind: str  # not `values`, which Triton's own tuples have
    bits: int
    scales: str
    group: int
    table: tuple[int, ...]
    k: int
    panels: int  # along K, or 0 if whole rows follow each other
    planes: int
    words: int  # of codes in a row
    groups: int  # scales in a row
    vendor: str


class Routes(NamedTuple):
    experts: Tensor  # [M tiles]
    pairs: Tensor | None  # [M tiles * block_m]; None if each pair has a tile of its own


class Gating(NamedTuple):
    """For the experts' down GEMM, whose input is the gate's and up's output."""

    activation: Activation
    topk_ids: Tensor
    slots: Tensor


def _layout(packed: Packed) -> WeightLayout:
    format, k, (_, n, words) = packed.format, packed.in_features, packed.codes.shape
    sizes = panel_count(format, n, k), plane_count(format), words, packed.scales.shape[2]
    return WeightLayout(*format, k, *sizes, vendor(packed.codes.device))


def _weights(packed: Packed) -> tuple[Tensor | None, ...]:
    optional = (tensor if tensor.numel() else None for tensor in (packed.output_balance, packed.int8_factors))
    return packed.codes, packed.scales, packed.row_scales, *optional


def _pdl(x: Tensor, mode: int) -> dict[str, int]:
    return {"PDL": mode, "launch_pdl": True} if mode and has_pdl(x.device) else {"PDL": OFF}


def _mmas(x: Tensor, dtype: torch.dtype) -> int:
    """For a rotation whose result meets that dtype. Float32 needs butterflies."""
    return 0 if vendor(x.device) == "none" or x.dtype == torch.float32 else dtype.itemsize


def _mma_run(packed: Packed, config: GemmConfig, dtype: torch.dtype) -> int:
    """How many neighbouring columns Triton gives one thread of NVIDIA's MMA. Results do not depend on it."""
    device = packed.codes.device
    if vendor(device) != "nvidia" or dtype == torch.float32 or packed.scheme == PLAIN or config.block_k % 128:
        return 0
    by_warpgroup = config.warps % 4 == 0 and config.block_n >= 64
    if by_warpgroup and architecture(device).name in ("sm100", "sm103"):
        return FROM_MEMORY.value
    if by_warpgroup and config.block_m >= _LEAST_WGMMA_M and has_wgmma(device):
        return 4 // dtype.itemsize
    return 8 // min(dtype.itemsize, packed.scales.itemsize)


def dequantize(packed: Packed, dtype: torch.dtype, in_panels: bool = True, pdl: int = OFF) -> Tensor:
    """[B, N, K], still balanced and rotated on the input side."""
    out = packed.row_scales.new_empty(*packed.row_scales.shape, packed.in_features, dtype=dtype)
    tile = (256, 256) if INTERPRETED else (64, 128) if packed.format.values == TRELLIS else (16, 256)
    rows, (block_n, block_k) = packed.row_scales.numel(), tile
    launch = dequantize_kernel[(triton.cdiv(rows, block_n) * triton.cdiv(packed.in_features, block_k),)]
    layout = _layout(packed) if in_panels else _layout(packed)._replace(panels=0)
    launch(*_weights(packed), out, rows, layout, block_n, block_k, _mmas(out, dtype), **_pdl(out, pdl))
    return out


class Inputs(NamedTuple):
    """What a GEMM reads of its tokens."""

    x: Tensor  # [M, K]
    scales: Tensor | None = None  # [M], in int8
    sums: Tensor | None = None  # [M, K / PROLOGUE_COLUMNS], where the weights have a bias


def _prologue(
    x: Tensor, packed: Packed, dtype: torch.dtype, pdl: int, run: int = 0, gating: Gating | None = None,
    biased: bool = False,
) -> Inputs:  # fmt: skip
    """The result is in the MMA's order if it has a `run`."""
    m, k, int8, (activation, topk_ids, slots) = len(x), packed.in_features, dtype == torch.int8, gating or [None] * 3
    size, block_k = 64 if packed.format.values == TRELLIS else 32, triton.next_power_of_2(max(k, 32))
    block = 1 << 15 if INTERPRETED else 256 if m <= 64 else 2048
    block_k = block_k if int8 else min(block_k, PROLOGUE_COLUMNS.value)  # A scale needs the whole row in one program.
    block_m, block, steps = max(1, block // block_k), max(block, block_k), triton.cdiv(k, block_k)
    inputs = Inputs(
        x.new_empty(m, k, dtype=dtype),
        x.new_empty(m, dtype=torch.float32) if int8 else None,
        x.new_empty(m, steps, dtype=torch.float32) if biased else None,
    )
    # For 16 bits a rotation needs two MMAs, which cost more than butterflies here.
    mmas, warps = _mmas(x, dtype) if int8 and block >= 16 * size else 0, min(-(-block // (1024 if int8 else 512)), 16)
    input_kernel[triton.cdiv(m, block_m), steps](
        x, *inputs, packed.balance if packed.rotated else None, topk_ids, slots, m, k, activation, block_m, block_k,
        size, mmas, run, num_warps=warps, **_pdl(x, pdl),
    )  # fmt: skip
    return inputs


def gemm(
    x: Tensor,  # [M, K], or [M / top_k, K] for the experts' gate and up
    packed: Packed,
    out: Tensor,  # [M, N]
    config: GemmConfig,
    bias: Tensor | None = None,
    counters: Tensor | None = None,  # without them there is no split-K
    routes: Routes | None = None,
    slots: Tensor | None = None,
    gating: Gating | None = None,
    int8: bool = False,
) -> Tensor:
    """With its prologue, if it needs one."""
    (m, n), config, dtype = out.shape, config.fitted(packed.format), torch.int8 if int8 else x.dtype
    run, trellis = _mma_run(packed, config, dtype), packed.format.values == TRELLIS
    mmas = _mmas(x, dtype) if config.block_m > 16 else 0  # For so few outputs, building the matrix costs too much.
    # A warpgroup's MMA reads x from shared memory, so reordering it in the main loop costs a round trip.
    ordered = run * dtype.itemsize == 4 and packed.in_features % 128 == 0
    pdl = TRIGGERS if routes or n * packed.in_features <= _MOST_TRIGGERING_WEIGHTS // (1 + 3 * trellis) else WAITS
    inputs, biased = Inputs(x), trellis and vendor(x.device) == "nvidia" and dtype.itemsize == 2
    if prologue := packed.rotated or biased or gating is not None or (ordered and config.block_m > 32):
        inputs = _prologue(x, packed, dtype, pdl if config.block_m <= 16 else WAITS, run * ordered, gating, biased)
    tiles = (len(routes.experts) if routes else triton.cdiv(m, config.block_m)) * triton.cdiv(n, config.block_n)
    splits = counters is not None and tiles <= MAX_SPLIT_K_TILES and architecture(x.device).coherent
    split_k = config.split_k if splits else 1
    partials = x.new_empty(tiles, split_k, config.block_m, config.block_n, dtype=torch.float32) if split_k > 1 else None
    gemm_kernel[tiles, 1, split_k](
        *inputs, *_weights(packed), bias, out, partials, counters if split_k > 1 else None, *(routes or (None, None)),
        slots, m, n, n % config.block_n > 0, m // len(x), _layout(packed), *config[:3], split_k, run,
        ordered and prologue, mmas, prologue, num_warps=config.warps, num_stages=config.stages, **_pdl(x, pdl),
    )  # fmt: skip
    return out


def _dequantized_gemm(x: Tensor, packed: Packed, out: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """For so many tokens that the weights' trip through memory costs less than dequantizing them for each tile."""
    x, scales, _ = _prologue(x, packed, dtype, TRIGGERS) if packed.rotated else Inputs(x)
    weights, mmas = dequantize(packed, dtype, pdl=WAITS if packed.rotated else OFF)[0], _mmas(x, dtype)
    if dtype != torch.int8:
        return torch.mm(x, weights.T, out=out) if bias is None else torch.addmm(bias, x, weights.T, out=out)
    m, n = out.shape
    block_m, block_n, block_k, _, warps, stages = int8_config(m, n, x.device)
    row_scales = packed.row_scales if packed.format.values == TRELLIS else packed.row_scales / packed.int8_factors
    int8_gemm_kernel[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
        TensorDescriptor.from_tensor(x, [block_m, block_k]), scales,
        TensorDescriptor.from_tensor(weights, [block_n, block_k]), row_scales, _weights(packed)[3], bias, out,
        m, n, packed.in_features, block_m, block_n, block_k, mmas, num_warps=warps, num_stages=stages, **_pdl(x, WAITS),
    )  # fmt: skip
    return out


def linear_problem(packed: Packed, m: int) -> Problem:
    return Problem(packed.format, packed.out_features, packed.in_features, max(8, m_bucket(m)))


def linear(
    x: Tensor, packed: Packed, bias: Tensor | None, counters: Tensor, config: GemmConfig | None = None
) -> Tensor:
    int8, out = packed.int8_factors.numel() > 0 and len(x) >= LEAST_TOKENS, x.new_empty(len(x), packed.out_features)
    if config is None and not int8 and (own := hopper.linear_config(x, packed, bias)):
        if len(x) > MAX_FUSED_ROTATION_M and packed.rotated:
            x, packed = _prologue(x, packed, x.dtype, TRIGGERS)[0], packed._replace(balance=packed.balance[:0])
        return hopper.gemm(x, packed, out, own, bias=None if bias is None else bias.contiguous())
    dtype = torch.int8 if int8 else x.dtype
    config = config or config_for(linear_problem(packed, len(x)), x.device, dtype)
    if not config.block_m:
        return _dequantized_gemm(x, packed, out, bias, dtype)
    return gemm(x, packed, out, config, bias, counters, int8=int8)


def expert_problem(packed: Packed, topk_ids: Tensor, experts: int) -> Problem:
    tokens, top_k = topk_ids.shape
    return Problem(packed.format, packed.out_features, packed.in_features, m_bucket(tokens), experts, top_k)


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
    (tokens, top_k), hidden = topk_ids.shape, x.shape[1]
    if experts.activation.gated and hopper.takes_experts(x, top_k, experts):
        return hopper.routed_experts(x, topk_weights, topk_ids, experts)
    routes: dict[int, Routes] = {}

    def grouped_gemm(x: Tensor, packed: Packed, slots: Tensor, out: Tensor, gating: Gating | None = None) -> None:
        problem = expert_problem(packed, topk_ids, len(slots))
        int8 = packed.int8_factors.numel() > 0 and problem.expert_tokens >= LEAST_EXPERT_TOKENS
        config = config_for(problem, x.device, torch.int8 if int8 else x.dtype)
        if config.block_m not in routes:
            routes[config.block_m] = route(topk_ids, len(slots), config.block_m)
        gemm(x, packed, out, config, routes=routes[config.block_m], slots=slots, gating=gating, int8=int8)

    projected, results = (x.new_empty(tokens * top_k, size) for size in (experts.gate_up[0][0].out_features, hidden))
    for packed, slots in experts.gate_up:
        grouped_gemm(x, packed, slots, projected)
    for packed, slots in experts.down:
        grouped_gemm(projected, packed, slots, results, Gating(experts.activation, topk_ids, slots))
    out, block = torch.empty_like(x), 256
    combine_kernel[tokens, triton.cdiv(hidden, block)](
        results, topk_weights, topk_ids, experts.local, out, hidden, top_k, triton.next_power_of_2(top_k), block,
        **_pdl(x, WAITS),
    )  # fmt: skip
    return out
