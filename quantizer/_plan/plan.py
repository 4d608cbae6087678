"""The plan: a pure function of headers, config and options."""

import copy
from dataclasses import dataclass
from typing import Any

from .._errors import QuantizeError
from .._layouts import Layout, choose_layout
from .._options import Options
from .._source.checkpoint import Checkpoint
from .._wording import parse_size
from .choices import check_widths, choose_schemes
from .conversion import Conversion, convert
from .gaps import find_gaps
from .inventory import Inventory, take_inventory
from .parallel import Splits
from .recipes import Recipe
from .tasks import Shard, place


@dataclass(frozen=True)
class Plan:
    inventory: Inventory
    recipe: Recipe
    layout: Layout
    conversion: Conversion
    shards: list[Shard]
    config: dict[str, Any]
    tensor_parallel: str


def make_plan(checkpoint: Checkpoint, recipe: Recipe, options: Options) -> Plan:
    inventory = take_inventory(checkpoint, options.family)
    choose_schemes(inventory, recipe, options)
    if not any(group.asked for group in inventory.groups):
        cause = f" ({inventory.notes[-1]})" if inventory.notes else ""
        raise QuantizeError(f"no matrix would be quantized{cause}; name some with --set, or pass --family")
    check_widths(inventory)
    inventory.notes += find_gaps(inventory)
    layout = choose_layout(inventory, options.layout)
    splits = Splits(inventory)
    if options.tp:
        splits.require(options.tp, options.expert_parallel)
    conversion = convert(inventory, layout)
    shards = place(conversion.tasks, parse_size(options.shard_size))
    config = with_quantization(checkpoint.config, layout.config(inventory))
    return Plan(inventory, recipe, layout, conversion, shards, config, splits.summary())


def with_quantization(config: dict[str, Any], entry: dict[str, Any] | None) -> dict[str, Any]:
    """The config with the source's quantization entries replaced, and nothing else changed."""
    config = copy.deepcopy(config)
    text_config = config.get("text_config")
    for section in (config, text_config) if isinstance(text_config, dict) else (config,):
        section.pop("quantization", None)  # MLX's
        section.pop("compression_config", None)
        if entry is None or section is not config:
            section.pop("quantization_config", None)
    if entry is not None:
        config["quantization_config"] = entry
    return config
