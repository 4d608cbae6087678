"""What `quant_method: nibblewise` selects."""

import os
from functools import partial
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import register_quantization_config
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from quantizer.core import log
from quantizer.formats import PLUGIN_METHOD, TUNING, read_plugin_config, tuned_for_this_card
from schemes.builtin import FP8_BLOCK
from schemes.int8 import NO_SCHEME
from schemes.kernels.configs import use_tuned
from schemes.kernels.device import uses_triton

from . import adapters, native_fp8, tables
from .experts import PackedExpertsMethod
from .linear import PackedLinearMethod
from .loading import ACTIVATIONS_KEY, wants_int8
from .served import Served

# It changes the compiled graph, and these variables are in the key of vLLM's compile cache.
envs.environment_variables[native_fp8.SWITCH] = partial(os.getenv, native_fp8.SWITCH)


@register_quantization_config(PLUGIN_METHOD)
class NibblewiseConfig(QuantizationConfig):
    def __init__(self, raw: dict[str, Any]) -> None:
        super().__init__()
        self._served = Served(read_plugin_config(raw))
        self._started = False
        self.__setstate__({})

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A worker gets a pickled copy."""
        self.__dict__.update(state)
        if self._served.has_tables:
            tables.register_layers()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        adapters.before_building()
        self._served.rename(hf_to_vllm_mapper.apply_list)

    @classmethod
    def get_name(cls) -> str:
        return PLUGIN_METHOD

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "NibblewiseConfig":
        return cls(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        self._start_worker()
        if isinstance(layer, RoutedExperts):
            if not (schemes := self._served.experts(prefix)):
                return None
            all_fp8 = len(schemes) == 3 * layer.global_num_experts and set(schemes.values()) == {FP8_BLOCK}
            if all_fp8 and native_fp8.serves_experts(layer):
                return native_fp8.CountedFp8Experts(layer, self._served)
            return PackedExpertsMethod(layer.moe_config, schemes, self._served)
        if isinstance(layer, VocabParallelEmbedding):
            role = "head" if isinstance(layer, ParallelLMHead) else "embedding"
            shape = layer.org_vocab_size, layer.embedding_dim
            scheme = self._served.table(role, prefix, shape, tables.builds_a_draft())
            return scheme and tables.PackedTableMethod(scheme)
        if not isinstance(layer, LinearBase):
            return None
        if (scheme := self._served.linear(adapters.name_of(prefix), self.packed_modules_mapping)) is None:
            return UnquantizedLinearMethod()
        adapters.check_reordering(prefix, scheme)
        if scheme == FP8_BLOCK and native_fp8.serves_linear(layer):
            return native_fp8.CountedFp8Linear(self._served)
        return PackedLinearMethod(scheme, self._served)

    def _start_worker(self) -> None:
        """Only a worker knows its card."""
        if not self._started:
            self._started = True
            model = get_current_vllm_config().model_config
            if raw := get_hf_file_to_dict(TUNING, model.model, model.revision):
                use_tuned(tuned_for_this_card(raw))
            if wants_int8() and not (uses_triton(torch.get_default_device()) and self._served.takes_int8):
                log.warning(f"{ACTIVATIONS_KEY} has no effect: {NO_SCHEME}, on a GPU")
