"""Every family: its full-size release is planned, and a tiny one goes all the way."""

import re

import pytest
import torch

from model_registry.family import all_families
from quantizer import Options, dequantize, plan, quantize, verify
from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.checkpoint.reader import Reader
from tests.support.checkpoints import config_of, load, planned, refused, relative_error, same_bytes, write
from tests.support.families import shrunk, tiny_release
from tests.support.family_configs import FAMILIES
from tests.support.models import SETTINGS, tiny
from tests.support.successors import SUCCESSORS
from tests.support.tables import NAMES, full_size

ROUTER = r"\.(gate|router|router\.proj)\.(weight|bias)$|e_score_correction_bias|router_bias"
UNTOUCHED = rf"{ROUTER}|norm|embed|conv1d|A_log|dt_bias|sink|hc_|vis(ion|ual)|projector"


def scheme_for(name):
    return "mxfp4" if "oss" in name else "rfa_rot"


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.sweep] * n.startswith(("Kimi", "Deep", "GLM"))) for n in NAMES]
)
def test_a_full_size_release_has_no_unknown_tensor(tmp_path, name):
    report = plan(full_size(tmp_path, name), scheme_for(name))
    assert "unknown" not in {choice.role for choice in report.tensors.values()}
    assert not any("missing" in note or "no tensor" in note for note in report.notes)
    for tensor, choice in report.tensors.items():
        if re.search(ROUTER, tensor):
            assert choice.scheme == "keep" and choice.role in ("router", "mtp"), tensor
        elif choice.role in ("routed_expert", "dense_mlp"):
            assert choice.scheme == scheme_for(name), tensor


def test_minimax_m2_7_plans_to_its_known_size(tmp_path):
    report = planned(full_size(tmp_path, "MiniMax-M2.7"), "--scheme", "mxfp4_16")
    assert len(report["tensors"]) == 96_103 and round(report["output_bytes"] / 1e9, 1) == 145.8
    assert report["tensors"]["model.layers.7.self_attn.q_proj.weight"] == {"role": "attention", "scheme": "keep"}


def test_fp8_minimax_needs_expert_parallelism_on_eight_cards(tmp_path):
    model = full_size(tmp_path, "MiniMax-M2.7")
    line = refused("--model", model, "--scheme", "fp8_block", "--tp", 8, "--dry-run")
    assert "1536" in line and "TP 4 divides" in line and "TP 8 needs expert parallelism" in line


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tiny_release_quantizes_verifies_and_dequantizes(tmp_path, out, family):
    source = tiny_release(tmp_path, family)
    report = quantize(source, scheme_for(family), out)
    result = verify(out, source)
    assert result.problems == result.notes == ()
    before, after = load(source), load(out)
    for name in before:
        if re.search(UNTOUCHED, name):
            assert same_bytes(before[name], after[name]), name
    plain, checkpoint = load(dequantize(out, tmp_path / "plain", dtype="float32")), open_checkpoint(source)
    assert plain.keys() == checkpoint.tensors.keys()
    for name, tensor in checkpoint.tensors.items():
        expected = Reader(checkpoint.paths()).whole(tensor)
        turned = family == "gpt_oss" and len(tensor.shape) == 3
        assert relative_error(plain[name], expected.transpose(1, 2) if turned else expected) < 0.006, name
    assert "unknown" not in {choice.role for choice in report.tensors.values()}


@pytest.mark.parametrize(
    ("family", "kept"),
    [("step5", r"layers\.[02]\.self_attn\.([qkvg]_proj|sparse)"), ("deepseek_v41", r"engram\.(embed|[qk]_weight)")],
)
def test_what_vllm_reads_only_in_its_source_format_is_copied(tmp_path, out, family, kept):
    source = write(tmp_path / "source", *SUCCESSORS[family]())
    report = quantize(source, "rfa_s", out)
    assert verify(out, source).problems == ()
    assert "unknown" not in {choice.role for choice in report.tensors.values()}
    names = [name for name in load(source) if re.search(kept, name)]
    before, *written = map(load, (source, out, dequantize(out, tmp_path / "plain")))
    assert len(names) >= 4 and all(same_bytes(before[name], after[name]) for after in written for name in names)


