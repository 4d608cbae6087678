"""Every option is read as people write it, and is used or warned of."""

import inspect
import json
import os
import shutil
import subprocess
import types
from pathlib import Path

import numpy as np
import pytest
import torch

import quantizer
from quantizer import Options, QuantizeError, dequantize, perplexity, plan, quantize, verify
from quantizer.core.arguments import _READERS
from tests.support.checkpoints import config_of, contents, decoder, edit_json, planned, refused, succeeds, write
from tests.support.models import with_tokenizer

TABLE = list(range(-120, 121, 16))
CODEBOOK = "--codebook=" + ",".join(map(str, TABLE))
LATIN_1 = os.fsdecode(b"mod\xe8le")


@pytest.fixture(autouse=True)
def at_home(tmp_path, monkeypatch):
    (tmp_path / "here").mkdir()
    monkeypatch.chdir(tmp_path / "here")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 12)


@pytest.fixture
def dense(tmp_path):
    return with_tokenizer(write(tmp_path / "dense", *decoder(layers=1, inner=128, vocabulary=256)))


def held(report):
    return {role.scheme for role in report.roles} - {"keep"}


def title(folder):
    return next(line for line in (folder / "README.md").read_text().splitlines() if line.startswith("# "))


def words_of(line):
    """As a real shell splits it."""
    printed = subprocess.run(["sh", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    return os.fsdecode(printed).split("\0")[:-1]


def test_every_argument_has_a_reader():
    functions = [value for value in vars(quantizer).values() if inspect.isfunction(value)]
    names = {name for function in functions for name in inspect.signature(function).parameters} - {"kwargs"}
    assert {"model", "record"} < names | vars(Options()).keys() <= _READERS.keys()


@pytest.mark.parametrize(
    ("typed", "tokens"),
    [("128k", 128_000), ("128K", 131_072), ("100,000", 100_000), ("100_000", 100_000), ("25.6k", 25_600)],
)
def test_counts_as_people_type_them(dense, typed, tokens):
    line = planned(dense, "--fit", "24GB", "--context", typed, "--kv-dtype", "FP8", "--usable-memory", "85%")["serve"][
        -1
    ]
    assert f"--max-model-len {tokens} --gpu-memory-utilization 0.85" in line and "--kv-cache-dtype fp8" in line


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--context", "100.000"], "--context must be a whole number"),
        (["--context", "1,5k"], "--context must be a whole number"),
        (["--context", "9" * 30], "--context must be a whole number"),
        (["--tp", "0"], "--tp must be"),
        (["--usable-memory", "90"], "like 0.9 or 90%"),
        (["--target-bits", "nan"], "positive number"),
        (["--kv-dtype", "int4"], "unknown --kv-dtype 'int4'"),
        (["--shard-size", "1,5GB"], "not a size"),
        (["--codebook", "absent.txt"], "an existing file"),
        (["--output", "--json"], "--output needs a value before --json"),
    ],
)
def test_what_is_ambiguous_is_refused(dense, flags, words):
    assert words in refused("--model", dense, "--fit", "24GB", *flags) and not os.listdir()


def test_other_spellings_give_the_same_output(dense, tmp_path):
    (tmp_path / "b.txt").write_text(json.dumps(TABLE))
    clean = Options(importance="off", codebook=TABLE, exclude=["*.down_proj"], set={"attention": "same"})
    expected = contents(quantize(dense, "rfa", "clean", options=clean).output)
    flags = "--importance", "OFF", "--codebook=~/b.txt", "--exclude", "*.down_proj", "--set", "attention = same"
    assert "Warning" not in succeeds("--model", "~/dense", "--scheme", "rfa", "--output=~/typed", *flags).stderr
    loose = Options(
        importance=" Off",
        codebook=np.array(TABLE),
        exclude="*.down_proj",
        set="attention=same",
        device=torch.device("cpu"),
        threads=np.int64(1),
        calibrate="false",
        shard_size=None,
    )
    assert contents(tmp_path / "typed") == expected == contents(quantize(dense, "rfa", b"loose", options=loose).output)


def test_experts_to_keep_add_up(moe):
    tensors = planned(moe, "--scheme", "rfa", "--keep-experts", "0:1", "--keep-experts", "1:2, 1:3")["tensors"]
    for spelling in ([[0, 1], [1, 2], [1, 3]], "0:1,1:2,1:3", np.array([[0, 1], [1, 2], [1, 3]])):
        found = plan(moe, "rfa", options=Options(keep_experts=spelling)).tensors
        assert {name: choice._asdict() for name, choice in found.items()} == tensors
    assert tensors["model.layers.0.block_sparse_moe.experts.1.w1.weight"]["scheme"] == "keep"


