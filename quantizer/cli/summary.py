"""What the commands print."""

from collections import defaultdict
from dataclasses import asdict
from functools import cache
from typing import TYPE_CHECKING, Any

from quantizer.core import Comparison, Report, TensorChoice, size, table

if TYPE_CHECKING:
    from quantizer.commands.doctor import Diagnosis


def report_json(report: Report) -> dict[str, Any]:
    as_dict = cache(TensorChoice._asdict)
    return {
        **vars(report),
        "output": str(report.output),
        "roles": [asdict(role) | {"bits_per_weight": role.bits_per_weight} for role in report.roles],
        "calibration": report.calibration and asdict(report.calibration),
        "tensors": {name: as_dict(choice) for name, choice in report.tensors.items()},
    }


def diagnosis_text(found: "Diagnosis") -> str:
    cells: dict[str, dict[str, str]] = defaultdict(dict)
    for scheme, name, fault, speed in found.checks:
        figure = "" if speed is None else f" {speed:.3g}{' M/s' if name == 'encoder' else 'x'}"
        cells[scheme][name] = "WRONG" if fault else f"ok{figure}"
    names = list(dict.fromkeys(check.name for check in found.checks))
    rows = [("scheme", *names), *((scheme, *(own.get(name, "-") for name in names)) for scheme, own in cells.items())]
    return "\n".join(
        [
            ", ".join(f"{name} {number}" for name, number in found.versions.items()),
            f"{found.device}\n",
            table(rows),
            "\nAn encoder's speed is in million weights a second, and a kernel's is over bfloat16, for M tokens.",
            *(f"{check.scheme}, {check.name}: {check.fault}" for check in found.checks if check.fault),
            *found.notes,
            *(["All results are right."] if found.ok else []),
        ]
    )


def comparison_text(found: Comparison) -> str:
    rows = [("model", "size", "bits", "perplexity", "KL divergence", "KL above the best", "same top token")]
    for own in found.models:
        above = f"{own.kl_difference:.5f} +/- {own.kl_difference_error:.5f}" if own.kl_difference else "the best"
        perplexity, kl = f"{own.perplexity:.3f} +/- {own.perplexity_error:.3f}", f"{own.kl:.5f} +/- {own.kl_error:.5f}"
        same = f"{own.same_top:.2%} +/- {own.same_top_error:.2%}"
        rows.append((own.model, size(own.size_bytes), f"{own.bits_per_weight:.2f}", perplexity, kl, above, same))
    first = found.models[0]
    base = (
        f"The base, {found.base}, has a perplexity of {first.base_perplexity:.3f} +/- {first.base_perplexity_error:.3f}"
    )
    return f"{table(rows)}\n\n{base}, on {first.tokens:,} tokens in {first.chunks} chunks."
