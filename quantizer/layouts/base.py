"""What a layout must say, and the limits that stock vLLM's layouts share."""

import itertools
from abc import ABC, abstractmethod
from collections import Counter
from typing import Any

from model_registry import TABLES
from quantizer.core import size
from quantizer.model import Assignment, Group, Model, Schemes
from schemes import Scheme
from schemes.builtin import FP8_BLOCK


class Layout(ABC):
    name: str
    needs_plugin = False

    @abstractmethod
    def serves(self, scheme: Scheme) -> bool: ...

    @abstractmethod
    def config(self, model: Model, assignment: Assignment) -> dict[str, Any]:
        """The `quantization_config`."""

    def suffix(self, scheme: Scheme, suffix: str) -> str:
        """The name on disk of one of the scheme's tensors."""
        return suffix

    def packs_words(self, scheme: Scheme) -> bool:
        """Whether the codes are stored as int32, beside a `weight_shape`."""
        return False

    def tables(self, model: Model) -> set[str]:
        """Those of embedding and head that it can hold quantized."""
        return set(TABLES) if self.needs_plugin else set()

    def notes(self, model: Model, assignment: Assignment) -> list[str]:
        """Where a server will not treat the output as its user may expect."""
        return []

    def group_refusal(self, group: Group, scheme: Scheme) -> str | None:
        return None

    def refusal(self, model: Model, assignment: Assignment) -> str | None:
        return next(filter(None, itertools.starmap(self.group_refusal, assignment.quantized())), None)


class StandardLayout(Layout):
    def group_refusal(self, group: Group, scheme: Scheme) -> str | None:
        if not self.serves(scheme):
            return f"{self.name} has no way to describe {scheme.name} ({group.name})"
        if group.target.rule.plugin_only or group.target.rule.inputs_first or group.target.role in TABLES:
            return f"stock vLLM cannot build {group.name} quantized"
        if scheme != FP8_BLOCK:
            return None
        matrices = group.matrices
        edges = [(matrix.name, matrix.rows) for matrix in matrices[:-1]]
        if group.target.expert is not None and group.target.rule.part == "down":
            edges = [(group.name, matrices[0].columns)]
        for name, length in edges:
            if length % 128:
                return f"stock vLLM takes no block FP8 whose fused part ends on a ragged block ({name}: {length})"
        return None

    def refusal(self, model: Model, assignment: Assignment) -> str | None:
        mixed = (_mixed(groups, assignment.stored) for groups in model.expert_layers().values())
        barred = set(TABLES) - self.tables(model)
        tables = (
            f"stock vLLM cannot build {g.name} quantized" for g, _ in assignment.quantized() if g.target.role in barred
        )
        return super().refusal(model, assignment) or next(filter(None, itertools.chain(tables, mixed)), None)


def _mixed(groups: list[Group], stored: Schemes) -> str | None:
    counts = Counter(stored[group] for group in groups)
    if len(counts) == 1:
        return None
    cost = sum(group.bytes_in(group.source_scheme) - group.bytes_in(stored[group]) for group in groups)
    prefix = groups[0].target.place.prefix
    return (
        f"stock vLLM needs one scheme for all routed experts of a layer, and {prefix[:-1]} mixes "
        f"{' and '.join(scheme.name if scheme else 'kept ones' for scheme in counts)} "
        f"(keeping them all, with --exclude '{prefix}*experts.*', would add {size(cost)})"
    )
