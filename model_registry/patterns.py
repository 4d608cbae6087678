"""Sets of names, written compactly: `layers.{0-2,5}.experts.{0-255}.w1`."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from .rules import RegistryError

MOST_NAMES = 20_000_000
_NUMBER = re.compile(r"(?<![^.])(0|[1-9][0-9]{0,8})(?![^.])")
_BRACES = re.compile(r"\{([0-9]{1,9}(?:[-,][0-9]{1,9})*)\}")


def ranges(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])]
    return ",".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def compress(names: Iterable[str]) -> list[str]:
    by_template: dict[tuple[str, ...], set[tuple[int, ...]]] = defaultdict(set)
    for name in names:
        pieces = _NUMBER.split(name)
        by_template[tuple(pieces[::2])].add(tuple(map(int, pieces[1::2])))
    return [
        "".join(itertools.chain(*itertools.zip_longest(template, axes, fillvalue="")))
        for template, points in sorted(by_template.items())
        for axes in _boxes(points)
    ]


def _boxes(points: set[tuple[int, ...]]) -> Iterator[tuple[str, ...]]:
    if points == {()}:
        yield ()
        return
    tails: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for point in points:
        tails[point[0]].add(point[1:])
    heads: dict[frozenset[tuple[int, ...]], list[int]] = defaultdict(list)
    for head in sorted(tails):
        heads[frozenset(tails[head])].append(head)
    for tail, numbers in heads.items():
        axis = str(numbers[0]) if len(numbers) == 1 else f"{{{ranges(numbers)}}}"
        yield from ((axis, *rest) for rest in _boxes(set(tail)))


def expand(patterns: Iterable[str]) -> Iterator[str]:
    total = 0
    for pattern in patterns:
        pieces = _BRACES.split(pattern)
        spans = [[_span(text) for text in axis.split(",")] for axis in pieces[1::2]]
        total += math.prod(sum(map(len, axis)) for axis in spans)
        if total > MOST_NAMES:
            raise RegistryError(f"the pattern {pattern!r} stands for more than {MOST_NAMES:,} names")
        for numbers in itertools.product(*(itertools.chain(*axis) for axis in spans)):
            yield "".join(f"{text}{number}" for text, number in zip(pieces[::2], (*numbers, ""), strict=True))


def _span(text: str) -> range:
    ends = text.split("-")
    return range(int(ends[0]), int(ends[-1]) + 1)
