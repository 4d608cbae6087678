"""Outputs served by real vLLM, against transformers on their dequantized weights."""

import itertools
import shutil
from contextlib import closing
from pathlib import Path

import pytest

from quantizer import Options, perplexity, quantize
from schemes import all_schemes
from schemes.kernels.hopper.launchers import is_available
from tests.support.checkpoints import config_of, edit_json, refused, rewrite, succeeds
from tests.support.kernels import DEVICE
from tests.support.models import tiny, with_tokenizer

from .harness import INSIDE, ON_GPU, Vllm, serving

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm")]
cpu_only = pytest.mark.skipif(ON_GPU, reason="needs two ranks, a download or the CPU's stand-ins")
SCHEMES = [scheme.name for scheme in all_schemes()]
TWO_RANKS = {"tensor_parallel_size": 2}
STOCK = {"STAND_IN_FOR_STOCK_KERNELS": "1"}
TOLERANCE = 1e-3


def in_turn(patterns):
    return dict(zip(patterns, itertools.cycle([*SCHEMES, "keep"])))


@pytest.fixture(scope="module")
def minimax(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("minimax"), "MiniMaxM2ForCausalLM", fp8=True)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny(tmp_path_factory.mktemp("qwen"), "Qwen3MoeForCausalLM")


@pytest.fixture(scope="module")
def every_scheme(tmp_path_factory):
    """Each scheme in a column-cut and a row-cut linear layer and in experts, several to a layer."""
    folder = tmp_path_factory.mktemp("mixed")
    source = tiny(folder / "source", "Qwen3MoeForCausalLM", num_hidden_layers=24, mlp_only_layers=list(range(18)))
    chosen = in_turn(f"*.layers.{layer}.*" for layer in range(24))
    chosen |= in_turn(f"*.layers.{layer}.*experts.{expert}.*" for layer in range(18, 24) for expert in range(4))
    return quantize(source, "rfa", folder / "output", options=Options(set=chosen, importance="weights")).output


@cpu_only
def test_smollm2_from_a_read_only_folder(vllm, out):
    chosen = in_turn(f"*.layers.{layer}.*" for layer in range(30))
    chosen = {layers: name.replace("g128", "g64") for layers, name in chosen.items()}  # It is 576 wide.
    quantize("HuggingFaceTB/SmolLM2-135M-Instruct", "rfa_s", out, options=Options(set=chosen))
    for path in [out, *out.rglob("*")]:
        path.chmod(0o555)
    assert vllm.gaps(out).max() < TOLERANCE
    assert "site-packages" in vllm.last["package"]
    out.chmod(0o755), (out / "kernels").chmod(0o755)


@cpu_only
@pytest.mark.parametrize(
    "engine",
    [TWO_RANKS, pytest.param(TWO_RANKS | {"enable_expert_parallel": True}, marks=pytest.mark.sweep)],
    ids=["tp", "ep"],
)
def test_every_scheme_on_two_ranks(vllm, every_scheme, engine):
    assert vllm.gaps(every_scheme, **engine).max() < TOLERANCE


@cpu_only
@pytest.mark.sweep
def test_another_packages_codec_on_two_ranks(vllm, toy_codec, qwen, out):
    chosen = {"attention": "same", "*.layers.2.self_attn.*": "toy_int", "*.2.*experts.1.*": "toy_int"}
    quantize(qwen, "toy", out, options=Options(set=chosen | {"*.2.*experts.3.*": "rfa_rot"}, importance="weights"))
    with closing(Vllm(out.parent, PYTHONPATH=f"{INSIDE}:{toy_codec}")) as server:
        assert server.gaps(out, **TWO_RANKS).max() < TOLERANCE


@cpu_only
def test_an_fp8_minimax_through_the_triton_kernels_with_its_tuning(vllm, tmp_path, out):
    """As small as can be, since the interpreter is slow."""
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    source = tiny(tmp_path / "source", "MiniMaxM2ForCausalLM", fp8=True, **sizes)
    quantize(source, "rfa_rot", out, options=Options(keep_experts=[(0, 2)], set={"*.o_proj": "tcq3"}))
    shutil.copy(Path(__file__).parents[1] / "data/formats/v1/nibblewise_tuning.json", out)
    with closing(Vllm(out.parent, TRITON_INTERPRET="1")) as interpreted:
        assert interpreted.gaps(out).max() < TOLERANCE
        assert interpreted.last["tuned"] > 0


@cpu_only
def test_granites_stacked_experts_with_some_kept(vllm, tmp_path, out):
    quantize(
        tiny(tmp_path / "source", "GraniteMoeForCausalLM"),
        "rfa_rot",
        out,
        options=Options(keep_experts=[(0, 1), (1, 3)]),
    )
    assert vllm.gaps(out).max() < TOLERANCE


@cpu_only
@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "fp8_block", "fp8_channel"])
def test_stock_vllm_loads_the_standard_schemes(vllm, qwen, out, scheme):
    quantize(qwen, scheme, out, options=Options(set={"attention": "same"}, exclude=["*.layers.2.*experts*"]))
    assert config_of(out)["quantization_config"]["quant_method"] == "compressed-tensors"
    assert vllm.gaps(out, STOCK).max() < TOLERANCE


