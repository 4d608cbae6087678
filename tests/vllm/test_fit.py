"""What --fit predicts, against the models and caches that real vLLM lays out."""

import json
import re
from contextlib import nullcontext

import pytest

from quantizer import Options, QuantizeError, plan, quantize
from quantizer.pipeline.job import prepare
from quantizer.pipeline.report import report_of
from tests.support import sampled
from tests.support.checkpoints import decoder, write
from tests.support.families import shrunk
from tests.support.models import tiny, with_tokenizer
from tests.support.successors import SUCCESSORS
from tests.support.tables import SIZES, full_size

from .harness import ON_GPU, VERSION

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("vllm"),
    pytest.mark.skipif(ON_GPU, reason="what is absent has stand-ins on the CPU"),
    pytest.mark.skipif(VERSION > "0.33", reason="it calls the cache planner of vLLM 0.33"),
]
BLOCK_SIZES = {"deepseek_v4": 256, "minimax_m3": 128}
MIXED = ["full_attention"] + ["sliding_attention"] * 6


@pytest.mark.parametrize(
    ("family", "layout", "ranks"),
    [
        ("qwen3_moe_fp8", "plugin", 4),  # grouped, with fewer heads than ranks
        ("minimax_m3", "plugin", 2),  # with a sparse index
        ("glm5", "plugin", 2),  # latent
        ("gemma4", "plugin", 2),  # sliding
        ("step3", "plugin", 2),
        ("deepseek_v4", "plugin", 2),  # compressed
        ("qwen3_5_moe", "plugin", 2),  # linear
        ("kimi_k3", "quark", 2),  # with padded experts
    ],
)
def test_weights_and_cache_are_within_a_tenth(vllm, tmp_path, out, family, layout, ranks):
    options = Options(
        fit=f"{ranks}xR9700",
        context=100_000,
        kv_dtype="fp8" if family == "deepseek_v4" else None,  # which vLLM chooses by itself
        layout=layout,
        set={"feed_forward": "rfa_rot"} if layout == "plugin" else {},
    )
    # A tiny model's vision tower would outweigh its layers.
    tensors, config = shrunk(family)
    text_only = {
        name: tensor for name, tensor in tensors.items() if not re.search("vis(ion|ual)|projector|merge", name)
    }
    report = quantize(write(tmp_path / "source", text_only, config), output=out, options=options)
    real = as_the_serve_line_says(vllm, report, family, language_model_only=True)
    assert real[0] == pytest.approx({part: report.memory_per_card[part] for part in ("weights", "kv_cache")}, rel=0.1)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "kv_dtype", "engine", "least"),
    [("step5", None, {}, 0.9), ("deepseek_v41", "fp8", {"engram_config": {"cpu_offload": False}}, 1 / 1.5)],
)
def test_the_cache_of_families_that_only_vllm_has(vllm, tmp_path, out, family, kv_dtype, engine, least):
    """The plan says how far V4.1's may be off."""
    options = Options(fit="2xH100", context=1_000_000, kv_dtype=kv_dtype, set={"feed_forward": "rfa_rot"})
    report = quantize(with_tokenizer(write(tmp_path / "source", *SUCCESSORS[family]())), output=out, options=options)
    real = as_the_serve_line_says(vllm, report, family, f"{family}.nvidia", **engine)
    assert least < report.memory_per_card["kv_cache"] / real[0]["kv_cache"] < 1.1


@pytest.mark.parametrize(
    ("name", "cards", "context"),
    sampled(
        [
            *(
                ("Qwen3.6-27B", *case)
                for case in [("32GB+24GB", 100), ("R9700", 150), ("7900 XTX", 32), ("RX 9070 XT", 8)]
            ),
            ("MiniMax-M2.7", "Strix Halo", 32),
            *(("MiniMax-M2.7", f"{count}xR9700", 64) for count in (3, 4, 5, 8)),
        ],
        ("Qwen3.6-27B", "32GB+24GB", 100),
    ),
)
def test_every_rank_of_a_full_size_plan_is_within_a_twentieth(vllm, tmp_path, out, name, cards, context):
    options = Options(fit=cards, context=context * 1000)
    job, planned = prepare(full_size(tmp_path, name, **SIZES[name]), None, out, options)
    out.mkdir()
    (out / "config.json").write_text(json.dumps(planned.config))
    report = report_of(job, planned)
    for real, ours in zip(
        as_the_serve_line_says(vllm, report, planned.config["model_type"]), report.stages, strict=True
    ):
        assert {part: ours[part] for part in real} == pytest.approx(real, rel=0.05)


