"""How numbers become bits and back. The names below are what a scheme plug-in needs."""

from ._catalog import all_schemes, get_scheme
from ._errors import SchemeError
from ._scales import BlockScales, E4M3Scales, E8M0Scales, Float16Scales, Int8Scales
from ._scheme import Scheme, Search
from ._values import E2M1, IQ4_NL, Float8, Integers, Table

__all__ = [
    "E2M1",
    "IQ4_NL",
    "BlockScales",
    "E4M3Scales",
    "E8M0Scales",
    "Float8",
    "Float16Scales",
    "Int8Scales",
    "Integers",
    "Scheme",
    "SchemeError",
    "Search",
    "Table",
    "all_schemes",
    "get_scheme",
]
