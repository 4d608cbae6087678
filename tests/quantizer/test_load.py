"""quantizer.load and `quantize chat`."""

import itertools
import json
import re
from pathlib import Path

import pytest
import torch

import quantizer
from quantizer import Options, QuantizeError, dequantize, quantize
from schemes import all_schemes
from schemes.nn import Bank, QuantizedExperts, QuantizedLinear, banks_of
from scripts.tiny_models import tiny_model
from tests.support import sampled
from tests.support.checkpoints import refused, relative_error, rewrite, succeeds
from tests.support.kernels import DEVICE
from tests.support.models import in_transformers, tiny, with_tokenizer

IDS = torch.arange(3, 6)[None]
SMALL = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 1, "num_key_value_heads": 1}


@pytest.fixture(params=[True, False], ids=["packed", "decoded"])
def packed(request, monkeypatch):
    monkeypatch.setattr("quantizer.inference.loading.uses_triton", lambda device: request.param)
    return request.param


def check(folder, **arguments):
    """Returns the schemes that stayed packed."""
    ours = quantizer.load(folder, dtype=torch.float32, **arguments)
    expected = in_transformers(dequantize(folder, folder.with_name("plain"), dtype="float32"))
    ours.tie_weights()
    with torch.no_grad():
        assert relative_error(ours(input_ids=IDS.to(DEVICE)).logits.cpu(), expected(input_ids=IDS).logits) < 1e-8
    return {bank.scheme.name for bank in ours.modules() if isinstance(bank, Bank) and bank.scheme}


@pytest.mark.parametrize("part", sampled(range(3), 0))
def test_every_scheme_in_linear_layers_and_experts(tmp_path, out, packed, part):
    names = [scheme.name for scheme in all_schemes()][part::3]
    sizes = {"num_hidden_layers": 2, "mlp_only_layers": [], "moe_intermediate_size": 128, "num_experts": 5}
    source = tiny(tmp_path / "source", "Qwen3MoeForCausalLM", **SMALL, **sizes, num_experts_per_tok=5)
    experts = (f"*.{layer}.mlp.experts.{expert}.*" for layer in range(2) for expert in range(5))
    chosen = dict(zip(experts, itertools.cycle([*names, "keep"])))
    chosen |= dict(
        zip(("*.0.self_attn.q*", "*.0.*o_proj", "*.1.self_attn.q*", "*.1.*o_proj"), names[::2], strict=False)
    )
    quantize(source, "rfa", out, options=Options(set=chosen))
    assert check(out) == (set(names) if packed else set())


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", [scheme.name for scheme in all_schemes()])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-8), (torch.bfloat16, 2e-3)], ids=str)
def test_each_scheme_on_a_gpu(tmp_path, out, scheme, dtype, tolerance):
    """A dense layer and one of experts. Every token takes both experts, so that rounding cannot change its choice."""
    sizes = {"num_hidden_layers": 2, "moe_intermediate_size": 128, "num_experts": 2}
    source = tiny(tmp_path / "source", "Qwen3MoeForCausalLM", **SMALL, **sizes)
    quantize(source, scheme, out, options=Options(set={"attention": "same"}, importance="weights"))
    ours = quantizer.load(out, dtype=dtype)
    expected = in_transformers(dequantize(out, tmp_path / "plain", dtype="float32"))
    for kind in (QuantizedLinear, QuantizedExperts):
        banks = [bank for module in ours.modules() if isinstance(module, kind) for bank in banks_of(module)]
        assert {(bank.scheme.name, next(bank.parameters()).device.type) for bank in banks} == {(scheme, DEVICE.type)}
    for tokens in (1, 16, 192):
        ids = torch.randint(3, 200, (1, tokens))
        with torch.no_grad():
            found = ours(input_ids=ids.to(DEVICE)).logits.cpu()
            assert relative_error(found, expected(input_ids=ids).logits) < tolerance


