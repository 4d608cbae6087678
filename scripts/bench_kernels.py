"""Times the serving kernels on a GPU, each beside bfloat16 in the same run. docs/performance.md has the method.

python -m scripts.bench_kernels [large] [experts] [shapes] [--scheme NAME]... [--tune]
"""

import multiprocessing
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from importlib.util import find_spec
from typing import NamedTuple

import click
import torch

from quantizer.core.devices import cpu_count
from quantizer.tuning.search import tune_shape
from quantizer.tuning.shapes import Shape
from quantizer.tuning.timing import microseconds
from schemes import all_schemes, get_scheme
from schemes.int8 import LEAST_TOKENS, takes_int8
from schemes.kernels.configs import use_tuned

from .bench_sides import BASELINE, EXPERT_SIZES, GPU, HUMMING, INT8, Side, expert_side, linear_side, suits
from .generated import EXPERTS, TOP

LARGE = 16384, 8192
# N, K, and which of the two tensor parallelism cuts.
SHAPES = {
    "M2.7": [(8192, 3072, 0), (3072, 6144, 1)],
    "Step-3.7": [
        (14336, 4096, 0),
        (4096, 12288, 1),
        (22528, 4096, 0),
        (4096, 11264, 1),
        (2560, 4096, 0),
        (4096, 1280, 1),
    ],
    "Qwen3.6-27B": [(14336, 5120, 0), (16384, 5120, 0), (5120, 6144, 1), (34816, 5120, 0), (5120, 17408, 1)],
}
REAL_SIZES = [
    (n // tp, k) if cut == 0 else (n, k // tp) for own in SHAPES.values() for tp in (1, 4, 8) for n, k, cut in own
]
TOKENS = {"large": (1, 16, 64, 2048), "experts": (1, 16, 128, 2048), "shapes": (1, 16, 64, 128, 256, 600, 1024, 4096)}
SAMPLES = {"experts": ("rfi2", "tcq2", "tcq3", "tcq4", "int4", "rfa_rot", "rfi6")}


class Case(NamedTuple):
    name: str
    size: tuple[int, int] | None  # None for the MoE layer
    tokens: tuple[int, ...]


def _cases(part: str, schemes: Sequence[str]) -> list[Case]:
    names = list(schemes or SAMPLES.get(part) or [scheme.name for scheme in all_schemes()])
    sides = dict.fromkeys(names, TOKENS[part])
    many = tuple(count for count in TOKENS[part] if count >= LEAST_TOKENS)
    sides |= {name + INT8: many for name in names if not name.startswith(HUMMING) and takes_int8(get_scheme(name))}
    if part != "experts" and not schemes and find_spec("humming"):
        sides |= {f"{HUMMING}uint{bits}": TOKENS[part] for bits in (2, 3, 4, 5, 6, 8)}
    sizes: Sequence[tuple[int, int] | None] = [LARGE if part == "large" else None]
    if part == "shapes":
        sizes = list(dict.fromkeys(REAL_SIZES))
    return [Case(name, size, tokens) for size in sizes for name, tokens in sides.items() if suits(name, size)]


@lru_cache(maxsize=2)  # the baseline, and the side beside it
def _side(name: str, size: tuple[int, int] | None) -> Side:
    return linear_side(name, *size) if size else expert_side(name)


def _compile(case: Case) -> None:
    side = _side.__wrapped__(case.name, case.size)
    for count in case.tokens:
        side(count)[0]()
    del side
    torch.cuda.empty_cache()


def _tune(case: Case) -> None:
    scheme = get_scheme(case.name)
    experts = [Shape(scheme, *size, EXPERTS, EXPERTS, TOP, bool(down)) for down, size in enumerate(EXPERT_SIZES)]
    for shape in [Shape(scheme, *case.size)] if case.size else experts:
        use_tuned({problem.key: config for problem, config in tune_shape(shape, GPU, 128)})


def _times(case: Case) -> dict[int, list[float]]:
    """Bfloat16's and the side's, for each number of tokens."""
    sides = _side(BASELINE, case.size), _side(case.name, case.size)
    # Taking quick turns, both sides would run at a clock speed between their own two.
    settle, repeats = (0.1, 3) if min(case.tokens) >= LEAST_TOKENS else (0.0, 7)
    return {m: microseconds(*(side(m) for side in sides), repeats=repeats, settle=settle) for m in case.tokens}


def _all_times(cases: list[Case]) -> dict[Case, dict[int, list[float]]]:
    """Decode first: after a prefill GEMM the card lowers its clock, which slows the next kernel by up to a fifth."""
    times: dict[Case, dict[int, list[float]]] = {case: {} for case in cases}
    for prefill in (False, True):
        for case in cases:
            if counts := tuple(count for count in case.tokens if (count >= LEAST_TOKENS) == prefill):
                times[case] |= _times(case._replace(tokens=counts))
    return times


def _rows(cases: list[Case]) -> Iterator[str]:
    for case, times in _all_times(cases).items():
        cells = (f"{m}: {base / own:.2f}x ({own:.1f} / {base:.1f} us)" for m, (base, own) in times.items())
        yield f"{case.name:<18}" + "  ".join(cells)


def _speedups(cases: list[Case]) -> dict[tuple[str, int], float]:
    """For cases of one size, which all take quick turns: by scheme and tokens, with the faster of its paths."""
    sides, best = {case: _side.__wrapped__(case.name, case.size) for case in cases}, dict[tuple[str, int], float]()
    for m in TOKENS["shapes"]:
        own = [case for case in cases if m in case.tokens]
        base, *times = microseconds(_side(BASELINE, own[0].size)(m), *(sides[case](m) for case in own), repeats=3)
        for case, time in zip(own, times, strict=True):
            key = case.name.removesuffix(INT8), m
            best[key] = max(best.get(key, 0), base / time)
        torch.cuda.empty_cache()
    return best


def _summary(cases: list[Case]) -> Iterator[str]:
    """Over the shapes that a scheme's tiles divide."""
    sizes = dict.fromkeys(case.size for case in cases)
    by_size = {size: _speedups([case for case in cases if case.size == size]) for size in sizes}
    for name, m in sorted({key for own in by_size.values() for key in own}):
        found = [(by_size[size][name, m], size) for size in REAL_SIZES if (name, m) in by_size.get(size, {})]
        ratios, (least, slowest) = [ratio for ratio, _ in found], min(found)
        yield (
            f"{name}, {m} tokens: least {least:.2f}x at {slowest}, median {statistics.median(ratios):.2f}x, "
            f"most {max(ratios):.2f}x; {sum(ratio < 0.9 for ratio in ratios)} of {len(ratios)} under 0.9"
        )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(TOKENS)))
@click.option("--scheme", "schemes", multiple=True, help="Or 'Humming uint4'. By default all, or a few for `experts`.")
@click.option("--tune", is_flag=True, help="Run the tuner first, instead of using the heuristic.")
@click.option("--jobs", default=cpu_count(), show_default=True, help="Processes that compile first, on 3 GB each.")
def main(parts: tuple[str, ...], schemes: tuple[str, ...], tune: bool, jobs: int) -> None:
    cases = {part: _cases(part, schemes) for part in parts or TOKENS}
    everything = [case for own in cases.values() for case in own]
    if jobs > 1:  # That leaves the kernels in Triton's cache.
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            list(pool.map(_compile, everything))
    for case in everything if tune else ():
        if not case.name.startswith(HUMMING) and not case.name.endswith(INT8):
            _tune(case)
    missing = [name for name in ("humming", "vllm") if not find_spec(name)]
    click.echo(torch.cuda.get_device_name() + "".join(f"; {name} is not installed" for name in missing))
    for part, own in cases.items():
        click.echo(part)
        for line in _summary(own) if part == "shapes" else _rows(own):
            click.echo(line)


if __name__ == "__main__":
    main()
