"""How numbers become bits and back. The names below are what a scheme plug-in needs."""

from .catalog import all_schemes, get_scheme
from .codecs.base import Codec, Hints, TensorSpec
from .codecs.fp8 import BlockScales, Float8
from .codecs.scalar.codec import Search
from .codecs.scalar.scales import E4M3Scales, E8M0Scales, Float16Scales, Int8Scales
from .codecs.scalar.values import E2M1, IQ4_NL, Integers, Table
from .errors import SchemeError
from .scheme import Scheme
from .transforms import Transform

__all__ = [
    "E2M1",
    "IQ4_NL",
    "BlockScales",
    "Codec",
    "E4M3Scales",
    "E8M0Scales",
    "Float8",
    "Float16Scales",
    "Hints",
    "Int8Scales",
    "Integers",
    "Scheme",
    "SchemeError",
    "Search",
    "Table",
    "TensorSpec",
    "Transform",
    "all_schemes",
    "get_scheme",
]