@pytest.mark.parametrize(
    ("architecture", "scheme", "chosen"),
    [
        ("LlamaForCausalLM", "rfa_s", {"head": "rfi6"}),  # tied, with biases
        ("Gemma4ForCausalLM", "rfa", {"head": "rfi6"}),  # a scaled embedding, GELU and stacked experts
        ("GraniteMoeForCausalLM", "nvfp4", {}),
        ("MiniMaxM2ForCausalLM", "int4", {"head": "int8"}),
    ],
)
def test_tables_stacks_and_standard_layouts(tmp_path, out, packed, architecture, scheme, chosen):
    source = tiny(tmp_path / "source", architecture, **SMALL, num_hidden_layers=1)
    report = quantize(source, scheme, out, options=Options(set=chosen))
    used = {role.scheme for role in report.roles} - {"keep"}
    assert check(out, device_map=DEVICE, attn_implementation="eager", use_cache=False) == (used if packed else set())


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["phi3", "nemotron_h", "granitemoehybrid", "llama4_text", "qwen3_vl_moe"])
def test_derived_families(tmp_path, out, packed, model_type):
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out)
    assert check(out) == ({"rfa_rot"} if packed else set())


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["gpt2", "falcon"])
def test_linear_layers_of_other_classes_are_decoded(tmp_path, out, packed, model_type):
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out)
    assert check(out) == set()


@pytest.fixture
def llama(tmp_path, out):
    source = with_tokenizer(tiny(tmp_path / "source", "LlamaForCausalLM", **SMALL, num_hidden_layers=1))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "#"}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    return quantize(source, "rfa_s", out).output


def test_without_us_transformers_raises(llama):
    from transformers import AutoModelForCausalLM

    with pytest.raises(ValueError, match=r"call quantizer\.load"):
        AutoModelForCausalLM.from_pretrained(llama)


def test_damage_and_arguments_that_cannot_apply_are_refused(llama):
    with pytest.raises(QuantizeError, match="takes no quantization_config"):
        quantizer.load(llama, quantization_config={})
    rewrite(llama, lambda tensors: tensors.pop("model.norm.weight"))
    (llama / "nibblewise.json").unlink()
    with pytest.raises(QuantizeError, match=r"nothing for model\.norm\.weight"):
        quantizer.load(llama, dtype="float32")


def test_chat_answers_a_prompt_or_each_line(llama, monkeypatch):
    from click.testing import CliRunner
    from transformers import AutoTokenizer

    from quantizer.cli import main

    monkeypatch.setattr("quantizer.inference.loading.uses_triton", lambda device: False)
    tokenizer, plain = (
        AutoTokenizer.from_pretrained(llama),
        dequantize(llama, llama.with_name("plain"), dtype="float32"),
    )
    ids = tokenizer("Hello", return_tensors="pt").input_ids
    expected = tokenizer.decode(in_transformers(plain).generate(ids, max_new_tokens=6)[0, 5:], skip_special_tokens=True)
    flags = "chat", str(llama), "--max-tokens", "6", "--device", "cpu"
    assert succeeds(*flags, "--prompt", "Hello").stdout == expected + "\n"
    assert CliRunner().invoke(main, flags, input="Hello\n\nHello\n").stdout == 2 * (expected + "\n")
    assert "--prompt is empty" in refused(*flags, "--prompt", " ")


@pytest.mark.slow
def test_the_manuals_lines_for_lm_eval(llama, tmp_path, monkeypatch):
    monkeypatch.setattr("quantizer.inference.loading.uses_triton", lambda device: False)
    (data := tmp_path / "data.jsonl").write_text(json.dumps({"text": "Pack my box", "choices": ["a", "b"], "gold": 0}))
    task = {"task": "tiny", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task |= {
        "dataset_kwargs": {"data_files": str(data), "cache_dir": str(tmp_path)},
        "metric_list": [{"metric": "acc"}],
    }
    task |= {"doc_to_text": "text", "doc_to_choice": "choices", "doc_to_target": "gold"}
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    page = (Path(__file__).parents[2] / "docs" / "transformers.md").read_text()
    (lines,) = [code for code in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "lm_eval" in code]
    exec(lines.replace('"OUTPUT"', repr(str(llama))).replace('"arc_easy"', repr(task)), names := {})
    assert names["results"]["results"]["tiny"]["acc,none"] in (0, 1)
