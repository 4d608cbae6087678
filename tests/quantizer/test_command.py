"""The main job, as a user types it."""

import json
import subprocess
import sys

import pytest
import torch

from quantizer import Options, QuantizeError, dequantize, plan, quantize, verify
from schemes import IQ4_NL
from tests.support.checkpoints import (
    config_of,
    contents,
    decoder,
    load,
    planned,
    refused,
    relative_error,
    same_bytes,
    succeeds,
    write,
)

Q, K, O, UP = (f"model.layers.0.{name}_proj.weight" for name in ("self_attn.q", "self_attn.k", "self_attn.o", "mlp.up"))  # noqa: E741


def schemes_in(model, *words):
    return {name: choice["scheme"] for name, choice in planned(model, *words)["tensors"].items()}


def test_help_imports_no_torch():
    code = "from quantizer.cli import main; main(['--help'], standalone_mode=False)\n"
    code += "import sys; assert 'torch' not in sys.modules"
    assert (
        "--gpu-streaming"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_list_shows_schemes_recipes_and_families():
    listed = succeeds("list").stdout
    assert all(word in listed for word in ("mxfp4_16", "rfp458", "mix_2l", "MiniMax-M2.7"))


def test_the_headline_command_prefers_a_local_folder(moe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    moe.rename("MiniMax-M2.7")
    result = succeeds("--model", "MiniMax-M2.7", "--scheme", "mxfp4_16", "--gpu-streaming")
    assert ("no GPU" in result.stderr) != torch.cuda.is_available()
    assert all(
        word in result.stdout for word in ("bits per weight", "Worst tensors", "vllm serve MiniMax-M2.7-mxfp4_16")
    )
    assert "OK" in succeeds("verify", "MiniMax-M2.7-mxfp4_16", "--source", "MiniMax-M2.7").stdout


def test_everything_but_the_feed_forward_matrices_keeps_its_bytes(moe, out):
    report, before = quantize(moe, "mxfp4_16", out), load(moe)
    after = load(out)
    for name in before:
        assert (report.tensors[name].scheme == "keep") == ("experts" not in name)
        assert "experts" in name or same_bytes(before[name], after[name])
    assert after["model.layers.0.block_sparse_moe.experts.0.w1.weight_scale"].dtype == torch.float16
    assert report.output_bytes == sum(tensor.nbytes for tensor in after.values())
    assert (
        report.relative_mse == pytest.approx(verify(out, moe).relative_mse, rel=1e-3) == pytest.approx(0.004, rel=0.03)
    )


def test_the_dry_run_writes_nothing_and_predicts_the_size(moe, out):
    report = planned(moe, "--scheme", "rfa", "--output", out)
    assert not out.exists() and report["tensors"].keys() == load(moe).keys()
    done = quantize(moe, "rfa", out)
    assert (report["output_bytes"], report["bits_per_weight"]) == (done.output_bytes, done.bits_per_weight)


def test_fp8_schemes_take_attention_too(dense):
    assert [schemes_in(dense, "--scheme", name)[Q] for name in ("fp8_block", "mxfp4")] == ["fp8_block", "keep"]


def test_the_last_flag_wins_and_fused_matrices_follow(dense):
    flags = ["--set", "attention=same", "--set", "*.0.self_attn.k_proj=rfi6", "--exclude", "*.0.mlp.gate_proj.weight"]
    chosen = schemes_in(dense, "--scheme", "rfa", *flags)
    assert [chosen[name] for name in (Q, K, O, UP)] == ["rfi6", "rfi6", "rfa", "keep"]
    assert "fuses" in succeeds("--model", dense, "--scheme", "rfa", "--dry-run", *flags).stderr


@pytest.mark.parametrize(
    ("recipe", "experts", "attention"),
    [
        ("rfa_s", "rfa_rot", "rfa_rot"),
        ("rfa_m", "rfa_rot", "fp8_block"),
        ("RFA-L", "rfa_rot", "keep"),
        ("mix_2l", "rfi2", "rfi8"),
    ],
)
def test_recipes(moe, recipe, experts, attention):
    chosen = schemes_in(moe, "--scheme", recipe)
    assert (chosen["model.layers.1.block_sparse_moe.experts.2.w2.weight"], chosen[Q]) == (experts, attention)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--scheme", "mxfp5"], "did you mean mxfp4"),
        (["--set", "*.nothing=rfa"], "matches nothing"),
        (["--exclude", "router"], "matches nothing"),
        (["--set", "attention"], "ROLE_OR_GLOB=SCHEME"),
        (["--set", "norm=same"], "must stay unquantized"),
        (["--exclude", "*"], "no matrix would be quantized"),
        (["--codebook", "1,2,3"], "16 whole numbers"),
        (["--scheme", "mxfp4", "--codebook", ",".join(map(str, range(16)))], "none to replace"),
        (["--importance", "high"], "unknown importance"),
        (["--device", "tpu"], "unknown device"),
        (["--device", "cuda:99"], "--device cpu"),
        (["--layout", "compressed-tensors"], "--layout plugin"),
        (["--tp", 4, "--scheme", "fp8_block"], "multiple of 128"),
        (["--max-memory", "1kB"], "at least"),
        (["--context", 9], "only applies with --fit"),
        (["--colour"], "--help"),
    ],
)
def test_bad_flags_get_one_line_and_write_nothing(dense, out, flags, words):
    assert words in refused("--model", dense, "--scheme", "rfa", "--output", out, *flags)
    assert not out.exists()


