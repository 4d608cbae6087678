"""What --calibrate adds to plain LDLQ: gradients, two-sided rounding, and making up for earlier errors."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import quantizer
from quantizer import Options, perplexity, plan, quantize, verify
from quantizer.calibration import backward, calibrator
from quantizer.calibration.regression import Regression, held_out
from quantizer.calibration.tokens import calibration_sample
from quantizer.checkpoint import open_checkpoint
from quantizer.layerwise import Tokenizer
from schemes import get_scheme
from schemes.encoding import Statistics, encode, factorize
from tests.support.checkpoints import cli, contents, succeeds, write
from tests.support.families import tiny_release
from tests.support.models import in_transformers, saved, tiny, with_tokenizer

PROSE = (Path(quantizer.__path__[0]) / "calibration" / "sample" / "prose.txt").read_text()
SMALL = {"hidden_size": 128, "head_dim": 32, "intermediate_size": 128}
EVERYTHING = {"attention": "same"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(PROSE[:3200])
    return tmp_path / "text"


@pytest.fixture
def dense(tmp_path):
    return with_tokenizer(tiny(tmp_path / "source", "Qwen3ForCausalLM", **SMALL))


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [("Qwen3ForCausalLM", "tcq2"), ("Qwen3ForCausalLM", "nvfp4"), ("GraniteMoeForCausalLM", "rfi2")],
)
def test_it_beats_plain_ldlq_on_other_text(tmp_path, text, architecture, scheme):
    source = with_tokenizer(tiny(tmp_path / "source", architecture, **SMALL, num_hidden_layers=3))
    (tmp_path / "other").write_text(PROSE[-3000:])
    reports = [
        quantize(
            source, scheme, tmp_path / str(quick), options=Options(calibrate_text=text, quick=quick, set=EVERYTHING)
        )
        for quick in (False, True)
    ]
    full, quick = (perplexity(report.output, source, text=tmp_path / "other").kl for report in reports)
    assert full < 0.9 * quick and verify(reports[0].output, source).problems == ()


def test_a_layers_experts_still_share_their_input_vector(tmp_path, text):
    source = with_tokenizer(tiny(tmp_path / "source", "MixtralForCausalLM", **SMALL, num_hidden_layers=1))
    vectors = []
    for quick in (False, True):
        output = quantize(
            source, "rfi2", tmp_path / str(quick), options=Options(calibrate_text=text, quick=quick)
        ).output
        stored = {name: t for path in output.glob("*.safetensors") for name, t in load_file(path).items()}
        own = [t for name, t in stored.items() if name.endswith(("w1.weight_balance", "w3.weight_balance"))]
        assert len(own) > 4 and all(torch.equal(own[0], other) for other in own)
        vectors.append(own[0])
    assert not torch.equal(*vectors)


def test_the_layerwise_gradients_are_those_of_the_whole_model(dense, text, out, monkeypatch):
    saved_layers, waves = {}, calibrator.Calibrator.waves

    def look(self, scheduler, staging, rows):
        saved_layers.update(load_file(staging.work / "gradients" / "0"))
        assert not (staging.work / "activations").exists()
        return waves(self, scheduler, staging, rows)

    monkeypatch.setattr(calibrator.Calibrator, "waves", look)
    quantize(dense, "rfa_s", out, options=Options(calibrate_text=text, device="cpu"))
    model, outputs, sample = in_transformers(dense), [], calibration_sample(open_checkpoint(dense).store, text)
    model.model.layers[0].mlp.down_proj.register_forward_hook(lambda _, __, output: outputs.append(output))
    logits = [
        model(ids).logits.flatten(0, 1)
        for ids in (*sample.sequences[: sample.natural, None], *sample.openings.split(64))
    ]
    seeds = [backward._logit_gradient(own.detach(), number) for number, own in enumerate(logits)]
    expected = torch.cat([own.square().sum(2).flatten() for own in torch.autograd.grad(logits, outputs, seeds)])
    assert len(sample.openings) > 8
    torch.testing.assert_close(saved_layers["tokens model.layers.0.mlp.down_proj"], expected, rtol=1e-3, atol=0)


def test_the_logits_gradient_has_the_fisher_matrix_as_its_covariance():
    chances = torch.tensor([0.6, 0.25, 0.1, 0.05])
    drawn = backward._logit_gradient(chances.log().expand(40_000, 4), seed=0)
    torch.testing.assert_close(drawn.T @ drawn / 40_000, chances.diag() - chances.outer(chances), atol=0.004, rtol=0)


@pytest.mark.parametrize("name", ["tcq3", "rfa_rot", "nvfp4"])
def test_two_sided_ldlq_moves_the_error_to_where_the_outputs_matter_least(name):
    scheme, weights, mixing = get_scheme(name), torch.randn(128, 256), torch.randn(2, 64, 8)
    blocks = mixing @ mixing.mT + 0.1 * torch.eye(64)
    costs = []
    for known in (Statistics(amax=weights.abs().max(), output_hessian=given) for given in (None, blocks)):
        tensors = encode(scheme, weights.clone(), known, factorize(scheme, torch.eye(256), known)).tensors
        error = (scheme.decode(tensors) - weights).view(2, 64, -1)
        costs.append((error * (blocks @ error)).sum())
    assert costs[1] < 0.5 * costs[0]


@pytest.mark.parametrize("name", ["tcq2", "tcq3", "rfi2", "rfi3", "mxfp4"])
def test_unbiased_ldlq_does_not_shrink_the_weights(name):
    scheme, weights, inputs = get_scheme(name), torch.randn(128, 512), torch.randn(1024, 512)
    shrinkages = []
    for unbiased in (False, True):
        residual, ldl = weights.clone(), factorize(scheme, inputs.T @ inputs, Statistics(), unbiased)
        decoded = scheme.decode(encode(scheme, residual, Statistics(), ldl).tensors)
        torch.testing.assert_close(residual, weights - decoded, atol=1e-4, rtol=0)
        shrinkages.append((residual * weights).sum() / weights.square().sum())
    assert abs(shrinkages[1]) < (0.2 if "tcq" in name else 0.7) * shrinkages[0]


def test_without_bos_many_tokens_come_first_and_so_does_the_chat_templates(dense):
    def firsts():
        return calibration_sample(open_checkpoint(dense).store, None).openings[:, 0].tolist()

    plain, (marker,) = firsts(), Tokenizer(open_checkpoint(dense).store).ids("\a")
    assert len(set(plain)) == len(plain) > 80 and plain[0] != marker
    (dense / "chat_template.jinja").write_text("\a{{ messages[0].content }}")
    assert firsts() == [marker] * 8 + plain
    (dense / "chat_template.jinja").write_text("{{ raise_exception('a system message must come first') }}")
    assert firsts() == plain
    with_tokenizer(dense, bos=True)
    assert firsts() == []


def test_a_correction_that_held_out_tokens_do_not_confirm_is_dropped():
    inputs, truth, found = torch.randn(3072, 512), torch.randn(512, 16), []
    for misses in (inputs @ truth, 23 * torch.randn(3072, 16)):
        sums = Regression(512, 16, inputs.device)
        sums.add(inputs, misses, torch.ones(3072), held_out(3072, inputs.device))
        found.append(sums.solution(sums.trial()).T)
    assert torch.cosine_similarity(found[0].flatten(), truth.flatten(), 0) > 0.9
    assert found[1].norm() < 0.05 * found[0].norm()


def test_verify_tells_a_corrected_output_from_a_wrong_one(dense, text, tmp_path, out):
    quantize(dense, "tcq2", out, options=Options(calibrate_text=text, set=EVERYTHING))
    assert verify(out, dense).ok
    tensors, config = saved(tmp_path / "other", "Qwen3ForCausalLM", **SMALL)
    name = "model.layers.1.mlp.down_proj.weight"
    tensors[name][:64] = tensors[name][:64].roll(1, 0)
    assert name in " ".join(verify(out, write(tmp_path / "other", tensors, config)).problems)


def test_a_run_interrupted_in_the_backward_pass_resumes(dense, text, tmp_path, out, monkeypatch):
    flags = "--model", dense, "--scheme", "rfa_s", "--calibrate-text", text, "--output"
    succeeds(*flags, tmp_path / "expected")

    def interrupted(_, path):
        if path.name == "0":
            raise KeyboardInterrupt
        save_file({}, path)

    with monkeypatch.context() as patch:
        patch.setattr(calibrator.GradientSums, "save", interrupted)
        assert cli(*flags, out).exit_code == 130 and not list(out.rglob("activations"))
    succeeds(*flags, out)
    assert contents(out) == contents(tmp_path / "expected")


def test_a_layer_without_a_derivative_is_told_and_still_calibrated(dense, text, out, monkeypatch):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * x.sigmoid())

    monkeypatch.setattr("transformers.activations.SiLUActivation.forward", lambda _, x: Opaque.apply(x))
    result = succeeds("--model", dense, "--scheme", "rfa_s", "--calibrate-text", text, "--output", out)
    assert "there are no gradients up to layer 1" in result.stderr and verify(out, dense).ok


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_moe", "gemma4", "minimax_m3"])
def test_other_kinds_of_layer_get_gradients_and_corrections(tmp_path, text, out, family):
    source = with_tokenizer(tiny_release(tmp_path, family))
    text.write_text(PROSE[:600])
    result = succeeds("--model", source, "--scheme", "rfa_s", "--calibrate-text", text, "--output", out)
    assert "no gradients" not in result.stderr and "rearranges" not in result.stderr and verify(out, source).ok


def test_the_cost_is_told_before_the_passes_are_counted_off(dense, text, out):
    told = succeeds("--model", dense, "--scheme", "rfa_s", "--calibrate-text", text, "--output", out).stderr
    marks = ["calibration takes roughly", *(f"pass {number} of 4" for number in (1, 2, 3, 4))]
    assert sorted(marks, key=told.index) == marks
    full, quick = (plan(dense, "rfa", options=Options(calibrate=True, quick=quick)).calibration for quick in (0, 1))
    assert (
        full.disk_bytes == (48 * 512 + 512 * 8) * 128 * 2 * 4
        and quick.disk_bytes == 0
        and quick.gpu_bytes < full.gpu_bytes
    )
    assert "on a data-centre GPU" in succeeds("--model", dense, "--scheme", "rfa", "--calibrate", "--dry-run").stdout