@cpu_only
def test_stock_vllm_loads_integers_of_mixed_widths_with_the_head(vllm, qwen, out):
    chosen = {"head": "int8", "*.layers.1.*experts*": "int4_g128", "*.o_proj": "w8a16", "*.layers.0.mlp.*": "int4_g64"}
    assert quantize(qwen, "int4_s", out, options=Options(set=chosen)).layout == "compressed-tensors"
    assert vllm.gaps(out, STOCK).max() < TOLERANCE


@cpu_only
@pytest.mark.parametrize("layout", ["compressed-tensors", "quark"])
def test_stock_vllm_loads_mxfp4_experts_beside_kept_fp8(vllm, minimax, out, layout):
    quantize(minimax, "mxfp4", out, options=Options(layout=layout))
    dtype, tolerance = ("float16", 0.01) if layout == "quark" else ("float32", TOLERANCE)  # Quark takes no float32.
    assert vllm.gaps(out, STOCK, dtype=dtype).max() < tolerance


def drop(ending):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if f"layers.1.{ending}" in name]


def alter(ending, change):
    return lambda tensors: tensors.update({(name := f"model.layers.1.{ending}"): change(tensors[name]).contiguous()})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (drop("block_sparse_moe.experts.3.w3.weight_exponent"), "3.up.weight_exponent"),
        (drop("self_attn.k_proj"), "lacks tensors of model.layers.1.self_attn.qkv_proj"),
        (alter("self_attn.o_proj.weight_scale", lambda t: t[:, 1:]), "o_proj.weight_scale is torch.int8 [256, 31]"),
        (alter("block_sparse_moe.experts.2.w1.weight_balance", lambda t: t * 2), "differs between matrices"),
    ],
    ids=["expert", "sibling", "shape", "balance"],
)
def test_damage_is_an_error_with_a_remedy(vllm, minimax, out, damage, message):
    quantize(minimax, "rfa_s", out)
    rewrite(out, damage)
    error = vllm.ask("log_probabilities", out)["error"]
    assert message in error and "quantize verify" in error


def test_an_unknown_format_version_is_refused(vllm, minimax, out):
    quantize(minimax, "rfa", out)
    edit_json(out / "config.json", lambda config: config["quantization_config"].update(format_version=99))
    assert "upgrade" in vllm.ask("log_probabilities", out)["error"]


@pytest.mark.gpu
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "MiniMaxM2ForCausalLM"])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", TOLERANCE), ("bfloat16", 0.06)])
def test_with_cuda_graphs(vllm, tmp_path, out, architecture, dtype, tolerance, triton_only):
    """In bfloat16 a token may choose another expert, so the mean gap counts."""
    routed = "M2" in architecture
    quantize(
        tiny(
            tmp_path / "source",
            architecture,
            fp8=routed,
            intermediate_size=256 if routed else 4096,
            num_hidden_layers=3,
        ),
        "rfa_m",
        out,
        options=Options(set={"*.layers.1.*": "mxfp4_16", "*.layers.2.*": "tcq4", "*.layers.2.*.o_proj": "tcq3"}),
    )
    if dtype == "bfloat16":  # `triton_only` holds in this process alone, and gives the tuner work on Hopper too.
        succeeds("tune", "--model", out, "--max-tokens", 1)
    gaps = vllm.gaps(out, dtype=dtype, enforce_eager=False)
    assert (gaps.max() if dtype == "float32" else gaps.mean()) < tolerance
    assert bool(vllm.last["tuned"]) == (dtype == "bfloat16")
    if dtype == "bfloat16" and is_available(DEVICE):
        few_rows, many_rows = vllm.last["cuda_kernels"]
        assert few_rows and (many_rows or routed)


@pytest.mark.gpu
def test_kept_fp8_experts_go_through_vllms_own_method(vllm, minimax, out):
    quantize(minimax, "rfa", out, options=Options(exclude=["*.layers.0.*"]))
    assert vllm.gaps(out, dtype="bfloat16").mean() < 0.1
    rewrite(out, lambda tensors: tensors.pop("model.layers.0.block_sparse_moe.experts.1.w2.weight_scale_inv"))
    assert "1.w2.weight_scale_inv" in vllm.ask("log_probabilities", out, dtype="bfloat16")["error"]


@cpu_only
def test_perplexity_of_a_running_server(vllm, tmp_path, out):
    quantize(with_tokenizer(tiny(tmp_path / "source", "LlamaForCausalLM")), "rfa_s", out)
    (text := tmp_path / "text").write_text("Pack my box with five dozen liquor jugs. " * 4)
    with serving(out) as url:
        served = perplexity(server=url, text=text, context=32)
    assert served.perplexity == pytest.approx(perplexity(out, text=text, context=32).perplexity, rel=1e-4)
    assert "no vLLM server answers" in refused("perplexity", "--server", url)
