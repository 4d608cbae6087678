"""What `--scheme` stands for: a scheme for each role."""

import tomllib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain
from pathlib import Path

from model_registry import ATTENTION, FEED_FORWARD
from quantizer.checkpoint import DTYPES, FLOATS
from quantizer.core import QuantizeError
from quantizer.model import Group, Model
from schemes import IQ4_NL, Scheme, SchemeError, Search, Table, get_scheme
from schemes.builtin import integers, is_stock_integers
from schemes.catalog import spelling_key

# Evenly spread, because the built-in targets were placed for the built-in table.
_ANY_TABLE_TARGETS = tuple(sign * (0.7 + 0.05 * step) for sign in (-1, 1) for step in range(9))


@dataclass(frozen=True)
class Recipe:
    name: str
    summary: str
    roles: dict[str, str]

    @property
    def main(self) -> str:
        if not self.roles:
            raise QuantizeError("`same` refers to --scheme, and none is given; name the scheme")
        return next(iter(self.roles.values()))


FITTED = Recipe("fit", "a scheme chosen for each matrix", {})


@cache
def all_recipes() -> tuple[Recipe, ...]:
    raw = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    return tuple(Recipe(name, entry.pop("summary"), entry) for name, entry in raw.items())


def get_recipe(name: str) -> Recipe:
    for recipe in all_recipes():
        if spelling_key(recipe.name) == spelling_key(name):
            return recipe
    scheme = get_scheme(name)
    roles = FEED_FORWARD + ATTENTION if scheme.codec.near_lossless else FEED_FORWARD
    return Recipe(scheme.name, scheme.summary, dict.fromkeys(roles, scheme.name))


def with_codebook(scheme: Scheme, codebook: Sequence[int] | None) -> Scheme:
    """The user's table replaces the default one wherever a scheme uses that."""
    if codebook is None or scheme.values != IQ4_NL or tuple(codebook) == IQ4_NL.entries:
        return scheme
    try:
        table = Table(tuple(codebook))
    except SchemeError as error:
        raise QuantizeError(f"--codebook: {error}") from error
    return replace(scheme, values=table, search=Search(_ANY_TABLE_TARGETS, scheme.search.steps))


def precision_of(model: Model) -> str:
    """The dtype that a server gives the model: the config's, or else that of its norms."""
    sections = model.checkpoint.config, model.checkpoint.config.get("text_config")
    declared = [own.get(key) for own in sections if isinstance(own, dict) for key in ("dtype", "torch_dtype")]
    norms = (model.checkpoint.tensors[name] for name, target in model.targets.items() if target.role == "norm")
    stored = (
        str(DTYPES[norm.encoding.label]).removeprefix("torch.") for norm in norms if norm.encoding.label in FLOATS
    )
    return next((own for own in chain(declared, stored) if own in ("bfloat16", "float16", "float32")), "bfloat16")


def with_precision(scheme: Scheme, precision: str, group: Group | None = None) -> Scheme:
    """Stock integers get scales of that precision, or of the source's if that lets the group move without loss."""
    if not is_stock_integers(scheme):
        return scheme
    form, source = (scheme.codec.bits, scheme.column_alignment), group and group.source_scheme
    if source and is_stock_integers(source) and (source.codec.bits, source.column_alignment) == form:
        return source
    return _renamed(integers(*form, precision), scheme.name)


@cache
def _renamed(scheme: Scheme, name: str) -> Scheme:
    return replace(scheme, name=name)
