"""Finds the scheme of the module that vLLM asks about, whose name need not be the checkpoint's."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from model_registry import ANY_BLOCK, Locator
from quantizer.core import QuantizeError, some
from quantizer.formats import PluginConfig
from schemes import Scheme
from schemes.int8 import takes_int8

Layer = tuple[str | None, int]
_EXPERTS = "experts"


class Served:
    def __init__(self, config: PluginConfig) -> None:
        self._config, self._prefixes = config, {stack: list(own) for stack, own in config.server.prefixes.items()}
        self._locate = Locator(self._prefixes)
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
            elif place.stack:
                self._unclaimed[layer].add(module)
                # Whether vLLM fuses it may depend on the model's config, as in Kimi Linear.
                for name in (*config.server.linears.get(place.rest, ()), place.rest):
                    self._linears[layer, name][module] = scheme

    def rename(self, renamed: Callable[[list[str]], list[str]]) -> None:
        """Adds the names that a model's loader gives the checkpoint's tensors."""
        for (layer, _), members in list(self._linears.items()):
            for module, scheme in list(members.items()):
                (name,) = renamed([f"{module}.weight"])
                if place := re.fullmatch(rf"(.+?)\.{layer[1]}\.(.+)\.weight", name):
                    self._linears[layer, place[2]][module] = scheme
                    if not self._locate(name).stack:
                        self._prefixes[layer[0] or ""].append(place[1])
                        self._locate = Locator(self._prefixes)

    def _split(self, prefix: str) -> tuple[Layer, str]:
        place = self._locate(prefix)
        return (place.stack, place.layer), place.rest.removeprefix("mtp_block.")

    def linear(self, prefix: str, fused: Mapping[str, Sequence[str]]) -> Scheme | None:
        """`fused` is the model's own table of its fused modules and their parts."""
        layer, name = self._split(prefix)
        parent, dot, leaf = name.rpartition(".")
        for block in (parent + dot, ANY_BLOCK):
            known = (self._linears.get((layer, block + part), {}) for part in (leaf, *fused.get(leaf, ())))
            if members := {module: scheme for own in known for module, scheme in own.items()}:
                break
        if len(set(members.values())) > 1:
            raise QuantizeError(f"vLLM fuses {some(members)}, but their schemes differ; quantize the model again")
        self._unclaimed[layer] -= members.keys()
        return next(iter(members.values()), None)

    @property
    def has_tables(self) -> bool:
        return bool(self._config.server.tables)

    @property
    def takes_int8(self) -> bool:
        return any(map(takes_int8, self._config.modules.values()))

    def table(self, role: str, prefix: str, shape: tuple[int, int], in_draft: bool) -> Scheme | None:
        """By its shape, since many models give it no name."""
        table = self._config.server.tables.get(role)
        other = "per_layer" in prefix or (in_draft and self._config.server.draft_has_tables)
        return self._config.modules[table.module] if table and table.shape == shape and not other else None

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
