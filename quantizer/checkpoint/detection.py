"""Groups stored tensors into logical ones, choosing each decoder from dtypes and shapes."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from model_registry import KEPT_ENCODED
from quantizer.core import QuantizeError
from quantizer.formats import PLUGIN_METHOD, plugin_suffix, read_plugin_config
from schemes import Scheme
from schemes.builtin import INTEGER_GROUPS, MXFP4, NVFP4, integers

from .encodings import Affine, Encoding, Packed, ScaledFloat8
from .header import BITS, DTYPE_NAMES, DTYPES, FLOATS, SUB_BYTE, Stored
from .mlx import undo_conversion
from .tensors import Logical

_FLOAT8 = ("F8_E4M3", "F8_E4M3FNUZ", "F8_E5M2", "F8_E5M2FNUZ")
_EXPONENTS = ("U8", "F8_E8M0")
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "scales")
_EXTRAS = ("input_scale", "input_global_scale", "weight_shape")
_FOREIGN = {
    "qweight": "GPTQ or AWQ",
    "weight_g_idx": "GPTQ-reordered integers",
    "weight_zero_point": "asymmetric integers",
    "absmax": "bitsandbytes",
    "SCB": "bitsandbytes",
    "trellis": "EXL3",
    "q_groups": "EXL2",  # Its `q_weight` is also a name in DeepSeek V4.1.
}
_FOREIGN_METHODS = ("gptq", "awq", "bitsandbytes", "exl2", "exl3", "aqlm", "hqq", "auto-round", "torchao", "gguf")
_STACKED_ENDINGS = {"_blocks": "weight_packed", "_scales": "weight_scale", "_scale_inv": "weight_scale_inv"}
_USE_THE_ORIGINAL = "use the original BF16 or FP8 checkpoint"

_plain, _packed, _affine = cache(Encoding), cache(Packed), cache(Affine)


def quantization_config(config: Mapping[str, Any]) -> dict[str, Any]:
    for section in (config, config.get("text_config")):
        if isinstance(section, dict) and isinstance(section.get("quantization_config"), dict):
            return dict(section["quantization_config"])
    return {}


def resolve(stored: Mapping[str, Stored], config: Mapping[str, Any]) -> dict[str, Logical]:
    declared = quantization_config(config)
    method = str(declared.get("quant_method", "")).lower()
    ours = read_plugin_config(declared).modules if method == PLUGIN_METHOD else {}
    modules: dict[str, dict[str, Stored]] = defaultdict(dict)
    for name, tensor in stored.items():
        module, _, suffix = name.rpartition(".")
        if suffix in _FOREIGN and module not in ours:
            raise QuantizeError(
                f"{name} shows a {_FOREIGN[suffix]} checkpoint, which cannot be read; {_USE_THE_ORIGINAL}"
            )
        modules[module][suffix] = tensor
    if method in _FOREIGN_METHODS and not any("biases" in parts for parts in modules.values()):
        raise QuantizeError(f"config.json declares {method.upper()}, which cannot be read; {_USE_THE_ORIGINAL}")
    found = []
    for module, parts in modules.items():
        found += _take_stacked(module, parts, config)
        if module in ours and (declared_own := _take_own(module, ours[module], parts)):
            found.append(declared_own)
        elif not module.endswith(KEPT_ENCODED):
            found += filter(None, [_take_quantized(module, f"{module}.weight", parts, config)])
        found += map(_plain_tensor, parts.values())
    return undo_conversion({tensor.name: tensor for tensor in found})


def _plain_tensor(tensor: Stored) -> Logical:
    if tensor.name.endswith((".weight_scale", ".weight_scale_inv", ".weight_packed")):
        raise QuantizeError(
            f"{tensor.name} has no quantized weight to go with; the checkpoint is incomplete or mislabelled"
        )
    encoding = _plain(tensor.dtype, BITS[tensor.dtype])
    return Logical(tensor.name, tensor.shape, encoding, {"weight": tensor})


def _take_stacked(module: str, parts: dict[str, Stored], config: Mapping[str, Any]) -> list[Logical]:
    """Stacked experts that are parameters, not modules: `experts.down_proj_blocks`."""
    stems: dict[str, dict[str, Stored]] = defaultdict(dict)
    for suffix in [suffix for suffix in parts if "_proj_" in suffix]:
        for ending, meaning in _STACKED_ENDINGS.items():
            if suffix.endswith(ending):
                stems[suffix.removesuffix(ending)][meaning] = parts.pop(suffix)
    found = []
    for stem, own in stems.items():
        if stem in parts:
            own["weight"] = parts.pop(stem)
        elif (blocks := own.get("weight_packed")) and len(blocks.shape) == 4:
            own["weight_packed"] = blocks.viewed(blocks.dtype, *blocks.shape[:2], math.prod(blocks.shape[2:]))
        name = f"{module}.{stem}"
        if (tensor := _take_quantized(name, name, own, config)) is None:
            raise QuantizeError(f"{name} has scales but no quantized values; the checkpoint is incomplete")
        found.append(tensor)
    return found


def _take_quantized(module: str, name: str, parts: dict[str, Stored], config: Mapping[str, Any]) -> Logical | None:
    """Removes from `parts` the tensors that make up one quantized weight."""
    suffix = "weight_packed" if "weight_packed" in parts else "weight"
    codes = parts.get(suffix)
    if codes and len(codes.shape) > 1 and codes.dtype in SUB_BYTE:
        raise QuantizeError(f"{codes.name} is {codes.dtype}, which cannot be decoded; {_USE_THE_ORIGINAL}")
    if codes is None or len(codes.shape) < 2 or codes.dtype not in (*_FLOAT8, "U8", "I8", "I32", "U32"):
        return None
    scale = next((parts.pop(key) for key in _SCALES if key in parts), None)
    if scale is None:
        raise QuantizeError(f"{codes.name} is {codes.dtype} but has no scale tensor; the checkpoint is incomplete")
    del parts[suffix]
    extras = tuple(parts.pop(key) for key in _EXTRAS if key in parts)
    *lead, width = codes.shape
    if codes.dtype in _FLOAT8:
        encoding, scale = _float8(codes, scale, config)
        return Logical(name, codes.shape, encoding, {"weight": codes, "weight_scale": scale}, extras)
    if scale.shape[:-1] != tuple(lead) or not scale.shape[-1]:
        raise _misfit(codes, scale)
    width *= DTYPES[codes.dtype].itemsize
    own = {"weight_packed": codes.viewed("U8", *lead, width), "weight_scale": scale}
    groups, chosen = scale.shape[-1], None
    if scale.dtype in _EXPONENTS and width == groups * 16 and codes.dtype != "I32":
        chosen, columns = _packed("MXFP4", 4, MXFP4), width * 2
        own["weight_scale"] = scale.viewed("U8", *scale.shape)
    elif scale.dtype == "F8_E4M3" and width == groups * 8:
        chosen, columns = _packed("NVFP4", 4, NVFP4), width * 2
        key = "weight_global_scale" if "weight_global_scale" in parts else "weight_scale_2"
        if key not in parts or math.prod(parts[key].shape) not in (1, math.prod(lead[:-1])):
            raise QuantizeError(f"{codes.name} is NVFP4 but has no global scale; the checkpoint is incomplete")
        whole = parts.pop(key)
        own[key] = whole.viewed(whole.dtype, *([math.prod(whole.shape)] if len(lead) > 1 else []), 1)
    if chosen is not None:
        return Logical(name, (*lead, columns), chosen, own, extras)
    if scale.dtype not in FLOATS or codes.dtype not in ("U32", "I32"):
        raise _misfit(codes, scale)
    if codes.dtype == "U32":
        own["weight_bias"] = bias = parts.pop("biases", scale)
        if bias is scale or bias.shape != scale.shape:
            raise QuantizeError(f"{codes.name} is MLX affine but has no matching .biases; the checkpoint is incomplete")
        bits = _mlx_bits(module, width, groups, config)
    else:
        bits = _integer_bits(codes, config)
    if width * 8 % (bits * groups):
        raise _misfit(codes, scale)
    label = f"MLX affine {bits}-bit" if codes.dtype == "U32" else f"INT{bits}"
    group = width * 8 // (bits * groups)
    if codes.dtype == "I32" and group in INTEGER_GROUPS:
        scheme = integers(bits, group, str(DTYPES[scale.dtype]).removeprefix("torch."))
        return Logical(name, (*lead, width * 8 // bits), _packed(label, bits, scheme), own, extras)
    return Logical(name, (*lead, width * 8 // bits), _affine(label, bits), own, extras)


def _misfit(codes: Stored, scale: Stored) -> QuantizeError:
    return QuantizeError(
        f"{scale.name} ({scale.dtype} {list(scale.shape)}) is no known scale layout for {codes.name} "
        f"({codes.dtype} {list(codes.shape)}); {_USE_THE_ORIGINAL}"
    )


def _take_own(module: str, scheme: Scheme, parts: dict[str, Stored]) -> Logical | None:
    """Removes from `parts` the tensors of a module that our own config describes."""
    if (codes := parts.get(scheme.codes_suffix)) is None or len(codes.shape) < 2:
        return None
    shape, own = scheme.matrix_shape(codes.shape), {}
    for suffix, spec in scheme.tensors(*shape).items():
        part, dtype = parts.pop(plugin_suffix(scheme, suffix), None), DTYPE_NAMES[spec.dtype]
        # Block scales that were carried over keep the float that they had.
        if not part or part.shape != spec.shape or part.dtype not in (FLOATS if dtype == "F32" else (dtype,)):
            fault = "is missing" if part is None else f"is {part.dtype} {list(part.shape)}"
            raise QuantizeError(
                f"{module}.{plugin_suffix(scheme, suffix)} {fault}, but config.json says {scheme.name}, which needs "
                f"{dtype} {list(spec.shape)}; quantize the model again"
            )
        own[suffix] = part
    if not scheme.takes(*shape):
        raise QuantizeError(f"{codes.name} is not whole tiles of {scheme.name}; quantize the model again")
    return Logical(f"{module}.weight", shape, _packed(scheme.name, scheme.codec.bits, scheme), own)


def _float8(codes: Stored, scale: Stored, config: Mapping[str, Any]) -> tuple[Encoding, Stored]:
    *stack, rows, columns = codes.shape
    dtype = "U8" if scale.dtype in _EXPONENTS else scale.dtype
    lead = list(scale.shape[: len(stack)]) or [1] * len(stack)
    grid = scale.shape[len(stack) :]
    if dtype not in ("U8", *FLOATS) or len(grid) > 2 or lead not in (stack, [1] * len(stack)):
        raise _misfit(codes, scale)
    declared = quantization_config(config).get("weight_block_size")
    sizes = [size for size in [declared] if isinstance(size, list) and list(map(type, size)) == [int, int]]
    blocks = [(r, c) for r, c in [*sizes, (128, 128)] if min(r, c) > 0 and grid == (-(-rows // r), -(-columns // c))]
    if blocks:
        block = blocks[0]
    elif math.prod(grid) == 1:
        block, grid = (0, 0), (1, 1)
    elif grid in ((rows,), (rows, 1)):
        block, grid = (1, 0), (rows, 1)
    elif len(grid) == 2 and all(grid) and rows % grid[0] == columns % grid[1] == 0:
        block = (rows // grid[0], columns // grid[1])
    else:
        raise _misfit(codes, scale)
    return _float8_encoding(codes.dtype, dtype, *block), scale.viewed(dtype, *lead, *grid)


@cache
def _float8_encoding(dtype: str, scale_dtype: str, rows: int, group: int) -> Encoding:
    label = {(0, 0): "FP8 per tensor", (1, 0): "FP8 per row"}.get((rows, group), f"FP8 {rows}x{group}")
    if (rows, group, scale_dtype) == (1, 32, "U8"):
        label = "MXFP8"
    return ScaledFloat8(label, 8, rows, group, dtype == "F8_E4M3")


def _mlx_bits(module: str, width: int, groups: int, config: Mapping[str, Any]) -> int:
    settings = config.get("quantization")
    if isinstance(settings, dict):
        own = settings.get(module)
        settings = settings | own if isinstance(own, dict) else settings
        bits, group = settings.get("bits"), settings.get("group_size")
        if type(bits) is type(group) is int and bits in (2, 3, 4, 5, 6, 8) and width * 8 == groups * group * bits:
            return int(bits)
    raise QuantizeError(
        f"{module} is MLX affine (.scales and .biases), but `quantization` in config.json gives no bits and "
        "group_size that fit its shape; restore the config that came with these weights"
    )


def module_matcher(entries: Iterable[str]) -> Callable[[str], bool]:
    """For the `targets` or `ignore` of compressed-tensors, or Quark's `exclude`."""
    exact = set(entries)
    patterns = [re.compile(entry[3:]) for entry in exact if entry.startswith("re:")]
    return lambda name: name in exact or any(pattern.match(name) for pattern in patterns)


def _integer_bits(codes: Stored, config: Mapping[str, Any]) -> int:
    groups = quantization_config(config).get("config_groups")
    declared = [
        (group["weights"].get("num_bits"), group.get("targets"))
        for group in (groups.values() if isinstance(groups, dict) else ())
        if isinstance(group, dict) and isinstance(group.get("weights"), dict) and group["weights"].get("type") == "int"
    ]
    module, _, suffix = codes.name.rpartition(".")
    bits = [own for own, _ in declared]
    if any(own != bits[0] for own in bits):  # A name or a pattern goes before the class.
        listed = [(own, list(map(str, targets))) for own, targets in declared if isinstance(targets, list)]
        try:
            bits = [own for own, targets in listed if module_matcher(targets)(module)]
        except re.error as error:
            raise QuantizeError(f"a target in config.json is no regular expression ({error}); mend it") from error
        bits = bits or [own for own, targets in listed if "Linear" in targets] or [None]
    if suffix != "weight_packed" or any(own != bits[0] or own not in (4, 8) for own in bits):
        raise QuantizeError(f"{codes.name} holds packed integers of unknown or mixed width; {_USE_THE_ORIGINAL}")
    return 8 if 8 in bits else 4
