"""Every tensor is read the way round, and at the sizes, that config.json gives."""

import pytest
import torch

from quantizer import Options, QuantizeError, dequantize, perplexity, plan, quantize, verify
from quantizer.checkpoint import open_checkpoint
from tests.support.checkpoints import (
    block_fp8,
    decoder,
    from_block_fp8,
    load,
    relative_error,
    succeeds,
    weight,
    write,
)
from tests.support.families import shrunk
from tests.support.models import saved, with_tokenizer

EXPERTS = "model.layers.0.mlp.experts"
UP, DOWN = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
MLP_DOWN = "model.layers.0.mlp.down_proj.weight"


def stacked(hidden=128, inner=256, model_type="novel"):
    """With the stacks as [experts, out_features, in_features]."""
    tensors, config = decoder(layers=1, hidden=hidden)
    tensors = {name: tensor for name, tensor in tensors.items() if ".mlp." not in name}
    tensors |= {UP: weight(3, 2 * inner, hidden), DOWN: weight(3, hidden, inner)}
    tensors["model.layers.0.mlp.gate.weight"] = weight(3, hidden)
    return tensors, config | {"model_type": model_type, "moe_intermediate_size": inner, "num_experts": 3}


def turned(tensors):
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("hidden", "inner", "model_type", "stated"),
    [
        (128, 256, "qwen3_vl_moe", True),
        (128, 64, "novel", True),  # Gate and up are square together.
        (64, 64, "novel", False),  # Down is square, and the config has no sizes.
        (128, 32, "qwen3_5_moe", True),
    ],
)
def test_transposed_stacks_give_the_same_matrices(tmp_path, out, hidden, inner, model_type, stated):
    tensors, config = stacked(hidden, inner, model_type)
    config = config if stated else {"model_type": model_type}
    source = write(tmp_path / "turned", turned(tensors), config)
    report = quantize(source, "rfi8", out)
    expected = load(quantize(write(tmp_path / "straight", tensors, config), "rfi8", tmp_path / "expected").output)
    assert load(out).keys() == expected.keys() and all(torch.equal(t, expected[n]) for n, t in load(out).items())
    assert open_checkpoint(out).tensors[f"{EXPERTS}.2.up_proj.weight"].shape == (inner, hidden)
    result = verify(out, source)
    assert result.ok and result.relative_mse == pytest.approx(report.relative_mse, rel=0.01)
    plain = load(dequantize(out, tmp_path / "plain"))
    assert all(relative_error(plain[name], tensors[name].mT) < 1e-3 for name in (UP, DOWN))
    assert verify(tmp_path / "plain", out).ok


@pytest.mark.parametrize(("scheme", "options"), [("fp8_block", {}), ("rfi8", {}), ("rfi8", {"experts": "keep"})])
def test_transposed_fp8_stacks_are_decoded_before_they_are_cut(tmp_path, out, scheme, options):
    tensors, config = stacked(model_type="qwen3_vl_moe")
    tensors, expected = turned(tensors), {}
    for name in (UP, DOWN):
        tensors[name], tensors[f"{name}_scale_inv"] = codes = block_fp8(tensors[name])
        expected[name] = from_block_fp8(*codes)
    source = write(tmp_path / "source", tensors, config | {"quantization_config": {"quant_method": "fp8"}})
    quantize(source, scheme, out, options=Options(set={"attention": "same", **options}))
    assert verify(out, source).problems == ()
    plain = load(dequantize(out, tmp_path / "plain"))
    assert all(relative_error(plain[name], expected[name]) < 1e-3 for name in expected)


@pytest.mark.parametrize("inner", [32, 64])
def test_qwen3_vl_moe_scores_and_calibrates_as_transformers_runs_it(tmp_path, out, inner):
    text = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 32}
    text |= {"num_key_value_heads": 2, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": inner}
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [], "patch_size": 2}
    tensors, config = saved(
        tmp_path / "straight", "Qwen3VLMoeForConditionalGeneration", text_config=text, vision_config=vision
    )
    tensors = {name: 8 * tensor if ".experts." in name else tensor for name, tensor in tensors.items()}
    straight = with_tokenizer(write(tmp_path / "straight", tensors, config))
    source = with_tokenizer(write(tmp_path / "turned", turned(tensors), config))
    (sample := tmp_path / "text.txt").write_text("".join(chr(33 + n * n % 89) for n in range(2100)))
    options = Options(calibrate_text=sample)
    assert not any("no importance" in note for note in quantize(source, "rfi8", out, options=options).notes)
    expected = load(quantize(straight, "rfi8", tmp_path / "expected", options=options).output)
    assert all(torch.equal(tensor, expected[name]) for name, tensor in load(out).items())
    assert perplexity(source, straight, text=sample, chunks=1, context=64).kl < 1e-7
    assert perplexity(out, straight, text=sample, chunks=1, context=64).kl < 1e-3


