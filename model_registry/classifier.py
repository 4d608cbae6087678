"""Applies a family's rules to one checkpoint's names."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .family import Family, Rules
from .rules import UNKNOWN, Rule

_EXPERT = re.compile(r"(?<=\.)\d+(?=\.)")


class Place(NamedTuple):
    """Where a name lies: `model.layers.3.mlp` is ("layers", 3, "model.layers.3.", "mlp")."""

    stack: str | None
    layer: int
    prefix: str
    rest: str


class Locator:
    """Splits the checkpoint's names and the server's, which spell the same stacks differently."""

    def __init__(self, prefixes: Mapping[str, Sequence[str]]) -> None:
        self._stacks = {spelling: stack for stack, spellings in prefixes.items() for spelling in spellings}
        self._pattern = re.compile(rf"({'|'.join(map(re.escape, self._stacks))})\.(\d{{1,9}})\.")

    def __call__(self, name: str) -> Place:
        match = self._pattern.match(name) if self._stacks else None
        if match is None:
            return Place(None, -1, "", name)
        return Place(self._stacks[match[1]], int(match[2]), match[0], name[match.end() :])


class Target(NamedTuple):
    role: str  # The rule's role, except in an MTP layer.
    rule: Rule
    place: Place
    expert: int | None

    @property
    def server_names(self) -> tuple[str, ...]:
        return self.rule.server or (self.place.rest,)

    @property
    def fused_key(self) -> tuple[str, str, int | None, bool]:
        """Equal for the matrices that the server multiplies as one."""
        return self.place.prefix, self.rule.shares or self.server_names[0], self.expert, self.rule.part == "down"


def module_name(tensor_name: str) -> str:
    return tensor_name.removesuffix(".weight").removesuffix(".bias")


class Classifier:
    def __init__(self, family: Family, names: Iterable[str], layer_count: int | None) -> None:
        self.family, self.layer_count = family, layer_count
        self._locate = Locator(family.prefixes)
        self._found: dict[tuple[str | None, str | None, str], Rule] = {}
        markers = tuple(family.layer_with)
        marked = (self._locate(module_name(name)) for name in names if module_name(name).endswith(markers))
        self._markers = {place.prefix: place.rest for place in marked if place.rest in markers}

    def __call__(self, module: str) -> Target:
        place = self._locate(module)
        key = (place.stack, self._markers.get(place.prefix), place.rest)
        if (rule := self._found.get(key)) is None:
            matches = (rule for pattern, rule in self._rules(*key[:2]) if pattern.fullmatch(place.rest))
            rule = self._found[key] = next(matches, UNKNOWN)
        number = _EXPERT.search(place.rest) if rule.role == "routed_expert" else None
        return Target(self._role(place, rule), rule, place, int(number[0]) if number else None)

    def _rules(self, stack: str | None, marker: str | None) -> Rules:
        if stack is None:
            return self.family.model
        if stack == "vision":
            return self.family.vision_layer
        own = self.family.mtp_layer if stack == "mtp" else ()
        return own + self.family.layer_with.get(marker or "", ()) + self.family.layer

    def _role(self, place: Place, rule: Rule) -> str:
        if place.stack == "vision":
            return "vision"
        beyond = place.stack == "layers" and self.layer_count is not None and place.layer >= self.layer_count
        return "mtp" if place.stack == "mtp" or beyond else rule.role
