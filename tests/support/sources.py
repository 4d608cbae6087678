"""Writes a matrix in each quantized source format. Each function returns its tensors by ending."""

import torch

from .checkpoints import block_fp8

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def fp8(matrix, scale_dtype=torch.float32):
    codes, scale = block_fp8(matrix)
    return {".weight": codes, ".weight_scale_inv": scale.to(scale_dtype)}


def exponent_fp8(matrix, rows, columns):
    """Codes, and scales that are powers of two, as their exponent bytes."""
    exponents = block_fp8(matrix, rows, columns)[1].log2().ceil()
    spread = exponents.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: len(matrix), : matrix.shape[1]]
    return (matrix.float() / 2**spread).to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8)


def mxfp8(matrix):
    return dict(zip((".weight", ".weight_scale_inv"), exponent_fp8(matrix, 1, 32), strict=True))


def deepseek_fp8(matrix):
    codes, exponents = exponent_fp8(matrix, 128, 128)
    return {".weight": codes, ".scale": exponents.view(torch.float8_e8m0fnu)}


def mxfp4(matrix):
    groups = matrix.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1) / 6).log2().ceil()
    codes = ((groups / 2 ** exponents[..., None]).flatten(-2)[..., None] - FP4).abs().argmin(-1).to(torch.uint8)
    return {
        ".weight_packed": codes[..., ::2] | codes[..., 1::2] << 4,
        ".weight_scale": (exponents + 127).to(torch.uint8),
    }


def deepseek_fp4(matrix):
    codes, exponents = mxfp4(matrix).values()
    return {".weight": codes.view(torch.int8), ".scale": exponents.view(torch.float8_e8m0fnu)}


def gpt_oss_fp4(stack):
    codes, exponents = mxfp4(stack).values()
    return {"_blocks": codes.unflatten(-1, (-1, 16)), "_scales": exponents}


def int4(matrix):
    groups = matrix.float().unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1) / 7).bfloat16()
    codes = ((groups / scale[..., None]).round().flatten(-2) + 8).to(torch.uint8)
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
    return {".weight_packed": packed, ".weight_scale": scale, ".weight_shape": torch.tensor(matrix.shape).int()}


def as_jang(tensors, config, bits):
    """MLX's own quantizer. `bits` gives a module's width, or None to leave it."""
    import mlx.core as mx
    import numpy as np

    settings, result = {"group_size": 64, "bits": 2}, {}
    for name, value in tensors.items():
        module = name.removesuffix(".weight")
        if value.ndim < 2 or not bits(module):
            result[name] = value
            continue
        arrays = mx.quantize(mx.array(value.half().numpy()), 64, bits(module))
        result |= {
            f"{module}.{key}": torch.from_numpy(np.array(a))
            for key, a in zip(("weight", "scales", "biases"), arrays, strict=True)
        }
        settings |= {module: {"group_size": 64, "bits": bits(module)}} if bits(module) != 2 else {}
    return result, config | {"quantization": settings}


def stacked_as_mlx(tensors, block="block_sparse_moe", parts=("w1", "w3", "w2")):
    tensors = dict(tensors)
    for first in [name for name in tensors if name.endswith(f"{block}.experts.0.{parts[0]}.weight")]:
        stem = first.partition(".experts.")[0]
        count = sum(name.startswith(f"{stem}.experts.") for name in tensors) // 3
        for part, theirs in zip(parts, ("gate_proj", "up_proj", "down_proj"), strict=True):
            experts = [tensors.pop(f"{stem}.experts.{expert}.{part}.weight") for expert in range(count)]
            tensors[f"{stem}.switch_mlp.{theirs}.weight"] = torch.stack(experts)
    return tensors
