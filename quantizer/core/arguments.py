"""Turns arguments, as people type or pass them, into the one form that the rest of the package reads."""

import inspect
import math
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from decimal import Decimal
from functools import partial, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

from model_registry import KV_BYTES, validate

from .errors import QuantizeError
from .messages import log, parse_size, ungrouped
from .options import Options, flag

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

# As in vLLM's --max-model-len.
_MULTIPLIERS = {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}
_SYNONYMS = {"bf16": "bfloat16", "fp8_e4m3": "fp8"}
_SYNONYMS |= dict.fromkeys(("fp16", "f16", "half"), "float16") | dict.fromkeys(("fp32", "f32", "float"), "float32")


def _require(condition: object) -> None:
    if not condition:
        raise ValueError


def _text(value: Any) -> str:
    _require(isinstance(value, str))
    return str(value.strip())


def _expanded(value: Any) -> str:
    """As in a shell, a `~name` that is no user stays. This is done on the text, because a Path drops `./`."""
    _require("\0" not in (text := os.fsdecode(value)))
    return os.path.expanduser(text)


def _path(value: Any) -> Path:
    return Path(_expanded(value))


def _model(value: Any) -> str | Path:
    """Only a string can be a Hub id."""
    return _expanded(value) if isinstance(value, str) else _path(value)


def _models(value: Any) -> tuple[str | Path, ...]:
    _require(models := tuple(map(_model, [value] if isinstance(value, os.PathLike) else _several(value))))
    return models


def _texts(value: Any) -> Path | tuple[str, ...]:
    """One string is a path."""
    if isinstance(value, str | bytes | os.PathLike):
        return _path(value)
    texts = tuple(_several(value))
    _require(not isinstance(value, Mapping) and "".join(texts).encode())  # Joining and encoding refuse what is no text.
    return texts


def _count(value: Any) -> int:
    _require(not isinstance(value, bool))
    if isinstance(value, str):
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kKmM])", text := ungrouped(value.strip()))
        value = Decimal(match[1]) * _MULTIPLIERS[match[2]] if match else int(text)
    _require(1 <= value < 2**63 and value == int(value))
    return int(value)


def _positive(value: Any, most: float = math.inf) -> float:
    _require(not isinstance(value, bool) and 0 < float(value) <= most and math.isfinite(float(value)))
    return value if type(value) is int else float(value)


def _share(value: Any) -> float:
    percent = isinstance(value, str) and value.strip().endswith("%")
    return _positive(round(float(value.strip()[:-1]) / 100, 9) if percent else value, 1)


def _size(value: Any) -> int | str:
    """A string stays as it was typed, for the command in the model card."""
    count = parse_size(value)
    return value.strip() if isinstance(value, str) else count


def _device(value: Any) -> str:
    """Takes a torch.device too, without importing torch."""
    return "".join(_text(str(value) if type(value).__name__ == "device" else value).lower().split())


def _word(kind: str, choices: tuple[str, ...], value: Any) -> str:
    word = str(value).strip().lower().removeprefix("torch.")
    if (word := _SYNONYMS.get(word, word)) not in choices:
        raise QuantizeError(f"unknown {kind} {reprlib.repr(value)}; choose {', '.join(choices)}")
    return word


def read_activations(value: Any) -> str:
    """`auto` is the model's own dtype."""
    return "auto" if value is None else _word("activations", ("auto", "int8"), value)


def _several(value: Any) -> list[Any]:
    """A string is one item, not its characters."""
    return [value] if isinstance(value, str) else list(value.tolist() if hasattr(value, "tolist") else value)


def _settings(value: Any) -> dict[str, str]:
    settings: dict[str, str] = {}
    for item in value.items() if isinstance(value, Mapping) else _several(value):
        selector, scheme = map(_text, item.rsplit("=", 1) if isinstance(item, str) else item)
        _require(selector and scheme)
        if (earlier := settings.pop(selector, scheme)) != scheme:  # The last one wins, so a repeat moves to the end.
            log.warning(f"--set {selector}={earlier} has no effect: --set {selector}={scheme} follows it")
        settings[selector] = scheme
    return settings


