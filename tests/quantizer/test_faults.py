"""The kinds of fault that users of other quantizers have hit."""

import json
import re

import pytest
import torch
from safetensors.torch import save_file

from quantizer import Options, dequantize, plan, quantize, verify
from tests.support.checkpoints import (
    INDEX,
    config_of,
    contents,
    decoder,
    in_fp8,
    load,
    planned,
    refused,
    same_bytes,
    succeeds,
    weight,
    write,
)
from tests.support.families import shrunk, tiny_release


def matches(entries, name):
    """compressed-tensors' own matching."""
    from compressed_tensors.utils.match import match_name

    return any(match_name(name, entry) for entry in entries)


def test_an_mtp_block_survives_even_from_a_file_that_the_index_omits(moe, out):
    draft = {"mtp.0.proj.weight": weight(8, 64), "mtp.norm.weight": weight(64)}
    save_file(draft, moe / "model-mtp.safetensors")
    report = quantize(moe, "mxfp4", out)
    assert all(
        same_bytes(load(out)[name], value) and report.tensors[name].role == "mtp" for name, value in draft.items()
    )
    assert draft.keys() <= json.loads((out / INDEX).read_text())["weight_map"].keys()
    assert any("model-mtp.safetensors" in note for note in report.notes)


def test_a_kept_mtp_layer_is_declared_unquantized_under_split_and_fused_names(tmp_path, out):
    tensors, config = decoder(layers=1)
    stacks = {
        "mtp.layers.0.mlp.experts.gate_up_proj": weight(2, 128, 128),
        "mtp.layers.0.mlp.experts.down_proj": weight(2, 128, 64),
    }
    quantize(write(tmp_path / "source", tensors | stacks, config), "mxfp4", out)
    entry = config_of(out)["quantization_config"]
    for name in ("", ".0.gate_proj", ".1.down_proj", ".gate_up_proj", ".down_proj"):
        assert matches(entry["ignore"], f"mtp.layers.0.mlp.experts{name}"), name
        assert not matches(entry["config_groups"]["group_0"]["targets"], f"mtp.layers.0.mlp.experts{name}")
    assert all(same_bytes(load(out)[name], value) for name, value in stacks.items())


def test_a_router_keeps_its_bytes_whatever_the_glob(moe, out):
    quantize(moe, "rfa", out, options=Options(set={"*": "same"}))
    router = "model.layers.0.block_sparse_moe.gate.weight"
    assert same_bytes(load(out)[router], load(moe)[router]) and load(out)[router].dtype == torch.float32


