"""A report as the command prints it."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TYPE_CHECKING

from .messages import size, some, table

if TYPE_CHECKING:
    from .results import Report, RoleSummary

_UNKNOWN = (
    "\n{:.0%} of the output is tensors that no rule describes, which stay unquantized. To take them, run `quantize "
    "inspect MODEL --draft > family.toml`, give a rule to what is `unknown` there, and pass --family family.toml."
)


def unknown_share(roles: Iterable["RoleSummary"]) -> float | None:
    """Of the output's bytes, if enough of them are in tensors that no rule describes for everyone to be told."""
    sizes = [(role.role, role.output_bytes) for role in roles]
    share = sum(count for role, count in sizes if role == "unknown") / max(1, sum(count for _, count in sizes))
    return share if share > 0.05 else None


def worst_lines(worst: Iterable[tuple[str, float]]) -> list[str]:
    rows = [(f"  {error:.3g}", name) for name, error in worst]
    return ["Worst tensors, by relative MSE:", table(rows)] if rows else []


def _unquantized_lines(report: "Report") -> list[str]:
    rows = [(f"  {share:.0%}", cause) for cause, share in report.unquantized.items() if share >= 0.01]
    return [f"{sum(report.unquantized.values()):.0%} of the weights stay unquantized:", table(rows)] if rows else []


def _fit_lines(report: "Report") -> list[str]:
    lines = ["Allocation:", *(f"  {line}" for line in report.allocation)] if report.allocation else []
    for stage in report.stages:
        sizes = {part: f"{count / 2**30:.1f} GiB" for part, count in stage.items()}
        layers = f", with {stage['layers']} layers" if len(report.stages) > 1 else ""
        parts = "{weights} weights + {kv_cache} KV cache + {overhead} overhead, of {usable} usable".format(**sizes)
        lines.append(f"Memory per card{layers}: {parts}")
    rows = [(f"  {change}", f"{bits:.2f}") for change, bits in report.alternatives.items()]
    return [*lines, *report.advice, *(["The layers' bits with one change:", table(rows)] if rows else [])]


def report_text(report: "Report") -> str:
    dry_run = report.dry_run
    rows = [("role", "scheme", "weights", "size", "bits", "" if dry_run else "relative MSE")]
    for role in report.roles:
        error = "" if role.relative_mse is None else f"{role.relative_mse:.3g}"
        rows.append(
            (role.role, role.scheme, f"{role.weights:,}", size(role.output_bytes), f"{role.bits_per_weight:.2f}", error)
        )
    skipped = defaultdict(list)
    for file, reason in report.skipped_files.items():
        skipped[reason].append(file)
    total = "" if report.relative_mse is None else f", relative MSE {report.relative_mse:.3g}"
    return "\n".join(
        [
            f"{'Would write' if dry_run else 'Wrote'} {report.output} ({report.family}, {report.layout} layout)\n",
            table(rows),
            f"\n{size(report.source_bytes)} -> {size(report.output_bytes)}, "
            f"{report.bits_per_weight:.2f} bits per weight{total}",
            *_unquantized_lines(report),
            *worst_lines(report.worst),
            *_fit_lines(report),
            *([f"The {report.calibration}."] if report.calibration else []),
            *(f"Skipped, as {reason}: {some(files, 20)}" for reason, files in skipped.items()),
            f"{report.tensor_parallel}.",
            "\nTo serve it:",
            *(f"  {command}" for command in report.serve),
            *([_UNKNOWN.format(share)] if (share := unknown_share(report.roles)) else []),
        ]
    )
