"""The embedding and the head."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.compilation import backends
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding

from quantizer.formats import PLUGIN_METHOD, plugin_suffix
from schemes import Scheme
from schemes.nn import QuantizedLinear, Rows

from . import loading


def builds_a_draft() -> bool:
    return bool(backends.model_tag != "backbone")


class _AsksTheConfig:
    """Many of vLLM's models build these layers without their quantization config."""

    def __init__(self, *args: Any, quant_config: Any = None, **kwargs: Any) -> None:
        config = get_current_vllm_config()
        same_checkpoint = not builds_a_draft() or getattr(config.speculative_config, "method", None) == "mtp"
        if same_checkpoint and config.quant_config and config.quant_config.get_name() == PLUGIN_METHOD:
            quant_config = config.quant_config
        super().__init__(*args, quant_config=quant_config, **kwargs)  # type: ignore[call-arg]


def register_layers() -> None:
    """Only for a model that needs them, since a platform's plug-in may bring its own."""
    for kind in (VocabParallelEmbedding, ParallelLMHead):
        if kind.__name__ not in op_registry_oot:
            kind.register_oot(type(kind.__name__, (_AsksTheConfig, kind), {}))


class PackedTableMethod(QuantizeMethodBase):
    """For either layer, since a tied model may use its embedding as its head."""

    def __init__(self, scheme: Scheme) -> None:
        self._scheme = scheme

    def create_weights(
        self, layer: Any, columns: int, rows: list[int], *_: Any, params_dtype: torch.dtype, **__: Any
    ) -> None:
        # A draft may load nothing, and borrow the model's own afterwards.
        real = loading.loads_real_weights() and not builds_a_draft()
        build = partial(QuantizedLinear, self._scheme, columns, sum(rows))
        layer.intake = loading.Intake(build, params_dtype, real, layer=False)
        layer.quantized, layer.arrived = layer.intake.module, set()
        for suffix, tensor in layer.quantized.bank.staged.items():
            name = plugin_suffix(self._scheme, suffix)
            loading.add_placeholder(layer, name, tensor.dtype, partial(self._load, layer, suffix))
        layer.weight = torch.empty(0, dtype=params_dtype)  # Models look here for the dtype and the device.

    def _load(self, layer: Any, suffix: str, param: Tensor, loaded_weight: Tensor) -> None:
        first, stop = layer.shard_indices.org_vocab_start_index, layer.shard_indices.org_vocab_end_index
        shape, runs = (layer.org_vocab_size, layer.embedding_dim), [Rows(first, 0, stop - first)]
        with loading.named(f"{layer.prefix}.{suffix}"):
            layer.intake.module.bank.load(0, suffix, loaded_weight, shape, runs)
        layer.arrived.add(suffix)

    def tie_weights(self, layer: Any, embedding: Any) -> Any:
        layer.intake, layer.quantized, layer.arrived = embedding.intake, embedding.quantized, embedding.arrived
        for name, placeholder in embedding.named_parameters(recurse=False):
            setattr(layer, name, placeholder)
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        if not layer.intake.is_open:  # It is the second of a tied pair.
            return
        if layer.intake.real and (awaited := layer.intake.module.bank.staged.keys() - layer.arrived):
            raise loading.missing(layer.prefix or "the embedding", awaited)
        layer.intake.close(tokens=(1, 16), table=self._scheme.has_independent_rows)
        layer.arrived.clear()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return layer.quantized(x, bias)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return layer.quantized.rows(ids, layer.params_dtype)
