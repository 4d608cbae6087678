"""Launches the CUDA kernels, and says which GEMMs they take."""

import ctypes
import math
import os
from functools import cache

import torch
from torch import Tensor

from schemes.codecs.base import KernelFormat
from schemes.kernels.device import has_wgmma, sm_count, vendor
from schemes.kernels.moe import Activation, Experts
from schemes.kernels.repack import PANEL_ROWS, Packed, panel_count

from . import configs, runtime
from .configs import Config, PrefillConfig, scale_bytes

_POINTERS = ("x", "codes", "scales", "row_scales", "bias", "balance", "out", "topk_ids", "slots", "topk_weights")
_NO_ACTIVATION = Activation("none")


class Arguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _POINTERS),
        *((name, ctypes.c_int) for name in ("m", "n", "k", "top_k")),
        ("table", ctypes.c_int * 6),
    )


@cache
def is_available(device: torch.device) -> bool:
    wanted = os.environ.get("NIBBLEWISE_TRITON_ONLY") != "1"
    return wanted and vendor(device) == "nvidia" and has_wgmma(device) and runtime.has_compiler()


def _takes(x: Tensor, packed: Packed) -> bool:
    return (
        is_available(x.device)
        and x.dtype in (torch.bfloat16, torch.float16)
        and x.data_ptr() % 16 == 0
        and len(packed.format.table) > 4
        and packed.format.group in (16, 32)
        and packed.out_features % PANEL_ROWS == packed.in_features % 32 == 0
    )


def linear_config(x: Tensor, packed: Packed, bias: Tensor | None = None) -> Config | None:
    """None if the layer is left to Triton."""
    if not _takes(x, packed) or (bias is not None and bias.dtype != x.dtype):
        return None
    return configs.best_config(packed.format, len(x), packed.out_features, packed.in_features, sm_count(x.device))


def takes_experts(x: Tensor, top_k: int, experts: Experts) -> bool:
    """It reads an expert once for each token that chose it, so only where few will share one."""
    few, banks = len(x) == 1 or len(x) * top_k <= len(experts.local) // 8, (*experts.gate_up, *experts.down)
    return few and top_k <= configs.MAX_CLUSTER and len(banks) == 2 and all(_takes(x, packed) for packed, _ in banks)


@cache
def _kernel(
    format: KernelFormat, k: int, dtype: torch.dtype, config: Config, role: str, rotated: bool, activation: Activation
) -> tuple[runtime.Kernel, int, int]:
    """With its warps and its bytes of shared memory."""
    count, operands = config.block_m // 2, [f"%{number}" for number in range(config.block_m // 2 + 5)]
    defines: dict[str, object] = {
        "bfloat16": int(dtype == torch.bfloat16),
        "scales": f"scales_{format.scales}",
        "group": format.group,
        "panels": int(panel_count(format, PANEL_ROWS, k) > 0),
        "scale_alignment": math.gcd(scale_bytes(format), scale_bytes(format, k)),
        "shape": f'"m64n{config.block_m}k16"',
        "operands": f'"{{{",".join(operands[:count])}}}, {{{",".join(operands[count:-1])}}}, {operands[-1]}"',
        "accumulators": ",".join(f'"+f"(acc[{number}])' for number in range(count)),
        **{field: value for field, value in config._asdict().items() if field != "split_k"},  # That is the grid's.
    }
    if isinstance(config, PrefillConfig):
        name, warps, (tma_stages, shared), inbox = "gemm_prefill", config.warps, config.shared_memory(format), 0
        defines |= {"lane_rows": 2, "wgmma": 1, "stages": configs.PREFILL_STAGES, "tma_stages": tma_stages}
    else:
        name, warps = "gemm_decode", config.tiles_n * config.slices_k
        shared, inbox = config.shared_bytes(format), config.inbox_bytes
        defines |= {"lane_rows": 4, "wgmma": int(config.wgmma), "stages": configs.DECODE_STAGES}
        defines |= {"rounds": config.rounds, "role": role, "rotated": int(rotated)}
        defines |= zip(("activation", "limit", "alpha", "beta"), activation, strict=True)
    source = "".join(f"#define {key.upper()} {value}\n" for key, value in (defines | {"shared_bytes": shared}).items())
    return runtime.Kernel(name, source), warps, shared + inbox


def gemm(
    x: Tensor,
    packed: Packed,
    out: Tensor,
    config: Config,
    role: str = "linear",
    activation: Activation = _NO_ACTIVATION,
    top_k: int = 0,
    **others: Tensor | None,
) -> Tensor:
    """x [M, K] to out [M, N]. If the matrix has a balance, the decode kernel rotates x itself."""
    tensors = {"x": x, "out": out, **packed._asdict(), **others}
    pointers = (None if tensors.get(name) is None else tensors[name].data_ptr() for name in _POINTERS)
    arguments = Arguments(*pointers, *out.shape, packed.in_features, top_k, packed.format.table[4:])
    tma = [runtime.tensor_map(x, config.block_m, configs.BLOCK_K // 2)] if isinstance(config, PrefillConfig) else []
    kernel, *sizes = _kernel(packed.format, packed.in_features, x.dtype, config, role, packed.rotated, activation)
    runtime.launch(kernel, [arguments, *tma], x.device, config.grid(*out.shape), *sizes)
    return out


def routed_experts(x: Tensor, topk_weights: Tensor, topk_ids: Tensor, experts: Experts) -> Tensor:
    """Two launches: the second applies the activation, and a cluster adds up each token's experts."""
    (gate_up, gate_up_slots), (down, slots) = experts.gate_up[0], experts.down[0]
    topk_weights, topk_ids, top_k = topk_weights.float(), topk_ids.int(), topk_ids.shape[1]
    projected, out = x.new_empty(topk_ids.numel(), 2 * down.in_features), torch.empty_like(x)
    gemm(x, gate_up, projected, configs.GATE_UP, "gate_up", top_k=top_k, topk_ids=topk_ids, slots=gate_up_slots)
    config, routing = configs.DOWN._replace(split_k=top_k), {"topk_ids": topk_ids, "topk_weights": topk_weights}
    return gemm(projected, down, out, config, "down", experts.activation, top_k=0, slots=slots, **routing)
