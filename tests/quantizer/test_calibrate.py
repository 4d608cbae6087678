"""Calibration, super experts and importance matrices."""

import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import quantizer
from quantizer import Options, dequantize, perplexity, quantize, verify
from quantizer.calibration.hessians import Hessians, _of_down
from quantizer.calibration.imatrix import read_imatrix
from quantizer.calibration.stage import Stage
from quantizer.calibration.tokens import calibration_sample
from quantizer.checkpoint.checkpoint import open_checkpoint
from quantizer.execution.resources import Budget
from quantizer.model.model import read_model
from schemes import get_scheme
from schemes.encoding import Statistics, encode, factorize
from tests.support.checkpoints import cli, config_of, contents, edit_json, load, refused, same_bytes, succeeds, write
from tests.support.models import in_transformers, saved, tiny, with_tokenizer

SAMPLE = Path(quantizer.__path__[0]) / "calibration" / "sample"
SMALL = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_local_experts": 8}
EXPERTS = "model.layers.{}.block_sparse_moe.experts.{}"


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text((SAMPLE / "prose.txt").read_text()[:2200])
    return tmp_path / "text"


@pytest.fixture
def mixtral(tmp_path):
    """With a few large input channels, and a super expert."""
    tensors, config = saved(tmp_path / "source", "MixtralForCausalLM", **SMALL)
    tensors["model.embed_tokens.weight"][:, ::32] *= 8
    tensors[f"{EXPERTS.format(1, 5)}.w2.weight"] *= 500
    return with_tokenizer(write(tmp_path / "source", tensors, config))


def test_the_built_in_sample_is_large_enough(mixtral):
    sample = calibration_sample(open_checkpoint(mixtral).store, None)
    assert sample.sequences.numel() >= 32_000 and sample.natural < len(sample.sequences)


def test_importance_is_the_mean_square_of_every_input(mixtral, text, tmp_path, out):
    quantize(mixtral, "rfa", out, options=Options(calibrate_text=text, save_statistics=tmp_path / "saved"))
    model, inputs = in_transformers(mixtral), []
    model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    model(calibration_sample(open_checkpoint(mixtral).store, text).sequences)
    expected = inputs[0].detach().square().mean((0, 1))
    found = load_file(tmp_path / "saved")["model.layers.1.self_attn.o_proj"].float()
    torch.testing.assert_close(found, expected / expected.mean(), rtol=0.01, atol=0)


@pytest.mark.parametrize("scheme", ["rfa_rot", "mxfp4"])
def test_each_step_lowers_the_kl_divergence(tmp_path, text, scheme):
    tensors, config = saved(
        tmp_path / "source", "Qwen3ForCausalLM", hidden_size=128, head_dim=32, intermediate_size=128
    )
    tensors["model.embed_tokens.weight"][:, ::32] *= 8
    source, statistics = with_tokenizer(write(tmp_path / "source", tensors, config)), tmp_path / "saved"
    (tmp_path / "other").write_text((SAMPLE / "prose.txt").read_text()[-600:])
    steps = [{"calibrate_text": text, "save_statistics": statistics}, {"statistics": statistics}, {"importance": "off"}]
    reports = [
        quantize(source, scheme, tmp_path / str(n), options=Options(set={"attention": "same"}, **step))
        for n, step in enumerate(steps)
    ]
    fed, measured, plain = (
        perplexity(report.output, source, text=tmp_path / "other", context=64).kl for report in reports
    )
    assert fed < 0.8 * measured < 0.8 * plain and verify(reports[0].output, source).problems == ()
    assert reports[0].layout == ("compressed-tensors" if scheme == "mxfp4" else "plugin")


def test_weights_that_ldlq_moves_far_are_not_taken_for_damage(tmp_path, text, out, monkeypatch):
    monkeypatch.setattr("quantizer.calibration.hessians._DAMPING", 0)  # As in checkpoints from version 0.1.
    tensors, config = saved(tmp_path / "source", "LlamaForCausalLM", hidden_size=128, head_dim=32)
    table = tensors["model.embed_tokens.weight"]
    table.copy_(table[:, :1] * torch.logspace(2, -1, 128) + table * 0.01)
    source = with_tokenizer(write(tmp_path / "source", tensors, config))
    options = Options(calibrate_text=text, quick=True, set={"attention": "same"})
    report = quantize(source, "mxfp4", out, options=options)
    assert report.worst[0][1] > 0.1 and not any("badly" in note for note in report.notes)
    assert verify(out, source).problems == ()
    edit_json(out / "nibblewise.json", lambda manifest: manifest["run"]["worst"][0].__setitem__(1, 0.05))
    assert f"{report.worst[0][0]}.weight is further from the source" in " ".join(verify(out, source).problems)


