from dataclasses import replace

from schemes.codecs.scalar.scales import Int8Scales
from schemes.codecs.scalar.values import IQ4_NL
from schemes.scheme import Scheme, Search

from .mxfp4_16 import TARGETS

RFA = Scheme(
    "rfa",
    IQ4_NL,
    Int8Scales(16),
    search=Search(TARGETS, steps=(0, 1)),
    summary="IQ4_NL table, a signed int8 scale per 16",
    aliases=("rfp458",),
)
RFA_ROT = replace(RFA, name="rfa_rot", rotated=True, summary="rfa, balanced and rotated", aliases=())

SCHEMES = (RFA, RFA_ROT)
