"""Real vLLM serves architectures whose rules are derived, and quantized embeddings and heads."""

import pytest

from quantizer import Options, dequantize, quantize
from scripts.tiny_models import load_tiny_model, tiny_model
from tests.support import sampled
from tests.support.checkpoints import edit_json
from tests.support.families import tiny_release
from tests.support.models import tiny

from .harness import ON_GPU
from .test_families import check_loading

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]
HYBRIDS = ("nemotron_h", "granitemoehybrid", "lfm2", "falcon_h1")
SAMPLE = ("phi3", "minicpm3", "nemotron_h")
OTHERS = (
    "llama4_text",
    "granite",
    "cohere",
    "starcoder2",
    "stablelm",
    "granitemoehybrid",
    "lfm2",
    "falcon_h1",
    "qwen2",
    "olmo2",
    "opt",
    "glm4_moe",
    "mistral3",
    "qwen3_vl_moe",
    "gpt2",
    "bloom",
    "falcon",
    "gpt_bigcode",
)
# The settings that vLLM reads, which transformers saves under other names or not at all.
_BAILING = {"num_experts": 8, "use_qk_norm": True, "score_function": "sigmoid", "moe_router_enable_expert_bias": True}
_BAILING |= {"moe_shared_expert_intermediate_size": 192, "use_bias": False, "use_qkv_bias": False}
RELEASED_SETTINGS = {
    "exaone": {"activation_function": "silu", "layer_norm_epsilon": 1e-5},
    "sarvam_moe": _BAILING | {"num_shared_experts": 1, "embedding_dropout": 0.0, "use_rmsnorm": True},
    "param2moe": _BAILING | {"num_shared_experts": 2, "moe_shared_expert_intermediate_size": 384, "rope_theta": 5e5},
}


@pytest.mark.parametrize("model_type", sampled([*SAMPLE, *OTHERS], *SAMPLE))
def test_log_probabilities(vllm, tmp_path, out, model_type):
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out)
    variables = {"STAND_IN_FOR_ATTENTION": "mamba"} if model_type in HYBRIDS else {}
    assert vllm.gaps(out, variables, language_model_only=True).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", ["falcon", "bloom", "llama4_text"])
def test_reordered_rows_on_two_ranks(vllm, tmp_path, out, model_type):
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out)
    assert vllm.gaps(out, tensor_parallel_size=1 if ON_GPU else 2).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize("scheme", ["fp8_channel", "nvfp4"])
@pytest.mark.parametrize("model_type", ["falcon", "bloom", "llama4_text"])
def test_reordered_rows_with_other_kinds_of_scales(vllm, tmp_path, out, model_type, scheme):
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out, options=Options(set={"*.self_att*": scheme}))
    assert vllm.gaps(out).max() < 1e-3


@pytest.mark.sweep
def test_rows_that_cannot_be_reordered_are_refused(vllm, tmp_path, out):
    quantize(
        tiny_model("falcon", tmp_path / "source"), "rfa_s", out, options=Options(set={"*.query_key_value": "tcq4"})
    )
    assert "which tcq4 codes together" in vllm.ask("log_probabilities", out)["error"]


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", RELEASED_SETTINGS)
def test_model_types_that_vllms_own_transformers_lacks(vllm, tmp_path, out, model_type):
    """Their releases bring a config class, as this output does."""
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out)
    reference = load_tiny_model(dequantize(out, tmp_path / "plain", dtype="float32"))
    lines = ["import transformers", "class Config(transformers.PretrainedConfig):", f"    model_type = {model_type!r}"]
    lines += [f"    {name} = {value!r}" for name, value in RELEASED_SETTINGS[model_type].items()]
    (out / "own.py").write_text("\n".join(lines))
    edit_json(out / "config.json", lambda config: config.update(auto_map={"AutoConfig": "own.Config"}))
    variables = {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    assert vllm.gaps(out, variables, reference, trust_remote_code=True).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.parametrize(
    "model_type", ["glm5_next", "hy_v4", "mimo_v2_flash", "mistral4", "qwen4_exp", "gemma3n_text", "kimi_linear"]
)
def test_it_loads(vllm, tmp_path, out, model_type):
    options = Options(text_only=True, exclude=["*.self_attn.*"] if model_type == "glm5_next" else [])
    quantize(tiny_model(model_type, tmp_path / "source"), "rfa_s", out, options=options)
    check_loading(vllm, out, model_type, language_model_only=True)
    if model_type == "qwen4_exp":
        check_loading(vllm, out, model_type, classes="amd", language_model_only=True)


@pytest.mark.sweep
def test_a_tied_table_on_two_ranks(vllm, tmp_path, out):
    """The second rank's share of this vocabulary ends in padding."""
    quantize(
        tiny(tmp_path / "source", "LlamaForCausalLM", vocab_size=300), "rfa", out, options=Options(set={"head": "rfi6"})
    )
    assert vllm.gaps(out, tensor_parallel_size=1 if ON_GPU else 2).max() < 1e-3


@pytest.mark.sweep
@pytest.mark.skipif(ON_GPU, reason="its attention has stand-ins for the CPU only")
def test_a_text_only_qwen3_5_with_its_tables_and_its_draft(vllm, tmp_path, out):
    """vLLM gives this model's embedding no quantization config."""
    options = Options(text_only=True, set={"head": "tcq4", "embedding": "rfa_rot"})
    quantize(tiny_release(tmp_path, "qwen3_5"), "rfa_s", out, options=options)
    assert vllm.gaps(out, {"STAND_IN_FOR_ATTENTION": "qwen3_5"}, dtype="bfloat16", block_size=128).mean() < 0.04
    check_loading(vllm, out, "qwen3_5")


@pytest.mark.sweep
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "minimax_m3", "deepseek_v3"])
def test_other_families_load_without_towers_and_with_tables(vllm, tmp_path, out, family):
    options = Options(text_only=True, set={"head": "rfi6", "embedding": "rfi6"})
    report = quantize(tiny_release(tmp_path, family), "rfa_s", out, options=options)
    check_loading(vllm, out, family, language_model_only="--language-model-only" in report.serve[-1])