def test_a_lone_square_stack_needs_a_family_file(tmp_path, out):
    tensors, config = stacked(64, 64)
    del tensors[UP]
    source = write(tmp_path / "source", tensors, config)
    with pytest.raises(QuantizeError, match=r"or its transpose.*--family"):
        plan(source, "rfi8")
    assert plan(source, "rfi8", options=Options(set={"attention": "same", "experts": "keep"}))
    (family := tmp_path / "family.toml").write_text(
        'extends = "decoder"\n[layer]\n"mlp.experts.down_proj" = '
        '{ role = "routed_expert", split = ["mlp.experts.{E}.down_proj"], transposed = true }'
    )
    quantize(source, "rfi8", out, options=Options(family=family))
    assert verify(out, source).problems == ()
    (out / "nibblewise.json").unlink()
    matrix = load(dequantize(out, tmp_path / "plain"))[f"{EXPERTS}.1.down_proj.weight"]
    assert relative_error(matrix, tensors[DOWN][1].T) < 1e-3


def test_stacks_that_make_no_mlp_are_refused(tmp_path):
    tensors, config = stacked()
    with pytest.raises(QuantizeError, match="neither orientation"):
        plan(write(tmp_path / "source", tensors | {UP: tensors[UP].mT}, config), "rfa")


def test_gpt_oss_under_another_name_is_not_cut_in_halves(tmp_path):
    tensors, config = shrunk("gpt_oss")
    source = write(tmp_path / "source", tensors, config | {"model_type": "novel", "architectures": ["Novel"]})
    with pytest.raises(QuantizeError, match="alternate rows"):
        plan(source, "mxfp4")
    (family := tmp_path / "family.toml").write_text('extends = "gpt_oss"')
    assert plan(source, "mxfp4", options=Options(family=family)).layout == "quark"


@pytest.mark.parametrize("model_type", ["llama", "novel"])
def test_a_transposed_matrix_is_refused_unless_it_is_kept_or_described(tmp_path, out, model_type):
    tensors, config = decoder(layers=2)
    tensors = {name: t.T if "layers.0.mlp" in name else t for name, t in tensors.items()}
    source = write(tmp_path / "source", tensors, config | {"model_type": model_type})
    with pytest.raises(QuantizeError, match=r"layers\.0\.mlp\.down_proj.* is transposed"):
        plan(source, "rfa")
    assert any("transposed" in note for note in plan(source, "rfa", options=Options(exclude=["*.0.mlp.*"])).notes)
    (family := tmp_path / "family.toml").write_text(succeeds("inspect", source, "--draft").stdout)
    assert any("transposed" in note for note in quantize(source, "rfa", out, options=Options(family=family)).notes)
    assert verify(out, source).problems == ()


@pytest.mark.parametrize(
    "edit", [{"hidden_size": 64}, {"moe_intermediate_size": 128}, {"num_experts": 4}, {"vocab_size": 65}]
)
def test_a_config_of_another_model_is_refused_or_warned_of(tmp_path, edit):
    tensors, config = stacked(model_type="qwen3_moe")
    with pytest.raises(QuantizeError, match=f"by {next(iter(edit))} in config.json"):
        plan(write(tmp_path / "known", tensors, config | edit), "rfa")
    notes = plan(write(tmp_path / "unknown", tensors, config | edit | {"model_type": "novel"}), "rfa").notes
    assert any(f"by {next(iter(edit))} in config.json" in note for note in notes)


def test_one_matrix_of_another_size_is_refused(tmp_path):
    tensors, config = decoder()
    with pytest.raises(QuantizeError, match=f"{MLP_DOWN} should have an axis of 256, not 64"):
        plan(write(tmp_path / "source", tensors | {MLP_DOWN: weight(128, 64)}, config), "rfa")


@pytest.mark.parametrize(
    ("settings", "warnings"),
    [
        ({"intermediate_size": [64, 256]}, 0),
        ({"per_layer_config": {"00": {"intermediate_size": 64}}}, 0),
        ({"widths": [64, 256]}, 1),
        ({"intermediate_size": [64, 256], "vocab_size": 61}, 1),
    ],
)
def test_pruned_layers_and_padded_vocabularies_are_quantized(tmp_path, out, settings, warnings):
    tensors, config = decoder()
    source = write(tmp_path / "source", tensors | decoder(layers=1, inner=64)[0], config | settings)
    assert sum("config.json" in note for note in quantize(source, "rfa", out).notes) == warnings
    assert verify(out, source).problems == ()
