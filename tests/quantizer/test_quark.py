"""Quark configs under each server's matching rules, against the dtypes in the planned shards' headers."""

import json
import re

import pytest

from quantizer import Options, plan
from quantizer.pipeline.job import open_job, plan_job
from tests.support.families import tiny_release
from tests.support.family_configs import FAMILIES
from tests.support.quark import Refused, atom, sglang, vllm


def planned(source, scheme="mxfp4", layout="quark", **options):
    return plan_job(open_job(source, scheme, Options(layout=layout, **options)), None)


def planned_config(*arguments, **options):
    return planned(*arguments, **options).config["quantization_config"]


def modules(made):
    """The name, parts and stored dtype of each module that a server builds for the output's matrices."""
    dtypes, found = {"U8": "fp4", "F8_E4M3": "fp8_e4m3"}, set()
    held = {n: dtypes.get(t.get("dtype")) for shard in made.shards for n, t in json.loads(shard.header[8:]).items()}
    for group in made.model.groups:
        target = group.target
        fused = target.expert is None and len(group.members) > 1
        parts = tuple(matrix.name for matrix in group.matrices) if fused else ()
        found.add((target.place.prefix + target.server_names[0], parts, held.get(f"{group.name}.weight")))
    plain = [t.name for t, target in made.model.ungrouped() if len(t.shape) == 2 and target.role != "embedding"]
    return found | {(name.removesuffix(".weight"), (), held[name]) for name in plain if name.endswith(".weight")}


def in_sglang(config, name, parts=()):
    try:
        return sglang(config, name, parts)
    except Refused:
        return "refused"


# DeepSeek V4 cannot be made small. It is loaded in this layout in tests/vllm.
@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "deepseek_v4"])
def test_every_server_finds_each_modules_scheme(tmp_path, family):
    made = planned(tiny_release(tmp_path, family))
    config = made.config["quantization_config"]
    assert {"fp4", None} <= {held for _, _, held in modules(made)}
    for name, parts, held in modules(made):
        assert vllm(config, name, parts) == atom(config, name, parts) == held, name
        # Of these families' loaders in SGLang, only DeepSeek V3's renames block scales, and not for fused MLPs.
        lost = held == "fp8_e4m3" and not (family == "deepseek_v3" and ".self_attn." in name)
        assert in_sglang(config, name, parts) == ("refused" if lost else held), name


@pytest.mark.parametrize(("layout", "key"), [("compressed-tensors", "ignore"), ("quark", "exclude")])
def test_no_pattern_matches_in_the_middle_of_a_name(dense, layout, key):
    """ATOM searches compressed-tensors' `ignore` too."""
    patterns = [entry[3:] for entry in planned_config(dense, layout=layout)[key] if entry.startswith("re:")]
    name = "model.layers.0.self_attn.qkv_proj"
    assert [any(re.search(pattern, one) for pattern in patterns) for one in (name, f"draft.{name}")] == [True, False]


def test_sglang_refuses_block_fp8_whose_scales_it_would_drop_and_the_remedy_works(moe):
    attention = "model.layers.0.self_attn.o_proj"
    for scheme in ("mxfp4", "fp8_block"):
        config = planned_config(moe, scheme)
        assert [server(config, attention) for server in (vllm, atom, in_sglang)] == ["fp8_e4m3", "fp8_e4m3", "refused"]
        assert any("SGLang refuse" in note for note in plan(moe, scheme, options=Options(layout="quark")).notes)
    assert sglang(planned_config(moe, set={"attention": "mxfp4"}), attention) == "fp4"
    notes = plan(moe, "mxfp4", options=Options(layout="quark", set={"attention": "mxfp4"})).notes
    assert not any("SGLang" in note for note in notes)


@pytest.mark.parametrize(
    ("family", "chosen", "experts", "attention"),
    [
        ("glm5", {}, None, None),
        ("glm5", {"*.layers.2.mlp.experts.*": "same"}, "fp4", None),
        ("glm5", {"*.layers.2.self_attn.o_proj": "same"}, None, "fp4"),
        ("deepseek_v3", {}, "refused", "fp8_e4m3"),
    ],
)
def test_sglangs_draft_layer_has_no_number(tmp_path, family, chosen, experts, attention):
    config = planned_config(tiny_release(tmp_path, family), set=chosen)
    assert in_sglang(config, "model.decoder.mlp.experts") == experts
    assert in_sglang(config, "model.decoder.self_attn.o_proj") == attention
    # If the layer itself is excluded, SGLang builds the whole draft unquantized.
    assert (sglang(config, "model.decoder") is None) == (experts is attention is None)
    assert sglang(config, "model.eh_proj") is None


def test_four_bit_activations_are_announced(dense):
    assert any("4-bit activations" in note for note in plan(dense, "mxfp4", options=Options(layout="quark")).notes)
