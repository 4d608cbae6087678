"""Turns the measured figures into the tables and charts of docs/accuracy.md."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MODELS = ("SmolLM2", "Granite")
Figures = Mapping[str, Mapping[str, float]]
Series = Mapping[str, tuple[str, str, str]]  # by label: a pattern for the keys, a marker and a colour


def _cell(figures: Figures, key: str) -> str:
    kl, error = figures[key]["kl"], figures[key]["error"]
    decimals = 2 - math.floor(math.log10(kl))
    return f"{kl:.{decimals}f}" + (f" ± {error:.{decimals}f}" if error else "")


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


def _int8_table(figures: Figures) -> str:
    lines = ["| | " + " | ".join(f"{model}: 16-bit | int8" for model in MODELS) + " |", "|---" * 5 + "|"]
    for name in _rows(figures, "int8"):
        keys = [f"{model}/{table}/{name}" for model in MODELS for table in ("spread", "int8")]
        lines.append(f"| {name} | {' | '.join(_cell(figures, key) if key in figures else '' for key in keys)} |")
    return "\n".join(lines)


def _short(name: str) -> str:
    """Without what the legend or the axis already says."""
    name = re.sub(r"--target-bits \S+", "mixed", name.removesuffix(" --calibrate"))
    return re.sub(r"llama.cpp (?=.* imatrix)| imatrix|llm-compressor (?=GPTQ|AWQ)| \d bpw", "", name)


def _panel(axis: Any, figures: Figures, model: str, series: Series, labelled: Callable[[float], bool]) -> None:
    labels = []
    for label, (pattern, marker, colour) in series.items():
        points = {k.split("/")[2]: v for k, v in figures.items() if re.match(f"{model}/{pattern}", k)}
        bits, kl, error = ([point[field] for point in points.values()] for field in ("bits", "kl", "error"))
        axis.errorbar(bits, kl, error, fmt=marker, color=colour, label=label, markersize=5)
        labels += [(y, x, name, colour) for name, x, y in zip(points, bits, kl, strict=True) if labelled(x)]
    axis.set(title=model, xlabel="bits per weight", ylabel="KL divergence", yscale="log")
    axis.grid(alpha=0.3, which="both")
    axis.margins(x=0.2 if labels else 0.05)
    low, high = axis.get_ylim()
    tops: dict[int, float] = defaultdict(float)
    for y, x, name, colour in sorted(labels):
        # A label moves up if the one below, at about the same bits, is in its way.
        height = tops[round(x * 4)] = max(y, tops[round(x * 4)] * (high / low) ** 0.035)
        axis.annotate(
            _short(name),
            (x, height),
            (6, -2),
            textcoords="offset points",
            fontsize=7,
            color=colour,
        )


def _chart(figures: Figures, path: Path, series: Series, close_up: bool, labelled: bool) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(
        1 + close_up, 2, figsize=(12, 4.6 * (1 + close_up)), layout="constrained", squeeze=False
    )
    crowded = {key: value for key, value in figures.items() if _is_crowded(value["bits"])}
    for column, model in enumerate(MODELS):
        _panel(axes[0, column], figures, model, series, lambda bits: labelled and not (close_up and _is_crowded(bits)))
        if close_up:
            _panel(axes[1, column], crowded, model, series, _is_crowded)
            axes[1, column].set_title(f"{model}, 4 to 5 bits")
    axes[0, 0].legend()
    figure.savefig(path, dpi=100)


def _is_crowded(bits: float) -> bool:
    return 4 <= bits < 5.1


def write_report(figures: Figures, docs: Path) -> None:
    page = docs / "accuracy.md"
    text = page.read_text(encoding="utf-8")
    tables = {table: _table(figures, table) for table in ("spread", "default", "quick", "allocation")}
    for name, table in {**tables, "importance": _importance_table(figures), "int8": _int8_table(figures)}.items():
        before, mark, rest = text.partition(f"<!-- {name} -->\n")
        text = f"{before}{mark}{table}\n{rest[rest.index('<!-- end -->') :]}"
    page.write_text(text, encoding="utf-8")
    schemes = {
        "nibblewise": ("default/(?!ll)", "o", "tab:blue"),
        "nibblewise --calibrate --quick": ("quick/", "s", "tab:green"),
        "other tools": ("default/ll", "x", "tab:red"),
    }
    allocations = {
        "by sensitivity": ("allocation/by sens", "o", "tab:green"),
        "by layer order": ("allocation/by layer", "s", "tab:orange"),
        "uniform": ("allocation/uniform", "x", "tab:blue"),
    }
    spread = {
        "nibblewise --calibrate": ("spread/.*--calibrate$", "s", "tab:green"),
        "nibblewise, no data": ("spread/\\w+$", "o", "tab:blue"),
        "EXL3's encoder": ("spread/EXL3", "x", "tab:red"),
        "llama.cpp, importance matrix": ("spread/llama", "^", "tab:orange"),
        "llm-compressor, INT4": ("spread/llm-", "D", "tab:purple"),
    }
    _chart(figures, docs / "kl_calibrated.png", spread, close_up=True, labelled=True)
    _chart(figures, docs / "kl_by_bits.png", schemes, close_up=True, labelled=True)
    _chart(figures, docs / "kl_by_allocation.png", allocations, close_up=False, labelled=False)
