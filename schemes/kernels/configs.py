"""The tile sizes of a product: tuned ones where the model's folder has them, else a rule of thumb."""

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import torch

from schemes.codecs.base import KernelFormat

from .device import processors, vendor

MOST_SPLIT_TILES = 1024


class Config(NamedTuple):
    """A `rows` of 0 means: dequantize, then multiply with the platform's own library."""

    rows: int
    outputs: int
    inputs: int
    split: int
    warps: int
    stages: int

    @property
    def is_valid(self) -> bool:
        limits = zip(self[:5], (8, 16, 64, 1, 1), (128, 256, 512, 16, 8), strict=True)
        powers = all(low <= field <= high and field.bit_count() == 1 for field, low, high in limits)
        return self == DEQUANTIZE or (powers and 1 <= self.stages <= 8)


DEQUANTIZE = Config(0, 0, 0, 1, 0, 0)


class Problem(NamedTuple):
    format: KernelFormat
    outputs: int
    inputs: int
    rows: int  # the upper end of its class; of tokens, if there are experts
    experts: int = 0
    top: int = 0

    @property
    def key(self) -> str:
        return " ".join(map(str, (*self.format[:4], *self[1:])))

    @property
    def expert_rows(self) -> int:
        """The height of a tile of one expert's tokens."""
        typical = self.rows * self.top / self.experts
        return 8 if typical <= 4 else 16 if typical <= 12 else 32 if typical <= 40 else 64


def row_class(rows: int, most: int = 512) -> int:
    return min(1 << (rows - 1).bit_length(), most)


_tuned: dict[str, Config] = {}


def use_tuned(configs: Mapping[str, Config]) -> None:
    """For the whole process: a torch op cannot be handed an object."""
    _tuned.update(configs)
    config_for.cache_clear()


@cache
def config_for(problem: Problem, device: torch.device, dtype: torch.dtype) -> Config:
    tuned = _tuned.get(problem.key) if dtype != torch.float32 else None
    return tuned or rule_of_thumb(problem, vendor(device), processors(device), dtype)


def _tiles(problem: Problem, rows: int, outputs: int) -> int:
    across = min(problem.rows * problem.top, problem.experts) if problem.experts else -(-problem.rows // rows)
    return across * -(-problem.outputs // outputs)


def rule_of_thumb(problem: Problem, maker: str, units: int, dtype: torch.dtype) -> Config:
    if not problem.experts and problem.rows > 128:
        return DEQUANTIZE
    rows = problem.expert_rows if problem.experts else min(max(problem.rows, 8), 64)
    wide = problem.inputs % 256 == 0 and problem.format.bits <= 4
    if maker != "nvidia" or dtype == torch.float32:
        config = Config(max(rows, 16), 64 if maker != "nvidia" else 32, 128 if maker != "nvidia" else 64, 1, 4, 2)
    elif rows == 16 and not problem.experts:
        config = Config(rows, 128 if problem.outputs >= 96 * units else 64, 256 if wide else 128, 1, 4, 3)
    elif rows <= 16:
        tall = _tiles(problem, rows, 64) >= (8 * units if problem.experts else units // 3)
        config = Config(rows, 64 if tall else 32, 256 if wide else 128, 1, 2, 3)
    elif not problem.experts and _tiles(problem, rows, 64) < units:
        config = Config(32, 64, 128, 1, 4, 3)
    else:
        config = Config(rows, 128 if _tiles(problem, rows, 128) >= units * 2 // 3 else 64, 128, 1, 4, 3)
    tiles, split = _tiles(problem, config.rows, config.outputs), 1
    # Enough programs to fill the card; the taller a tile, the more its partial sums cost.
    short = problem.inputs <= (1024 if config.rows <= 16 else 1536)
    wanted = 0 if short else units * {8: 3, 16: 1.4 if config.inputs == 256 else 3, 32: 1.5, 64: 1}[config.rows]
    while not problem.experts and tiles * split < wanted and problem.inputs >= 2 * split * config.inputs and split < 8:
        split *= 2
    return config._replace(split=split if tiles <= MOST_SPLIT_TILES else 1)


def candidates(problem: Problem, maker: str, units: int) -> Iterator[Config]:
    """What the tuner tries first; `neighbours` refines the best."""
    guess = rule_of_thumb(problem, maker, units, torch.bfloat16)
    yield guess
    if not problem.experts and problem.rows >= 64:
        yield DEQUANTIZE
        yield rule_of_thumb(problem._replace(rows=min(problem.rows, 128)), maker, units, torch.bfloat16)


def neighbours(problem: Problem, config: Config) -> Iterator[Config]:
    limits = {"outputs": (32, 256), "inputs": (128, 512), "warps": (1, 8), "split": (1, 1 if problem.experts else 16)}
    changed = [config._replace(stages=config.stages + step) for step in (-1, 1) if 2 <= config.stages + step <= 5]
    for field, (low, high) in limits.items():
        values = (getattr(config, field) // 2, getattr(config, field) * 2)
        changed += [config._replace(**{field: value}) for value in values if low <= value <= high]
    for other in changed if config.rows else ():
        fits = other.split == 1 or _tiles(problem, other.rows, other.outputs) <= MOST_SPLIT_TILES
        if fits and other.outputs * other.inputs <= 16384 * other.warps:
            yield other
