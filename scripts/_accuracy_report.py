"""Turns the measured figures into the tables and charts of docs/accuracy.md."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

MODELS = ("SmolLM2", "Granite")
Figures = Mapping[str, Mapping[str, float]]


def _cell(figures: Figures, key: str) -> str:
    return f"{figures[key]['kl']:.3g} ± {figures[key]['error']:.1g}" if key in figures else ""


def _rows(figures: Figures, table: str) -> list[str]:
    bits = {key.split("/")[2]: value["bits"] for key, value in figures.items() if key.split("/")[1] == table}
    return sorted(bits, key=lambda name: (round(bits[name] * 4), name))


def _table(figures: Figures, table: str) -> str:
    lines = ["| | " + " | ".join(f"{model}: bits | KL" for model in MODELS) + " |", "|---" * 5 + "|"]
    for name in _rows(figures, table):
        keys = [f"{model}/{table}/{name}" for model in MODELS]
        cells = [f"{figures[key]['bits']:.2f} | {_cell(figures, key)}" if key in figures else " | " for key in keys]
        lines.append(f"| {name} | {' | '.join(cells)} |")
    return "\n".join(lines)


def _importance_table(figures: Figures) -> str:
    """The setting that is not the default."""
    lines = ["| | SmolLM2 | Granite |", "|---|---|---|"]
    for name in _rows(figures, "default"):
        cells = []
        for model in MODELS:
            other = next((s for s in ("off", "weights") if f"{model}/{s}/{name}" in figures), None)
            cells.append(f"`{other}`: {_cell(figures, f'{model}/{other}/{name}')}" if other else "")
        lines += [f"| {name} | {' | '.join(cells)} |"] if any(cells) else []
    return "\n".join(lines)


def _chart(figures: Figures, path: Path, series: Mapping[str, tuple[str, str, str]], labelled: bool) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(1, 2, figsize=(11, 4.6), layout="constrained")
    for axis, model in zip(axes, MODELS, strict=True):
        for label, (pattern, marker, colour) in series.items():
            points: dict[str, Any] = {
                k.split("/")[2]: v for k, v in figures.items() if re.match(f"{model}/{pattern}", k)
            }
            bits, kl, error = ([point[field] for point in points.values()] for field in ("bits", "kl", "error"))
            axis.errorbar(bits, kl, error, fmt=marker, color=colour, label=label, markersize=5)
            for name, point in points.items() if labelled else ():
                left = label != "nibblewise"
                axis.annotate(
                    name, (point["bits"], point["kl"]), (-6 if left else 6, -2), textcoords="offset points",
                    fontsize=6, color=colour, ha="right" if left else "left",
                )  # fmt: skip
        axis.set(title=model, xlabel="bits per weight", ylabel="KL divergence", yscale="log")
        axis.grid(alpha=0.3, which="both")
    axes[0].legend()
    figure.savefig(path, dpi=110)


def write_report(figures: Figures, docs: Path) -> None:
    page = docs / "accuracy.md"
    text = page.read_text(encoding="utf-8")
    tables = {table: _table(figures, table) for table in ("default", "calibrated", "allocation")}
    for name, table in {**tables, "importance": _importance_table(figures)}.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{table}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text, encoding="utf-8")
    schemes = {
        "nibblewise": ("default/(?!ll)", "o", "tab:blue"),
        "nibblewise --calibrate": ("calibrated/", "s", "tab:green"),
        "other tools": ("default/ll", "x", "tab:red"),
    }
    allocations = {
        "by sensitivity": ("allocation/by sens", "o", "tab:green"),
        "by layer order": ("allocation/by layer", "s", "tab:orange"),
        "uniform": ("allocation/uniform", "x", "tab:blue"),
    }
    _chart(figures, docs / "kl_by_bits.png", schemes, labelled=True)
    _chart(figures, docs / "kl_by_allocation.png", allocations, labelled=False)
