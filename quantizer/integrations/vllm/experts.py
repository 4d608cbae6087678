"""Routed experts."""

from collections.abc import Mapping
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from model_registry import unpadded_expert_width
from quantizer.core import QuantizeError
from quantizer.formats import plugin_suffix
from schemes import Scheme
from schemes.kernels.moe import Activation
from schemes.nn import QuantizedExperts

from . import loading
from .served import Served

_PARTS = {"w1": "gate", "w3": "up", "w2": "down"}
_STEP_LIMIT = 7.0  # Fixed in vLLM as well.


def activation_of(moe: Any) -> Activation:
    kind, limit = moe.activation.value, float(moe.swiglu_limit or 0)
    if kind == "silu":
        return Activation("silu", limit)
    if kind == "swigluoai_uninterleave":
        return Activation("silu", limit, float(moe.swiglu_alpha or 1), float(moe.swiglu_beta or 0))
    if kind == "swiglustep":
        return Activation("capped_silu", _STEP_LIMIT)
    if kind == "situ":
        return Activation("situ", 0.0, float(moe.activation_situ_beta), float(moe.activation_situ_linear_beta or 0))
    if kind in ("gelu", "gelu_tanh", "relu2_no_mul"):
        return Activation(kind.removesuffix("_no_mul"))
    raise QuantizeError(f"the plug-in has no expert activation {kind!r}; quantize to a standard layout")


@cache
def _suffixes(scheme: Scheme | None) -> dict[str, str]:
    """From the names on disk to the scheme's own."""
    return {plugin_suffix(scheme, s): s for s in scheme.tensors(*scheme.codec.tile)} if scheme else {"weight": "weight"}


class PackedExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, schemes: Mapping[tuple[int, str], Scheme], served: Served) -> None:
        super().__init__(moe)
        self._schemes, self._served = schemes, served

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **_: Any,
    ) -> None:
        self._check_supported(layer)
        ranks, config = self.moe.moe_parallel_config.tp_size, get_current_vllm_config().model_config.hf_text_config
        width = unpadded_expert_width(config, intermediate_size_per_partition * ranks)
        slots = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        activation = activation_of(self.moe)
        self._parts = _PARTS if activation.gated else _PARTS | {"w1": "up"}
        for stem, part in (("w13", "up"), ("w2", "down")):
            schemes = {self._schemes.get((expert, part)) for expert in range(len(slots))}
            for scheme in filter(None, schemes if part == "down" else ()):
                loading.check_share(layer.layer_name, scheme, width // ranks, width, experts=True)
            # vLLM looks for a parameter for every tensor, also for those of another rank's experts.
            for name in {name for scheme in schemes for name in _suffixes(scheme)}:
                loading.add_placeholder(layer, f"{stem}_{name}", params_dtype, partial(self._load, layer, name))
        local, rank = [slot >= 0 for slot in slots], self.moe.tp_rank
        build = partial(
            QuantizedExperts, self._schemes, local, hidden_size, width, activation, params_dtype, ranks, rank
        )
        self._intake = loading.Intake(build, params_dtype, loading.loads_real_weights())
        layer.quantized = self._intake.module

    def _check_supported(self, layer: Any) -> None:
        weights_first = layer.apply_router_weight_on_input and self.moe.experts_per_token > 1
        if self.moe.has_bias or weights_first or layer.expert_map_manager.num_fused_shared_experts:
            raise QuantizeError(
                f"the plug-in serves no expert biases, input-side routing weights or fused shared experts "
                f"({layer.layer_name}); turn shared-expert fusion off, or quantize to a standard layout"
            )
        lora = get_current_vllm_config().lora_config
        if lora and "experts" in (lora.target_modules or ["experts"]):
            raise QuantizeError(
                "the plug-in serves no LoRA on routed experts; name the other modules, as in "
                "--lora-target-modules qkv_proj o_proj, or quantize to int4"
            )
        if max(expert for expert, _ in self._schemes) >= layer.global_num_experts:
            raise QuantizeError(f"{layer.layer_name} has more experts than config.json says; mend its expert count")

    def _load(
        self,
        layer: Any,
        on_disk: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        part = self._parts[shard_id]
        suffix = _suffixes(self._schemes.get((expert_id, part))).get(on_disk, on_disk)
        with loading.named(f"{layer.layer_name}.{expert_id}.{part}.{on_disk}"):
            return bool(self._intake.module.load(expert_id, part, suffix, loaded_weight))

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.layer_name)
        if self._intake.real and (awaited := self._intake.module.awaited):
            raise loading.missing(layer.layer_name, (".".join(map(str, key)) for key in awaited))
        self._intake.close(top_k=self.moe.experts_per_token)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        ids = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        return layer.quantized(x, topk_weights, ids)
