"""The plug-in layout's `quantization_config`, as the source reader and the server see it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from model_registry.patterns import expand
from quantizer.core.errors import QuantizeError
from schemes import Scheme
from schemes.builtin.fp8 import FP8_BLOCK
from schemes.scheme import from_description

PLUGIN_METHOD = "nibblewise"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class PluginConfig:
    modules: dict[str, Scheme]  # by checkpoint name; a module that is not here is unquantized
    prefixes: dict[str, list[str]]  # each stack's spellings
    linears: dict[str, list[str]]  # a name within a layer -> the server's names for its module
    experts: dict[str, str]  # an expert's name within a layer, with {E} -> gate, up or down
    mtp_offset: int | None  # where the server numbers the MTP stack among the layers, if it does


def plugin_suffix(scheme: Scheme, suffix: str) -> str:
    """Block FP8 keeps the name that vLLM's own FP8 method loads."""
    return "weight_scale_inv" if suffix == "weight_scale" and scheme == FP8_BLOCK else suffix


def read_plugin_config(raw: Mapping[str, Any]) -> PluginConfig:
    if raw.get("format_version") != FORMAT_VERSION:
        raise QuantizeError(
            f"config.json has format_version {raw.get('format_version')!r}, and this nibblewise reads "
            f"{FORMAT_VERSION}; upgrade it, for instance from the wheel in the model's kernels/ folder"
        )
    try:
        schemes = {name: from_description(name, entry) for name, entry in raw["schemes"].items()}
        modules = {module: schemes[name] for name, patterns in raw["modules"].items() for module in expand(patterns)}
        server = raw["server"]
        prefixes, linears, experts = (dict(server[key]) for key in ("prefixes", "linears", "experts"))
        return PluginConfig(modules, prefixes, linears, experts, server["mtp_offset"])
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise QuantizeError(f"the quantization_config in config.json is damaged ({error}); restore it") from error
