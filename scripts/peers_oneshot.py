"""llm-compressor's GPTQ or AWQ with its defaults, to symmetric INT4 in groups of 32. It runs in that tool's Python.

python peers_oneshot.py GPTQ|AWQ SOURCE TOKENS OUTPUT
"""

import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.quantization import dequantize, preset_name_to_scheme, quantize
from llmcompressor import oneshot
from llmcompressor.modeling.moe.linearize import get_linearized_moes, linearize_moe
from llmcompressor.modifiers.gptq import GPTQModifier
from llmcompressor.modifiers.quantization import QuantizationModifier
from llmcompressor.modifiers.transform.awq import AWQMapping, AWQModifier
from safetensors.torch import save_file
from torch import Tensor
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

# It has no mappings for Granite's experts. These are the ones for its other MoE models, under Granite's names.
_EXPERT_MAPPINGS = [
    AWQMapping("re:.*post_attention_layernorm$", ["re:.*router$", "re:.*gate_proj$", "re:.*up_proj$"]),
    AWQMapping("re:.*up_proj$", ["re:.*down_proj$"]),
]


def _recipe(method: str, has_experts: bool) -> list[Any]:
    scheme = preset_name_to_scheme("W4A16", [r"re:.*\.experts\.\d+\.\w+_proj$" if has_experts else "Linear"])
    assert scheme.weights is not None
    scheme.weights.group_size = 32
    settings: dict[str, Any] = {"config_groups": {"int4": scheme}, "ignore": ["lm_head"]}
    if method == "GPTQ":
        return [GPTQModifier(**settings)]
    smoothing = AWQModifier(mappings=_EXPERT_MAPPINGS if has_experts else None, offload_device=None)
    return [smoothing, QuantizationModifier(**settings)]


def _decoded(module: Any) -> Tensor:
    """The codes that it would save, times their scales. Float16 has room for that product."""
    if not hasattr(module, "quantization_scheme"):
        return module.weight.cpu()
    arguments, scale = module.quantization_scheme.weights, module.weight_scale
    codes = quantize(module.weight, scale, None, arguments, dtype=torch.int8)
    return dequantize(codes, scale.float(), None, arguments).half().cpu()


def _tensors(model: Any) -> dict[str, Tensor]:
    """All of them, since AWQ also changes norms and routers; the experts are stacked again."""
    tensors = {
        f"{name}.weight": _decoded(module) for name, module in model.named_modules() if hasattr(module, "weight")
    }
    for name, experts in get_linearized_moes(model):
        gate, up, down = (
            torch.stack([tensors.pop(f"{name}.{expert}.{part}_proj.weight") for expert in range(experts.num_experts)])
            for part in ("gate", "up", "down")
        )
        tensors |= {f"{name}.gate_up_proj": torch.cat([gate, up], 1), f"{name}.down_proj": down}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    return tensors


def main(method: str, source: str, tokens: str, output: str) -> None:
    model = linearize_moe(AutoModelForCausalLM.from_pretrained(source, dtype="auto"))
    samples: Any = [{"input_ids": ids} for ids in torch.load(tokens)]
    recipe = _recipe(method, bool(get_linearized_moes(model)))
    # One batch, since AWQ runs every batch for each of its 20 candidates and each expert.
    oneshot(model=model, dataset=DataLoader(samples, batch_size=len(samples)), recipe=recipe)
    with torch.no_grad():
        save_file(_tensors(model), Path(output, "model.safetensors"), {"format": "pt"})
    shutil.copyfile(Path(source, "config.json"), Path(output, "config.json"))


if __name__ == "__main__":
    main(*sys.argv[1:])
