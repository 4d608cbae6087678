from dataclasses import replace

from schemes.codecs.scalar.scales import E8M0Scales
from schemes.codecs.scalar.values import E2M1
from schemes.scheme import Scheme, Search

MXFP4 = Scheme(
    "mxfp4",
    E2M1,
    E8M0Scales(32),
    search=Search(steps=(0, 1, 2)),
    summary="OCP MXFP4: E2M1 values, a power-of-two scale per 32",
)
MXFP4_ROT = replace(MXFP4, name="mxfp4_rot", rotated=True, summary="mxfp4, balanced and rotated")

SCHEMES = (MXFP4, MXFP4_ROT)