def test_a_super_expert_is_kept_or_its_cost_is_told(mixtral, text, tmp_path, out):
    report = quantize(mixtral, "rfa_rot", out, options=Options(calibrate_text=text, save_statistics=tmp_path / "saved"))
    kept = {
        name.rpartition(".w")[0][:-3] for name, choice in report.tensors.items() if choice == ("routed_expert", "keep")
    }
    assert kept == {EXPERTS.format(1, 5)} and any("1:5" in note for note in report.notes)
    assert load(out)[f"{EXPERTS.format(1, 5)}.w2.weight"].dtype == torch.bfloat16
    standard = succeeds("--model", mixtral, "--scheme", "mxfp4", "--statistics", tmp_path / "saved", "--dry-run")
    assert "compressed-tensors" in standard.stdout and "keeping their layers would cost" in standard.stderr


def test_an_experts_huge_tokens_are_protected_at_little_cost_to_the_rest():
    inner, weights, scheme = torch.randn(300, 128), torch.randn(64, 128), get_scheme("mxfp4")
    inner[:4] = 1e4 * torch.randn(128)
    plain, fed = (
        inner @ (scheme.decode(encode(scheme, weights.clone(), Statistics(), ldl).tensors) - weights).T
        for ldl in (None, factorize(scheme, _of_down(inner, torch.ones(300, 1)), Statistics()))
    )
    assert fed[:4].norm() < 0.3 * plain[:4].norm() and fed[4:].norm() < 1.15 * plain[4:].norm()


def test_experts_that_see_no_token_fall_back(tmp_path, text, out):
    tensors, config = saved(tmp_path / "source", "MiniMaxM2ForCausalLM", **SMALL, rotary_dim=32)
    tensors["model.layers.0.block_sparse_moe.e_score_correction_bias"][3] = -99
    source = with_tokenizer(write(tmp_path / "source", tensors, config))
    quantize(source, "rfa_rot", out, options=Options(calibrate_text=text))
    name = f"{EXPERTS.format(0, 3)}.w2.weight"
    assert (load(dequantize(out, tmp_path / "plain"))[name] - tensors[name]).norm() < 0.07 * tensors[name].norm()


@pytest.mark.parametrize(("flag", "step"), [("--quick", (Hessians, "of")), ("--calibrate", (Stage, "fit"))])
def test_an_interrupted_calibrated_run_resumes(mixtral, text, tmp_path, out, monkeypatch, flag, step):
    flags = "--model", mixtral, "--scheme", "rfa_s", "--calibrate-text", text, flag, "--output"
    succeeds(*flags, tmp_path / "expected")
    encode, done = getattr(*step), []

    def interrupted(*arguments):
        done.append(arguments)
        if len(done) == 22:
            raise KeyboardInterrupt
        return encode(*arguments)

    monkeypatch.setattr(*step, interrupted)
    assert cli(*flags, out).exit_code == 130
    monkeypatch.setattr("quantizer.calibration.calibrator.measure_importance", None)
    monkeypatch.setattr("quantizer.calibration.calibrator.backward", None)
    succeeds(*flags, out)
    assert contents(out) == contents(tmp_path / "expected")
    assert 2 * 18 - 2 < len(done) < 2 * 18 + 6  # Those in flight are redone.


def test_a_group_of_many_units_is_encoded_as_one(text, tmp_path, out, monkeypatch):
    source = with_tokenizer(tiny(tmp_path / "tall", "LlamaForCausalLM", num_hidden_layers=1))
    expected = load(quantize(source, "rfa_s", tmp_path / "whole", options=Options(calibrate_text=text)).output)
    monkeypatch.setattr("quantizer.execution.units.UNIT_WEIGHTS", 1)
    found = load(quantize(source, "rfa_s", out, options=Options(calibrate_text=text)).output)
    assert all(same_bytes(found[name], expected[name]) for name in expected) and verify(out, source).ok


def short_of_memory(monkeypatch, most_rows):
    """Returns the rows of each call of LDLQ that fitted, and whether it was two-sided."""
    calls = []

    def cramped(scheme, x, statistics, ldl):
        if ldl:
            if len(x) > most_rows:
                raise MemoryError
            calls.append((len(x), statistics.output_hessian is not None))
        return encode(scheme, x, statistics, ldl)

    monkeypatch.setattr("quantizer.execution.encoding.encode", cramped)
    return calls


def test_ldlq_short_of_memory_takes_fewer_rows(mixtral, text, tmp_path, out, monkeypatch):
    options, whole = Options(calibrate_text=text, device="cpu"), short_of_memory(monkeypatch, 10_000)
    expected = quantize(mixtral, "rfa_s", tmp_path / "expected", options=options)
    parts = short_of_memory(monkeypatch, 78)
    report = quantize(mixtral, "rfa_s", out, options=options)
    assert report.relative_mse == pytest.approx(expected.relative_mse, rel=0.01) and verify(out, mixtral).ok
    assert len(parts) > len(whole)
    assert (
        sum(rows for rows, two_sided in parts if two_sided) == sum(rows for rows, two_sided in whole if two_sided) > 0
    )


