"""`quantize doctor` and the checks at the start of a run, with encoders and kernels that are made wrong."""

import json

import pytest
from click.testing import CliRunner

import quantizer
from quantizer import quantize
from quantizer.cli import main
from schemes import all_schemes, checks
from schemes.backends import implementation
from schemes.kernels import dispatch
from tests.support.checkpoints import refused, succeeds
from tests.support.kernels import ON_GPU
from tests.support.models import tiny


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(checks, "_passed", set())


def doctor(*flags):
    result = CliRunner().invoke(main, ["doctor", "--json", *map(str, flags)])
    found = json.loads(result.stdout)
    assert (result.exit_code == 0) == found["ok"]
    return found


def spoil_the_encoder(monkeypatch):
    backend = implementation("schemes.codecs.scalar", "gpu" if ON_GPU else "cpu")
    right = backend.pick

    def pick(*arguments):
        choice, codes = right(*arguments)
        codes[:, 5] = 0  # One lane is lost, and the residual does not show it.
        return choice, codes

    monkeypatch.setattr(backend, "pick", pick)


def spoil_the_kernel(monkeypatch):
    right = dispatch.triton.gemm
    monkeypatch.setenv("NIBBLEWISE_TRITON_ONLY", "1")
    monkeypatch.setattr(dispatch.hopper, "is_available", lambda device: False)
    monkeypatch.setattr(dispatch.triton, "gemm", lambda *arguments, **named: right(*arguments, **named).mul_(1.5))


def test_with_no_gpu_it_checks_every_encoder(monkeypatch):
    monkeypatch.setattr("quantizer.commands.doctor.uses_triton", lambda device: False)
    page = succeeds("doctor", "--device", "cpu").stdout
    assert "No GPU" in page and "All results are right" in page and f"nibblewise {quantizer.__version__}" in page
    assert all(f"\n{scheme.name} " in page for scheme in all_schemes())


@pytest.mark.gpu
def test_everything_is_right_on_this_gpu():
    assert doctor()["ok"]


def test_it_checks_what_a_model_needs_and_finds_what_is_wrong(moe, out, monkeypatch):
    def wrong():
        return {
            (check["scheme"], check["name"].partition(",")[0])
            for check in doctor("--model", out)["checks"]
            if not check["ok"]
        }

    quantize(moe, "rfa", out)
    assert wrong() == set()
    spoil_the_kernel(monkeypatch)
    assert wrong() == {("rfa", "experts"), ("fp8_block", "linear")}
    spoil_the_encoder(monkeypatch)
    assert ("rfa", "encoder") in wrong()


def test_json_is_one_object_also_for_bad_input(tmp_path):
    assert "holds no .safetensors" in doctor("--model", tmp_path)["error"]


def test_a_run_stops_at_a_wrong_encoder(dense, out, monkeypatch):
    spoil_the_encoder(monkeypatch)
    assert "the rfa encoder is wrong" in refused("--model", dense, "--scheme", "rfa", "--output", out, "--threads", 1)
    assert not (out / "config.json").exists()


def test_loading_stops_at_a_wrong_kernel(tmp_path, out, monkeypatch):
    quantize(tiny(tmp_path / "source", "MixtralForCausalLM", num_hidden_layers=1), "rfa", out)
    spoil_the_kernel(monkeypatch)
    with pytest.raises(quantizer.QuantizeError, match=r"the kernel for rfa \(experts, M=1\) is wrong"):
        quantizer.load(out, dtype="float32")