def _codebook(value: Any) -> tuple[int, ...]:
    if isinstance(value, str | os.PathLike):
        if os.path.isfile(value := _expanded(value)):
            with open(value, encoding="utf-8-sig") as file:
                value = file.read(1 << 16)
        value = re.findall(r"[^\s,;\[\]()]+", value)
    entries = validate(tuple[int, ...], _several(value))
    _require(len(entries) == 16)
    return entries


def _experts(value: Any) -> tuple[tuple[int, int], ...]:
    pairs: list[Any] = []
    for item in _several(value):
        pairs += [word.split(":") for word in re.findall(r"[^\s,]+", item)] if isinstance(item, str) else [item]
    return validate(tuple[tuple[int, int], ...], pairs)


def _options(value: Any) -> Options:
    _require(isinstance(value, Options))
    defaults = vars(Options())
    return replace(value, **{name: _normal(name, getattr(value, name), defaults[name]) for name in defaults})


# Each reader, what it takes, and the arguments that it reads. It raises ValueError or TypeError for anything else.
_KINDS: list[tuple[Callable[[Any], Any], str, str]] = [
    (_model, "a folder, a Hub id or a short name (save a loaded model with save_pretrained)", "model base source"),
    (_path, "a path", "folder output text family statistics save_statistics imatrix plot"),
    (_models, "a list of folders, Hub ids or short names", "models"),
    (_texts, "a path, or a list of strings", "calibrate_text"),
    (_text, "a string", "scheme layout revision fit ray push repo server"),
    (_count, "a whole number from 1, like 8, 100,000 or 128k", "tp threads context sequences chunks max_tokens"),
    (_positive, "a positive number, like 4.5", "target_bits"),
    (_share, "a share up to 1, like 0.9 or 90%", "usable_memory"),
    (_size, "a size", "shard_size target_size max_memory"),
    (_device, "a device, like cpu or cuda:0", "device"),
    (partial(_word, "importance", ("auto", "weights", "off")), "", "importance"),
    (partial(_word, "dtype", ("bfloat16", "float16", "float32")), "", "dtype"),
    (read_activations, "", "activations"),
    (partial(_word, "--kv-dtype", tuple(KV_BYTES)), "", "kv_dtype"),
    (partial(validate, bool), "True or False", "calibrate quick text_only expert_parallel gpu_streaming"),
    (partial(validate, bool), "True or False", "overwrite private progress record"),
    (_settings, "ROLE_OR_GLOB=SCHEME, like attention=same", "set"),
    (lambda value: tuple(map(_text, _several(value))), "a role or a glob, or a list of them", "exclude"),
    (_codebook, "16 whole numbers from -128 to 127, or an existing file of them", "codebook"),
    (_experts, "LAYER:EXPERT pairs, like 5:4,23:21", "keep_experts"),
    (_options, "an Options, like Options(calibrate=True)", "options"),
]
_READERS = {name: (reader, takes) for reader, takes, names in _KINDS for name in names.split()}
# Scripts pass "" or 0 for these, to mean the default.
_MAY_BE_EMPTY = {"output", "family", "statistics", "save_statistics", "imatrix", "layout", "revision", "ray", "push"}
_MAY_BE_EMPTY |= {"tp", "context", "sequences", "usable_memory", "device", "kv_dtype", "options"}


def _normal(name: str, value: Any, default: Any) -> Any:
    if value is None and default is not inspect.Parameter.empty:
        return default
    label = name if name in ("folder", "models", "repo", "options", "progress") else flag(name)
    if name in _MAY_BE_EMPTY and default is None and isinstance(value, str | int | float | dict) and not value:
        log.warning(f"{label} is {value!r}, so its default applies")
        return None
    reader, takes = _READERS[name]
    try:
        return reader(value)
    except (ValueError, TypeError, OverflowError):
        if isinstance(value, str | os.PathLike):
            shown = repr(os.fspath(value))
        else:
            shown = reprlib.repr(value) if type(value).__module__ == "builtins" else f"a {type(value).__name__}"
        raise QuantizeError(f"{label} must be {takes}, not {shown}") from None


def normalised(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Reads each of the function's arguments by its name."""
    signature = inspect.signature(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if name in _READERS:
                bound.arguments[name] = _normal(name, value, signature.parameters[name].default)
        return function(*bound.args, **bound.kwargs)

    return call
