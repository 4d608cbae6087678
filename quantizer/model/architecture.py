"""transformers' own model class for a checkpoint, without its weights."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from model_registry import TRANSFORMERS_WRAPPERS
from quantizer.checkpoint import Checkpoint
from quantizer.core import QuantizeError, natural_key

from .plain import with_quantization

_AUTO_TABLES = ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


class Route(NamedTuple):
    """From one of the checkpoint's tensors to a parameter."""

    key: str
    converter: Any  # transformers' own, if it merges, splits or turns the tensor
    pattern: str | None  # which of the converter's sources it is


def _emptied(_module: nn.Module, _name: str, value: Tensor) -> Any:
    return None if value is None or value.is_meta else nn.Parameter(value.to("meta"), requires_grad=False)


def model_class(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """With its config. A checkpoint's own code is never run."""
    try:
        import transformers
    except ImportError as error:
        raise QuantizeError("transformers is not installed (it is in nibblewise's `eval` extra)") from error
    raw = with_quantization(checkpoint.config, None)
    raw.pop("auto_map", None)
    if wrapper := TRANSFORMERS_WRAPPERS.get(str(raw.get("model_type"))):
        raw = {"architectures": [wrapper], "text_config": raw}
    model_type, names = str(raw.get("model_type")), raw.get("architectures")
    names = [name for name in names if isinstance(name, str)] if isinstance(names, list) else []
    usual = [getattr(transformers.models.auto.modeling_auto, table).get(model_type, "") for table in _AUTO_TABLES]
    kinds = [getattr(transformers, name, None) for name in names + usual]
    kind: Any = next((k for k in kinds if isinstance(k, type) and issubclass(k, transformers.PreTrainedModel)), None)
    if kind is None:
        raise QuantizeError(f"transformers {transformers.__version__} cannot run {model_type!r}")
    try:
        # Some model types borrow another's model class. Their own config says how the tensors are named.
        own = transformers.CONFIG_MAPPING[model_type] if kind.__name__ in usual else kind.config_class
        own = kind.config_class if own.sub_configs else own
        return kind, own.from_dict(own._decode_special_floats(raw) | {"model_type": own.model_type})  # noqa: SLF001
    except Exception as error:
        raise QuantizeError(f"transformers cannot build this {model_type!r} ({error})") from error


def empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    """Its parameters are on the meta device. Buffers such as rotary frequencies are computed as usual."""
    kind, config = model_class(checkpoint)
    hook = nn.modules.module.register_module_parameter_registration_hook(_emptied)
    try:
        return kind._from_config(config, dtype=dtype, experts_implementation="eager").eval()  # noqa: SLF001
    except Exception as error:
        raise QuantizeError(f"transformers cannot build this {config.model_type!r} ({error})") from error
    finally:
        hook.remove()


def decoder_of(model: Any) -> tuple[nn.Module, nn.ModuleList]:
    """The module that holds the layers, and the layers."""
    found = [
        (parent, child)
        for parent in model.get_decoder().modules()
        for child in parent.children()
        if isinstance(child, nn.ModuleList)
    ]
    if not found:
        raise QuantizeError(f"{type(model).__name__} has no list of layers")
    return max(found, key=lambda pair: sum(parameter.numel() for parameter in pair[1].parameters()))


def routes(model: Any, names: Iterable[str]) -> dict[str, Route]:
    """By transformers' own renaming rules. A key that the model lacks means that it does not use the tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    transforms, state, found = get_model_conversion_mapping(model), model.state_dict(), {}
    renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    for name in sorted(names, key=natural_key):
        key, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if key not in state and name in state:
            key, pattern = name, None
        found[name] = Route(key, by_pattern.get(pattern), pattern)
    return found
