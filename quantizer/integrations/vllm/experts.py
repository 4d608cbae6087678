"""Routed experts: for each of the two products, one compact bank for each scheme."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase
from vllm.model_executor.utils import set_weight_attrs

from quantizer.core.errors import QuantizeError
from quantizer.formats.plugin_config import plugin_suffix
from schemes import Scheme
from schemes.codecs.scalar.scales import TensorSpec
from schemes.kernels import ops
from schemes.kernels.activation import Activation
from schemes.kernels.repack import by_rows, prepare, scheme_key

from . import loading
from .served import Served

_BALANCE = "weight_balance"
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
    if kind in ("gelu", "gelu_tanh"):
        return Activation(kind)
    raise QuantizeError(f"the plug-in has no expert activation {kind!r}; quantize to a standard layout")


def _unpadded(width: int) -> int:
    """Kimi K3's class widens the experts for vLLM's own kernels when there are many ranks. Ours need no padding."""
    config = get_current_vllm_config().model_config.hf_text_config
    return int(config.moe_intermediate_size) if config.model_type == "kimi_linear" else width


@dataclass(eq=False)
class _Bank:
    name: str
    down: bool
    scheme: Scheme | None
    columns: int
    slots: dict[int, int]  # by the expert's number in the checkpoint
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by the suffix on disk
    suffixes: dict[str, str] = field(default_factory=dict)  # from that to the scheme's own
    key: str = ""


class PackedExpertsMethod(FusedMoEMethodBase):
    def __init__(self, moe: Any, schemes: Mapping[tuple[int, str], Scheme], served: Served) -> None:
        super().__init__(moe)
        self._schemes, self._served, self._counts = schemes, served, loading.loads_real_weights()
        self._activation = activation_of(moe)
        self._banks: list[_Bank] = []
        self._awaited: set[tuple[int, str, str]] = set()
        self._balanced: set[_Bank] = set()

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
        ranks = self.moe.moe_parallel_config.tp_size
        self._all_inner = _unpadded(intermediate_size_per_partition * ranks)
        self._hidden, self._inner, self._dtype = hidden_size, self._all_inner // ranks, params_dtype
        to_local = range(num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        self._local = [expert for expert, slot in enumerate(to_local) if slot >= 0]
        for stem, shards in (("w13", ("w1", "w3")), ("w2", ("w2",))):
            schemes = {expert: self._schemes.get((expert, _PARTS[shards[0]])) for expert in range(len(to_local))}
            for scheme in dict.fromkeys(schemes[expert] for expert in self._local):
                self._add_bank(layer, shards, scheme, [expert for expert in self._local if schemes[expert] == scheme])
            # vLLM looks for a parameter for every tensor, also for those of another rank's experts.
            for suffix in {suffix for scheme in set(schemes.values()) for suffix in self._specs(scheme, 1, 128)}:
                door = nn.Parameter(torch.empty(0), requires_grad=False)
                set_weight_attrs(door, {"weight_loader": partial(self._load, layer, suffix)})
                layer.register_parameter(f"{stem}_{suffix}", door)

    def _check_supported(self, layer: Any) -> None:
        if self.moe.has_bias or layer.apply_router_weight_on_input or layer.expert_map_manager.num_fused_shared_experts:
            raise QuantizeError(
                f"the plug-in serves no expert biases, input-side routing weights or fused shared experts "
                f"({layer.layer_name}); turn shared-expert fusion off, or quantize to a standard layout"
            )
        if max(expert for expert, _ in self._schemes) >= layer.global_num_experts:
            raise QuantizeError(f"{layer.layer_name} has more experts than config.json says; mend its expert count")

    def _specs(self, scheme: Scheme | None, rows: int, columns: int) -> dict[str, tuple[str, TensorSpec]]:
        """By the suffix on disk."""
        specs = scheme._tensors(rows, columns) if scheme else {"weight": TensorSpec(torch.bfloat16, (rows, columns))}
        return {plugin_suffix(scheme, suffix) if scheme else suffix: (suffix, spec) for suffix, spec in specs.items()}

    def _add_bank(self, layer: Any, shards: tuple[str, ...], scheme: Scheme | None, experts: list[int]) -> None:
        down = shards == ("w2",)
        rows, columns = (self._hidden, self._inner) if down else (2 * self._inner, self._hidden)
        if scheme and down:
            loading.check_share(layer.layer_name, scheme, self._inner, self._all_inner, experts=True)
        bank = _Bank(f"bank{len(self._banks)}", down, scheme, columns, {e: slot for slot, e in enumerate(experts)})
        shapes = (
            loading.row_specs(scheme, rows, columns) if scheme else {"weight": TensorSpec(self._dtype, (rows, columns))}
        )
        for on_disk, (suffix, _) in self._specs(scheme, rows, columns).items():
            count = 1 if suffix == _BALANCE and not down else len(experts)
            bank.tensors[suffix], bank.suffixes[on_disk] = loading.empty_parameter(shapes[suffix], count).data, suffix
            self._awaited |= {(expert, shard, on_disk) for expert in experts for shard in shards}
        self._banks.append(bank)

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
        down = shard_id == "w2"
        bank = next((bank for bank in self._banks if bank.down == down and expert_id in bank.slots), None)
        if bank is None:
            return False
        name = f"{layer.layer_name}.{expert_id}.{_PARTS[shard_id]}.{on_disk}"
        rows, columns = (self._hidden, self._all_inner) if down else (self._all_inner, self._hidden)
        if on_disk not in bank.suffixes:
            raise loading.misshapen(name, loaded_weight, "no such tensor, by its config.json")
        suffix, spec = self._specs(bank.scheme, rows, columns)[on_disk]
        loading.check_tensor(name, loaded_weight, spec)
        self._awaited.discard((expert_id, shard_id, on_disk))
        if suffix == _BALANCE and not down:
            if bank in self._balanced:
                loading.check_balance(name, bank.tensors[suffix][0], loaded_weight)
            self._balanced.add(bank)
            bank.tensors[suffix][0] = loaded_weight
            return True
        tensor = by_rows(bank.scheme, suffix, loaded_weight, rows) if bank.scheme else loaded_weight
        target, axis = bank.tensors[suffix][bank.slots[expert_id]], -1 if down else 0
        target = target if down else target.chunk(2)[shard_id == "w3"]
        share = target.shape[axis]
        target.copy_(tensor if tensor.shape[axis] == share else tensor.narrow(axis, self.moe.tp_rank * share, share))
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.layer_name)
        if self._counts and self._awaited:
            raise loading.missing(
                layer.layer_name, (f"{e}.{_PARTS[shard]}.{suffix}" for e, shard, suffix in self._awaited)
            )
        self._awaited.clear()
        count = layer.global_num_experts
        for bank in self._banks:
            packed = prepare(bank.scheme, bank.tensors, bank.columns)
            loading.hold(layer, bank.name, packed)
            bank.tensors, bank.key = {}, scheme_key(bank.scheme)
            slots = packed.factors.new_tensor(
                [bank.slots.get(expert, -1) for expert in range(count)], dtype=torch.int32
            )
            layer.register_buffer(f"{bank.name}_slots", slots, persistent=False)
        local = slots.new_tensor([0 if expert in self._local else -1 for expert in range(count)])
        layer.register_buffer("local_experts", local, persistent=False)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def apply(self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
        banks = [
            (loading.held(layer, bank.name, bank.key, bank.columns), getattr(layer, f"{bank.name}_slots"))
            for bank in self._banks
        ]
        first_down = sum(not bank.down for bank in self._banks)
        chosen = topk_ids.view(torch.int32) if topk_ids.dtype == torch.uint32 else topk_ids
        return ops.routed_experts(
            x, topk_weights, chosen, banks[:first_down], banks[first_down:], layer.local_experts, self._activation
        )
