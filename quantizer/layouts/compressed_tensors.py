"""The layout that stock vLLM and transformers read through the compressed-tensors library."""

from collections import defaultdict
from typing import Any

from model_registry import Target, stock_vllm_quantizes_head
from quantizer.model import Assignment, Group, Model, has_tied_tables
from schemes import Scheme
from schemes.builtin import FP8_BLOCK, FP8_CHANNEL, MXFP4, NVFP4, is_stock_integers

from .base import StandardLayout
from .names import HEADS, module_patterns, unquantized_modules


def _numbers(bits: int, strategy: str, dynamic: bool = False, **more: Any) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float", "symmetric": True, "dynamic": dynamic, "strategy": strategy, **more}


# FP8 declares dynamic activations because vLLM has no weight-only path for FP8 experts.
_GROUPS: dict[Scheme, dict[str, Any]] = {
    MXFP4: {
        "format": "mxfp4-pack-quantized",
        "weights": _numbers(4, "group", group_size=32, scale_dtype="torch.uint8"),
        "input_activations": None,
    },
    NVFP4: {
        "format": "nvfp4-pack-quantized",
        "weights": _numbers(4, "tensor_group", group_size=16, scale_dtype="torch.float8_e4m3fn"),
        "input_activations": None,
    },
    FP8_BLOCK: {
        "format": "float-quantized",
        "weights": _numbers(8, "block", block_structure=[128, 128]),
        "input_activations": _numbers(8, "group", dynamic=True, group_size=128),
    },
    FP8_CHANNEL: {
        "format": "float-quantized",
        "weights": _numbers(8, "channel"),
        "input_activations": _numbers(8, "token", dynamic=True),
    },
}


def _entry(scheme: Scheme) -> dict[str, Any]:
    weights = _numbers(scheme.codec.bits, "group", group_size=scheme.column_alignment, type="int")
    return _GROUPS.get(scheme) or {"format": "pack-quantized", "weights": weights, "input_activations": None}


def _targets(model: Model, targets: list[Target]) -> list[str]:
    in_layers = [target for target in targets if target.place.stack]
    return [*module_patterns(model, in_layers), *(HEADS if len(in_layers) < len(targets) else ())]


class CompressedTensors(StandardLayout):
    name = "compressed-tensors"

    def serves(self, scheme: Scheme) -> bool:
        return scheme in _GROUPS or is_stock_integers(scheme)

    def packs_words(self, scheme: Scheme) -> bool:
        return is_stock_integers(scheme)

    def tables(self, model: Model) -> set[str]:
        # vLLM ties tables through their plain weights.
        return {"head"} if stock_vllm_quantizes_head(model.checkpoint.sizes) and not has_tied_tables(model) else set()

    def group_refusal(self, group: Group, scheme: Scheme) -> str | None:
        if group.target.role == "head" and group.name.rpartition(".")[2] == "lm_head" and is_stock_integers(scheme):
            return None
        return super().group_refusal(group, scheme)

    def config(self, model: Model, assignment: Assignment) -> dict[str, Any]:
        targets: dict[Scheme, list[Target]] = defaultdict(list)
        for group, scheme in assignment.quantized():
            targets[scheme] += [member.target for member in group.members]
        ordered = [*filter(targets.__contains__, _GROUPS), *filter(is_stock_integers, targets)]
        groups = [{"targets": _targets(model, targets[scheme]), **_entry(scheme)} for scheme in ordered]
        formats = {group["format"] for group in groups}
        # vLLM may take a model that is labelled MXFP4 as a whole to have nothing quantized but its routed experts.
        if {target.expert is None for target in targets.get(MXFP4, ())} == {True, False}:
            formats.add("mixed-precision")
        return {
            "quant_method": "compressed-tensors",
            "format": formats.pop() if len(formats) == 1 else "mixed-precision",
            "quantization_status": "compressed",
            "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
            "ignore": unquantized_modules(model, assignment),
        }
