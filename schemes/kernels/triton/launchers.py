"""Launches the Triton kernels."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from torch.torch_version import TorchVersion
from triton.tools.tensor_descriptor import TensorDescriptor

from schemes.backends import INTERPRETED
from schemes.kernels.configs import MAX_SPLIT_K_TILES, GemmConfig, int8_config
from schemes.kernels.device import architecture, has_pdl, has_wgmma, vendor
from schemes.kernels.moe import Gating, Inputs, Routes
from schemes.kernels.repack import PLAIN, TRELLIS, Packed, panel_count, plane_count, rotation_size

from .dequant import dequantize_kernel
from .gemm import gemm_kernel
from .gemv import gemv_kernel
from .inputs import PROLOGUE_COLUMNS, input_kernel
from .int8_gemm import int8_gemm_kernel
from .pdl import OFF, TRIGGERS, WAITS
from .routing import combine_kernel, route_kernel
from .tiles import FROM_MEMORY

# For fewer rows, Triton uses the older MMA on Hopper too.
_LEAST_WGMMA_M = 8 if TorchVersion(triton.__version__) >= "3.8" else 16
# A larger matrix loses more by an uneven spread over the SMs than it gains by an early start. A trellis,
# which is bound by arithmetic, does so at a quarter of the size.
_MOST_TRIGGERING_WEIGHTS = 1 << 24
_UNCROWDED_TILE = 16, 128, 256  # It is so large that it may always start beside its prologue.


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
    if by_warpgroup and architecture(device).has_tensor_memory:
        return FROM_MEMORY.value
    if by_warpgroup and config.block_m >= _LEAST_WGMMA_M and has_wgmma(device):
        return 4 // dtype.itemsize
    return 8 // min(dtype.itemsize, packed.scales.itemsize)


def dequantize(
    packed: Packed, dtype: torch.dtype, in_panels: bool = True, pdl: int = OFF, unrotated: bool = False
) -> Tensor:
    """[B, N, K]. Unless `unrotated`, which needs one balance for all, still balanced and rotated on the input side."""
    out = packed.row_scales.new_empty(*packed.row_scales.shape, packed.in_features, dtype=dtype)
    tile = (256, 256) if INTERPRETED else (64, 128) if packed.format.values == TRELLIS else (16, 256)
    rows, (block_n, block_k) = packed.row_scales.numel(), tile
    layout = _layout(packed) if in_panels else _layout(packed)._replace(panels=0)
    dequantize_kernel[(triton.cdiv(rows, block_n) * triton.cdiv(packed.in_features, block_k),)](
        *_weights(packed), packed.balance if unrotated and packed.rotated else None, out, rows, layout, block_n,
        block_k, rotation_size(packed.format), _mmas(out, dtype), **_pdl(out, pdl),
    )  # fmt: skip
    return out


def _prologue_tile(m: int, k: int, int8: bool) -> tuple[int, int, int]:
    """Its rows, its columns, and the warps for it."""
    columns = triton.next_power_of_2(max(k, 32))
    if not int8:  # A token's scale needs the whole row in one program.
        columns = min(columns, PROLOGUE_COLUMNS.value)
    rows = max(1, (1 << 15 if INTERPRETED else 256 if m <= 64 else 2048) // columns)
    return rows, columns, min(triton.cdiv(rows * columns, 1024 if int8 else 512), 16)


def prologue(
    x: Tensor,
    packed: Packed,
    dtype: torch.dtype,
    pdl: int,
    run: int = 0,
    gating: Gating | None = None,
    offset: bool = False,
) -> Inputs:
    """The result is in the MMA's order if it has a `run`."""
    m, k, int8 = len(x), packed.in_features, dtype == torch.int8
    block_m, block_k, warps = _prologue_tile(m, k, int8)
    steps = triton.cdiv(k, block_k)
    inputs = Inputs(
        x.new_empty(m, k, dtype=dtype),
        x.new_empty(m, dtype=torch.float32) if int8 else None,
        x.new_empty(m, steps, dtype=torch.float32) if offset else None,
    )
    # For 16 bits a rotation needs two MMAs, which cost more than butterflies here.
    mmas = _mmas(x, dtype) if int8 and block_m * block_k >= 16 * rotation_size(packed.format) else 0
    activation, topk_ids, slots = gating or (None, None, None)
    input_kernel[triton.cdiv(m, block_m), steps](
        x, *inputs, packed.balance if packed.rotated else None, topk_ids, slots, m, k, activation, block_m, block_k,
        rotation_size(packed.format), mmas, run, num_warps=warps, **_pdl(x, pdl),
    )  # fmt: skip
    return inputs


def _gemm_pdl(packed: Packed, grouped: bool) -> int:
    most = _MOST_TRIGGERING_WEIGHTS // 4 if packed.format.values == TRELLIS else _MOST_TRIGGERING_WEIGHTS
    return TRIGGERS if grouped or packed.out_features * packed.in_features <= most else WAITS


def _has_offset(packed: Packed, dtype: torch.dtype) -> bool:
    return packed.format.values == TRELLIS and vendor(packed.codes.device) == "nvidia" and dtype.itemsize == 2


