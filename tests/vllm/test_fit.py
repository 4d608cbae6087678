"""What --fit predicts, against the models and caches that real vLLM lays out."""

import re

import pytest

from quantizer import Options, quantize
from tests.support.checkpoints import write
from tests.support.families import shrunk

from .harness import ON_GPU, VERSION

pytestmark = [
    pytest.mark.slow,
    pytest.mark.xdist_group("vllm"),
    pytest.mark.skipif(ON_GPU, reason="what is absent has stand-ins on the CPU"),
    pytest.mark.skipif(VERSION > "0.33", reason="it calls the cache planner of vLLM 0.33"),
]
BLOCK_SIZES = {"deepseek_v4": 256, "minimax_m3": 128}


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
    flags = {key.replace("-", "_"): int(value) for key, value in re.findall(r"--(\S+) (\d+)(?!\S)", report.serve[-1])}
    variables = {"STAND_IN_FOR_GPU_LIBRARIES": "1", "MODEL_TYPE": family, "VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}
    variables["NIBBLEWISE_FP8_WEIGHT_ONLY" if layout == "plugin" else "STAND_IN_FOR_STOCK_KERNELS"] = "1"
    real = vllm.ask(
        "memory",
        out,
        variables,
        dtype="bfloat16",
        async_scheduling=True,
        language_model_only=True,
        block_size=BLOCK_SIZES.get(family, 64),
        enable_expert_parallel="--enable-expert-parallel" in report.serve[-1],
        **flags,
    )
    assert "error" not in real, real["error"]
    assert real == pytest.approx({part: report.memory_per_card[part] for part in ("weights", "kv_cache")}, rel=0.1)
