"""AMD Quark's layout, which stock vLLM on ROCm, SGLang and ATOM read for MXFP4 experts."""

import re
from typing import Any

from quantizer.model import Assignment, Group, Model
from schemes import Scheme
from schemes.builtin import FP8_BLOCK, MXFP4

from .base import StandardLayout
from .names import unquantized_modules

_FP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
_FP8 = {"dtype": "fp8_e4m3", "symmetric": True}
_ENTRIES: dict[Scheme, dict[str, Any]] = {
    MXFP4: {"weight": {**_FP4, "is_dynamic": False}, "input_tensors": {**_FP4, "is_dynamic": True}},
    FP8_BLOCK: {
        "weight": {**_FP8, "qscheme": "per_block", "block_size": [128, 128], "is_dynamic": False},
        "input_tensors": {**_FP8, "qscheme": "per_group", "ch_axis": -1, "group_size": 128, "is_dynamic": True},
    },
}


class Quark(StandardLayout):
    name = "quark"

    def serves(self, scheme: Scheme) -> bool:
        return scheme in _ENTRIES

    def suffix(self, scheme: Scheme, suffix: str) -> str:
        return "weight" if suffix == "weight_packed" else suffix

    def group_refusal(self, group: Group, scheme: Scheme) -> str | None:
        if group.target.role == "vision":
            return "its config cannot single out parts of a vision tower"
        return super().group_refusal(group, scheme)

    def config(self, model: Model, assignment: Assignment) -> dict[str, Any]:
        quantized = assignment.quantized()
        main = MXFP4 if any(scheme == MXFP4 for _, scheme in quantized) else FP8_BLOCK
        exceptions = {name: _ENTRIES[s] for group, s in quantized if s != main for name in _names(model, group)}
        return {
            "quant_method": "quark",
            "quant_mode": "eager_mode",
            "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
            "global_quant_config": _ENTRIES[main],
            "layer_quant_config": exceptions,
            "layer_type_quant_config": {},
            "exclude": unquantized_modules(model, assignment) + _outside_the_layers(model),
        }


def _names(model: Model, group: Group) -> list[str]:
    """This table takes globs, so each spelling is listed."""
    place = group.target.place
    rests = [*(member.target.place.rest for member in group.members), *group.target.rule.server]
    if group.target.expert is not None:
        rests = [re.sub(r"\.\d+\.", ".*.", rest) for rest in rests]
    if group.target.role == "mtp":
        rests += [f"mtp_block.{rest}" for rest in rests]
    prefixes = [f"{prefix}.{place.layer}." for prefix in model.family.prefixes[place.stack or ""]]
    if place.stack == "mtp" and model.family.mtp_continues_layers:
        prefixes.append(f"model.layers.{(model.checkpoint.sizes.layers or 0) + place.layer}.")
    return [prefix + rest for prefix in prefixes for rest in rests]


def _outside_the_layers(model: Model) -> list[str]:
    """Whatever is not excluded counts as quantized, and the server renames the modules of vision towers.

    It also builds modules of its own for some drafts. They lie in no layer, so their names hold no number.
    """
    roots = {
        re.sub(r"^(model\.)?", "", name).partition(".")[0]
        for name, target in model.targets.items()
        if target.role == "vision"
    }
    return [r"re:\D*$", *(rf"re:(.*\.)?{re.escape(root)}(\..*)?$" for root in sorted(roots))]
