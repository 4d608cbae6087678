"""Block FP8 through vLLM's own method, which is faster where the card multiplies in FP8, with a count added."""

import os
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import register_weight_loader_v2_supported_method
from vllm.model_executor.layers.quantization.fp8 import Fp8Config, Fp8LinearMethod, Fp8MoEMethod
from vllm.platforms import current_platform

from schemes.kernels.device import architecture

from . import loading
from .linear import RowMap
from .served import Served

SWITCH = "NIBBLEWISE_FP8_WEIGHT_ONLY"
_BLOCK = 128


def _available(dtype: torch.dtype) -> bool:
    wanted = os.environ.get(SWITCH) != "1" and dtype != torch.float32
    if not (wanted and current_platform.is_cuda_alike() and current_platform.supports_fp8()):
        return False
    # vLLM also says so of AMD cards that have no FP8 matrix instruction.
    return architecture(torch.device("cuda", torch.cuda.current_device())).fp8


def serves_linear(layer: Any) -> bool:
    rows = getattr(layer, "output_partition_sizes", [layer.output_size])
    lengths = [*rows, getattr(layer, "input_size_per_partition", layer.input_size)]
    return _available(layer.params_dtype) and not any(length % _BLOCK for length in lengths)


def serves_experts(layer: Any) -> bool:
    lengths = layer.moe_config.hidden_dim, layer.moe_config.intermediate_size_per_partition
    return _available(layer.params_dtype) and not any(length % _BLOCK for length in lengths)


def _config() -> Any:
    return Fp8Config(is_checkpoint_fp8_serialized=True, activation_scheme="dynamic", weight_block_size=[_BLOCK] * 2)


@register_weight_loader_v2_supported_method
class CountedFp8Linear(Fp8LinearMethod):
    def __init__(self, served: Served) -> None:
        super().__init__(_config())
        self._served, self._counts = served, loading.loads_real_weights()
        self._shards: dict[str, set[Any]] = {"weight": set(), "weight_scale_inv": set()}

    def create_weights(self, layer: Any, *sizes: Any, **extra: Any) -> None:
        stock = extra["weight_loader"]

        def load(param: Tensor, loaded: Tensor, shard_id: Any = None) -> None:
            shard = () if shard_id is None else (shard_id,)
            suffix = "weight" if param is layer.weight else "weight_scale_inv"
            if suffix == "weight" and not param.is_meta:  # A reload would count what the check copies.
                if loaded.dtype != torch.float8_e4m3fn or loaded.shape[1:] != (layer.input_size,):
                    raise loading.misshapen(f"{layer.prefix}.weight", loaded, f"FP8 that is {layer.input_size} wide")
                self._rows.runs(f"{layer.prefix}.weight", loaded, len(loaded), shard)
            self._shards[suffix].add(shard)
            stock(param, loaded, *shard)

        super().create_weights(layer, *sizes, **extra | {"weight_loader": load})
        self._rows = RowMap(layer, len(layer.weight), layer.weight_loader)

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.prefix)
        if self._counts and (not self._rows.complete or self._shards["weight"] != self._shards["weight_scale_inv"]):
            raise loading.missing(layer.prefix, ["weight_scale_inv" if self._rows.complete else "weight"])
        super().process_weights_after_loading(layer)


class CountedFp8Experts(Fp8MoEMethod):
    def __init__(self, layer: Any, served: Served) -> None:
        super().__init__(_config(), layer)
        self._served, self._counts = served, loading.loads_real_weights()
        self._arrived: set[tuple[int, str, bool]] = set()

    def create_weights(self, layer: Any, *sizes: Any, **extra: Any) -> None:
        stock = extra["weight_loader"]

        def load(
            param: Tensor, loaded_weight: Tensor, weight_name: str, shard_id: str, expert_id: int, **more: Any
        ) -> Any:
            self._arrived.add((expert_id, shard_id, "scale" in weight_name))
            return stock(param, loaded_weight, weight_name, shard_id, expert_id, **more)

        super().create_weights(layer, *sizes, **extra | {"weight_loader": load})

    def process_weights_after_loading(self, layer: Any) -> None:
        self._served.check_claimed(layer.layer_name)
        slots = range(layer.global_num_experts) if layer.expert_map is None else layer.expert_map.tolist()
        wanted = {
            (e, shard, scale)
            for e, slot in enumerate(slots)
            if slot >= 0
            for shard in ("w1", "w2", "w3")
            for scale in (False, True)
        }
        if self._counts and (absent := wanted - self._arrived):
            names = (f"{expert}.{shard}.weight{'_scale_inv' if scale else ''}" for expert, shard, scale in absent)
            raise loading.missing(layer.layer_name, names)
        super().process_weights_after_loading(layer)
