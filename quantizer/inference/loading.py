"""A checkpoint as a transformers model."""

import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from safetensors import safe_open

from model_registry import hub_id
from quantizer.checkpoint import Checkpoint, Reader, Restored, open_checkpoint, read_restored
from quantizer.checkpoint.hub_calls import hub_call
from quantizer.core import QuantizeError, log, some
from quantizer.model import empty_model, model_class, plain_tensors, routes
from quantizer.verification import require_intact
from schemes.int8 import NO_SCHEME, takes_int8
from schemes.kernels.device import uses_triton

from .packing import packed_modules

_FOR_THE_HUB = ("revision", "token", "cache_dir", "local_files_only", "force_download")
_GENERATION = "generation_config.json"


def local_folder(model: str | Path, kwargs: dict[str, Any]) -> Path:
    """Takes from `kwargs` those that say where the model is."""
    where, below = {key: kwargs.pop(key) for key in _FOR_THE_HUB if key in kwargs}, kwargs.pop("subfolder", "")
    repo = hub_id(model) or model if isinstance(model, str) else ""
    if os.path.exists(model) or repo.count("/") != 1 or repo.startswith((".", "/")):
        return Path(model, below)
    return Path(str(hub_call(repo, partial(snapshot_download, repo, **where))), below)


def _dtype(config: Any, kwargs: dict[str, Any]) -> torch.dtype:
    asked = [kwargs.pop(key, None) for key in ("dtype", "torch_dtype")]
    found = next(
        own for own in (*asked, config.dtype, config.get_text_config().dtype, "bfloat16") if own and own != "auto"
    )
    if not isinstance(dtype := getattr(torch, str(found).removeprefix("torch."), None), torch.dtype):
        raise QuantizeError(f"dtype must be one like torch.bfloat16 or 'auto', not {found!r}")
    return dtype


def _on_kernels(device_map: Any) -> bool:
    places = device_map.values() if isinstance(device_map, Mapping) else [device_map]
    on_gpu = torch.cuda.is_available() and any(str(place) not in ("cpu", "disk") for place in places)
    return uses_triton(torch.device("cuda" if on_gpu else "cpu"))


def _plain(checkpoint: Checkpoint, tensors: Mapping[str, Restored], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """What is not quantized stays mapped from its file."""
    paths = checkpoint.paths()
    reader, files, found = Reader(paths), {file: safe_open(path, "pt") for file, path in paths.items()}, {}
    for name, restored in tensors.items():
        first = restored.tensors[0]
        if (
            first.is_plain
            and first.name == name
            and not restored.transposed
            and checkpoint.stored.get(name) == first.parts["weight"]
        ):
            found[name] = files[first.parts["weight"].file].get_tensor(name)
        else:
            found[name] = read_restored(reader, restored, dtype).contiguous()
    return found


def load_model(model: str | Path, kwargs: dict[str, Any], int8: bool = False) -> Any:
    folder = local_folder(model, kwargs)
    require_intact(checkpoint := open_checkpoint(folder))
    for note in checkpoint.notes:
        log.warning(note)
    kind, config = model_class(checkpoint)
    if refused := kwargs.keys() & {"quantization_config", "state_dict", "gguf_file", "variant", "tp_plan"}:
        raise QuantizeError(f"load reads the checkpoint as it is, so it takes no {some(refused)}")
    config, dtype = kwargs.pop("config", None) or config, _dtype(config, kwargs)
    vars(config).pop("quantization_config", None)
    config.update({key: kwargs.pop(key) for key in list(kwargs) if hasattr(config, key)})
    if torch.cuda.is_available():
        kwargs.setdefault("device_map", "cuda")
    empty, tensors = empty_model(checkpoint, dtype), plain_tensors(checkpoint)
    state = empty.state_dict()
    # Draft layers and the like have no place in the model.
    tensors = {name: tensors[name] for name, route in routes(empty, tensors).items() if route.key in state}
    weights, on_kernels = {}, _on_kernels(kwargs.get("device_map"))
    if int8 and not (
        on_kernels and any(takes_int8(s) for t in checkpoint.tensors.values() if (s := t.encoding.scheme))
    ):
        log.warning(f"activations='int8' has no effect: {NO_SCHEME}, on a GPU")
    if on_kernels and (modules := packed_modules(checkpoint, empty, tensors)):
        from .hook import Packing

        kwargs["quantization_config"] = packing = Packing(modules, Reader(checkpoint.paths()), dtype, int8)
        weights, packed = packing.placeholders(), {name for own in modules.values() for name in own.names}
        tensors = {name: restored for name, restored in tensors.items() if name not in packed}
        if decoded := [name for name, restored in tensors.items() if not all(t.is_plain for t in restored.tensors)]:
            log.warning(f"{some(decoded)} is held unquantized, since transformers does not use it as our kernels need")
    if (folder / _GENERATION).exists():
        from transformers import GenerationConfig

        kwargs.setdefault("generation_config", GenerationConfig.from_pretrained(folder))
    weights |= _plain(checkpoint, tensors, dtype)
    wants_info = kwargs.pop("output_loading_info", False)
    loaded, info = kind.from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True, **kwargs
    )
    paths = {module: f"{path}." for path, module in loaded.named_modules()}
    if missing := [key for key in info["missing_keys"] if key.startswith(paths[loaded.get_decoder()].lstrip("."))]:
        raise QuantizeError(f"the checkpoint has nothing for {some(missing)}; it is incomplete")
    loaded.name_or_path = loaded.config.name_or_path = str(folder)
    return (loaded, info) if wants_info else loaded