def test_step_5_is_refused_for_stock_vllm(tmp_path):
    source = write(tmp_path / "source", *SUCCESSORS["step5"]())
    line = refused("--model", source, "--scheme", "mxfp4", "--layout", "compressed-tensors", "--dry-run")
    assert "only as unquantized stacks; use --layout plugin" in line


@pytest.mark.parametrize("architecture", SETTINGS)
def test_transformers_loads_the_dequantized_model(tmp_path, out, architecture):
    import transformers

    source = tiny(tmp_path / "source", architecture)
    quantize(source, "rfi8", out, options=Options(set={"attention": "same"}))
    assert verify(out, source).problems == ()
    plain = dequantize(out, tmp_path / "plain")
    assert {n: (t.shape, t.dtype) for n, t in load(plain).items()} == {
        n: (t.shape, t.dtype) for n, t in load(source).items()
    }
    assert config_of(plain) == config_of(source)
    load_model, ids = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(3, 20)[None]
    model, report = load_model(plain, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    assert (
        relative_error(model(ids).logits.detach(), load_model(source, dtype=torch.float32)(ids).logits.detach()) < 0.02
    )


@pytest.mark.parametrize(
    ("family", "named", "follower"),
    [
        ("minimax_m3", "*layers.1.self_attn.q_proj", "layers.1.self_attn.index_k_proj"),
        ("kimi_k3", "*layers.0.self_attn.b_proj", "layers.0.self_attn.g_proj"),
        ("kimi_k3", "*layers.1.self_attn.g_proj", "layers.1.self_attn.q_a_proj"),
        ("qwen3_5", "*in_proj_z", "layers.0.linear_attn.in_proj_qkv"),
        ("glm5", "*layers.0.*q_a_proj", "layers.0.self_attn.kv_a_proj_with_mqa"),
    ],
)
def test_fusions_beyond_the_usual_share_a_scheme(tmp_path, family, named, follower):
    report = plan(tiny_release(tmp_path, family), "rfa", options=Options(set={named: "rfi6"}))
    assert [choice.scheme for name, choice in report.tensors.items() if name.endswith(f"{follower}.weight")] == ["rfi6"]


def test_mtp_and_vision_are_quantized_on_request_only(tmp_path):
    source = tiny_release(tmp_path, "qwen3_5_moe")
    names = [
        "mtp.layers.0.mlp.experts.0.up_proj.weight",
        "model.visual.blocks.0.attn.qkv.weight",
        "mtp.layers.0.mlp.gate.weight",
    ]
    for chosen, expected in (({}, ["keep"] * 3), ({"mtp": "same", "vision": "same"}, ["rfa", "rfa", "keep"])):
        tensors = plan(source, "rfa", options=Options(set=chosen)).tensors
        assert [tensors[name].scheme for name in names] == expected


def test_gpt_oss_takes_quarks_layout_only(tmp_path, out):
    source = tiny_release(tmp_path, "gpt_oss")
    assert "--layout quark" in refused("--model", source, "--scheme", "rfa", "--output", out)
    assert quantize(source, "mxfp4", out).layout == "quark"


def test_a_16_bit_gpt_oss_is_transposed(tmp_path, out):
    quantize(tiny_release(tmp_path, "gpt_oss"), "mxfp4", tmp_path / "moved")
    quantize(source := dequantize(tmp_path / "moved", tmp_path / "plain"), "mxfp4", out)
    assert verify(out, source).problems == ()
    assert all(map(same_bytes, *(load(f).values() for f in (source, dequantize(out, tmp_path / "again")))))


def test_kimi_k3s_experts_reach_the_plug_in_bit_for_bit(tmp_path, out):
    tensors, config = shrunk("kimi_k3")
    quantize(write(tmp_path / "source", tensors, config), "mxfp4", out, options=Options(layout="plugin"))
    experts, after = [name for name in tensors if ".experts." in name], load(out)
    assert len(experts) == 36 and all(same_bytes(tensors[name], after[name]) for name in experts)
    assert "quantization_config" not in config_of(out)["text_config"]


def test_short_names_are_unique():
    names = [name.lower() for family in all_families() for name in family.models]
    assert len(names) == len(set(names)) > 20
