"""`nibblewise_tuning.json`: tile sizes by card, in the model's folder."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BaseModel

from quantizer.core import write_durably
from schemes.kernels.configs import GemmConfig

from .documents import checked, json_bytes, parse_json
from .names import TUNING

FORMAT_VERSION = 1


def card_name() -> str:
    return torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"


def _possible(config: GemmConfig) -> GemmConfig:
    if not config.is_valid:
        raise ValueError("these tile sizes are impossible")
    return config


class _File(BaseModel):
    cards: dict[str, dict[str, Annotated[GemmConfig, AfterValidator(_possible)]]]


def parse_tuning(raw: Mapping[str, Any]) -> dict[str, dict[str, GemmConfig]]:
    return checked(_File, raw, TUNING, FORMAT_VERSION, "delete it or run `quantize tune` again").cards


def tuned_for_this_card(raw: Mapping[str, Any]) -> dict[str, GemmConfig]:
    return parse_tuning(raw).get(card_name(), {})


def read_tuning(folder: Path) -> dict[str, dict[str, GemmConfig]]:
    path = folder / TUNING
    return parse_tuning(parse_json(path.read_bytes(), TUNING)) if path.exists() else {}


def add_tuning(folder: Path, configs: Mapping[str, GemmConfig]) -> None:
    """Other cards' and other layouts' entries stay."""
    cards = read_tuning(folder)
    cards[card_name()] = dict(sorted({**cards.get(card_name(), {}), **configs}.items()))
    write_durably(folder / TUNING, json_bytes({"format_version": FORMAT_VERSION, "cards": cards}))
