"""The jobs on a real GPU."""

from pathlib import Path

import pytest
import torch

import quantizer
from quantizer import Options, perplexity, quantize, verify
from schemes import all_schemes
from tests.support.checkpoints import contents, decoder, in_fp8, refused, write
from tests.support.families import tiny_release
from tests.support.models import tiny, with_tokenizer

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("scheme", [scheme.name for scheme in all_schemes()])
def test_the_error_is_the_cpus(tmp_path, moe, scheme):
    errors = []
    for device in ("cuda", "cpu"):
        options = Options(device=device, importance="weights", set={"attention": "fp8_channel"})
        errors.append(quantize(moe, scheme, tmp_path / device, options=options).relative_mse)
    assert errors[0] == pytest.approx(errors[1], rel=1e-2 if "tcq" in scheme else 2e-3)
    assert verify(tmp_path / "cuda", moe, device="cuda").problems == ()


@pytest.mark.parametrize("family", ["kimi_k2", "deepseek_v4", "minimax_m3_mxfp8", "qwen3_5_moe"])
def test_each_source_format_decodes_there(tmp_path, out, family):
    quantize(source := tiny_release(tmp_path, family), "rfa_s", out, options=Options(device="cuda"))
    assert verify(out, source, device="cpu").problems == ()


@pytest.mark.parametrize("recipe", ["rfa_s", "tcq4_s"])
def test_threads_memory_and_worker_processes_leave_the_bytes_alone(tmp_path, recipe):
    source = write(tmp_path / "source", *in_fp8(*decoder(hidden=512, inner=1536, experts=8)), shards=3)
    variants = [{"threads": 1}, {"gpu_streaming": True}, {"max_memory": "8MB"}, {"device": "cuda:0,0,0"}]
    outputs = [
        contents(quantize(source, recipe, tmp_path / str(n), options=Options(shard_size="4MB", **variant)).output)
        for n, variant in enumerate(variants)
    ]
    assert all(output == outputs[0] for output in outputs)


def test_running_out_of_memory_is_met_with_fewer_rows(tmp_path):
    source = write(tmp_path / "source", *decoder(layers=1, hidden=2048, inner=4096))
    expected = contents(quantize(source, "nvfp4", tmp_path / "roomy").output)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(
        (torch.cuda.memory_reserved() + (150 << 20)) / torch.cuda.mem_get_info()[1]
    )
    try:
        assert contents(quantize(source, "nvfp4", tmp_path / "tight", options=Options(threads=1)).output) == expected
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.memory_stats()["num_ooms"] > before


def test_a_nan_is_named(tmp_path, out):
    tensors, config = decoder()
    tensors["model.layers.1.mlp.up_proj.weight"][7, 9] = torch.nan
    line = refused("--model", write(tmp_path / "source", tensors, config), "--scheme", "mxfp4_16", "--output", out)
    assert "model.layers.1.mlp.up_proj.weight holds NaN at [7, 9]" in line


def test_calibration_and_perplexity(tmp_path):
    source, text = with_tokenizer(tiny(tmp_path / "source", "Qwen3MoeForCausalLM")), tmp_path / "text"
    text.write_text("The quick brown fox jumps over the lazy dog, and runs far away. " * 20)
    outputs = [
        quantize(source, None, tmp_path / name, options=Options(calibrate=True, target_bits=5)).output for name in "ab"
    ]
    assert contents(outputs[0]) == contents(outputs[1])
    there, here = (perplexity(outputs[0], source, text=text, context=128, device=device) for device in ("cuda", "cpu"))
    assert there.perplexity == pytest.approx(here.perplexity, rel=1e-3) and there.kl == pytest.approx(here.kl, rel=0.02)


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4"])
def test_ldlq_on_experts_agrees_with_the_cpus(tmp_path, scheme):
    source = with_tokenizer(tiny(tmp_path / "source", "Qwen3MoeForCausalLM"))
    there, here = (
        quantize(source, scheme, tmp_path / device, options=Options(calibrate=True, device=device))
        for device in ("cuda", "cpu")
    )
    assert there.relative_mse == pytest.approx(here.relative_mse, rel=0.03)
    assert verify(there.output, source).problems == ()


@pytest.mark.parametrize("architecture", ["Qwen3ForCausalLM", "Qwen3MoeForCausalLM"])
@pytest.mark.parametrize("recipe", ["rfa_s", "tcq3_s"])
def test_calibration_gains_as_much_as_on_the_cpu(tmp_path, caplog, architecture, recipe):
    sizes = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128, "num_hidden_layers": 2}
    sizes |= {"moe_intermediate_size": 128} if "Moe" in architecture else {}
    source, text = with_tokenizer(tiny(tmp_path / "source", architecture, **sizes)), tmp_path / "text"
    text.write_text((Path(quantizer.__path__[0]) / "calibration/sample/prose.txt").read_text()[-3000:])
    variants = Options(calibrate=True, device="cuda"), Options(calibrate=True, device="cpu"), Options(device="cuda")
    outputs = [quantize(source, recipe, tmp_path / str(n), options=own).output for n, own in enumerate(variants)]
    there, here, without = (perplexity(output, source, text=text, device="cpu").kl for output in outputs)
    assert there < 0.2 * without and there == pytest.approx(here, rel=0.3)
    assert "no gradients" not in caplog.text and verify(outputs[0], source).problems == ()
