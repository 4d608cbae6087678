"""`verify` finds each kind of damage, and every released format still opens."""

import re
import shutil
import zlib
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from quantizer import Options, dequantize, plan, quantize, verify
from quantizer.core.crc import join
from quantizer.formats.documents import parse_json
from quantizer.formats.tuning import parse_tuning
from tests.support.checkpoints import INDEX, decoder, edit_json, in_fp8, load, refused, rewrite, write

STORED = Path(__file__).parents[1] / "data" / "formats"
EXPERT = "model.layers.1.block_sparse_moe.experts.3"
SHARD = "model-00001-of-00001.safetensors"


def flip(path, position):
    data = bytearray(path.read_bytes())
    data[position] ^= 1
    path.write_bytes(data)


def without(words):
    return lambda out: rewrite(out, lambda tensors: [tensors.pop(name) for name in list(tensors) if words in name])


DAMAGE = {
    "a flipped bit": (lambda out: flip(out / SHARD, -5), "fails its checksum in model."),
    "a flipped tokenizer": (lambda out: flip(out / "tokenizer.json", 0), "tokenizer.json fails its checksum"),
    "a lost file": (lambda out: (out / "tokenizer.json").unlink(), "tokenizer.json is missing"),
    "a lost shard": (lambda out: (out / SHARD).unlink(), f"{SHARD} is missing"),
    "a lost expert": (without(f"{EXPERT}."), f"missing tensors: {EXPERT}"),
    "a lost norm": (without("model.norm"), "missing tensors: model.norm.weight"),
    "a short index": (
        lambda out: edit_json(out / INDEX, lambda index: index["weight_map"].pop("lm_head.weight")),
        "omits lm_head",
    ),
    "no quantization entry": (
        lambda out: edit_json(out / "config.json", lambda c: c.pop("quantization_config")),
        "config|scale layout",
    ),
    "more layers": (
        lambda out: edit_json(out / "config.json", lambda c: c.update(num_hidden_layers=3)),
        "announces 3 layers",
    ),
    "no config": (lambda out: (out / "config.json").unlink(), "unfinished"),
}


@pytest.mark.parametrize("scheme", ["mxfp4", "rfa_rot"])
@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_found(moe, out, scheme, kind):
    (moe / "tokenizer.json").write_text("{}")
    quantize(moe, scheme, out)
    assert verify(out).ok
    DAMAGE[kind][0](out)
    assert re.search(DAMAGE[kind][1], refused("verify", out))


def test_without_a_manifest_the_names_still_tell(moe, out):
    quantize(moe, "mxfp4", out)
    (out / "nibblewise.json").unlink()
    assert verify(out).ok
    without(f"{EXPERT}.")(out)
    assert EXPERT in refused("verify", out)


def test_edited_settings_are_noted_and_the_card_is_free(moe, out):
    quantize(moe, "rfa", out)
    (out / "README.md").write_text("mine")
    edit_json(out / "config.json", lambda config: config.update(rope_theta=5))
    assert verify(out).ok and verify(out).notes == ("config.json was changed after it was written",)


def test_another_source_is_noticed(moe, tmp_path, out):
    quantize(moe, "rfa", out)
    problems = " ".join(verify(out, write(tmp_path / "other", *in_fp8(*decoder(experts=4)))).problems)
    assert "should equal the source" in problems and "further from the source" in problems


@given(st.binary(max_size=300), st.binary(max_size=300))
def test_checksums_join(first, second):
    assert join(zlib.crc32(first), zlib.crc32(second), len(second)) == zlib.crc32(first + second)


@pytest.mark.parametrize("example", ["v1/plugin", "v1/compressed-tensors", "v1/quark", "v2/plugin", "v3/plugin"])
def test_a_released_checkpoint_still_opens(out, toy_codec, example):
    folder = STORED / example
    assert verify(folder).problems == ()
    plain = load(dequantize(folder, out, dtype="float32"))
    expected = {name: own for name, own in load(folder.parent / "expected").items() if name.startswith(folder.name)}
    torch.testing.assert_close({f"{folder.name}/{name}": own.flatten()[::7] for name, own in plain.items()}, expected)


def test_released_statistics_family_and_tuning_files_still_open(tmp_path):
    folder = STORED / "v1"
    options = Options(statistics=folder / "statistics.safetensors", family=folder / "family.toml", target_bits=6)
    assert plan(shutil.copytree(folder / "source", tmp_path / "source"), options=options).allocation
    assert parse_tuning(parse_json((folder / "nibblewise_tuning.json").read_bytes(), "tuning"))["cpu"]