def test_an_uneven_pipeline_matches_transformers(vllm, tmp_path, out):
    source = tiny(tmp_path / "source", "Qwen3MoeForCausalLM", num_hidden_layers=5)
    # Room for a few megabytes beside the overhead.
    options = Options(fit="2.7037GB+2.7012GB", context=128, usable_memory=1, tp=1)
    report = quantize(source, "rfa_rot", out, options=options)
    first, second = (stage["layers"] for stage in report.stages)
    assert first > second + 1 and report.serve[-1].startswith(f"VLLM_PP_LAYER_PARTITION={first},{second} vllm serve")
    variables = {"VLLM_PP_LAYER_PARTITION": f"{first},{second}"}
    assert vllm.gaps(out, variables, pipeline_parallel_size=2).max() < 1e-3


def as_the_serve_line_says(vllm, report, family, classes="", **engine):
    line = report.serve[-1]
    flags = {key.replace("-", "_"): int(value) for key, value in re.findall(r"--(\S+) (\d+)(?!\S)", line)}
    variables = {"STAND_IN_FOR_GPU_LIBRARIES": "1", "MODEL_TYPE": family, "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    variables |= {"MODEL_CLASSES": classes} | dict(re.findall(r"^(\w+)=(\S+)", line))
    variables["NIBBLEWISE_FP8_WEIGHT_ONLY" if report.layout == "plugin" else "STAND_IN_FOR_STOCK_KERNELS"] = "1"
    real = vllm.ask(
        "memory",
        report.output,
        variables,
        dtype="bfloat16",
        async_scheduling=len(report.stages) == 1,
        block_size=BLOCK_SIZES.get(family, 64),
        enable_expert_parallel="--enable-expert-parallel" in line,
        **flags | engine,
    )
    assert "error" not in real, real["error"]
    return real["stages"]


def built_by_vllm(vllm, source, ranks=1):
    # A GPU has two batches of 2,048 tokens in flight, and the CPU only one.
    engine = {"max_model_len": 100_000, "max_num_batched_tokens": 4096, "tensor_parallel_size": ranks}
    variables = {"MODEL_TYPE": "", "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    return vllm.ask("memory", source, variables, dtype="bfloat16", block_size=32, **engine)


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        # Three full and four sliding layers, which vLLM pads to four of each.
        ("Gemma3ForCausalLM", {"model_type": "gemma3_text", "sliding_window_pattern": 2}),
        # vLLM ignores the windows of these layers.
        (
            "Qwen3ForCausalLM",
            {"model_type": "qwen3", "use_sliding_window": True, "max_window_layers": 7, "layer_types": MIXED},
        ),
        ("Gemma4ForCausalLM", {"model_type": "gemma4_text", "num_kv_shared_layers": 1, "global_head_dim": 32}),
    ],
)
def test_the_cache_of_patterned_and_shared_layers(vllm, tmp_path, architecture, settings):
    tensors, config = decoder(layers=7)
    config |= {"architectures": [architecture], "head_dim": 32, "sliding_window": 1024, **settings}
    source = write(tmp_path / "source", tensors, config)
    real = built_by_vllm(vllm, source)
    assert "error" not in real, real["error"]
    ours = plan(source, options=Options(fit="R9700", context=100_000)).memory_per_card["kv_cache"]
    assert ours == pytest.approx(real["stages"][0]["kv_cache"], rel=0.01)


@pytest.mark.parametrize(
    ("kv_heads", "inner", "vocabulary", "works"),
    [(1, 384, 150, True), (2, 384, 192, False), (3, 256, 192, False), (3, 384, 126, False)],
)
def test_three_ranks_are_refused_where_vllm_refuses_them(vllm, tmp_path, kv_heads, inner, vocabulary, works):
    tensors, config = decoder(layers=1, hidden=384, inner=inner, vocabulary=vocabulary)
    tensors |= {name: value[: 64 * kv_heads] for name, value in tensors.items() if re.search("[kv]_proj", name)}
    config |= {"architectures": ["LlamaForCausalLM"], "num_attention_heads": 6, "num_key_value_heads": kv_heads}
    source = write(tmp_path / "source", tensors, config)
    error = built_by_vllm(vllm, source, ranks=3).get("error", "")
    assert error.partition(":")[0] == ("" if works else "AssertionError")
    with nullcontext() if works else pytest.raises(QuantizeError, match="TP 3 does not divide"):
        plan(source, options=Options(fit="3xR9700", context=1000, tp=3))
