"""Codecs over tiles, with a transform on the output side, go through every step: ours and another package's."""

import pickle
from dataclasses import replace

import pytest
import torch

from quantizer import Options, QuantizeError, dequantize, perplexity, plan, quantize, verify
from schemes import IQ4_NL, Int8Scales, Integers, Scheme, Search, all_schemes, get_scheme
from tests.support.checkpoints import cli, config_of, contents, decoder, load, refused, relative_error, succeeds, write
from tests.support.forking import stop_after
from tests.support.models import saved, with_tokenizer

pytestmark = pytest.mark.usefixtures("toy_codec")
each = pytest.mark.parametrize("scheme", ["toy", "toy_int", "tcq4"])
ATTENTION = {"attention": "same"}


@each
def test_it_plans_quantizes_verifies_and_dequantizes(moe, tmp_path, out, scheme):
    options = Options(set=ATTENTION, importance="weights")
    planned, report = plan(moe, scheme, options=options), quantize(moe, scheme, out, options=options)
    assert planned.output_bytes == report.output_bytes == sum(tensor.nbytes for tensor in load(out).values())
    checked = verify(out, moe)
    assert checked.ok and checked.relative_mse == pytest.approx(report.relative_mse, rel=1e-3)
    name = "model.layers.1.block_sparse_moe.experts.2.w2.weight"
    after, before = (load(dequantize(folder, tmp_path / f"plain-{folder.name}"))[name] for folder in (out, moe))
    assert 0.001 < relative_error(after, before) < 0.015
    assert config_of(out)["quantization_config"]["format_version"] == 2


@pytest.mark.parametrize("scheme", ["toy", "toy_int", "tcq2"])
def test_cutting_a_matrix_into_units_leaves_the_bytes_alone(tmp_path, scheme, monkeypatch):
    source = write(tmp_path / "source", *decoder(layers=1, hidden=1280, inner=320))
    whole = contents(quantize(source, scheme, tmp_path / "whole").output)
    monkeypatch.setattr("quantizer.execution.units.UNIT_WEIGHTS", 200_000)
    assert contents(quantize(source, scheme, tmp_path / "cut", options=Options(max_memory="3.3MB")).output) == whole


@pytest.fixture
def calibrated(tmp_path):
    """A model whose inputs are correlated, and the flags that calibrate it."""
    tensors, config = saved(
        tmp_path / "source", "Qwen3ForCausalLM", hidden_size=128, head_dim=32, intermediate_size=128
    )
    tensors["model.embed_tokens.weight"] = (torch.randn(256, 12) @ torch.randn(12, 128)).bfloat16()
    (tmp_path / "text").write_text("".join(map(chr, torch.randint(33, 127, (1100,)).tolist())))
    source = with_tokenizer(write(tmp_path / "source", tensors, config))
    return "--model", source, "--set", "attention=same", "--calibrate-text", tmp_path / "text"


@each
def test_ldlq_lowers_its_kl_divergence(calibrated, tmp_path, out, scheme):
    succeeds(*calibrated, "--scheme", scheme, "--output", out, "--save-statistics", tmp_path / "saved")
    succeeds(*calibrated[:4], "--scheme", scheme, "--output", tmp_path / "plain", "--statistics", tmp_path / "saved")
    with_ldlq, without = (
        perplexity(folder, calibrated[1], text=calibrated[-1], context=64).kl for folder in (out, tmp_path / "plain")
    )
    assert with_ldlq < 0.7 * without and verify(out, calibrated[1]).ok


@pytest.mark.parametrize("scheme", ["toy", "tcq2"])
@pytest.mark.parametrize("flags", [4, 6], ids=["data-free", "calibrated"])
def test_it_resumes(calibrated, tmp_path, out, monkeypatch, flags, scheme):
    job = *calibrated[:flags], "--scheme", scheme, "--device", "cpu", "--threads", 1, "--shard-size", "20kB", "--output"
    succeeds(*job, tmp_path / "expected")
    with monkeypatch.context() as patch:
        stop_after(patch, 18, KeyboardInterrupt)
        assert cli(*job, out).exit_code == 130
    assert "continuing" in succeeds(*job, out).stderr and contents(out) == contents(tmp_path / "expected")


def test_sizes_that_split_a_tile_are_refused_at_planning(tmp_path):
    dense = write(tmp_path / "dense", *decoder(inner=192))
    assert "needs a multiple of 32" in refused("--model", dense, "--scheme", "toy", "--tp", 4, "--dry-run")
    source = write(tmp_path / "source", *decoder(inner=208))
    assert "has 208 rows, and toy needs a multiple of 32" in refused("--model", source, "--scheme", "toy", "--dry-run")


def test_without_the_package_its_output_says_what_is_missing(dense, tmp_path, out, monkeypatch):
    quantize(dense, "toy", out)
    monkeypatch.undo()
    all_schemes.cache_clear()
    with pytest.raises(QuantizeError, match="'toy_tiles' is unknown; install the package"):
        dequantize(out, tmp_path / "plain")


def test_fit_picks_no_scheme_that_has_no_kernel(dense):
    assert not [role for role in plan(dense, options=Options(target_bits=4.4)).roles if "toy" in role.scheme]


def test_the_released_constructor_keeps_its_attributes():
    scheme = Scheme("mine", IQ4_NL, Int8Scales(16), rotated=True, search=Search(steps=(0, 1)))
    assert (scheme.values, scheme.scales, scheme.search) == (IQ4_NL, Int8Scales(16), Search(steps=(0, 1)))
    assert scheme.rotated is True and pickle.loads(pickle.dumps(scheme)) == scheme == get_scheme("rfa_rot")
    assert replace(scheme, rotated=False) == get_scheme("rfa") and get_scheme("rfa").rotated is False
    assert replace(scheme, values=Integers(5), scales=Int8Scales(32)) == get_scheme("rfi5")


def test_a_long_trellis_run_on_a_cpu_is_announced(dense, tmp_path, monkeypatch):
    monkeypatch.setattr("quantizer.execution.launcher._SLOW_WEIGHTS_AN_HOUR", 196_608 // 3)
    job = "--model", dense, "--device", "cpu", "--threads", 1, "--scheme"
    told = ["roughly 3 hours" in succeeds(*job, name, "--output", tmp_path / name).stderr for name in ("tcq2", "rfa")]
    assert told == [True, False]
