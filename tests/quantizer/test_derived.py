"""Architectures that have no rules of their own."""

import json
import sys
import tomllib

import pytest
import torch

from quantizer import Options, QuantizeError, dequantize, perplexity, plan, quantize, verify
from quantizer.checkpoint import Folder, open_checkpoint
from quantizer.layerwise import InputRouted, Tokenizer, WeightProducts, replaced_forward
from quantizer.model import read_model
from scripts.architectures import shortfall
from scripts.tiny_models import load_tiny_model, tiny_model
from tests.support import sampled
from tests.support.checkpoints import config_of, contents, edit_json, load, refused, succeeds, write


def groups_of(folder):
    groups = (group for group in read_model(open_checkpoint(folder)).groups if not group.target.expert)
    return {tuple(target.place.rest for _, target in group.members): group.target.rule for group in groups}


SAMPLE = ("phi3", "nemotron_h", "granitemoehybrid", "glm4_moe_lite", "opt", "lfm2", "llama4_text", "gpt2", "mamba")
OTHERS = ("bloom", "falcon", "falcon_h1", "minicpm3", "gemma3n_text", "exaone", "sarvam_moe", "kimi_linear")


@pytest.mark.parametrize("model_type", sampled([*SAMPLE, *OTHERS], *SAMPLE))
def test_it_is_quantized_whole_calibrated_and_measured(tmp_path, model_type):
    assert shortfall(tiny_model(model_type, tmp_path / "source"), tmp_path) is None


def test_what_is_left_is_named(tmp_path):
    assert "kv_b_proj, since vLLM" in shortfall(tiny_model("deepseek_v32", tmp_path / "source"), tmp_path)


def test_a_scheme_that_vllms_loader_would_spoil_is_told(tmp_path):
    falcon, gpt2 = (tiny_model(model_type, tmp_path / model_type) for model_type in ("falcon", "gpt2"))
    report = plan(falcon, "rfa_s", options=Options(set={"*.query_key_value": "tcq4"}))
    assert any("cannot be served, since vLLM reorders" in note for note in report.notes)
    with pytest.raises(QuantizeError, match="cannot be served, since vLLM would transpose"):
        plan(gpt2, "rfa_s", options=Options(set={"*.c_attn": "fp8_channel"}))


def test_transposed_matrices_survive_being_kept_quantized_again_and_dequantized(tmp_path, out):
    source = tiny_model("gpt2", tmp_path / "source")
    first = quantize(source, "rfi8", tmp_path / "first", options=Options(set={"attention": "rfi8"})).output
    quantize(first, "rfi6", out, options=Options(exclude=["*.attn.*", "*.0.mlp.c_fc"]))
    assert config_of(out)["quantization_config"]["format_version"] == 3  # An older plug-in must refuse it.
    assert verify(out, first).problems == ()
    plain = load(dequantize(out, tmp_path / "plain"))
    for name, tensor in load(source).items():
        assert (plain[name] - tensor).float().norm() <= 0.05 * tensor.float().norm(), name


def test_what_only_the_plug_in_serves_costs_no_layout_or_parallel_size_that_was_asked_for(tmp_path):
    report = plan(tiny_model("falcon_h1", tmp_path / "falcon_h1"), "rfa_s", options=Options(tp=2))
    assert any("in_proj stay unquantized: TP 2 does not divide the 1 Mamba groups" in note for note in report.notes)
    options = Options(target_bits=8, layout="compressed-tensors")
    assert plan(tiny_model("falcon", tmp_path / "falcon"), "rfa_s", options=options).layout == options.layout


@pytest.mark.sweep
def test_a_low_rank_mlp_is_not_taken_for_a_misfit(tmp_path):
    assert "should have an axis" not in " ".join(plan(tiny_model("gemma3n_text", tmp_path / "source"), "rfa_s").notes)


