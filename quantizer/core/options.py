"""What a caller can choose. Each field is the command's flag of the same name."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices of a run beyond model, scheme and output; docs/command.md describes each."""

    # What is made.
    set: Mapping[str, str] = field(default_factory=dict)
    exclude: Sequence[str] = ()
    text_only: bool = False
    codebook: Sequence[int] | None = None
    importance: str = "auto"
    layout: str | None = None
    family: str | Path | None = None
    revision: str | None = None
    tp: int | None = None
    expert_parallel: bool = False
    shard_size: int | str = "2GB"

    # What is measured first.
    calibrate: bool = False
    calibrate_text: str | Path | Sequence[str] | None = None
    quick: bool = False
    statistics: str | Path | None = None
    save_statistics: str | Path | None = None
    imatrix: str | Path | None = None
    keep_experts: Sequence[tuple[int, int]] = ()

    # What it must fit.
    fit: str | None = None
    context: int | None = None
    sequences: int | None = None
    kv_dtype: str | None = None
    usable_memory: float | None = None
    target_size: int | str | None = None
    target_bits: float | None = None

    # How it runs.
    device: str | None = None
    gpu_streaming: bool = False
    threads: int | None = None
    max_memory: int | str | None = None
    ray: str | None = None
    overwrite: bool = False
    progress: bool = False
    push: str | None = None
    private: bool = False


def allocates(options: Options) -> bool:
    """Whether schemes are chosen to meet a budget."""
    return any(goal is not None for goal in (options.fit, options.target_size, options.target_bits))


def calibrates(options: Options) -> bool:
    return options.calibrate or options.calibrate_text is not None


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
