"""int4 and int8, as compressed-tensors and transformers read them."""

import warnings
from types import SimpleNamespace

import pytest
import torch

from quantizer import Options, dequantize, plan, quantize, verify
from schemes import Float16Scales, Integers, Scheme, all_schemes, get_scheme
from tests.support.checkpoints import config_of, load, relative_error, write
from tests.support.models import in_transformers, saved, tiny, with_tokenizer

MIXED = {"attention": "int8", "*.layers.1.mlp.*": "int4_g64", "*.0.mlp.down_proj": "int4_g128", "head": "int8"}
IDS = torch.arange(3, 40)[None]


@pytest.mark.parametrize(("architecture", "chosen"), [("Qwen3ForCausalLM", MIXED), ("Qwen3MoeForCausalLM", {})])
def test_transformers_reads_them_with_compressed_tensors_alone(tmp_path, out, architecture, chosen):
    from transformers import AutoModelForCausalLM

    source = tiny(tmp_path / "source", architecture)
    report = quantize(source, "w4a16", out, options=Options(set=chosen))
    assert report.layout == "compressed-tensors" and verify(out, source).ok
    theirs = AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    ours = in_transformers(dequantize(out, tmp_path / "plain", dtype="float32"))
    with torch.no_grad():
        assert relative_error(theirs(IDS).logits, ours(IDS).logits) < 1e-4


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("calibrated", [False, True])
def test_scales_are_positive_and_in_the_models_dtype(tmp_path, out, dtype, calibrated):
    tensors, config = saved(tmp_path / "source", "Qwen3ForCausalLM", num_hidden_layers=1)
    tensors = {name: tensor.to(getattr(torch, dtype)) for name, tensor in tensors.items()}
    tensors["model.layers.0.mlp.up_proj.weight"][3] = 0
    source = with_tokenizer(write(tmp_path / "source", tensors, config | {"dtype": dtype}))
    (text := tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 30)
    quantize(source, "int4", out, options=Options(calibrate_text=text if calibrated else None))
    stored = {key.rpartition(".")[2]: value for key, value in load(out).items() if "up_proj" in key}
    assert stored["weight_scale"].dtype == getattr(torch, dtype) and (stored["weight_scale"] > 0).all()
    assert (stored["weight_packed"].dtype, stored["weight_packed"].shape) == (torch.int32, (512, 32))
    assert stored["weight_shape"].tolist() == [512, 256] and verify(out, source).ok


def test_an_integer_source_moves_without_loss_through_either_layout(tmp_path, out):
    quantize(tiny(tmp_path / "source", "Qwen3MoeForCausalLM"), "int4", out, options=Options(set={"attention": "int8"}))
    there = quantize(out, "int4", tmp_path / "there", options=Options(layout="plugin"))
    assert config_of(there.output)["quantization_config"]["format_version"] == 2
    back = quantize(there.output, "int4", tmp_path / "back")
    before, after = load(out), load(back.output)
    assert before.keys() == after.keys() and all(torch.equal(before[name], after[name]) for name in before)
    assert back.notes == quantize(out, "int4", tmp_path / "again").notes == ()


def test_a_tied_head_needs_the_plug_in(tmp_path):
    report = plan(tiny(tmp_path / "source", "LlamaForCausalLM"), "int4", options=Options(set={"head": "int8"}))
    assert report.layout == "plugin" and "stock vLLM cannot build model.embed_tokens" in report.notes[0]


def test_a_plug_in_that_had_the_name_keeps_it(monkeypatch):
    theirs = Scheme("int4", Integers(4), Float16Scales(64))
    monkeypatch.setattr("schemes.catalog.entry_points", lambda group: [SimpleNamespace(load=lambda: theirs)])
    all_schemes.cache_clear()
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            assert get_scheme("int4") is theirs and get_scheme("w4a16").scales.kind == "positive"
        assert "keeps the name 'int4', so the built-in scheme is called 'w4a16'" in str(caught[0].message)
    finally:
        all_schemes.cache_clear()
