"""Architectures that have no rules of their own."""

import json
import sys
import tomllib

import pytest
import torch

from quantizer import Options, QuantizeError, perplexity, plan, quantize
from quantizer.checkpoint import Folder, open_checkpoint
from quantizer.layerwise import Tokenizer
from quantizer.model import read_model
from scripts.architectures import shortfall
from scripts.tiny_models import tiny_model
from tests.support.checkpoints import contents, edit_json, load, refused, succeeds, write


def groups_of(folder):
    groups = (group for group in read_model(open_checkpoint(folder)).groups if not group.target.expert)
    return {tuple(target.place.rest for _, target in group.members): group.target.rule for group in groups}


@pytest.mark.parametrize("model_type", ["phi3", "nemotron_h", "granitemoehybrid", "glm4_moe_lite", "opt", "lfm2"])
def test_it_is_quantized_whole_calibrated_and_measured(tmp_path, model_type):
    assert shortfall(tiny_model(model_type, tmp_path / "source"), tmp_path) is None


def test_llama_4s_experts_are_quantized_and_their_calibration_is_said_to_be_missing(tmp_path):
    assert "no importance was measured for" in shortfall(tiny_model("llama4_text", tmp_path / "source"), tmp_path)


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


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "llama4_text"])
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
