"""Each source format against its makers' library, and hostile or untidy input."""

import json
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save

from quantizer import Options, QuantizeError, dequantize, quantize, verify
from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.checkpoint.header import DTYPES, read_header
from quantizer.checkpoint.reader import Reader, matrices_of
from tests.support import sources
from tests.support.checkpoints import (
    INDEX,
    block_fp8,
    config_of,
    contents,
    decoder,
    edit_json,
    from_block_fp8,
    in_fp8,
    load,
    refused,
    relative_error,
    same_bytes,
    weight,
    write,
)
from tests.support.families import shrunk

DOWN = "model.layers.0.mlp.down_proj"


def decoded(folder, parts, config=None):
    checkpoint = open_checkpoint(
        write(folder, {f"m{ending}": tensor for ending, tensor in parts.items()}, config or {})
    )
    (tensor,) = checkpoint.tensors.values()
    return Reader(checkpoint.paths()).whole(tensor)


def test_every_layout_of_an_fp8_scale_decodes_alike(tmp_path):
    codes = torch.randn(200, 256).to(torch.float8_e4m3fn)
    scales = [torch.full(shape, 0.25) for shape in ((), (1,), (200,), (200, 1), (2, 2), (200, 2))]
    scales += [torch.full((2, 2), 0.25).bfloat16(), *(torch.full(shape, 125).byte() for shape in ((2, 2), (200, 8)))]
    for number, scale in enumerate([*scales, scales[-2].view(torch.float8_e8m0fnu)]):
        name = (".weight_scale", ".weight_scale_inv", ".scale")[number % 3]
        assert torch.equal(decoded(tmp_path / str(number), {".weight": codes, name: scale}), codes.float() / 4), (
            scale.shape
        )


def test_rows_that_start_inside_a_scale_block(tmp_path):
    codes, scale = block_fp8(torch.randn(300, 200))
    checkpoint = open_checkpoint(write(tmp_path, {"m.weight": codes, "m.weight_scale_inv": scale}, {}))
    rows = Reader(checkpoint.paths()).rows(matrices_of(checkpoint.tensors["m.weight"])[0], 130, 290)
    assert torch.equal(rows, from_block_fp8(codes, scale)[130:290])


