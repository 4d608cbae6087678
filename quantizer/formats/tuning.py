"""`nibblewise_tuning.json`: tile sizes by card, in the model's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from quantizer.checkpoint.header import parse_json
from quantizer.checkpoint.side_files import TUNING
from quantizer.core.errors import QuantizeError
from quantizer.core.files import write_durably
from schemes.kernels.configs import Config

from .manifest import json_bytes

FORMAT_VERSION = 1


def card_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


def parse_tuning(raw: Mapping[str, Any]) -> dict[str, dict[str, Config]]:
    remedy = "delete it or run `quantize tune` again"
    if raw.get("format_version") != FORMAT_VERSION:
        raise QuantizeError(
            f"{TUNING} has format_version {raw.get('format_version')!r}; upgrade nibblewise or delete it"
        )
    try:
        cards = {card: {key: Config(*fields) for key, fields in own.items()} for card, own in raw["cards"].items()}
    except (AttributeError, KeyError, TypeError) as error:
        raise QuantizeError(f"{TUNING} is damaged ({error}); {remedy}") from error
    for key, config in (pair for own in cards.values() for pair in own.items()):
        if not config.is_valid:
            raise QuantizeError(f"{TUNING} holds impossible tile sizes for {key!r}; {remedy}")
    return cards


def tuned_for_this_card(raw: Mapping[str, Any]) -> dict[str, Config]:
    return parse_tuning(raw).get(card_name(), {})


def read_tuning(folder: Path) -> dict[str, dict[str, Config]]:
    path = folder / TUNING
    return parse_tuning(parse_json(path.read_bytes(), TUNING)) if path.exists() else {}


def add_tuning(folder: Path, configs: Mapping[str, Config]) -> None:
    """Other cards' and other layouts' entries stay."""
    cards = read_tuning(folder)
    cards[card_name()] = dict(sorted({**cards.get(card_name(), {}), **configs}.items()))
    write_durably(folder / TUNING, json_bytes({"format_version": FORMAT_VERSION, "cards": cards}))
