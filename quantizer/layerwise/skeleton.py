"""transformers' own model class, without weights until a part of it is needed."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model_registry import TRANSFORMERS_WRAPPERS
from quantizer.checkpoint import Checkpoint, Reader, Restored
from quantizer.core import QuantizeError, natural_key, some
from quantizer.model import plain_tensors, with_quantization


def _emptied(_module: nn.Module, _name: str, value: Tensor) -> Any:
    return None if value.is_meta else nn.Parameter(value.to("meta"), requires_grad=False)


def _build(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise QuantizeError("running a model needs transformers; install nibblewise with its `eval` extra") from error
    raw = with_quantization(checkpoint.config, None)
    raw.pop("auto_map", None)  # A checkpoint's own code is never run.
    if wrapper := TRANSFORMERS_WRAPPERS.get(raw.get("model_type", "")):
        raw = {"architectures": [wrapper], "text_config": raw}
    model_type = raw.get("model_type")
    names = [name for name in raw.get("architectures") or () if isinstance(name, str)]
    for table in ("MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES"):
        names += filter(None, [getattr(transformers.models.auto.modeling_auto, table).get(model_type)])
    kinds = [getattr(transformers, name, None) for name in names]
    kind: Any = next((k for k in kinds if isinstance(k, type) and issubclass(k, transformers.PreTrainedModel)), None)
    elsewhere = "measure it with `quantize perplexity --server`, and calibrate it with --imatrix"
    if kind is None:
        raise QuantizeError(f"transformers {transformers.__version__} cannot run {model_type!r}; {elsewhere}")
    # Buffers such as rotary frequencies are computed as usual; only the parameters stay empty.
    hook = nn.modules.module.register_module_parameter_registration_hook(_emptied)
    try:
        config = kind.config_class.from_dict(raw | {"model_type": kind.config_class.model_type})
        return kind._from_config(config, dtype=dtype, experts_implementation="eager").eval()  # noqa: SLF001
    except Exception as error:
        raise QuantizeError(f"transformers cannot build this {model_type!r} ({error}); {elsewhere}") from error
    finally:
        hook.remove()


class Skeleton:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.model, self.device, self.dtype = _build(checkpoint, dtype), device, dtype
        self._reader, self._tensors = Reader(checkpoint.paths(), device), plain_tensors(checkpoint)
        self._empty: dict[str, Tensor] = self.model.state_dict(keep_vars=True)
        self._paths = {module: name for name, module in self.model.named_modules()}
        self.decoder = self.model.get_decoder()
        lists = [child for child in self.decoder.children() if isinstance(child, nn.ModuleList)]
        if not lists:
            raise QuantizeError(f"{type(self.model).__name__} has no list of layers to run one at a time")
        self.layers = max(lists, key=len)
        self._sources: dict[str, list[tuple[str, Any, str | None]]] = defaultdict(list)
        self.renamed: dict[str, str] = {}  # from the checkpoint's name to the model's
        self._route()
        for module in self.model.modules():
            for name in module._non_persistent_buffers_set:  # noqa: SLF001
                if (buffer := getattr(module, name)) is not None:
                    setattr(module, name, buffer.to(device))

    def _route(self) -> None:
        """Finds, by transformers' own renaming rules, which of the checkpoint's tensors make each parameter."""
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

        transforms = get_model_conversion_mapping(self.model)
        renamings = [entry for entry in transforms if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in transforms if isinstance(entry, WeightConverter)]
        by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
        for name in sorted(self._tensors, key=natural_key):
            key, pattern = rename_source_key(name, renamings, converters, self.model.base_model_prefix, self._empty)
            if key not in self._empty and name in self._empty:
                key, pattern = name, None
            self.renamed[name] = key
            self._sources[key].append((name, by_pattern.get(pattern), pattern))
        for tied, owner in (self.model.all_tied_weights_keys or {}).items():
            if not self._sources[tied]:
                self._sources[tied] = self._sources[owner]

    def path(self, module: nn.Module) -> str:
        return self._paths[module]

    @contextmanager
    def loaded(self, module: nn.Module, without: nn.Module | None = None) -> Iterator[None]:
        keys = [key for key in self._empty if key.startswith(f"{self.path(module)}.")]
        keys = [key for key in keys if without is None or not key.startswith(f"{self.path(without)}.")]
        try:
            filled = {target for key in keys if self._sources[key] for target in self._fill(key)}
            if missing := [key for key in keys if key not in filled]:
                raise QuantizeError(f"the checkpoint has nothing for {some(missing)}; it is incomplete")
            yield
        finally:
            for key in keys:
                self._set(key, self._empty[key])

    def _fill(self, key: str) -> list[str]:
        first, converter, _ = self._sources[key][0]
        dtype = self._empty[key].dtype if self._empty[key].is_floating_point() else self.dtype
        owner = self.model.get_submodule(key.rpartition(".")[0])
        if self._tensors[first].inputs_first and getattr(owner, "is_transposed", None) is False:
            # transformers would tell by the shape, and so leave a square stack as it is.
            values = {key: self._read(self._tensors[first], dtype).mT.contiguous()}
        elif converter is None:
            values = {key: self._read(self._tensors[first], dtype)}
        else:
            converter = copy.deepcopy(converter)
            for name, _, pattern in self._sources[key]:
                converter.add_tensor(key, name, pattern, partial(self._read, self._tensors[name], dtype))
            values = converter.convert(key, model=self.model, config=self.model.config)
        for target, value in values.items():
            value = value[0] if isinstance(value, list) else value
            if value.shape != self._empty[target].shape:
                raise QuantizeError(
                    f"config.json makes {target} {list(self._empty[target].shape)}, but the checkpoint's {first} "
                    f"gives {list(value.shape)}; mend the config"
                )
            self._set(target, value)
        return list(values)

    def _read(self, restored: Restored, dtype: torch.dtype) -> Tensor:
        if len(restored.tensors) == 1 and not restored.transposed:
            return self._reader.whole(restored.tensors[0], dtype)
        matrices = restored.matrices()
        out = torch.empty(len(matrices), matrices[0].rows, matrices[0].columns, dtype=dtype, device=self.device)
        for target, matrix in zip(out, matrices, strict=True):
            self._reader.fill(target, matrix)
        out = out.view(restored.shape[0], -1, matrices[0].columns)
        return out.transpose(1, 2) if restored.transposed else out

    def _set(self, key: str, value: Tensor) -> None:
        owner, _, name = key.rpartition(".")
        is_parameter = isinstance(self._empty[key], nn.Parameter)
        setattr(
            self.model.get_submodule(owner), name, nn.Parameter(value, requires_grad=False) if is_parameter else value
        )