@pytest.mark.parametrize("preset", ["MXFP4A16", "NVFP4A16", "W4A16", "FP8_BLOCK", "FP8_DYNAMIC", "FP8", "MXFP8"])
def test_compressed_tensors_formats_decode_as_in_that_library(tmp_path, preset):
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme

    module = torch.nn.Linear(256, 256, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    initialize_module_for_quantization(
        module, preset_name_to_scheme(preset, ["Linear"]).model_copy(update={"input_activations": None})
    )
    for name, value in module.named_parameters():
        value.data = {"weight": torch.randn, "weight_zero_point": torch.zeros}.get(
            name, lambda shape: 2.0 ** torch.randint(-2, 1, shape)
        )(value.shape).to(value.dtype)
    compress_module(module)
    ours = decoded(tmp_path, {f".{name}": tensor for name, tensor in module.state_dict().items()})
    decompress_module(module)
    assert ours.any() and torch.equal(ours.bfloat16(), module.weight.bfloat16())


def test_every_spelling_of_mxfp4_decodes_as_in_transformers(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stack = torch.randn(2, 8, 64)
    blocks, scales = sources.gpt_oss_fp4(stack).values()
    expected = convert_moe_packed_tensors(blocks, scales).transpose(1, 2).float()
    assert torch.equal(decoded(tmp_path / "oss", {".down_proj_blocks": blocks, ".down_proj_scales": scales}), expected)
    quark = {".weight": blocks[0].flatten(1), ".weight_scale": scales[0]}
    for number, parts in enumerate([sources.mxfp4(stack[0]), sources.deepseek_fp4(stack[0]), quark]):
        assert torch.equal(decoded(tmp_path / str(number), parts), expected[0])


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_mlx_affine_decodes_as_in_mlx(tmp_path, bits):
    mx = pytest.importorskip("mlx.core")
    tensors, config = sources.as_jang({"m.weight": torch.randn(2, 8, 128)}, {}, lambda _: bits)
    codes, scales, biases = (mx.array(tensors[f"m.{key}"].numpy()) for key in ("weight", "scales", "biases"))
    expected = torch.tensor(
        mx.dequantize(codes, scales.astype(mx.float32), biases.astype(mx.float32), 64, bits).tolist()
    )
    torch.testing.assert_close(decoded(tmp_path, {name[1:]: t for name, t in tensors.items()}, config), expected)


def test_a_jang_qwen_gets_back_its_experts_norms_and_convolutions(tmp_path, out):
    pytest.importorskip("mlx.core")
    original, config = shrunk("qwen3_5")
    tensors = {name: t for name, t in original.items() if not name.startswith(("mtp", "model.visual"))}
    norm, convolution = (
        f"model.language_model.layers.0.{name}.weight" for name in ("input_layernorm", "linear_attn.conv1d")
    )
    tensors |= {norm: original[norm].float() + 1, convolution: original[convolution].movedim(2, 1)}
    source = write(
        tmp_path / "jang",
        *sources.as_jang(tensors, config, lambda name: None if "conv" in name else 8 if "head" in name else 6),
    )
    report, after = quantize(source, "rfa", out), load(out)
    assert same_bytes(after[convolution], original[convolution]) and relative_error(after[norm], original[norm]) < 1e-5
    assert (
        report.tensors["lm_head.weight"].scheme == "bf16"
        and relative_error(after["lm_head.weight"], original["lm_head.weight"]) < 1e-4
    )
    assert any("decoded to BF16" in note for note in report.notes) and any(
        "double loss" in note for note in report.notes
    )
    assert "quantization" not in config_of(out) and verify(out, source).problems == ()


def test_mlx_tensors_under_another_methods_name_are_named(tmp_path):
    tensors, config = decoder()
    tensors |= {
        f"{DOWN}.weight": torch.zeros(128, 32, dtype=torch.uint32),
        f"{DOWN}.scales": weight(128, 4),
        f"{DOWN}.biases": weight(128, 4),
    }
    source = write(tmp_path / "source", tensors, config | {"quantization_config": {"quant_method": "awq"}})
    assert "MLX affine" in refused("--model", source, "--scheme", "rfa", "--dry-run")


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_block", "rfa_rot"])
def test_a_source_in_the_target_format_keeps_its_bytes(dense, tmp_path, out, scheme):
    first = quantize(dense, scheme, tmp_path / "first").output
    assert quantize(first, scheme, out).relative_mse is None
    assert load(out).keys() == load(first).keys() and all(
        same_bytes(load(out)[name], t) for name, t in load(first).items()
    )


def test_modelopts_nvfp4_moves_unless_its_siblings_disagree(dense, tmp_path, out):
    first = quantize(dense, "nvfp4", tmp_path / "first").output
    tensors = {
        name.replace("_packed", "").replace("global_scale", "scale_2"): 1 / t[0] if "global" in name else t
        for name, t in load(first).items()
    }
    quantize(write(tmp_path / "modelopt", tensors, decoder()[1]), "nvfp4", out)
    assert (
        relative_error(
            *(
                load(dequantize(f, tmp_path / f"{f.name}-plain", dtype="float32"))[f"{DOWN}.weight"]
                for f in (out, first)
            )
        )
        < 1e-12
    )
    tensors["model.layers.0.mlp.up_proj.weight_scale_2"] *= 2
    assert "--layout plugin" in refused(
        "--model", write(tmp_path / "odd", tensors, decoder()[1]), "--scheme", "nvfp4", "--output", tmp_path / "b"
    )


def test_stacked_fp8_experts_are_cut_with_their_scales(tmp_path, out):
    tensors, config = in_fp8(*shrunk("step3"), r"moe\.\w+_proj\.weight$")
    source = write(tmp_path / "source", tensors, config)
    quantize(source, "rfa", out, options=Options(keep_experts=[(1, 3)]))
    for ending in ("weight", "weight_scale_inv"):
        assert same_bytes(
            load(out)[f"model.layers.1.moe.experts.3.up_proj.{ending}"],
            tensors[f"model.layers.1.moe.up_proj.{ending}"][3],
        )
    assert verify(out, source).problems == ()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda t, c: t.update({f"{DOWN}.qweight": torch.zeros(4, 4).int()}), "GPTQ or AWQ"),
        (lambda t, c: t.update({f"{DOWN}.{part}": torch.zeros(4).int() for part in ("q_weight", "q_groups")}), "EXL2"),
        (lambda t, c: c.update(quantization_config={"quant_method": "gptq"}), "GPTQ"),
        (lambda t, c: t.pop(f"{DOWN}.weight_scale_inv"), f"{DOWN}.weight is F8_E4M3 but has no scale"),
        (lambda t, c: t.pop(f"{DOWN}.weight"), "no quantized weight to go with"),
        (lambda t, c: t.update({f"{DOWN}.weight_scale_inv": torch.ones(3, 5)}), "no known scale layout"),
    ],
)
def test_foreign_and_incomplete_formats_are_refused_by_name(tmp_path, change, words):
    change(*(model := in_fp8(*decoder())))
    assert words in refused("--model", write(tmp_path / "source", *model), "--scheme", "rfa", "--dry-run")


