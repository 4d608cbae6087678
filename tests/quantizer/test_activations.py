"""Int8 activations, as `load` runs them on the kernels and as `perplexity` measures them in plain torch."""

import json

import pytest
import torch

import quantizer
from quantizer import Options, QuantizeError, quantize
from quantizer.checkpoint import open_checkpoint
from quantizer.commands.int8_runner import Int8Runner
from quantizer.layerwise import Runner
from tests.support.checkpoints import refused, relative_error, succeeds
from tests.support.kernels import DEVICE
from tests.support.models import tiny, with_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture
def llama(tmp_path):
    return with_tokenizer(tiny(tmp_path / "llama", "LlamaForCausalLM", **SIZES))


@pytest.mark.parametrize(("scheme", "attention"), [("rfa_rot", "tcq4"), ("tcq3", "rfa")])
def test_perplexity_rounds_as_the_kernels_do(tmp_path, out, scheme, attention):
    experts = {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": []}
    source = tiny(tmp_path / "source", "Qwen3MoeForCausalLM", **SIZES, **experts, num_hidden_layers=1)
    quantize(source, scheme, out, options=Options(set={"attention": attention}))
    ids = torch.randint(3, 99, (3, 44))
    floats, rounded = (
        kind(open_checkpoint(out), DEVICE, torch.float32, False).hidden_states(ids, slice(None), "")
        for kind in (Runner, Int8Runner)
    )
    with torch.no_grad():
        served = quantizer.load(out, dtype="float32", activations="int8").model(ids.to(DEVICE)).last_hidden_state.cpu()
    assert relative_error(served, rounded) < 0.6 * relative_error(served, floats) < 1e-3


def test_the_command_measures_and_records_it(llama, tmp_path, out):
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs.\n" * 9)
    quantize(llama, "rfa_rot", out)
    flags = "perplexity", "--model", out, "--base", out, "--text", tmp_path / "text", "--context", 32, "--json"
    assert json.loads(succeeds(*flags).stdout)["kl"] == 0
    assert 0 < json.loads(succeeds(*flags, "--activations", " INT8", "--record").stdout)["kl"] < 1e-2
    assert "rounded to int8" in (out / "README.md").read_text()


def test_it_is_never_ignored_silently(llama, tmp_path, out, caplog):
    (tmp_path / "text").write_text("Pack my box with five dozen liquor jugs.\n" * 9)
    quantize(llama, "rfa", out)
    flags = "perplexity", "--model", out, "--text", tmp_path / "text", "--context", 32, "--activations"
    assert "rotated or trellis" in refused(*flags, "int8")
    assert "choose auto, int8" in refused(*flags, "fp8")
    with pytest.raises(QuantizeError, match="choose auto, int8"):
        quantizer.load(out, activations=8)
    quantizer.load(out, activations="int8")
    assert "has no effect" in caplog.text
