"""What else a server does with a model: reloading, LoRA, and checking its kernels."""

import json
from contextlib import closing

import pytest
import torch
from safetensors.torch import save_file

import quantizer
from quantizer import Options, quantize
from tests.support.models import in_transformers, tiny

from .harness import ON_GPU, Vllm

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("vllm"), pytest.mark.skipif(ON_GPU, reason="for the CPU")]


def decoded(folder):
    return in_transformers(quantizer.dequantize(folder, folder.with_name("plain"), dtype="float32"))


@pytest.mark.parametrize(("architecture", "offload"), [("LlamaForCausalLM", 0), ("Qwen3MoeForCausalLM", 1)])
def test_a_reload_replaces_every_packed_weight(vllm, tmp_path, architecture, offload):
    source = tiny(tmp_path / "source", architecture)
    # Without importance, so that the two hold other codes under one config.
    first, second = (
        quantize(
            source, "rfi3", tmp_path / own, options=Options(importance=own, set={"attention": "same", "head": "same"})
        ).output
        for own in ("off", "weights")
    )
    assert (
        vllm.gaps(
            first,
            {"RELOAD_FROM": str(second), "NIBBLEWISE_FP8_WEIGHT_ONLY": "1"},
            decoded(second),
            cpu_offload_gb=offload,
        ).max()
        < 1e-3
    )
    assert vllm.last["compile_factors"] == {"NIBBLEWISE_FP8_WEIGHT_ONLY": "1"}


def test_lora_works_on_linear_layers_and_is_refused_on_experts(vllm, tmp_path, out):
    quantize(tiny(tmp_path / "source", "Qwen3MoeForCausalLM"), "rfa_s", out)
    reference, tensors = decoded(out), {}
    for name, module in reference.named_modules():
        if name.endswith(("q_proj", "o_proj")):
            a, b = torch.randn(8, module.in_features) * 0.1, torch.randn(module.out_features, 8) * 0.1
            tensors |= {f"base_model.model.{name}.lora_A.weight": a, f"base_model.model.{name}.lora_B.weight": b}
            module.weight.data += b @ a
    (adapter := tmp_path / "adapter").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    (adapter / "adapter_config.json").write_text(
        json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["q_proj", "o_proj"]})
    )
    engine = {"enable_lora": True, "max_lora_rank": 8}
    assert "no LoRA on routed experts" in vllm.ask("log_probabilities", out, **engine)["error"]
    targets = ["qkv_proj", "o_proj"]
    assert vllm.gaps(out, {"ADAPTER": str(adapter)}, reference, lora_target_modules=targets, **engine).max() < 1e-3


@pytest.fixture(scope="module")
def interpreted(vllm, tmp_path_factory):
    """With the kernels, in Triton's interpreter."""
    with closing(Vllm(tmp_path_factory.mktemp("interpreted"), TRITON_INTERPRET="1")) as server:
        yield server


def test_a_wrong_kernel_stops_the_server_at_its_start(interpreted, tmp_path, out):
    quantize(tiny(tmp_path / "source", "Qwen3ForCausalLM", num_hidden_layers=1), "rfa", out)
    error = interpreted.ask("log_probabilities", out, {"SPOIL_KERNEL": "1"})["error"]
    assert "the kernel for rfa (linear, M=1) is wrong" in error


def test_int8_activations_are_the_users_choice(interpreted, tmp_path, out):
    sizes = {"moe_intermediate_size": 64, "num_experts": 2, "num_experts_per_tok": 2, "mlp_only_layers": []}
    quantize(tiny(tmp_path / "source", "Qwen3MoeForCausalLM", num_hidden_layers=1, **sizes), "rfa_rot", out)
    gaps = interpreted.gaps(out, additional_config={"nibblewise_activations": "int8"})
    assert 1e-3 < gaps[:-8].max() < 0.1  # The prompt's are rounded.
    refusal = interpreted.ask("log_probabilities", out, additional_config={"nibblewise_activations": "fp8"})
    assert "choose auto, int8" in refusal["error"]