@pytest.mark.parametrize(("file", "words"), [("pytorch_model.bin", "pickles"), ("model.gguf", "GGUF")])
def test_other_containers_are_refused_by_name(dense, file, words):
    (dense / "model.safetensors").rename(dense / file)
    assert words in refused("--model", dense, "--scheme", "rfa", "--dry-run")


def shard(header, payload=8):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + bytes(payload)


def entry(start, end, shape=None, dtype="U8"):
    return {"dtype": dtype, "shape": [end - start] if shape is None else shape, "data_offsets": [start, end]}


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (shard({"a": entry(0, 6), "b": entry(4, 8)}), "b overlaps"),
        (shard({"a": entry(0, 2), "b": entry(4, 8)}), "gap"),
        (shard({"a": entry(0, 99)}), "truncated"),
        (shard({"a": entry(0, 8, [1 << 40] * 8)}), "do not fit"),
        (shard({"a": entry(0, 8, [-8])}), "shape"),
        (shard({"a": entry(0, 8, dtype="F3")}), "dtype F3"),
        (shard(b'{"a": {}, "a": {}}'), "a appears twice"),
        (shard(b'{"a":' + b"[" * 200_000), "nested too deeply"),
        (b"\xff" * 64, "not a safetensors file"),
        (b"", "truncated"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_hostile_header_is_refused(dense, data, words):
    (dense / "model.safetensors").write_bytes(data)
    line = refused("--model", dense, "--scheme", "rfa", "--dry-run")
    assert words in line and "model.safetensors" in line


def parsed(data):
    return read_header("file", lambda offset, count: (data[offset : offset + count], len(data)))


shapes = st.lists(st.integers(0, 5), max_size=3)
kinds = st.sampled_from([torch.uint8, torch.bfloat16, torch.float32, torch.int64, torch.float8_e4m3fn])


@given(st.dictionaries(st.text("ab.é 0", min_size=1), st.tuples(shapes, kinds), max_size=5))
def test_the_parser_reads_what_the_library_writes(specs):
    tensors = {name: (torch.rand(shape) * 99).to(dtype) for name, (shape, dtype) in specs.items()}
    data = save(tensors)
    found = {t.name: (DTYPES[t.dtype], t.shape, data[t.offset : t.offset + t.nbytes]) for t in parsed(data)}
    assert found == {
        name: (t.dtype, t.shape, bytes(t.flatten().view(torch.uint8).tolist())) for name, t in tensors.items()
    }


@given(st.lists(st.tuples(st.integers(0, 150), st.integers(0, 255)), min_size=1, max_size=4))
def test_a_mutated_header_is_refused_or_stays_inside_its_file(mutations):
    data = bytearray(save({"a": torch.zeros(3, 4), "b": torch.zeros(20).bfloat16()}))
    for position, value in mutations:
        data[position] = value
    try:
        tensors = parsed(bytes(data))
    except QuantizeError:
        return
    assert all(tensor.offset >= 8 and tensor.offset + tensor.nbytes <= len(data) for tensor in tensors)


@pytest.mark.parametrize("file", ["../other.safetensors", "/other.safetensors", "a/../../b", "..\\b"])
def test_an_index_cannot_leave_the_folder(moe, file):
    edit_json(moe / INDEX, lambda index: index["weight_map"].update({"lm_head.weight": file}))
    assert "outside the model's folder" in refused("--model", moe, "--scheme", "rfa", "--dry-run")


def test_a_tensor_in_two_shards_is_refused(moe):
    (moe / "model-00002-of-00003.safetensors").write_bytes((moe / "model-00001-of-00003.safetensors").read_bytes())
    assert "is in both" in refused("--model", moe, "--scheme", "rfa", "--dry-run")


def test_a_missing_shard_is_noticed_without_an_index(moe):
    (moe / INDEX).unlink(), (moe / "model-00003-of-00003.safetensors").unlink()
    assert "model-00003-of-00003.safetensors is missing" in refused("--model", moe, "--scheme", "rfa", "--dry-run")


def test_an_untidy_source_gives_the_same_weights(moe, tmp_path, out):
    snapshot = tmp_path / "cache é" / "models--org--moe" / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    expected = contents(quantize(moe, "mxfp4_16", tmp_path / "tidy").output)
    (moe / "config.json").write_text(json.dumps(config_of(moe), indent=1), encoding="utf-8-sig", newline="\r\n")
    for path in moe.iterdir():
        if path.name != INDEX:
            path.chmod(0o444)
            os.symlink(path, snapshot / path.name)
    found = contents(quantize(f"{snapshot}/", "MXFP4-16", out / "a b").output)
    assert all(found[name] == expected[name] for name in expected if name.endswith((".safetensors", "config.json")))
    assert b"base_model: org/moe" in found["README.md"]