def test_ldlq_without_memory_for_a_block_of_rows_is_refused(mixtral, text, out, monkeypatch):
    short_of_memory(monkeypatch, 63)
    with pytest.raises(quantizer.QuantizeError, match="out of memory even for a few rows"):
        quantize(mixtral, "rfa_s", out, options=Options(calibrate_text=text, device="cpu"))


@pytest.mark.sweep
def test_worker_processes_give_a_calibrated_runs_bytes(mixtral, text, tmp_path, out, monkeypatch):
    """The shards are so small that they split fused groups."""
    options = Options(calibrate_text=text, device="cpu", shard_size="30kB")
    monkeypatch.setattr("quantizer.execution.launcher._LDLQ_ROWS", (64, 64))
    expected = contents(quantize(mixtral, "rfa_s", tmp_path / "expected", options=options).output)
    monkeypatch.setattr("quantizer.execution.launcher.budgets", lambda _: [Budget("cpu", 1, 1 << 20)] * 2)
    monkeypatch.setattr("quantizer.execution.encoding.encode", None)  # So nothing is encoded in this process.
    assert contents(quantize(mixtral, "rfa_s", out, options=options).output) == expected


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--keep-experts", "9:0"], "no expert 9:0"),
        (["--keep-experts", "five"], "LAYER:EXPERT"),
        (["--keep-experts", "0:1", "--scheme", "mxfp4", "--layout", "quark"], "would add"),
        (["--calibrate", "--importance", "off"], "drop one"),
        (["--save-statistics", "x"], "needs --calibrate"),
        (["--statistics", __file__], "not a file from --save-statistics"),
        (["--imatrix", __file__], "not a whole importance matrix"),
        (["--calibrate-text", SAMPLE / "ABOUT.txt"], "needs at least 512"),
    ],
)
def test_bad_flags_are_explained(mixtral, out, flags, words):
    assert words in refused("--model", mixtral, "--scheme", "rfa", "--output", out, *flags) and not out.exists()


def as_gguf(folder, path):
    """Mixtral for llama.cpp, with a token for each byte. Attention is left unpermuted, so layer 0's input is ours."""
    import gguf

    tensors, config, writer = load(folder), config_of(folder), gguf.GGUFWriter(path, "llama")
    counts = {
        "block_count": 2,
        "context_length": 1024,
        "embedding_length": 128,
        "feed_forward_length": 128,
        "expert_count": 8,
    }
    for key, value in (
        counts | {"expert_used_count": 2, "attention.head_count": 4, "attention.head_count_kv": 2}
    ).items():
        writer.add_uint32(f"llama.{key}", value)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_tokenizer_model("llama"), writer.add_add_bos_token(False), writer.add_add_space_prefix(False)
    (
        writer.add_token_list([f"<0x{byte:02X}>" for byte in range(256)]),
        writer.add_token_types([gguf.TokenType.BYTE] * 256),
    )
    for layer, part in ((layer, part) for layer in range(2) for part in ("w1", "w2", "w3")):
        stack = [tensors.pop(f"{EXPERTS.format(layer, expert)}.{part}.weight") for expert in range(8)]
        tensors[f"layers.{layer}.feed_forward.experts.{part}.weight"] = torch.stack(stack)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    for name, tensor in tensors.items():
        writer.add_tensor(names.get_name(name, (".weight",)), tensor.float().numpy())
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("llama-imatrix"), reason="needs llama.cpp on the PATH")
def test_both_kinds_of_file_from_the_real_llama_imatrix(mixtral, text, tmp_path, out):
    model, inventory, found = as_gguf(mixtral, tmp_path / "model.gguf"), read_model(open_checkpoint(mixtral)), []
    for kind in ("gguf", "dat"):
        path = tmp_path / f"imatrix.{kind}"
        subprocess.run(
            ["llama-imatrix", "-m", model, "-f", text, "-o", path, "--output-format", kind, "-t", "1"], check=True
        )
        found.append(read_imatrix(path, inventory).importance)
        assert found[-1].keys() >= {group.name for group in inventory.groups}
    query = "model.layers.0.self_attn.q_proj"
    torch.testing.assert_close(found[0][query], found[1][query])
    assert set(found[0][query].topk(4).indices.tolist()) == {0, 32, 64, 96}
    quantize(mixtral, "rfa_s", out, options=Options(imatrix=path))
    assert set(load(out)[f"{query}.weight_balance"].topk(4).indices.tolist()) == {0, 32, 64, 96}
    path.write_bytes(path.read_bytes()[:999])
    assert "not a whole importance matrix" in refused(
        "--model", mixtral, "--scheme", "rfa", "--imatrix", path, "--dry-run"
    )
