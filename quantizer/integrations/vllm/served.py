"""Finds the scheme of the module that vLLM asks about, whose name need not be the checkpoint's."""

import re
from collections import defaultdict

from model_registry import Locator
from quantizer.core import QuantizeError, some
from quantizer.formats import PluginConfig
from schemes import Scheme

Layer = tuple[str | None, int]
_EXPERTS = "experts"


class Served:
    def __init__(self, config: PluginConfig) -> None:
        self._locate = Locator(config.server.prefixes)
        self._linears: dict[tuple[Layer, str], dict[str, Scheme]] = defaultdict(dict)
        self._experts: dict[Layer, dict[tuple[int, str], Scheme]] = defaultdict(dict)
        self._unclaimed: dict[Layer, set[str]] = defaultdict(set)
        for module, scheme in config.modules.items():
            place = self._locate(module)
            layer: Layer = place.stack, place.layer
            if place.stack == "mtp" and config.server.mtp_offset is not None:
                layer = "layers", config.server.mtp_offset + place.layer
            number = re.search(r"(?<=\.)\d+(?=\.)", place.rest)
            if number and (part := config.server.experts.get(place.rest.replace(f".{number[0]}.", ".{E}.", 1))):
                self._experts[layer][int(number[0]), part] = scheme
                self._unclaimed[layer].add(_EXPERTS)
                continue
            self._unclaimed[layer].add(module)
            for name in config.server.linears.get(place.rest, [place.rest]):
                self._linears[layer, name][module] = scheme

    def _split(self, prefix: str) -> tuple[Layer, str]:
        place = self._locate(prefix)
        return (place.stack, place.layer), place.rest.removeprefix("mtp_block.")

    def linear(self, prefix: str) -> Scheme | None:
        layer, name = self._split(prefix)
        members = self._linears.get((layer, name), {})
        if len(set(members.values())) > 1:
            raise QuantizeError(f"vLLM fuses {some(members)}, but their schemes differ; quantize the model again")
        self._unclaimed[layer] -= members.keys()
        return next(iter(members.values()), None)

    def experts(self, prefix: str) -> dict[tuple[int, str], Scheme]:
        """By expert and part. An expert that is not here is unquantized."""
        layer, _ = self._split(prefix)
        self._unclaimed[layer].discard(_EXPERTS)
        return self._experts.get(layer, {})

    def check_claimed(self, prefix: str) -> None:
        """Some of vLLM's loaders drop, without a word, the tensors of a module that they built unquantized."""
        if left := self._unclaimed[self._split(prefix)[0]]:
            raise QuantizeError(
                f"vLLM built {some(left)} (beside {prefix}) under a name that config.json does not give, or "
                "without quantization; quantize again with --exclude for them, or mend the --family file"
            )
