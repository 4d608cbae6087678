"""The built-in schemes."""

import itertools
from dataclasses import replace
from functools import cache

from .codecs.fp8 import BlockScales, Float8
from .codecs.scalar.codec import Search
from .codecs.scalar.scales import E4M3Scales, E8M0Scales, Float16Scales, Int8Scales, PositiveScales
from .codecs.scalar.values import E2M1, IQ4_NL, Integers, Table
from .codecs.trellis.codec import TrellisCodec
from .scheme import Scheme
from .transforms import SignedHadamard

# Placed by greedy search on Gaussian, heavy-tailed and real weights.
_TARGETS = (-1.06, -1.01, -0.96, -0.84, 0.8, 0.96, 1.01, 1.07)

FP8_BLOCK = Scheme("fp8_block", Float8(), BlockScales(128, 128), summary="E4M3 values, a scale per 128 x 128")
FP8_CHANNEL = Scheme(
    "fp8_channel", Float8(), BlockScales(1, 0), summary="E4M3 values, a scale per row", aliases=("ptpc_fp8",)
)
MXFP4 = Scheme(
    "mxfp4",
    E2M1,
    E8M0Scales(32),
    search=Search(steps=(0, 1, 2)),
    summary="OCP MXFP4: E2M1 values, a power-of-two scale per 32",
)
NVFP4 = Scheme(
    "nvfp4",
    E2M1,
    E4M3Scales(16),
    search=Search(steps=(0, -2, -1, 1, 2, 3, 4, 5, 6)),
    summary="NVFP4: E2M1 values, an E4M3 scale per 16",
)
MXFP4_16 = Scheme(
    "mxfp4_16",
    IQ4_NL,
    Float16Scales(16),
    search=Search(_TARGETS),
    summary="IQ4_NL table, a signed float16 scale per 16",
)
RFA = Scheme(
    "rfa",
    IQ4_NL,
    Int8Scales(16),
    search=Search(_TARGETS, steps=(0, 1)),
    summary="IQ4_NL table, a signed int8 scale per 16",
    aliases=("rfp458",),
)


INTEGER_GROUPS = (32, 64, 128)  # those that stock vLLM runs on every card
_INTEGER_STEPS = {4: (0, -28, -20, -14, -10, -7, -4, -2, 4, 9, 14), 8: (0, 1, 2, 3, 4, 6)}


@cache
def integers(bits: int, group: int, precision: str = "bfloat16") -> Scheme:
    """compressed-tensors' `pack-quantized`."""
    ending = "" if group == 32 else f"_g{group}"
    return Scheme(
        f"int{bits}{ending}",
        Integers(bits),
        PositiveScales(group, precision),
        search=Search(steps=_INTEGER_STEPS[bits]),
        summary=f"integers, a positive scale in the model's dtype per {group}",
        aliases=(f"w{bits}a16{ending}",),
    )


def is_stock_integers(scheme: Scheme) -> bool:
    scales, bits = scheme.scales, scheme.codec.bits
    if not isinstance(scales, PositiveScales) or bits not in _INTEGER_STEPS or scales.group not in INTEGER_GROUPS:
        return False
    return scheme == integers(bits, scales.group, scales.precision)


def _rotated(base: Scheme) -> Scheme:
    summary = f"{base.name}, balanced and rotated"
    return replace(base, name=f"{base.name}_rot", rotated=True, summary=summary, aliases=())


def _rfi(values: Table | Integers, search: Search, kind: str) -> Scheme:
    summary = f"{kind}, a signed int8 scale per 32, balanced and rotated"
    return Scheme(f"rfi{values.bits}", values, Int8Scales(32), rotated=True, search=search, summary=summary)


def _tcq(bits: int, window: int, multiplier: int) -> Scheme:
    return Scheme(
        f"tcq{bits}",
        TrellisCodec(bits, window, multiplier),
        input_transform=SignedHadamard(),
        output_transform=SignedHadamard(runwise=True),
        summary="trellis-coded tiles, balanced and rotated on both sides",
    )


BUILT_IN = (
    *(FP8_BLOCK, FP8_CHANNEL, MXFP4, NVFP4, MXFP4_16, RFA),
    *map(_rotated, (MXFP4, MXFP4_16, RFA)),
    # Rotated weights are nearly Gaussian, so these were fitted to Gaussian ones: the tables by alternating the
    # search with least squares, the targets greedily.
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
# Another package may have had one of these names first, and keeps it.
NEWER = (
    *(integers(4, group) for group in INTEGER_GROUPS),
    integers(8, 32),
    # The multipliers were searched for the least error on Gaussian weights.
    *itertools.starmap(_tcq, [(2, 12, 0x9691514D), (3, 13, 0x97AFE92F), (4, 14, 0x8D8C2CA9), (5, 14, 0x3E1F7832)]),
)