@pytest.mark.parametrize(
    "wrong", [torch.nn.Linear(1, 1), [object()], -1.5, b"\0"], ids=lambda value: type(value).__name__
)
def test_a_wrong_type_is_a_quantize_error(dense, wrong):
    for name in vars(Options()):
        with pytest.raises(QuantizeError):
            plan(dense, "rfa", options=Options(**{name: wrong}))
    given = {"model": dense, "folder": dense, "output": "out", "repo": "a/b"}
    for function in (plan, quantize, verify, dequantize, perplexity, quantizer.push):
        names = inspect.signature(function).parameters
        for name in names:
            with pytest.raises(QuantizeError, match=f"{name}"):
                function(**{key: value for key, value in given.items() if key in names} | {name: wrong})
    assert not os.listdir()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--scheme", "rfi8", "--scheme", "rfa"], "--scheme is given 2 times; only the last, rfa, is used"),
        (["--scheme", "fp8_block", "--calibrate"], "--calibrate has no effect on the rounding"),
        (["--scheme", "fp8_channel", "--importance", "weights"], "--importance has no effect"),
        (["--scheme", "rfa", "--set", "mlp=rfi8", CODEBOOK], "--codebook has no effect"),
        (["--target-bits", "16", CODEBOOK], "--codebook has no effect"),
        (["--scheme", "rfa", "--set", "mlp=rfi8"], "--scheme rfa does not say what the output holds"),
        (["--scheme", "nvfp4", "--target-bits", "9"], "because --target-bits chooses the schemes"),
        (["--scheme", "rfa", "--set", "attention=rfi6", "--set", "attention=rfi8"], "attention=rfi6 has no effect"),
        (["--scheme", "rfa", "--set", "*.o_proj=rfi6", "--exclude", "attention"], "o_proj=rfi6 has no effect"),
        (["--scheme", "rfa", "--tp", "2", "--expert-parallel"], "an expert for each of them"),
        (["--scheme", "rfa", "--ray", "auto", "--device", "cuda:1"], "--device cuda:1 chooses no worker"),
        (["--scheme", "rfa", "--ray", "auto", "--gpu-streaming"], "--gpu-streaming has no effect with --ray"),
        (["--scheme", "rfa", "--calibrate", "--max-memory", "1GB"], "not limited by --max-memory"),
        (["--target-bits", "5", "--calibrate", "--push", "a/b"], "neither uses nor checks --calibrate, --push"),
        (["--scheme", "rfa", "--layout", ""], "--layout is '', so its default applies"),
    ],
)
def test_an_unused_option_is_warned_of(dense, flags, words):
    result = succeeds("--model", dense, "--dry-run", *flags)
    assert words in result.stderr and "--enable-expert-parallel" not in result.stdout


def test_expert_parallelism_needs_several_gpus(tmp_path):
    moe = write(tmp_path / "moe", *decoder(experts=2))
    notes = [plan(moe, "rfa", options=Options(expert_parallel=True, tp=tp)).notes for tp in (None, 2)]
    assert [any("--expert-parallel has no effect" in note for note in own) for own in notes] == [True, False]


def test_the_other_commands_warn_too(dense, out, tmp_path):
    flags = "--output", out, "--threads", 4, "--max-memory", "4MB", "--device", "cpu"
    assert "room for 1 of the 4 --threads" in succeeds("--model", dense, "--scheme", "rfa", *flags).stderr
    assert "--device has no effect without --source" in succeeds("verify", out, "--device", "cpu").stderr
    assert "keep theirs: lm_head.weight" in succeeds("dequantize", out, "--output", "a", "--dtype", "FP16").stderr
    assert "Warning" not in succeeds("dequantize", out, "--output", "b", "--dtype", "bf16").stderr
    (out / "README.md").write_bytes(b"caf\xe9\n")
    flags = "--model", dense, "--model", "~/out", "--base", "b", "--record", "--chunks", "1k", "--context", 256
    warnings = succeeds("perplexity", *flags, "--text", "~/text").stderr
    assert "only the last, ~/out, is used" in warnings and "all its 2 are scored" in warnings
    card = (out / "README.md").read_bytes()
    assert card.startswith(b"caf\xe9\n") and b"(`b`: " in card and b"the source" not in card


def test_an_allocation_uses_the_codebook(dense):
    report = quantize(dense, "rfa_rot", options=Options(target_bits=4.6, codebook=TABLE))
    tables = [
        scheme["values"].get("entries")
        for scheme in config_of(report.output)["quantization_config"]["schemes"].values()
    ]
    assert TABLE in tables and "--codebook" not in str(report.notes) and verify(report.output, dense).ok


