"""The KV cache for each way of describing a model's layers, and the parallel sizes that a model can take."""

import re

import pytest
from transformers import AutoConfig

from model_registry import ModelConfig, layer_heads
from model_registry.attention import window
from quantizer import Options, QuantizeError, plan, quantize
from quantizer.checkpoint import open_checkpoint
from quantizer.model import read_model
from quantizer.tuning.shapes import shapes_of
from tests.support.checkpoints import decoder, refused, weight, write
from tests.support.families import shrunk
from tests.support.tables import full_size

WINDOW = {"sliding_window": 100}
SWITCHED_ON = WINDOW | {"use_sliding_window": True}
# The bytes of one of `decoder`'s layers at 100,000 tokens, and with a window of 100 and two prefill batches.
FULL, SLIDING = 100_000 * 512, (100 + 4096) * 512


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        *((name, {}) for name in ("cohere2", "exaone4", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text")),
        *((name, {}) for name in ("gpt_oss", "llama4_text", "ministral", "mistral", "mixtral", "olmo3")),
        *((name, WINDOW) for name in ("afmoe", "cwm", "exaone_moe", "gemma4_unified_text", "granite_swa", "phi3")),
        *((name, WINDOW) for name in ("granitemoe_swa", "phimoe", "qwen2", "qwen3", "qwen3_moe", "smollm3")),
        *((name, WINDOW) for name in ("starcoder2", "vaultgemma")),
        *((name, WINDOW | {"sliding_window_pattern": 3}) for name in ("cohere2", "exaone4", "gemma2", "gemma3_text")),
        ("afmoe", WINDOW | {"global_attn_every_n_layers": 3}),
        ("llama4_text", {"no_rope_layers": [0, 1] * 10, "attention_chunk_size": 64}),
        ("llama4_text", {"no_rope_layers": [], "no_rope_layer_interval": 3}),
        ("mistral", {"sliding_window": None}),
        ("qwen2", SWITCHED_ON | {"max_window_layers": 20}),
        ("qwen3", SWITCHED_ON | {"max_window_layers": 0}),
        ("qwen3_moe", SWITCHED_ON),
        ("smollm3", SWITCHED_ON),
    ],
)
def test_windows_are_those_of_transformers(model_type, settings):
    theirs = AutoConfig.for_model(model_type, num_hidden_layers=20, **settings)
    keys = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
    kinds = getattr(theirs, "layer_types", None) or ["sliding_attention"] * 20
    expected = [getattr(theirs, keys[kind]) if kind in keys else None for kind in kinds]
    text = {"model_type": model_type, "num_hidden_layers": 20, **settings}
    for raw in (text, {"model_type": "wrapper", "text_config": text}, {"llm_config": text}, theirs.to_dict()):
        assert [window(ModelConfig(raw).served, layer) for layer in range(20)] == expected


def test_gemmas_kv_heads_are_read_as_transformers_saves_them():
    settings = {"num_hidden_layers": 12, "num_global_key_value_heads": 2, "attention_k_eq_v": True}
    saved = ModelConfig(AutoConfig.for_model("gemma4_text", num_key_value_heads=4, **settings).to_dict())
    assert [layer_heads(saved, layer)[1] for layer in range(12)] == [4, 4, 4, 4, 4, 2] * 2


def fitted(tmp_path, settings, layers=4, without="$^"):
    tensors, config = decoder(layers=layers)
    tensors = {name: value for name, value in tensors.items() if not re.search(without, name)}
    return plan(write(tmp_path / "source", tensors, config | settings), options=Options(fit="24GB", context=100_000))


@pytest.mark.parametrize(
    ("settings", "expected", "doubted"),
    [
        ({}, 4 * FULL, False),
        ({"model_type": "cohere2", "sliding_window_pattern": 2, **WINDOW}, 2 * FULL + 2 * SLIDING, False),
        ({"model_type": "qwen3", "max_window_layers": 2, **SWITCHED_ON}, 4 * FULL, False),
        (
            {"model_type": "qwen3", "layer_types": ["sliding_attention", "full_attention"] * 2, **SWITCHED_ON},
            4 * FULL,
            False,
        ),
        ({"model_type": "llama4_text", "attention_chunk_size": 100}, FULL + 3 * SLIDING, False),
        (
            {"model_type": "mimo_v2", "hybrid_layer_pattern": [0, 1, 1, 1], "sliding_window_size": 100},
            FULL + 3 * SLIDING,
            False,
        ),
        ({"model_type": "new", **WINDOW}, 4 * FULL, True),
        ({"model_type": "new", "layer_types": ["window_attention"] * 4}, 4 * FULL, True),
        ({"model_type": "mistral", "sliding_window": [None, 100]}, 4 * FULL, True),
    ],
)
def test_the_cache_follows_the_config_or_errs_on_the_large_side(tmp_path, settings, expected, doubted):
    report = fitted(tmp_path, settings)
    assert report.memory_per_card["kv_cache"] == expected
    assert any("whole context" in note for note in report.notes) == doubted


def test_layers_that_share_a_cache_need_no_keys(tmp_path):
    settings = {"model_type": "gemma4_text", "num_kv_shared_layers": 2, **WINDOW}
    settings["layer_types"] = ["sliding_attention", "full_attention"] * 2
    assert fitted(tmp_path, settings, without=r"[23].self_attn.[kv]").memory_per_card["kv_cache"] == FULL + SLIDING


