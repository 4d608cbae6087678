"""AMD Quark's layout, which stock vLLM on ROCm, SGLang and ATOM read for MXFP4 experts."""

import re
from typing import Any

from model_registry import SGLANG_DRAFT, Target, sglang_finds_quark_block_scales
from quantizer.core import some
from quantizer.model import Assignment, Group, Model
from schemes import Scheme
from schemes.builtin import FP8_BLOCK, MXFP4

from .base import StandardLayout
from .names import kept_modules, regex_entry, unquantized_modules

_FP4 = {"dtype": "fp4", "qscheme": "per_group", "ch_axis": -1, "group_size": 32, "scale_format": "e8m0"}
_FP8 = {"dtype": "fp8_e4m3", "symmetric": True}
_ENTRIES: dict[Scheme, dict[str, Any]] = {
    MXFP4: {"weight": {**_FP4, "is_dynamic": False}, "input_tensors": {**_FP4, "is_dynamic": True}},
    FP8_BLOCK: {
        "weight": {**_FP8, "qscheme": "per_block", "block_size": [128, 128], "is_dynamic": False},
        "input_tensors": {**_FP8, "qscheme": "per_group", "ch_axis": -1, "group_size": 128, "is_dynamic": True},
    },
}
# vLLM knows block scales only as `weight_scale`, and refuses a second copy, so no file suits both it and an SGLang
# loader that drops that name. Without a literal `false` here SGLang finds no scheme and stops; vLLM and ATOM go on.
_FP8_NOT_FOR_SGLANG = {**_ENTRIES[FP8_BLOCK], "weight": {**_ENTRIES[FP8_BLOCK]["weight"], "is_dynamic": None}}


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

    def notes(self, model: Model, assignment: Assignment) -> list[str]:
        entries, notes = _entries(model, assignment), []
        if _ENTRIES[MXFP4] in entries.values():
            notes.append(
                "the quark layout runs mxfp4 with 4-bit activations, which vLLM emulates on AMD cards before the "
                "MI350X, the R9700 among them"
                + ("" if "plugin" in model.family.refuses else "; --layout plugin keeps 16-bit activations")
            )
        if refused := [m.name for group, e in entries.items() for m in group.matrices if e is _FP8_NOT_FOR_SGLANG]:
            notes.append(
                f"vLLM and ATOM read the fp8_block of {some(refused)}, but SGLang would lose its scales, so the "
                "config makes SGLang refuse it; for SGLang, --set these to mxfp4, or keep them from a BF16 source"
            )
        return notes

    def config(self, model: Model, assignment: Assignment) -> dict[str, Any]:
        entries = _entries(model, assignment)
        main = next((e for e in (_ENTRIES[MXFP4], _FP8_NOT_FOR_SGLANG) if e in entries.values()), _ENTRIES[FP8_BLOCK])
        exceptions = {name: e for group, e in entries.items() if e is not main for name in _names(model, group)}
        return {
            "quant_method": "quark",
            "quant_mode": "eager_mode",
            "export": {"kv_cache_group": [], "pack_method": "reorder", "weight_format": "real_quantized"},
            "global_quant_config": main,
            "layer_quant_config": exceptions,
            "layer_type_quant_config": {},
            "exclude": unquantized_modules(model, assignment) + _outside_the_layers(model, assignment),
        }


def _entries(model: Model, assignment: Assignment) -> dict[Group, dict[str, Any]]:
    model_type = model.checkpoint.config.get("model_type")
    return {
        group: _FP8_NOT_FOR_SGLANG
        if scheme == FP8_BLOCK and not sglang_finds_quark_block_scales(model_type, group.target)
        else _ENTRIES[scheme]
        for group, scheme in assignment.quantized()
    }


def _is_sglangs_draft(model: Model, target: Target) -> bool:
    return target.place.stack == "layers" and target.place.layer == model.checkpoint.sizes.layers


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
    if _is_sglangs_draft(model, group.target):
        prefixes.append(f"{SGLANG_DRAFT}.")
    return [prefix + rest for prefix in prefixes for rest in rests]


def _outside_the_layers(model: Model, assignment: Assignment) -> list[str]:
    """Whatever is not excluded counts as quantized, and the server renames the modules of vision towers.

    It also builds modules of its own for some drafts. They lie in no layer, so their names hold no number.
    """
    roots = {
        re.sub(r"^(model\.)?", "", name).partition(".")[0]
        for name, target in model.targets.items()
        if target.role == "vision"
    }
    towers = [regex_entry(rf"(.*\.)?{re.escape(root)}(\..*)?$") for root in sorted(roots)]
    if not any(_is_sglangs_draft(model, group.target) for group, _ in assignment.quantized()):
        return [regex_entry(r"\D*$"), *towers]
    # SGLang's draft has no number either, but is a layer, with quantized modules.
    kept = [target for target in kept_modules(model, assignment).values() if _is_sglangs_draft(model, target)]
    rests = {rest for t in kept for rest in (*t.server_names, *([t.place.rest] if t.expert is None else []))}
    unnumbered = regex_entry(rf"(?!{re.escape(SGLANG_DRAFT)}\b)\D*$")
    return [*(f"{SGLANG_DRAFT}.{rest}" for rest in sorted(rests)), unnumbered, *towers]