def test_a_standard_scheme_leaves_what_only_the_plug_in_serves(tmp_path):
    report = plan(tiny_model("falcon", tmp_path / "falcon"), "mxfp4", options=Options(set={"attention": "same"}))
    assert report.layout == "compressed-tensors"
    assert any("query_key_value, which vLLM loads in few schemes" in cause for cause in report.unquantized)
    source = tiny_model("gpt2", tmp_path / "gpt2")
    for scheme, chosen in (("mxfp4", {}), ("rfa", {"attention": "mxfp4"})):
        with pytest.raises(QuantizeError, match="in few schemes; use one like rfa"):
            plan(source, scheme, options=Options(set=chosen))


def test_an_output_that_vllm_will_not_load_is_told_with_its_remedy(tmp_path):
    source = tiny_model("glm5_next", tmp_path / "source")
    usual, mended = (
        " ".join(plan(source, "rfa_s", options=Options(exclude=own)).notes) for own in ([], ["*.self_attn.*"])
    )
    assert "pass --exclude '*.self_attn.*'" in usual and "will not load" not in mended
    assert "is transposed" not in usual


def test_a_product_with_a_weight_is_seen_as_a_call_of_its_module():
    linear, x, seen = torch.nn.Linear(4, 6), torch.randn(2, 5, 4), []
    with WeightProducts({linear: lambda _, inputs, outputs: seen.append((*inputs, outputs))}):
        product = linear.weight @ x.mT
    ((inputs, outputs),) = seen
    assert inputs.equal(x) and outputs.equal(product.mT)
    torch.testing.assert_close(product, linear.weight @ x.mT)


def test_llama_4s_layer_gives_the_same_while_it_is_watched(tmp_path):
    block = load_tiny_model(tiny_model("llama4_text", tmp_path / "source")).model.layers[0].feed_forward
    experts, x = InputRouted(block.experts), torch.randn(1, 40, 256)

    def usual(tokens, chosen, weights):
        gate, up = torch.einsum("tnk,tk->tn", experts.gate_up_proj[chosen[:, 0]], tokens).chunk(2, -1)
        return torch.einsum("tnk,tk->tn", experts.down_proj[chosen[:, 0]], experts.act_fn(gate) * up) * weights

    expected = block(x)
    with replaced_forward(block.experts, experts.forward_through(usual)):
        torch.testing.assert_close(block(x), expected)


def test_groups_and_norms_are_those_of_the_forward_pass(tmp_path):
    qkv, gate_up = tuple(f"self_attn.{x}_proj" for x in "qkv"), ("mlp.gate_proj", "mlp.up_proj")
    gemma, olmo, latent = (
        groups_of(tiny_model(name, tmp_path / name)) for name in ("gemma2", "olmo2", "glm4_moe_lite")
    )
    assert gemma[gate_up].norm == "pre_feedforward_layernorm" and gemma[qkv].norm == "input_layernorm"
    assert olmo[gate_up].norm is olmo[qkv].norm is None  # Its norms follow the blocks.
    assert latent["self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa"].norm == "input_layernorm"
    assert latent[("self_attn.q_b_proj",)].norm == "self_attn.q_a_layernorm"
    offsets = [read_model(open_checkpoint(tmp_path / name)).family.norm_offset for name in ("gemma2", "olmo2")]
    assert offsets == [1, 0]


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "llama4_text", "gpt2"])
def test_the_draft_is_the_derived_family(tmp_path, model_type):
    source, family = tiny_model(model_type, tmp_path / "source"), tmp_path / "family.toml"
    family.write_text(succeeds("inspect", source, "--draft").stdout)
    derived, drafted = (
        contents(quantize(source, "rfa_s", tmp_path / str(n), options=Options(family=own)).output)
        for n, own in enumerate([None, family])
    )
    assert all(derived[name] == drafted[name] for name in derived if name.endswith(("safetensors", "config.json")))