@pytest.mark.parametrize(("layout", "key"), [("compressed-tensors", "ignore"), ("quark", "exclude")])
def test_the_ignore_list_resolves_under_the_servers_names_too(tmp_path, out, layout, key):
    quantize(
        tiny_release(tmp_path, "minimax_m3"), "mxfp4", out, options=Options(exclude=["shared_expert"], layout=layout)
    )
    ignored, layer = config_of(out)["quantization_config"][key], "language_model.model.layers.1"
    for name in (
        "block_sparse_moe.shared_experts.up_proj",
        "block_sparse_moe.shared_experts.gate_up_proj",
        "self_attn.qkv_proj",
    ):
        assert matches(ignored, f"{layer}.{name}"), name
    for name in ("mlp.fc1", "fc1", "self_attn.qkv_proj"):
        assert matches(ignored, f"vision_tower.vision_model.encoder.layers.0.{name}"), name
    assert not matches(ignored, f"{layer}.block_sparse_moe.experts.0.w1")


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_a_tied_model_gains_no_head_and_loads_through_compressed_tensors(tmp_path, out, scheme):
    from transformers import AutoModelForCausalLM

    from tests.support.models import tiny

    quantize(tiny(tmp_path / "source", "LlamaForCausalLM"), scheme, out, options=Options(set={"attention": "same"}))
    assert not any("lm_head" in name for name in load(out))
    theirs, report = AutoModelForCausalLM.from_pretrained(out, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    ours, ids = AutoModelForCausalLM.from_pretrained(dequantize(out, tmp_path / "plain")), torch.arange(3, 20)[None]
    torch.testing.assert_close(theirs(ids).logits, ours(ids).logits, atol=0.06, rtol=0)


@pytest.mark.parametrize(
    ("experts", "pair"),
    [(0, ("mlp.gate_proj", "mlp.up_proj")), (2, ("block_sparse_moe.experts.1.w1", "block_sparse_moe.experts.1.w3"))],
)
def test_gate_and_up_share_one_global_scale(tmp_path, out, experts, pair):
    tensors, config = decoder(experts=experts)
    tensors[f"model.layers.0.{pair[1]}.weight"] *= 10
    report = quantize(write(tmp_path / "source", tensors, config, shards=2), "nvfp4", out)
    assert torch.equal(*(load(out)[f"model.layers.0.{name}.weight_global_scale"] for name in pair))
    assert report.worst[0][1] < 0.008


@pytest.fixture
def unfamiliar(tmp_path):
    tensors, config = decoder()
    tensors = {re.sub(r"([qkv])_proj", r"to_\1", name): value for name, value in tensors.items()}
    return write(tmp_path / "unfamiliar", tensors, config | {"model_type": "novel"})


def test_unfamiliar_names_are_left_alone_and_named(unfamiliar):
    flags = "--scheme", "rfa", "--set", "attention=same"
    warning = succeeds("--model", unfamiliar, "--dry-run", *flags).stderr
    assert all(word in warning for word in ("novel", "to_q", "to_k", "to_v"))
    assert planned(unfamiliar, *flags)["tensors"]["model.layers.0.self_attn.to_q.weight"] == {
        "role": "unknown",
        "scheme": "keep",
    }


def test_inspect_drafts_a_family_that_works(unfamiliar, tmp_path):
    assert re.search(
        r"layers\.\{0-1\}\.self_attn\.to_q\.weight +128 x 128 +BF16 +UNRECOGNISED",
        succeeds("inspect", unfamiliar).stdout,
    )
    family = tmp_path / "family.toml"
    family.write_text(succeeds("inspect", unfamiliar, "--draft").stdout, encoding="utf-8-sig", newline="\r\n")
    tensors = plan(unfamiliar, "rfa", options=Options(family=family, set={"*.0.*to_k": "rfi6"})).tensors
    assert tensors["model.layers.0.self_attn.to_q.weight"] == ("attention", "rfi6")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[layer", "family.toml"),
        ("colour = 1", "'colour' is not a known key"),
        ('extends = "nothing"', "no family 'nothing'"),
        ("format_version = 7", "format_version 7"),
        ('[layer]\n"a" = "expert"', "not 'expert'"),
        ('[layer]\nmlp.up = "norm"', "names with dots need quotes"),
    ],
)
def test_a_bad_family_file_is_explained(unfamiliar, tmp_path, text, words):
    (tmp_path / "family.toml").write_text(text)
    assert words in refused("inspect", unfamiliar, "--family", tmp_path / "family.toml")


def test_ragged_block_fp8_says_that_stock_vllm_cannot_take_it(tmp_path, out):
    source = write(tmp_path / "source", *decoder(inner=576))
    report, tensors = quantize(source, "fp8_block", out), load(out)
    grids = [tensors[f"model.layers.0.mlp.{part}_proj.weight_scale_inv"].shape for part in ("up", "down")]
    assert grids == [(5, 1), (1, 5)] and report.layout == "plugin" and any("ragged" in note for note in report.notes)
    assert "ragged" in refused(
        "--model", source, "--scheme", "fp8_block", "--layout", "compressed-tensors", "--dry-run"
    )


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize(
    ("damage", "words"),
    [(truncate, "00003.safetensors is truncated"), (lambda path: path.unlink(), "00003.safetensors is missing")],
)
def test_a_bad_last_shard_is_named_before_anything_is_written(moe, out, damage, words):
    damage(moe / "model-00003-of-00003.safetensors")
    assert words in refused("--model", moe, "--scheme", "rfa", "--output", out) and not out.exists()