def test_the_api_raises_one_kind_of_error(dense, tmp_path):
    for call in (
        lambda: plan(dense, "nothing"),
        lambda: plan(tmp_path / "absent", "rfa"),
        lambda: verify(tmp_path / "absent"),
    ):
        with pytest.raises(QuantizeError):
            call()


@pytest.mark.parametrize("as_file", [False, True])
def test_another_codebook_is_stored_and_used(dense, tmp_path, out, as_file):
    table = list(range(-120, 121, 16))
    (tmp_path / "table").write_text(json.dumps(table), encoding="utf-8-sig")
    succeeds(
        "--model",
        dense,
        "--scheme",
        "mxfp4_16",
        "--output",
        out,
        "--codebook",
        tmp_path / "table" if as_file else ",".join(map(str, table)),
    )
    assert (
        config_of(out)["quantization_config"]["schemes"]["mxfp4_16"]["values"]["entries"]
        == table
        != list(IQ4_NL.entries)
    )
    assert relative_error(load(dequantize(out, tmp_path / "plain"))[UP], load(dense)[UP]) < 0.007


def test_other_files_are_copied_or_listed_as_skipped(dense, out):
    copied = {"tokenizer.json": b"\xef\xbb\xbf{}\r\n", "figures/a b.png": b"\0\1", "modeling.py": b"raise SystemExit"}
    skipped = ["pytorch_model.bin", "onnx/model.onnx", "hf_quant_config.json", ".git/HEAD", "model.gguf"]
    for name, data in {**copied, **dict.fromkeys(skipped, b"x"), "README.md": b"theirs"}.items():
        (dense / name).parent.mkdir(exist_ok=True)
        (dense / name).write_bytes(data)
    report, written = quantize(dense, "mxfp4", out), contents(out)
    assert {name: written[name] for name in copied} == copied and written["README.source.md"] == b"theirs"
    assert set(report.skipped_files) == {name.replace("HEAD", "") for name in skipped} and not written.keys() & set(
        skipped
    )
    assert config_of(out) == config_of(dense) | {"quantization_config": config_of(out)["quantization_config"]}


@pytest.mark.parametrize("scheme", ["rfa_s", "nvfp4", "fp8_block"])
def test_threads_memory_and_source_shards_leave_the_bytes_alone(tmp_path, scheme, monkeypatch):
    monkeypatch.setattr("quantizer.execution.units.UNIT_WEIGHTS", 300_000)
    model = decoder(layers=1, hidden=640, inner=1152)
    variants = [(1, Options(threads=1)), (3, Options(threads=5)), (2, Options(max_memory="4MB"))]
    outputs = [
        contents(
            quantize(
                write(tmp_path / str(shards) / "model", *model, shards),
                scheme,
                tmp_path / f"out{shards}",
                options=options,
            ).output
        )
        for shards, options in variants
    ]
    assert outputs[0] == outputs[1] == outputs[2]
    assert verify(tmp_path / "out2", tmp_path / "1" / "model").problems == ()


def test_the_output_is_sharded_with_a_true_index(moe, out):
    from safetensors import safe_open

    quantize(moe, "mxfp4", out, options=Options(shard_size="100kB"))
    held = {}
    for path in out.glob("*.safetensors"):
        with safe_open(path, "pt") as shard:
            held |= dict.fromkeys(shard.keys(), path.name)
    assert (
        len(set(held.values())) > 3
        and json.loads((out / "model.safetensors.index.json").read_text())["weight_map"] == held
    )


def test_a_scheme_from_another_package(dense, tmp_path, out):
    site = tmp_path / "site"
    (site / "mine-1.dist-info").mkdir(parents=True)
    (site / "mine-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    (site / "mine-1.dist-info" / "entry_points.txt").write_text("[nibblewise.schemes]\nint5 = mine:INT5\n")
    (site / "mine.py").write_text(
        'from schemes import *\nINT5 = Scheme("int5", Integers(5), Float16Scales(64), search=Search((-1.0, -0.9, 1.0)))'
    )
    subprocess.run(
        [sys.executable, "-m", "quantizer", "--model", dense, "--scheme", "int5", "--output", out], cwd=site, check=True
    )
    # The output describes itself, so it is read here without that package.
    assert 0.0005 < verify(out, dense).relative_mse < 0.003