def gemv(x: Tensor, packed: Packed, out: Tensor, config: GemmConfig, bias: Tensor | None, counters: Tensor) -> Tensor:
    """For one token, with a config from `gemv_config`."""
    n, tiles = out.shape[1], triton.cdiv(out.shape[1], config.block_n)
    partials = x.new_empty(tiles, config.split_k, config.block_n, dtype=torch.float32) if config.split_k > 1 else None
    # An early start hides the rotation. Tiles of eight warps are too large to crowd, unless their codes are short.
    wide = config.warps == 8
    early = packed.format.bits >= 4 if wide else n * packed.in_features <= _MOST_TRIGGERING_WEIGHTS
    gemv_kernel[tiles, 1, config.split_k](
        x, packed.balance if packed.rotated else None, *_weights(packed)[:4], bias, out, partials, counters, n,
        n % config.block_n > 0, _layout(packed), *config[:4], _mma_run(packed, config, x.dtype),
        rotation_size(packed.format), _has_offset(packed, x.dtype), num_warps=config.warps, num_stages=config.stages,
        **{"maxnreg": 128} if wide else {}, **_pdl(x, TRIGGERS if early and packed.rotated else WAITS),
    )  # fmt: skip
    return out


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
    run, pdl = _mma_run(packed, config, dtype), _gemm_pdl(packed, routes is not None)
    # A warpgroup's MMA reads x from shared memory, so reordering it in the main loop costs a round trip.
    ordered = run * dtype.itemsize == 4 and packed.in_features % 128 == 0
    offset = _has_offset(packed, dtype)
    inputs = Inputs(x)
    if has_prologue := packed.rotated or gating is not None or (ordered and config.block_m > 32):
        before = TRIGGERS if config[:3] == _UNCROWDED_TILE else pdl if config.block_m <= 16 else WAITS
        inputs = prologue(x, packed, dtype, before, run * ordered, gating, offset)

    tiles = (len(routes.experts) if routes else triton.cdiv(m, config.block_m)) * triton.cdiv(n, config.block_n)
    splits = counters is not None and tiles <= MAX_SPLIT_K_TILES and architecture(x.device).coherent
    split_k = config.split_k if splits else 1
    partials = x.new_empty(tiles, split_k, config.block_m, config.block_n, dtype=torch.float32) if split_k > 1 else None
    mmas = _mmas(x, dtype) if config.block_m > 16 else 0  # For so few outputs, building the matrix costs too much.
    gemm_kernel[tiles, 1, split_k](
        *inputs, *_weights(packed), bias, out, partials, counters if split_k > 1 else None,
        *(routes[:2] if routes else (None, None)), slots, m, n, n % config.block_n > 0, m // len(x), _layout(packed),
        *config[:3], split_k, run, ordered and has_prologue, mmas, has_prologue, num_warps=config.warps,
        num_stages=config.stages, **_pdl(x, pdl),
    )  # fmt: skip
    return out


def dequantized_gemm(x: Tensor, packed: Packed, out: Tensor, bias: Tensor | None) -> Tensor:
    """For so many tokens that the weights' trip through memory costs less than dequantizing them for each tile."""
    if packed.rotated and 2 * len(x) < packed.out_features:  # Otherwise it costs less to undo the weights' rotation.
        x, weights = prologue(x, packed, x.dtype, TRIGGERS).x, dequantize(packed, x.dtype, pdl=WAITS)[0]
    else:
        weights = dequantize(packed, x.dtype, unrotated=True)[0]
    return torch.mm(x, weights.T, out=out) if bias is None else torch.addmm(bias, x, weights.T, out=out)


def int8_gemm(x: Tensor, packed: Packed, out: Tensor, bias: Tensor | None, inputs: Inputs | None) -> Tensor:
    """The same in int8. `inputs` are those of another prologue, launched just before."""
    inputs = inputs or prologue(x, packed, torch.int8, TRIGGERS)
    weights = dequantize(packed, torch.int8, pdl=WAITS)[0]
    m, n = out.shape
    block_m, block_n, block_k, _, warps, stages = int8_config(m, n, x.device)
    int8_gemm_kernel[(triton.cdiv(m, block_m) * triton.cdiv(n, block_n),)](
        TensorDescriptor.from_tensor(inputs.x, [block_m, block_k]), inputs.scales,
        TensorDescriptor.from_tensor(weights, [block_n, block_k]), *_weights(packed)[2:], bias, out, m, n,
        packed.in_features, block_m, block_n, block_k, _mmas(inputs.x, torch.int8), num_warps=warps, num_stages=stages,
        **_pdl(x, WAITS),
    )  # fmt: skip
    return out


def route(topk_ids: Tensor, experts: int, block_m: int, sorts: bool = False) -> Routes:
    """It `sorts` for a GEMM that reads each expert's tokens side by side."""
    if len(topk_ids) == 1 and not sorts:
        return Routes(topk_ids.flatten())
    pairs = topk_ids.numel()
    tiles = min(pairs, pairs // block_m + experts)
    tile_experts, tile_pairs = (topk_ids.new_empty(size, dtype=torch.int32) for size in (tiles, tiles * block_m))
    routes = Routes(tile_experts, tile_pairs, tile_pairs.new_empty(pairs) if sorts else None)
    block, warps = (128, 1) if pairs <= 128 else (1024, 4)
    route_kernel[(experts,)](topk_ids, *routes, pairs, tiles, block_m, block, num_warps=warps)
    return routes


def combine(results: Tensor, topk_weights: Tensor, topk_ids: Tensor, local: Tensor) -> Tensor:
    (tokens, top_k), hidden, block = topk_ids.shape, results.shape[1], 256
    out = results.new_empty(tokens, hidden)
    combine_kernel[tokens, triton.cdiv(hidden, block)](
        results, topk_weights, topk_ids, local, out, hidden, top_k, triton.next_power_of_2(top_k), block,
        **_pdl(out, WAITS),
    )  # fmt: skip
    return out
