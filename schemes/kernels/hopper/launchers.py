"""Launches the CUDA kernels, and says which GEMMs they take."""

import ctypes
import os
from functools import cache, partial

import torch
from torch import Tensor

from schemes.kernels.device import has_wgmma, sm_count, vendor
from schemes.kernels.moe import Activation, Experts, Gating, Inputs, Routes
from schemes.kernels.repack import Packed

from . import configs, costs, runtime
from .configs import Plan, PrefillConfig
from .formats import BLOCK_K, Weights, definitions, weights_of

_POINTERS = (
    *("x", "codes", "scales", "row_scales", "int8_factors", "token_scales", "bias", "balance", "output_balance"),
    *("out", "experts", "slots", "pairs", "positions", "topk_weights"),
)
_NO_ACTIVATION = Activation("none")
_MOST_M_TILES = 65535  # a grid's third axis


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in ("m", "n", "k", "top_k", "first_output", "height")),
        ("table", ctypes.c_int * 6),
    )


@cache
def is_available(device: torch.device) -> bool:
    wanted = os.environ.get("NIBBLEWISE_TRITON_ONLY") != "1"
    return wanted and vendor(device) == "nvidia" and has_wgmma(device) and runtime.has_compiler()


def _taken(x: Tensor, packed: Packed, int8: bool = False) -> Weights | None:
    return weights_of(packed, x.dtype, int8) if is_available(x.device) and x.data_ptr() % 16 == 0 else None


def linear_plan(x: Tensor, packed: Packed, bias: Tensor | None = None, int8: bool = False) -> Plan | None:
    """None if the layer is left to Triton."""
    if not (weights := _taken(x, packed, int8)) or (bias is not None and bias.dtype != x.dtype):
        return None
    return costs.best_plan(weights, len(x), packed.out_features, packed.in_features, sm_count(x.device))


def grouped_plan(x: Tensor, packed: Packed, tokens: int, top_k: int, experts: int, int8: bool = False) -> Plan | None:
    """None if the bank is left to Triton."""
    if not (weights := _taken(x, packed, int8)):
        return None
    config = costs.grouped_config(weights, costs.rounded_up(tokens) * top_k / experts)
    return Plan(weights, config) if config and tokens * top_k // config.block_m + experts <= _MOST_M_TILES else None


def takes_experts(x: Tensor, top_k: int, experts: Experts) -> bool:
    """It reads an expert once for each token that chose it, so only where few will share one."""
    few, banks = len(x) == 1 or len(x) * top_k <= len(experts.local) // 8, (*experts.gate_up, *experts.down)
    suits = few and experts.activation.gated and top_k <= configs.MAX_CLUSTER and len(banks) == 2
    return suits and all(_taken(x, packed) for packed, _ in banks)


def _defined(name: str, dtype: torch.dtype, activation: Activation, defines: dict[str, object]) -> runtime.Kernel:
    defines = defines | dict(zip(("activation", "limit", "alpha", "beta"), activation, strict=True))
    defines["bfloat16"] = int(dtype == torch.bfloat16)
    return runtime.Kernel(name, "".join(f"#define {key.upper()} {value}\n" for key, value in defines.items()))


def _arguments(packed: Packed, tensors: dict[str, Tensor | None], *sizes: int | tuple[int, ...]) -> Arguments:
    found = (tensors.get(name, getattr(packed, name, None)) for name in _POINTERS)
    return Arguments(*(None if tensor is None else tensor.data_ptr() for tensor in found), *sizes)


@cache
def _prologue_kernel(
    weights: Weights, dtype: torch.dtype, activation: Activation, ordered: bool, offset: bool, pieces: int
) -> runtime.Kernel:
    defines = {"rotation": weights.rotation, "int8": int(weights.int8), "ordered": int(ordered), "pieces": pieces}
    return _defined("prologue", dtype, activation, {**defines, "offset": int(offset), "wgmma": 0})


