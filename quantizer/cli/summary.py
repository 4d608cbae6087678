"""A report, for people and for programs."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from functools import cache
from typing import Any

from quantizer.core import Report, TensorChoice, size, some, table, unknown_share

_UNKNOWN = (
    "\n{:.0%} of the output is tensors that no rule describes, which stay unquantized. To take them, run `quantize "
    "inspect MODEL --draft > family.toml`, give a rule to what is `unknown` there, and pass --family family.toml."
)


def report_json(report: Report) -> dict[str, Any]:
    as_dict = cache(TensorChoice._asdict)
    return {
        **vars(report),
        "output": str(report.output),
        "roles": [asdict(role) | {"bits_per_weight": role.bits_per_weight} for role in report.roles],
        "calibration": report.calibration and asdict(report.calibration),
        "tensors": {name: as_dict(choice) for name, choice in report.tensors.items()},
    }


def worst_lines(worst: Iterable[tuple[str, float]]) -> list[str]:
    rows = [(f"  {error:.3g}", name) for name, error in worst]
    return ["Worst tensors, by relative MSE:", table(rows)] if rows else []


def _unquantized_lines(report: Report) -> list[str]:
    rows = [(f"  {share:.0%}", cause) for cause, share in report.unquantized.items() if share >= 0.01]
    return [f"{sum(report.unquantized.values()):.0%} of the weights stay unquantized:", table(rows)] if rows else []


def _fit_lines(report: Report) -> list[str]:
    lines = ["Allocation:", *(f"  {line}" for line in report.allocation)] if report.allocation else []
    if memory := {part: f"{count / 2**30:.1f} GiB" for part, count in report.memory_per_card.items()}:
        lines.append(
            "Memory per card: {weights} weights + {kv_cache} KV cache + {overhead} overhead, of {usable} usable".format(
                **memory
            )
        )
    return lines


def report_text(report: Report, dry_run: bool) -> str:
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