def test_a_width_that_does_not_divide_is_named_with_a_remedy_that_works(tmp_path, out):
    source = write(tmp_path / "source", *decoder(inner=200), shards=3)
    line = refused("--model", source, "--scheme", "mxfp4", "--output", out)
    assert "model.layers.0.mlp.down_proj.weight is 200 wide" in line and not out.exists()
    succeeds(
        "--model", source, "--scheme", "mxfp4", "--output", out, "--exclude", re.search("--exclude '(.*?)'", line)[1]
    )


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "rfa_rot", "fp8_block"])
@pytest.mark.parametrize(("value", "word"), [(torch.nan, "NaN"), (-torch.inf, "Inf")])
def test_a_weight_that_is_no_number_is_named_with_its_position(tmp_path, out, scheme, value, word):
    tensors, config = decoder(experts=2)
    tensors[name := "model.layers.1.block_sparse_moe.experts.1.w3.weight"][200, 17] = value
    line = refused("--model", write(tmp_path / "source", tensors, config), "--scheme", scheme, "--output", out)
    assert f"{name} holds {word} at [200, 17]" in line and not out.exists()


def test_a_nan_in_fp8_and_in_a_stack_is_found_too(tmp_path, out):
    tensors, config = in_fp8(*decoder())
    tensors["model.layers.0.mlp.down_proj.weight"].view(torch.uint8)[3, 4] = 0x7F
    assert "at [3, 4]" in refused(
        "--model", write(tmp_path / "fp8", tensors, config), "--scheme", "rfa", "--output", out
    )
    tensors, config = shrunk("qwen3_5_moe")
    tensors["model.language_model.layers.0.mlp.experts.gate_up_proj"][2, 300, 5] = torch.nan
    assert "at [2, 300, 5]" in refused(
        "--model", write(tmp_path / "stack", tensors, config), "--scheme", "rfa", "--output", out
    )


def test_odd_weights_are_never_silent(tmp_path, out):
    tensors, config = decoder()
    tensors["model.layers.0.mlp.down_proj.weight"] *= 1e-7
    tensors["model.layers.1.mlp.down_proj.weight"] *= 0
    tensors["lm_head.weight"][0, 0] = torch.nan
    notes = " ".join(quantize(write(tmp_path / "tiny", tensors, config), "mxfp4_16", out).notes)
    assert "represents model.layers.0.mlp.down_proj badly" in notes and "NaN or Inf in lm_head.weight" in notes
    tensors["model.layers.0.mlp.down_proj.weight"][0, 0] = 1e9
    assert "too large for mxfp4_16" in refused(
        "--model", write(tmp_path / "huge", tensors, config), "--scheme", "mxfp4_16", "--output", tmp_path / "b"
    )


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_the_source_and_a_used_folder_are_never_touched(dense, tmp_path, out, flags):
    out.mkdir()
    (out / "README.md").write_text("mine")
    (tmp_path / "link").symlink_to(dense)
    before = contents(tmp_path)
    for target in (dense, tmp_path / "link", dense / "inside", tmp_path, out, out / "README.md"):
        assert "--output" in refused("--model", dense, "--scheme", "rfa", "--output", target, *flags)
    assert contents(tmp_path) == before


def test_overwrite_replaces_only_our_own_files(dense, tmp_path, out):
    quantize(dense, "rfa", out, options=Options(shard_size="100kB"))
    (out / "notes.txt").write_text("mine")
    assert "--overwrite" in refused("--model", dense, "--scheme", "mxfp4", "--output", out)
    quantize(dense, "mxfp4", out, options=Options(overwrite=True))
    assert contents(out) == contents(quantize(dense, "mxfp4", tmp_path / "fresh").output) | {"notes.txt": b"mine"}
    assert verify(out).ok