def test_much_that_is_unknown_is_told_last_and_on_the_card_and_the_remedy_works(tmp_path, out):
    source = tiny_model("phi3", tmp_path / "source")
    config = json.loads((source / "config.json").read_text())
    extra = {f"model.layers.{layer}.adapter.mix.weight": torch.randn(1024, 256).bfloat16() for layer in (0, 1)}
    source = write(tmp_path / "more", load(source) | extra, config)
    told = succeeds("--model", source, "--scheme", "rfa_s", "--output", out).stdout
    assert "no rule describes" in told.splitlines()[-1] and "no rule describes" in (out / "README.md").read_text()
    draft = succeeds("inspect", source, "--draft").stdout
    assert tomllib.loads(draft)["layer"]["adapter.mix"] == "unknown"
    (family := tmp_path / "family.toml").write_text(draft.replace('= "unknown"', '= { role = "dense_mlp" }'))
    told = succeeds("--model", source, "--scheme", "rfa_s", "--family", family, "--dry-run").stdout
    assert "no rule describes" not in told and "the embedding, which --set embedding=rfi6 would take" in told


def test_without_transformers_the_name_rules_apply(tmp_path, monkeypatch):
    source = tiny_model("qwen2", tmp_path / "source")
    expected = plan(source, "rfa_s").tensors
    monkeypatch.setitem(sys.modules, "transformers", None)
    report = plan(source, "rfa_s")
    assert report.tensors == expected and "transformers is not installed" in " ".join(report.notes)


def test_a_family_may_be_named_or_may_amend_the_derived_one(tmp_path):
    source = tiny_model("qwen2", tmp_path / "source")
    assert plan(source, "rfa", options=Options(family="Qwen3")).family == "Qwen3"
    assert "none of decoder, deepseek_v3" in refused("--model", source, "--scheme", "rfa", "--family", "qwen")
    (family := tmp_path / "family.toml").write_text('extends = "derived"\n[layer]\n"mlp.down_proj" = "other"')
    tensors = plan(tiny_model("phi3", tmp_path / "phi3"), "rfa", options=Options(family=family)).tensors
    assert [tensors[f"model.layers.0.mlp.{name}_proj.weight"].scheme for name in ("gate_up", "down")] == ["rfa", "keep"]


def test_fit_sizes_the_cache_behind_a_fused_qkv(tmp_path):
    options = Options(fit="1x8GB", context=1000)
    fused, apart = (plan(tiny_model(name, tmp_path / name), options=options) for name in ("phi3", "qwen2"))
    assert fused.memory_per_card["kv_cache"] == apart.memory_per_card["kv_cache"] == 1000 * 2 * (2 * 2 * 64) * 2


@pytest.mark.parametrize("kind", ["merges", "sentencepiece"])
def test_other_kinds_of_tokenizer_give_their_own_librarys_ids(tmp_path, kind):
    import sentencepiece
    import tokenizers

    source, text = tiny_model("llama", tmp_path / "source"), "the theory of these other things " * 40
    (source / "tokenizer.json").unlink()
    with pytest.raises(QuantizeError, match="nor a tokenizer of another kind"):
        Tokenizer(Folder(source))
    if kind == "merges":
        theirs, settings = tokenizers.ByteLevelBPETokenizer(), {"tokenizer_class": "GPT2Tokenizer"}
        theirs.train_from_iterator([text], vocab_size=280, show_progress=False)
        theirs.save_model(str(source))
        expected = theirs.encode("other theory").ids
    else:
        with (source / "tokenizer.model").open("wb") as file:
            training = {"vocab_size": 290, "model_type": "bpe", "byte_fallback": True, "minloglevel": 2}
            sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([text]), model_writer=file, **training)
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        expected = sentencepiece.SentencePieceProcessor(str(source / "tokenizer.model")).encode(
            "other theory", add_bos=True
        )
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "text").write_text(text)
    assert Tokenizer(Folder(source)).ids("other theory") == expected
    assert perplexity(source, text=tmp_path / "text", context=16, chunks=2).tokens == 14


def test_gemma_4_always_gets_its_bos(tmp_path):
    source = tiny_model("llama", tmp_path / "source")
    (source / "tokenizer_config.json").write_text('{"bos_token": "#"}')
    assert Tokenizer(Folder(source)).bos is None
    edit_json(source / "config.json", lambda config: config.update(model_type="gemma4_text"))
    assert Tokenizer(Folder(source)).bos == 2