def prologue(
    x: Tensor,
    packed: Packed,
    weights: Weights,
    ordered: bool = False,
    offset: bool = False,
    gating: Gating | None = None,
    positions: Tensor | None = None,
) -> Inputs:
    """If `ordered`, the result is in the MMA's order, and padded to whole K steps. `positions` sort it by expert."""
    m, k, (activation, topk_ids, slots) = len(x), packed.in_features, gating or (_NO_ACTIVATION, None, None)
    rows, width = m if positions is None else len(positions), k + -k % BLOCK_K if ordered else k
    out = x.new_empty(rows, width, dtype=torch.int8 if weights.int8 else x.dtype)
    scales = x.new_empty(m, dtype=torch.float32) if weights.int8 else None
    pieces, warps, chunks = configs.prologue_tile(m, width, weights.int8)
    tensors = {"x": x, "out": out, "token_scales": scales, "experts": topk_ids, "slots": slots, "positions": positions}
    arguments = _arguments(packed, tensors, m, width, k, rows // m)
    kernel = _prologue_kernel(weights, x.dtype, activation, ordered, offset, pieces)
    runtime.launch(kernel, [arguments], x.device, (m, 1, chunks), warps, 512 * warps + 128)
    return Inputs(out, scales)


def _wgmma(block_m: int, dtype: torch.dtype, int8: bool) -> dict[str, object]:
    half, count = "bf16" if dtype == torch.bfloat16 else "f16", block_m // 2
    shape, flags = ("k32.s32.s8.s8", "1") if int8 else (f"k16.f32.{half}.{half}", "1, 1, 1, 0")
    names = [f"%{number}" for number in range(count + 5)]
    operands = f"{{{','.join(names[:count])}}}, {{{','.join(names[count:-1])}}}, {names[-1]}"
    return {
        "instruction": f'"wgmma.mma_async.sync.aligned.m64n{block_m}{shape} {operands}, {flags};"',
        "accumulators": ",".join(f'"+{"r" if int8 else "f"}"(acc[{number}])' for number in range(count)),
    }


@cache
def _kernel(plan: Plan, k: int, dtype: torch.dtype, role: str, activation: Activation) -> tuple[runtime.Kernel, int]:
    """With its bytes of shared memory."""
    (weights, config, _), memory = plan, plan.config.memory(plan.weights)
    defines = definitions(weights, k) | _wgmma(config.block_m, dtype, weights.int8)
    defines |= {"role": role, "offset": int(plan.offset), "shared_bytes": memory.declared}
    defines |= {name: int(getattr(config, name)) for name in (*config._fields[:4], "lane_rows", "stages", "wgmma")}
    if isinstance(config, PrefillConfig):
        name = "gemm_prefill"
        defines |= {"ordered": int(weights.needs_order or role == "grouped"), "tma_stages": memory.tma_stages}
        defines |= dict(zip(("registers", "producer_registers", "consumer_registers"), config.registers, strict=True))
    else:
        name = "gemm_decode"
        defines |= {"ordered": 1, "rounds": config.rounds, "rotation": weights.rotation * config.rotates}
    return _defined(name, dtype, activation, defines), memory.needed


def gemm(
    x: Tensor,
    packed: Packed,
    out: Tensor,
    plan: Plan,
    role: str = "linear",
    activation: Activation = _NO_ACTIVATION,
    top_k: int = 0,
    outputs: range | None = None,
    **others: Tensor | None,
) -> Tensor:
    """x [M, K] to out [M, N]. The prefill kernel needs x rotated, and in order if the weights need that.

    `outputs` that start above 0 are a tail: the launch for those before them must come just before.
    """
    (weights, config, _), (m, n) = plan, out.shape
    outputs = outputs or range(n)
    grid = configs.grid(config, m if (pairs := others.get("pairs")) is None else len(pairs), len(outputs))
    # The tiles share the tokens evenly, since TMA is slow to fill in rows that lie outside x.
    height = -(-m // grid[2]) if role == "linear" else config.block_m
    sizes = m, n, packed.in_features, top_k, outputs.start, height
    arguments = _arguments(packed, {"x": x, "out": out, **others}, *sizes, weights.table)
    tma = [runtime.tensor_map(x, height)] if isinstance(config, PrefillConfig) else []
    kernel, shared_bytes = _kernel(plan, packed.in_features, out.dtype, role, activation)
    if role == "linear":
        # Launched early, blocks crowd on the SMs that are free first. Unused shared memory stops that.
        even = configs.load(config, m, len(outputs), sm_count(x.device))
        most = min(even, config.blocks_per_sm) if configs.has_prologue(config, weights) else config.blocks_per_sm
        shared_bytes = max(shared_bytes, configs.shared_limit(most + 1) + 1024)
    warps = config.warps_n * config.slices_k + len(tma) * configs.PRODUCER_WARPS
    runtime.launch(kernel, [arguments, *tma], x.device, grid, warps, shared_bytes)
    return out


def int8_inputs(x: Tensor, packed: Packed) -> Inputs | None:
    """For Triton's int8 GEMM, whose own prologue takes up to twice as long. None if x is left to that."""
    return prologue(x, packed, weights) if (weights := _taken(x, packed, int8=True)) else None


def linear(x: Tensor, packed: Packed, out: Tensor, bias: Tensor | None, plan: Plan) -> Tensor:
    (weights, config, tail), inputs = plan, Inputs(x)
    if configs.has_prologue(config, weights):
        inputs = prologue(x, packed, weights, isinstance(config, PrefillConfig), plan.offset)
    bias = None if bias is None else bias.contiguous()
    launch = partial(gemm, inputs.x, packed, out, bias=bias, token_scales=inputs.scales)
    launch(Plan(weights, config), outputs=range(tail.start) if tail else None)
    if tail:
        launch(Plan(weights, tail.config), outputs=range(tail.start, out.shape[1]))
    return out


def grouped_gemm(
    x: Tensor, packed: Packed, out: Tensor, plan: Plan, routes: Routes, slots: Tensor, gating: Gating | None
) -> None:
    """x has a row for each token, or with `gating` for each pair, and out for each pair."""
    inputs = prologue(x, packed, plan.weights, ordered=True, gating=gating, positions=routes.positions)
    others = {"slots": slots, "token_scales": inputs.scales, **routes._asdict()}
    gemm(inputs.x, packed, out, plan, "grouped", _NO_ACTIVATION, len(out) // len(x), None, **others)


def routed_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    """Two launches: the second applies the activation, and a cluster adds up each token's experts."""
    (gate_up, gate_up_slots), (down, slots) = experts.gate_up[0], experts.down[0]
    topk_weights, top_k = topk_weights.float(), topk_ids.shape[1]
    projected, out = x.new_empty(topk_ids.numel(), 2 * down.in_features), torch.empty_like(x)
    first, second = weights_of(gate_up, x.dtype), weights_of(down, x.dtype)
    assert first and second
    plans = Plan(first, costs.GATE_UP), Plan(second, costs.DOWN._replace(split_k=top_k))
    gemm(x, gate_up, projected, plans[0], "gate_up", top_k=top_k, experts=topk_ids, slots=gate_up_slots)
    routing = {"experts": topk_ids, "slots": slots, "topk_weights": topk_weights}
    return gemm(projected, down, out, plans[1], "down", experts.activation, 0, None, **routing)