@pytest.mark.parametrize(
    ("settings", "each"),
    [
        ({"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}, 4 * 8 * 8 * 10),
        ({"mamba_expand": 2, "mamba_d_state": 16}, 2 * 128 * 16 * 10),
        ({}, FULL),
    ],
)
def test_layers_without_recognised_attention_are_counted(tmp_path, settings, each):
    report = fitted(tmp_path, {"model_type": "new", **settings}, without=r"[012].self_attn")
    assert report.memory_per_card["kv_cache"] == FULL + 3 * each
    assert ("--max-num-seqs" in report.serve[-1]) == bool(settings)
    assert any("no attention was recognised in layers 0-2" in note for note in report.notes) != bool(settings)


def test_three_ranks_are_refused_for_qwen_and_two_cards_are_named(tmp_path):
    flags = "--model", full_size(tmp_path, "Qwen3.6-27B"), "--dry-run"
    line = refused(*flags, "--fit", "3xR9700", "--context", 150_000, "--tp", 3)
    assert re.search("4 KV heads.* 2 or 4 cards would fit", line)
    assert "4 KV heads" in refused(*flags, "--scheme", "rfa_s", "--tp", 3)
    assert "and 3 cards would" in refused(*flags, "--fit", "2x8GB", "--context", 50_000)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"num_attention_heads_per_layer": [4, 6]}, "6 attention heads"),
        ({"model_type": "gemma2", "attention_other_setting": {"num_attention_heads": 6}}, "6 attention heads"),
        ({"linear_num_key_heads": 2}, "2 linear-attention key heads"),
        ({"linear_num_value_heads": 6}, "6 linear-attention value heads"),
        ({"linear_attn_config": {"num_heads": 6}}, "6 linear-attention heads"),
        ({"mamba_n_heads": 6}, "6 Mamba heads"),
        ({"o_groups": 2}, "2 groups"),
        ({"vision_config": {"num_heads": 6}}, "6 vision heads"),
        ({"vision_config": {"intermediate_size": 3422}}, "3422 features"),
    ],
)
def test_every_count_that_vllm_divides_is_checked(tmp_path, settings, words):
    tensors, config = decoder()
    source = write(tmp_path / "source", tensors, config | settings)
    assert "TP 2 divides; TP 4 does not divide" in plan(source, "rfa").tensor_parallel
    assert re.search(
        f"{words}.*choose another size \\(", refused("--model", source, "--scheme", "rfa", "--tp", 4, "--dry-run")
    )


def test_an_unquantized_matrix_must_divide_too(tmp_path):
    tensors, config = decoder(inner=254)
    source = write(tmp_path / "source", tensors, config)
    with pytest.raises(QuantizeError, match=r"TP 4 does not divide the width 254 of \S+; choose another size \("):
        plan(source, "rfa", options=Options(tp=4, set={"mlp": "keep", "attention": "fp8_channel"}))


def test_more_ranks_than_experts_are_refused_where_vllm_does(tmp_path):
    tensors, config = decoder(experts=2)
    minimax, mixtral = (write(tmp_path / n, tensors, config | {"model_type": n}) for n in ("minimax_m2", "mixtral"))
    assert "more than the model's 2 experts" in refused("--model", minimax, "--scheme", "rfa", "--tp", 4, "--dry-run")
    assert plan(mixtral, "rfa", options=Options(tp=4)).serve[-1].endswith("--tensor-parallel-size 4")
    assert "drop --expert-parallel" in refused(
        "--model", mixtral, "--scheme", "rfa", "--tp", 4, "--expert-parallel", "--dry-run"
    )


@pytest.mark.parametrize("options", [{"tp": 2}, {"fit": "2x24GB", "context": 1000}])
def test_a_dense_model_is_not_served_expert_parallel(dense, options):
    report = plan(dense, "rfa", options=Options(expert_parallel=True, **options))
    assert "expert" not in report.serve[-1].partition("--")[2]
    assert any("--expert-parallel has no effect" in note for note in report.notes)


def test_tuning_checks_the_size_and_follows_each_layers_kv_heads(tmp_path, out):
    tensors, config = decoder(hidden=256, inner=192)
    tensors |= {f"model.layers.1.self_attn.{part}_proj.weight": weight(64, 256) for part in "kv"}
    config |= {"model_type": "gemma4_text", "num_global_key_value_heads": 1, "o_groups": 2}
    quantize(write(tmp_path / "source", tensors, config), "rfa", out, options=Options(set={"attention": "rfa"}))
    model = read_model(open_checkpoint(out))
    rows = {shape.out_features for shape in shapes_of(model, 2, False) if shape.in_features == 256}
    assert rows == {3 * 128, 128 + 2 * 64, 2 * 96}
    with pytest.raises(QuantizeError, match="2 groups"):
        shapes_of(model, 4, False)


def test_deepseek_v4s_ratios_are_read_as_transformers_saves_them(tmp_path):
    tensors, config = shrunk("deepseek_v4")
    saved = {key: value for key, value in config.items() if key != "compress_ratios"}
    saved["layer_types"] = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
    saved["compress_rates"] = AutoConfig.for_model("deepseek_v4").compress_rates
    sources = write(tmp_path / "released", tensors, config), write(tmp_path / "saved", tensors, saved)
    first, second = (plan(source, options=Options(fit="24GB", context=100_000)).memory_per_card for source in sources)
    assert first == second
