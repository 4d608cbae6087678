"""For the standard layouts, whose kernels need a GPU: vLLM builds and fills the parameters, and this multiplies.

It shows that names, shapes, config and sharding are right. It shows nothing of vLLM's kernels, and it leaves
activations unquantized.
"""

import importlib
import pkgutil
import re
from functools import partial

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import unpack_from_int32
from stand_ins import mix_experts
from vllm.model_executor.layers import quantization
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, nvfp4
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import break_fp4_bytes

BACKENDS = {
    "select_wna16_moe_backend": int_wna16.WNA16MoEBackend.TRITON,
    "select_fp8_moe_backend": fp8.Fp8MoeBackend.TRITON,
    "select_nvfp4_moe_backend": nvfp4.NvFp4MoeBackend.EMULATION,
    "select_mxfp4_moe_backend": mxfp4.Mxfp4MoeBackend.EMULATION,
    "select_deepseek_v4_mxfp4_moe_backend": mxfp4.Mxfp4MoeBackend.EMULATION,
}


def matrix(layer, bits, stem="", expert=...):
    own = {
        name.removeprefix(stem): value[expert]
        for name, value in layer.named_parameters()
        if name.startswith(f"{stem}weight")
    }
    codes, scales = own.get("weight_packed", own.get("weight")), own["weight_scale"]
    values = break_fp4_bytes(codes, torch.float32) if codes.dtype == torch.uint8 else codes.float()
    if codes.dtype == torch.int32:
        values = unpack_from_int32(codes, bits, (len(codes), codes.shape[1] * 32 // bits)).float()
    scales = 2.0 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    if "weight_global_scale" in own:
        assert own["weight_global_scale"].unique().numel() == 1, "fused matrices have different global scales"
        scales = scales / own["weight_global_scale"].max()
    return values * F.interpolate(scales[None, None], values.shape, mode="nearest-exact")[0, 0]


def apply_linear(scheme, layer, x, bias=None):
    return F.linear(x, matrix(layer, getattr(scheme, "num_bits", None)).to(x.dtype), bias)


def apply_experts(method, layer, x, topk_weights, topk_ids, **_):
    slots = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
    of = partial(matrix, layer, getattr(method, "num_bits", None))
    experts = {e: (of("w13_", slot), of("w2_", slot)) for e, slot in enumerate(slots) if slot >= 0}
    return mix_experts(x, topk_weights, topk_ids, experts)


class NoKernel:
    def __init__(self, *_, **__):
        pass

    def input_quant_key(self):
        return None


def nothing(*_):
    return None


def install():
    for found in pkgutil.walk_packages(quantization.__path__, f"{quantization.__name__}.", onerror=nothing):
        if not re.search(r"(w4a4_(mx|nv)fp4|w8a8_fp8|w[nN]a16|ocp_mx|quark_moe|quantization\.mxfp4)$", found.name):
            continue
        module = importlib.import_module(found.name)
        for name, value in list(vars(module).items()):
            if name.startswith("init_") and name.endswith("_linear_kernel"):
                setattr(module, name, NoKernel)
            elif name == "choose_mp_linear_kernel":
                setattr(module, name, lambda *_: NoKernel)
            elif name in BACKENDS:
                setattr(module, name, lambda *_, backend=BACKENDS[name], **__: (backend, TritonExperts))
            elif isinstance(value, type) and value.__module__ == found.name and hasattr(value, "create_weights"):
                value.process_weights_after_loading = value.get_fused_moe_quant_config = nothing
                value.apply_weights, value.apply = apply_linear, apply_experts
