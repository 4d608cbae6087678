"""For the models that vLLM builds or loads in a way of their own."""

import copy
import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config

from model_registry import UNNAMED, is_reordered, usual_name
from quantizer.core import QuantizeError
from quantizer.formats import PLUGIN_METHOD, rows_can_be_reordered
from schemes import Scheme


def before_building() -> None:
    """vLLM has imported the model's class by now."""
    if module := sys.modules.get("vllm.models.qwen4_exp.nvidia.qsa"):
        _keep_the_index_apart(module.Qwen4ExpQSAAttention)
    if module := sys.modules.get("vllm.models.step5.nvidia.model"):
        _read_single_experts(module.Step5Model)


def name_of(prefix: str) -> str:
    """Of the linear layer that is being built. One without a name lies in the block that builds it."""
    frame = inspect.currentframe()
    while not prefix and frame:
        block, frame = frame.f_locals.get("prefix"), frame.f_back
        prefix = f"{block}.{UNNAMED}" if block and isinstance(block, str) else ""
    return usual_name(get_current_vllm_config().model_config.hf_text_config, prefix)


def check_reordering(prefix: str, scheme: Scheme) -> None:
    """Trellis codes would load without complaint, and compute something else."""
    model_type = get_current_vllm_config().model_config.hf_text_config.model_type
    if is_reordered(model_type, prefix) and not rows_can_be_reordered(scheme):
        raise QuantizeError(
            f"vLLM reorders the rows of {prefix}, which {scheme.name} codes together; quantize it with one like rfa_rot"
        )


def let_rows_be_reordered(placeholder: Any, name: str, by_row: bool) -> None:
    """These loaders reorder the rows of q, k and v. They must move every tensor that has those rows, and no other."""
    model_type = get_current_vllm_config().model_config.hf_text_config.model_type
    if model_type == "falcon" and by_row:
        placeholder.output_dim = 0
    elif model_type == "bloom" and not by_row:
        _spare_in_bloom(name)
    elif model_type == "llama4_text" and by_row:
        _move_in_llama4(name)


@cache
def _keep_the_index_apart(attention: Any) -> None:
    """It fuses its unquantized index with q, k and v, except under LoRA, which it asks about for nothing else."""
    stock = attention.__init__

    def build(self: Any, *, vllm_config: Any, **settings: Any) -> None:
        if vllm_config.quant_config and vllm_config.quant_config.get_name() == PLUGIN_METHOD:
            vllm_config = copy.copy(vllm_config)
            vllm_config.lora_config = vllm_config.lora_config or object()
        stock(self, vllm_config=vllm_config, **settings)

    attention.__init__ = build


@cache
def _read_single_experts(decoder: Any) -> None:
    """Step-5's loader takes experts only as unquantized stacks, but the layers that it builds take them one by one."""
    stock = decoder.load_weights

    def load_weights(model: Any, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        loaded = set[str]()

        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if not (place := re.fullmatch(r"(layers\.(\d+)\.moe\.experts)\.(\d+\..+)", name)):
                    yield name, tensor
                elif model.start_layer <= int(place[2]) < model.end_layer:
                    filled = model.get_submodule(place[1]).load_weights([(place[3], tensor)])
                    loaded.update(f"{place[1]}.{parameter}" for parameter in filled)

        return set(stock(model, others())) | loaded

    decoder.load_weights = load_weights


@cache
def _spare_in_bloom(name: str) -> None:
    from vllm.model_executor.models.bloom import BloomModel

    stock = BloomModel._repack_qkv  # noqa: SLF001

    def repack(model: Any, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for pair in weights:
            yield from [pair] if pair[0].endswith(f".{name}") else stock(model, [pair])

    BloomModel._repack_qkv = repack  # noqa: SLF001


@cache
def _move_in_llama4(name: str) -> None:
    from vllm.model_executor.models.llama4 import Llama4ForCausalLM

    stock = Llama4ForCausalLM.permute_qk_weight_for_rotary

    def permute(model: Any, key: str, tensor: Tensor) -> tuple[str, Tensor]:
        module, _, suffix = key.rpartition(".")
        return key, stock(model, f"{module}.weight" if suffix == name else key, tensor)[1]

    Llama4ForCausalLM.permute_qk_weight_for_rotary = permute
