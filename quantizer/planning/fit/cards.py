"""What `--fit 8xR9700`, `32GB+24GB` or `auto` stands for."""

import difflib
import re
import tomllib
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import torch

from quantizer.core import QuantizeError
from schemes import Scheme
from schemes.builtin import is_stock_integers
from schemes.kernels.architectures import architecture_named
from schemes.kernels.device import architecture

GIB = 1 << 30
MOST_CARDS = 1024
_MARKETING = "amd|nvidia|radeon|geforce|instinct|ryzen|graphics|blackwell|generation|pcie|ai|pro|rtx"
_MARKETING += r"|rx(?=\d{4})|sxm[45](?=\d\dg|$)|sxm"
_SIZE = r"(\d{1,6}(?:\.\d*)?)(?:gi?b?)"


class Card(NamedTuple):
    name: str
    memory: int
    architectures: tuple[str, ...]  # that it may have
    shared: bool = False  # whether the system lives in that memory too

    def runs_in_stock_vllm(self, scheme: Scheme, layout: str) -> bool:
        name = "int4" if is_stock_integers(scheme) else scheme.name
        return all(name in architecture_named(own).stock_schemes(layout) for own in self.architectures)


def _key(name: str) -> str:
    return re.sub(_MARKETING, "", re.sub(r"[\s_()+-]", "", name.lower()))


@cache
def _known() -> dict[str, Card]:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    shared = table.pop("shared")
    return {
        _key(spelling): Card(name, int(gibibytes * GIB), (kind,), name in shared)
        for kind, cards in table.items()
        for name, gibibytes in cards.items()
        for spelling in (name, *shared.get(name, ()))
    }


def _card(key: str) -> Card | None:
    """Cards are sold by the GiB, whatever the label says."""
    if card := _known().get(key):
        return card
    for name in sorted(filter(key.startswith, _known()), key=len, reverse=True):
        if (size := re.fullmatch(_SIZE, key.removeprefix(name))) and (memory := int(float(size[1]) * GIB)):
            card = _known()[name]
            # The label of a listed size may promise a little more than there is.
            return (
                card
                if 0.9 * memory <= card.memory <= memory
                else card._replace(name=f"{card.name} {size[1]}GB", memory=memory)
            )
    if (size := re.fullmatch(_SIZE, key)) and float(size[1]):  # One of unknown make gets what both makes run.
        return Card(f"{size[1]} GiB card", int(float(size[1]) * GIB), ("sm89", "gfx1201"))
    return None


def _counted(text: str) -> list[Card]:
    spellings = (r"(?P<count>[1-9]\d{0,3})[x\u00d7*](?P<name>.+)", r"(?P<name>.+)[x\u00d7*](?P<count>[1-9]\d{0,3})")
    if card := _card(key := _key(text)):
        return [card]
    for match in (re.fullmatch(spelling, key) for spelling in spellings):
        if match and (card := _card(match["name"])):
            return [card] * int(match["count"])
    close = difflib.get_close_matches(re.sub(r"^\d{1,3}x", "", key), _known(), 1)
    hint = f"did you mean {_known()[close[0]].name}? " if close else ""
    names = ", ".join(dict.fromkeys(card.name for card in _known().values()))
    raise QuantizeError(
        f"--fit {text.strip()} is not understood; {hint}write it like 2x24GB, 32GB+24GB, auto or 8xR9700, "
        f"with one of {names}"
    )


def _installed() -> list[Card]:
    if not torch.cuda.is_available():
        raise QuantizeError("--fit auto found no GPU that torch can use; name the cards, like 2x24GB or 8xR9700")
    found = [(torch.cuda.get_device_properties(n), torch.device("cuda", n)) for n in range(torch.cuda.device_count())]
    return [
        Card(card.name, card.total_memory, (architecture(device).name,), bool(card.is_integrated))
        for card, device in found
    ]


def parse_cards(text: str) -> tuple[Card, ...]:
    if text.strip().lower() == "auto":
        return tuple(_installed())
    parts = re.split(r"(?<!max)\+", text, flags=re.IGNORECASE)
    cards = tuple(card for part in parts[: MOST_CARDS + 1] for card in _counted(part))
    if len(cards) > MOST_CARDS:
        raise QuantizeError(f"--fit takes up to {MOST_CARDS} cards")
    return cards


def spell_cards(cards: tuple[Card, ...]) -> str:
    return " and ".join(f"{len(list(run))} x {card.name}" for card, run in groupby(cards))
