"""What the API returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from .messages import duration, size
from .summary import report_text


class TensorChoice(NamedTuple):
    role: str
    scheme: str  # "keep" if copied; several joined by "+" if a stack's experts differ


@dataclass(frozen=True, kw_only=True)
class RoleSummary:
    """The tensors of one role that got one scheme."""

    role: str
    scheme: str
    weights: int
    output_bytes: int
    relative_mse: float | None = None

    @property
    def bits_per_weight(self) -> float:
        return self.output_bytes * 8 / max(self.weights, 1)


@dataclass(frozen=True, kw_only=True)
class CalibrationCost:
    """A rough estimate: on this machine's cores, and on one data-centre GPU."""

    cpu_seconds: int
    gpu_seconds: int
    cpu_bytes: int
    gpu_bytes: int
    disk_bytes: int  # for a while, beside the output

    def __str__(self) -> str:
        return (
            f"calibration takes roughly {duration(self.gpu_seconds)} and {size(self.gpu_bytes)} on a data-centre GPU, "
            f"or {duration(self.cpu_seconds)} and {size(self.cpu_bytes)} on this CPU"
        ) + (f"; up to {size(self.disk_bytes)} of activations wait on disk" if self.disk_bytes else "")


@dataclass(frozen=True, kw_only=True)
class Report:
    """A plan, or a finished run. Sizes count tensor bytes, without file headers."""

    output: Path
    family: str
    layout: str
    source_bytes: int
    output_bytes: int
    bits_per_weight: float
    roles: tuple[RoleSummary, ...]
    tensors: Mapping[str, TensorChoice] = field(repr=False)
    skipped_files: Mapping[str, str]
    notes: tuple[str, ...]
    tensor_parallel: str
    serve: tuple[str, ...]
    allocation: tuple[str, ...]  # what --fit or a target chose
    memory_per_card: Mapping[str, int]  # with --fit, on the fullest: weights, kv_cache, overhead and usable bytes
    relative_mse: float | None = None
    worst: tuple[tuple[str, float], ...] = ()
    unquantized: Mapping[str, float] = field(default_factory=dict)  # the share of the weights, by cause
    calibration: CalibrationCost | None = None  # in a plan that calibrates
    stages: tuple[Mapping[str, int], ...] = ()  # with --fit: `memory_per_card` and the `layers` of each pipeline stage
    advice: tuple[str, ...] = ()
    alternatives: Mapping[str, float] = field(default_factory=dict)  # with --fit: the layers' bits after each change
    dry_run: bool = False

    def __str__(self) -> str:
        return report_text(self)


@dataclass(frozen=True, kw_only=True)
class Verification:
    problems: tuple[str, ...]
    notes: tuple[str, ...] = ()
    tensors: int = 0
    relative_mse: float | None = None
    worst: tuple[tuple[str, float], ...] = ()

    @property
    def ok(self) -> bool:
        return not self.problems


@dataclass(frozen=True, kw_only=True)
class Perplexity:
    """Each error is one standard error. The figures from `base_perplexity` on need a base model."""

    chunks: int
    tokens: int  # that were scored
    perplexity: float
    perplexity_error: float
    base_perplexity: float | None = None
    base_perplexity_error: float | None = None
    ratio: float | None = None
    ratio_error: float | None = None
    kl: float | None = None
    kl_error: float | None = None
    same_top: float | None = None  # a fraction
    same_top_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class Compared(Perplexity):
    model: str
    size_bytes: int  # of its tensors
    bits_per_weight: float
    # Its KL divergence less that of the best model, token by token, which has a smaller error than either.
    kl_difference: float
    kl_difference_error: float


@dataclass(frozen=True, kw_only=True)
class Comparison:
    base: str
    models: tuple[Compared, ...]
