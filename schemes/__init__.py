"""How numbers become bits and back. The names below are what a scheme plug-in needs."""

from .catalog import all_schemes, get_scheme
from .codecs.scalar.scales import BlockScales, E4M3Scales, E8M0Scales, Float16Scales, Int8Scales
from .codecs.scalar.values import E2M1, IQ4_NL, Float8, Integers, Table
from .errors import SchemeError
from .scheme import Scheme, Search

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