@pytest.mark.parametrize(
    ("scheme", "options", "folder"),
    [
        ("nvfp4", Options(target_bits=9), "dense-fit"),
        ("nvfp4", Options(fit="2x24GB", context=9), "dense-fit"),
        (None, Options(target_bits=5), "dense-fit"),
        ("rfa", Options(set={"mlp": "rfi8"}), "dense-rfi8"),
        ("rfa", Options(exclude="*.down_proj"), "dense-rfa"),
    ],
)
def test_folder_and_card_are_named_for_what_they_hold(dense, scheme, options, folder):
    report = quantize(dense, scheme, options=options)
    assert report.output == Path(folder) == plan(dense, scheme, options=options).output
    named = title(report.output).removeprefix("# dense, ").removeprefix("quantized to ")
    assert set(named.split("+")) == (held(report) or {"unquantized"})


def test_disk_space_is_checked_before_calibrating(dense, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, usage=shutil.disk_usage: usage(path)._replace(free=1000))
    monkeypatch.setattr("quantizer.calibration.calibrator.measure_importance", None)
    assert "1.0 kB free" in refused("--model", dense, "--scheme", "rfa", "--output", out, "--calibrate-text", "~/text")
    assert not out.exists()


@pytest.mark.parametrize("name", ["~models", "-rf", LATIN_1, "it's $HOME"], ids=ascii)
def test_any_folder_name_works_in_every_command(dense, tmp_path, name):
    dense.rename(name)
    Path(name, f"{name}.txt").write_text("theirs")
    text = shutil.copy(tmp_path / "text", f"{name}.text")
    flags = "--scheme", "rfa", "--calibrate-text", text, "--save-statistics", f"{name}.saved"
    install, serve = map(words_of, succeeds("--model", name, *flags).stdout.splitlines()[-2:])
    folder = serve[2]
    assert Path(folder) == Path(f"{name}-rfa") and folder[0] not in "-~" and Path(install[2]).is_file()
    assert Path(folder, f"{name}.txt").read_text() == "theirs"
    assert "OK" in succeeds("verify", folder, "--source", name).stdout
    assert "dense_mlp" in succeeds("inspect", "--", name).stdout
    succeeds("dequantize", folder, "--output", f"{name}-plain")
    succeeds("perplexity", "--model", folder, "--base", name, "--text", text, "--context", 256, "--record")
    card = Path(folder, "README.md").read_text()
    command = words_of(card.partition("## How it was made")[2].strip())
    assert "(the source: " in card and [Path(command[2]), Path(command[-1])] == [Path(name), Path(text)]
    assert "Would write" in succeeds("--model", name, *flags[:2], "--statistics", f"{name}.saved", "--dry-run").stdout


def test_a_path_that_is_not_there_is_named(dense):
    absent = "~models/x"
    commands = [["verify"], ["inspect"], ["tune", "--model"], ["perplexity", "--model"], ["--scheme", "rfa", "--model"]]
    commands += [["--model", dense, "--scheme", "rfa", f"--{name}"] for name in ("family", "imatrix", "calibrate-text")]
    for command in commands:
        assert absent in refused(*command, absent)
    assert "Put ./ before" in refused("verify", "-rf")
    Path("loop").symlink_to("loop")
    assert "broken link" in refused("--model", dense, "--scheme", "rfa", "--output", "loop")
    assert plan(dense, "rfa", "./~").output == Path("~")


def test_a_context_beyond_the_models_is_warned_of(dense):
    edit_json(dense / "config.json", lambda config: config.update(max_position_embeddings=4096))
    notes = [plan(dense, options=Options(fit="1x24GB", context=context)).notes for context in (4096, 4097)]
    assert [any("beyond the model's 4096" in note for note in own) for own in notes] == [False, True]


@pytest.mark.parametrize("heads", [2, 2.0, "2"], ids=repr)
def test_sizes_in_a_config_count_however_they_are_written(dense, heads):
    edit_json(dense / "config.json", lambda config: config.update(num_attention_heads=heads, num_key_value_heads=heads))
    assert "heads" in refused("--model", dense, "--scheme", "rfa", "--tp", 4, "--dry-run")


def test_large_side_files_count_against_the_disk(dense, out, monkeypatch):
    (dense / "head.pt").write_bytes(bytes(3_000_000))
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=2_500_000))
    assert "more disk space" in refused("--model", dense, "--scheme", "rfa", "--output", out)
