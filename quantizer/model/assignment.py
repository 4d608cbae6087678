"""Which scheme each fused group gets."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from schemes import Scheme

from .model import Group, Model

Schemes = Mapping[Group, Scheme | None]


@dataclass(frozen=True)
class Assignment:
    """Both hold every group, in the model's order."""

    requested: Schemes  # None is "keep"
    stored: Schemes  # its format in the output; None is plain floats

    @classmethod
    def keeping(cls, model: Model) -> "Assignment":
        return cls(dict.fromkeys(model.groups), {group: group.source_scheme for group in model.groups})

    def requesting(self, changes: Schemes) -> "Assignment":
        stored = {group: scheme or group.source_scheme for group, scheme in changes.items()}
        return Assignment({**self.requested, **changes}, {**self.stored, **stored})

    def decoding(self, groups: Iterable[Group]) -> "Assignment":
        """Writes these kept groups as plain floats, whatever their source format."""
        return Assignment(self.requested, {**self.stored, **dict.fromkeys(groups)})

    def quantized(self) -> list[tuple[Group, Scheme]]:
        return [(group, scheme) for group, scheme in self.stored.items() if scheme]
