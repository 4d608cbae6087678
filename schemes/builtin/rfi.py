"""Balanced and rotated, with a signed int8 scale per 32.

Rotated weights are nearly Gaussian, so the tables and targets were fitted to Gaussian ones: the tables by
alternating the search with least squares, the targets greedily.
"""

from schemes.codecs.scalar.scales import Int8Scales
from schemes.codecs.scalar.values import IQ4_NL, Integers, Table
from schemes.scheme import Scheme, Search


def _rfi(values: Table | Integers, search: Search, kind: str) -> Scheme:
    summary = f"{kind}, a signed int8 scale per 32, balanced and rotated"
    return Scheme(f"rfi{values.bits}", values, Int8Scales(32), rotated=True, search=search, summary=summary)


SCHEMES = (
    _rfi(
        Table((-127, -44, 18, 90)),
        Search((-1.66, -1.46, -1.32, -1.12, -0.98, 1.48, 1.76, 1.98), steps=(0, 1)),
        "fitted table",
    ),
    _rfi(
        Table((-127, -79, -47, -20, 5, 31, 61, 101)),
        Search((-1.28, -1.2, -1.12, -1.06, -0.96, -0.9, 1.08, 1.22), steps=(0, 1)),
        "fitted table",
    ),
    _rfi(IQ4_NL, Search((-1.08, -1.02, -0.96, -0.86, -0.8, 0.96, 1.02, 1.08), steps=(0, 1)), "IQ4_NL table"),
    _rfi(Integers(5), Search(steps=(0, -4, -2, 2, 4, 6, 8, 11)), "integers"),
    _rfi(Integers(6), Search(steps=(0, -2, -1, 1, 2, 3, 4, 5)), "integers"),
    _rfi(Integers(8), Search(steps=(0, 1, 2, 3, 4)), "integers"),
)
