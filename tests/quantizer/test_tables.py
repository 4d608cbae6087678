"""The embedding, the head, and --text-only."""

from pathlib import Path

import pytest
import torch

import quantizer
from quantizer import Options, dequantize, perplexity, plan, quantize, verify
from schemes import get_scheme
from schemes.encoding import Statistics, encode
from schemes.nn import QuantizedLinear, Rows
from tests.support.checkpoints import config_of, load, refused, relative_error, succeeds, write
from tests.support.families import tiny_release
from tests.support.models import saved, tiny, with_tokenizer

PROSE = (Path(quantizer.__path__[0]) / "calibration" / "sample" / "prose.txt").read_text()
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def schemes_of(source, scheme="rfa", **options):
    tensors = plan(source, scheme, options=Options(**options)).tensors
    return [tensors[name].scheme for name in (EMBEDDING, HEAD) if name in tensors]


def test_only_their_roles_choose_them(tmp_path):
    source = tiny(tmp_path / "source", "Qwen3ForCausalLM")
    assert schemes_of(source, set={"*": "rfi4"}) == schemes_of(source, None, target_bits=3) == ["keep", "keep"]
    assert schemes_of(source, set={"head": "tcq4"}) == ["keep", "tcq4"]
    assert schemes_of(source, set={"embedding": "same", "lm_head": "rfi6"}) == ["rfa", "rfi6"]
    assert "keep" not in schemes_of(source, None, target_size="1.2MB")
    assert schemes_of(source, None, target_size="1.2MB", exclude=["head"])[1] == "keep"
    assert "read a row at a time" in refused("--model", source, "--scheme", "rfa", "--set", "embedding=tcq4")


def test_a_tied_pair_is_stored_once(tmp_path, out):
    tensors, config = saved(tmp_path / "source", "LlamaForCausalLM")
    source = write(tmp_path / "source", tensors | {HEAD: tensors[EMBEDDING].clone()}, config)
    assert schemes_of(source) == ["keep", "keep"]
    quantize(source, "rfa", out, options=Options(set={"head": "rfi6"}))
    assert not [name for name in load(out) if "lm_head" in name] and verify(out, source).problems == ()
    assert 0 < relative_error(load(dequantize(out, tmp_path / "plain"))[EMBEDDING], tensors[EMBEDDING]) < 0.03
    flags = "--scheme", "rfa", "--dry-run", "--set", "head=rfi6"
    assert "contradict" in refused("--model", source, *flags, "--set", "embedding=rfi4")
    assert "they differ" in refused(
        "--model", write(tmp_path / "b", tensors | {HEAD: -tensors[EMBEDDING]}, config), *flags
    )


@pytest.mark.parametrize("quick", [False, True])
def test_calibration_lowers_a_heads_error(tmp_path, quick):
    tensors, config = saved(tmp_path / "source", "Qwen3ForCausalLM", hidden_size=128, head_dim=32)
    tensors[EMBEDDING][:, ::32] *= 8
    source = with_tokenizer(write(tmp_path / "source", tensors, config))
    (text := tmp_path / "text").write_text(PROSE[:2200])
    (other := tmp_path / "other").write_text(PROSE[-1100:])
    steps = [{"calibrate_text": text, "quick": quick, "save_statistics": tmp_path / "saved"}]
    steps += [{"statistics": tmp_path / "saved"}, {"importance": "weights"}]
    chosen = {"head": "rfi3", "dense_mlp": "keep"}
    outputs = [
        quantize(source, "rfa", tmp_path / str(n), options=Options(set=chosen, **step)) for n, step in enumerate(steps)
    ]
    with_ldlq, measured, estimated = (perplexity(report.output, source, text=other).kl for report in outputs)
    assert with_ldlq < 0.9 * measured and measured < 0.95 * estimated


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["rfa_rot", "rfi6", "nvfp4", "fp8_block"])
def test_a_look_up_gives_the_decoded_rows(name, kernels, monkeypatch):
    monkeypatch.setattr("schemes.nn.uses_triton", lambda _: kernels)
    scheme, ids, device = (
        get_scheme(name),
        torch.tensor([[191, 0, 33], [33, 64, 130]]),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    tensors = encode(scheme, torch.randn(192, 512), Statistics(input_vector=torch.rand(512).add(0.5).half())).tensors
    with torch.device(device):
        table = QuantizedLinear(scheme, 512, 192)
    for suffix, tensor in tensors.items():
        table.bank.load(0, suffix, tensor, (192, 512), [Rows(0, 0, 192)])
    table.repack()
    torch.testing.assert_close(table.rows(ids.to(device), torch.float32).cpu(), scheme.decode(tensors)[ids])


@pytest.mark.parametrize(("family", "flag"), [("qwen3_5", False), ("minimax_m3", True)])
def test_text_only_leaves_the_tower_out_and_changes_no_prediction(tmp_path, out, family, flag):
    source = with_tokenizer(tiny_release(tmp_path, family))
    (text := tmp_path / "text").write_text(PROSE[:200])
    told = succeeds("--model", source, "--scheme", "rfa", "--text-only", "--output", out)
    whole = quantize(source, "rfa", tmp_path / "whole").output
    assert [name for name in load(whole) if "vis" in name] and not [name for name in load(out) if "vis" in name]
    assert ("--language-model-only" in told.stdout) == ("vision_config" in config_of(out)) == flag
    assert "left out, because of --text-only" in told.stderr and verify(out, source).problems == ()
    assert perplexity(out, whole, text=text, context=64).kl == 0
    assert "no effect" in succeeds("--model", out, "--scheme", "rfi4", "--text-only", "--dry-run").stderr
