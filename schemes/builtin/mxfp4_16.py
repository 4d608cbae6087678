from dataclasses import replace

from schemes.codecs.scalar.scales import Float16Scales
from schemes.codecs.scalar.values import IQ4_NL
from schemes.scheme import Scheme, Search

# Placed by greedy search on Gaussian, heavy-tailed and real weights.
TARGETS = (-1.06, -1.01, -0.96, -0.84, 0.8, 0.96, 1.01, 1.07)

MXFP4_16 = Scheme(
    "mxfp4_16",
    IQ4_NL,
    Float16Scales(16),
    search=Search(TARGETS),
    summary="IQ4_NL table, a signed float16 scale per 16",
)
MXFP4_16_ROT = replace(MXFP4_16, name="mxfp4_16_rot", rotated=True, summary="mxfp4_16, balanced and rotated")

SCHEMES = (MXFP4_16, MXFP4_16_ROT)
