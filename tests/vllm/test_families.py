"""Real vLLM builds each family's tiny output, reads every tensor and fills every parameter."""

import re

import pytest

from quantizer import Options, quantize
from tests.support import sampled
from tests.support.checkpoints import write
from tests.support.families import tiny_release
from tests.support.family_configs import FAMILIES
from tests.support.models import saved, tiny, with_tokenizer
from tests.support.sources import as_jang, stacked_as_mlx
from tests.support.successors import SUCCESSORS

from .harness import ON_GPU

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]
ABSENT = {"STAND_IN_FOR_GPU_LIBRARIES": "1"}
DRAFTS = {
    **{
        name: {"method": "mtp", "num_speculative_tokens": 1}
        for name in ("step3", "step5", "qwen3_5", "qwen3_5_moe", "deepseek_v3", "glm5")
    },
    **{name: {"method": "dspark", "num_speculative_tokens": 5} for name in ("deepseek_v4", "deepseek_v41")},
}
# Parameters that no checkpoint holds: the attention's optional scales, and the head that a draft borrows.
OPTIONAL = r"\.(_?[qkv]_(scale|zero_point)|prob_scale|shared_head\.head\.weight)$"


def check_loading(vllm, out, family="", stock=False, classes="", **engine):
    if ON_GPU:
        pytest.skip("loading is shown on the CPU, where what is absent has stand-ins")
    # With any compressed-tensors config, Step's draft asks for an attention parameter that no checkpoint holds.
    unloaded_draft = "model.layers.3." if stock and family == "step3" else ()
    if family == "deepseek_v4" and not classes:  # Its class for the CPU has no draft.
        unloaded_draft = "mtp."
    draft = {"speculative_config": DRAFTS[family]} if family in DRAFTS and not unloaded_draft else {}
    variables = {"STAND_IN_FOR_STOCK_KERNELS": "1"} if stock else {"NIBBLEWISE_FP8_WEIGHT_ONLY": "1"}
    result = vllm.ask(
        "loading",
        out,
        variables | ABSENT | {"MODEL_TYPE": family, "MODEL_CLASSES": classes},
        dtype="bfloat16",
        **draft,
        **engine,
    )
    assert "error" not in result, result["error"]
    assert [name for name in result["unread"] if not name.startswith(unloaded_draft)] == []
    borrowed = ["model.embed_tokens.weight", "lm_head.weight"] if draft and family.startswith("deepseek_v4") else []
    assert [name for name in result["unfilled"] if not re.search(OPTIONAL, name)] == borrowed
    assert bool(result["served_by_us"]) != stock


@pytest.mark.parametrize("family", sampled([name for name in FAMILIES if name != "gpt_oss"], "glm5", "qwen3_5_moe"))
def test_the_plug_in_layout_loads_on_one_of_two_ranks(vllm, tmp_path, out, family):
    chosen = {"mtp": "same"} if family in ("step3", "qwen3_5_moe", "glm5") else {}
    chosen |= {"vision": "same"} if family in ("minimax_m3", "qwen3_5") else {}
    quantize(
        tiny_release(tmp_path, family),
        "rfa_l" if "fp8" in family else "rfa_s",
        out,
        options=Options(set=chosen),
    )
    check_loading(vllm, out, family, tensor_parallel_size=1 if family == "qwen3_5" else 2)  # which has three heads


@pytest.mark.sweep
@pytest.mark.parametrize("layout", ["plugin", "quark"])
@pytest.mark.parametrize(
    ("family", "classes"),
    [
        ("kimi_k3", "kimi_k3.amd"),
        ("minimax_m3", "minimax_m3.amd"),
        ("deepseek_v4", "deepseek_v4.amd"),
        ("deepseek_v4", "deepseek_v4.nvidia"),
        ("glm5", "deepseek_v32.amd"),
        ("glm5", "deepseek_v32.nvidia"),
    ],
)
def test_the_classes_for_each_makers_cards(vllm, tmp_path, out, family, classes, layout):
    scheme = "rfa_s" if layout == "plugin" else "mxfp4"
    quantize(tiny_release(tmp_path, family), scheme, out, options=Options(layout=layout))
    # With any quantization, vLLM 0.33's class for K3 fails where it would pad narrow experts.
    ranks = 1 if family == "kimi_k3" else 2
    check_loading(vllm, out, family, layout != "plugin", classes, tensor_parallel_size=ranks)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("family", "maker", "scheme"),
    [
        ("step5", "nvidia", "rfa_s"),
        ("deepseek_v41", "nvidia", "rfa_s"),
        ("deepseek_v41", "amd", "rfa_s"),
        ("deepseek_v41", "nvidia", "mxfp4"),
    ],
)
def test_families_that_only_vllm_has(vllm, tmp_path, out, family, maker, scheme):
    quantize(with_tokenizer(write(tmp_path / "source", *SUCCESSORS[family]())), scheme, out)
    engine = {"engram_config": {"cpu_offload": False}} if family == "deepseek_v41" else {}
    check_loading(vllm, out, family, scheme == "mxfp4", f"{family}.{maker}", tensor_parallel_size=2, **engine)


@pytest.mark.parametrize("family", sampled([name for name in FAMILIES if "fp8" not in name], "gpt_oss", "kimi_k2"))
def test_a_standard_layout_loads(vllm, tmp_path, out, family):
    quantize(tiny_release(tmp_path, family), "mxfp4", out)
    check_loading(vllm, out, family, stock=True)


@pytest.mark.parametrize("family", sampled(["step3", "gemma4"], "step3"))
def test_log_probabilities(vllm, tmp_path, out, family):
    quantize(tiny_release(tmp_path, family), "rfa_s", out)
    assert vllm.gaps(out, language_model_only=True).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.skipif(ON_GPU, reason="their attention has stand-ins for the CPU only")
@pytest.mark.parametrize(
    ("family", "dtype", "bound"),
    [("qwen3_5", "bfloat16", 0.04), ("qwen3_5_moe", "bfloat16", 0.04), ("minimax_m3", "float32", 1e-4)],
)
def test_log_probabilities_of_families_with_their_own_attention(vllm, tmp_path, out, family, dtype, bound):
    """On a CPU, vLLM runs Qwen3.5 in bfloat16 only."""
    quantize(tiny_release(tmp_path, family), "rfa_s", out)
    variables = {"STAND_IN_FOR_ATTENTION": family.removesuffix("_moe")}
    assert vllm.gaps(out, variables, language_model_only=True, dtype=dtype, block_size=128).mean() < bound


@pytest.mark.skipif(ON_GPU, reason="MLX is installed for the CPU tests")
def test_an_output_made_from_jang(vllm, tmp_path, out):
    tensors, config = saved(tmp_path / "source", "MiniMaxM2ForCausalLM")
    bits = {"switch_mlp": 2, "embed_tokens": 6, "self_attn": 8, "lm_head": 8}
    jang = as_jang(
        stacked_as_mlx(tensors), config, lambda name: next((n for key, n in bits.items() if key in name), None)
    )
    quantize(write(tmp_path / "source", *jang), "mix_2l", out)
    assert vllm.gaps(out).max() < 1e-3


@pytest.mark.parametrize(
    "architecture", sampled(["MixtralForCausalLM", "Qwen3ForCausalLM", "Gemma4ForCausalLM"], "Gemma4ForCausalLM")
)
def test_models_that_transformers_saves(vllm, tmp_path, out, architecture):
    quantize(tiny(tmp_path / "source", architecture), "rfa_s", out)
    assert vllm.gaps(out).max() < 1e-3
    check_loading(vllm, out)
