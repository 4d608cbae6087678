"""What `--fit 8xR9700` stands for."""

import re
import tomllib
from pathlib import Path
from typing import NamedTuple

from quantizer.core import QuantizeError
from schemes.catalog import spelling_key

GIB = 1 << 30


class Cards(NamedTuple):
    number: int
    name: str
    memory: int
    stock_schemes: dict[str, list[str]]  # by layout


def parse_cards(text: str) -> Cards:
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    match = re.fullmatch(r"(?:([1-9]\d{0,3})[x\u00d7*])?(.+)", spelling_key(text))
    count, name = (int(match[1] or 1), match[2]) if match else (1, "")
    # Cards are sold by the GiB, whatever the label says. One of unknown make gets what both makes run.
    if (memory := re.fullmatch(r"(\d+\.?\d*)gi?b?", name)) and float(memory[1]):
        nvidia, amd = table["kinds"]["nvidia"], table["kinds"]["amd"]
        both = {layout: [scheme for scheme in schemes if scheme in amd[layout]] for layout, schemes in nvidia.items()}
        return Cards(count, f"{memory[1]} GiB card", int(float(memory[1]) * GIB), both)
    for kind, cards in table["cards"].items():
        for card, gibibytes in cards.items():
            if name in (card.lower(), card.lower().removeprefix("rtx").removeprefix("rx")):
                return Cards(count, card, int(gibibytes * GIB), table["kinds"][kind])
    known = ", ".join(card for cards in table["cards"].values() for card in cards)
    raise QuantizeError(f"--fit {text} is not understood; write it like 2x24GB or 8xR9700, with one of {known}")
