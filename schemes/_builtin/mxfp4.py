from dataclasses import replace

from .._scales import E8M0Scales
from .._scheme import Scheme, Search
from .._values import E2M1

MXFP4 = Scheme(
    "mxfp4",
    E2M1,
    E8M0Scales(32),
    search=Search(steps=(0, 1, 2)),
    summary="OCP MXFP4: E2M1 values, a power-of-two scale per 32",
)
MXFP4_ROT = replace(MXFP4, name="mxfp4_rot", rotated=True, summary="mxfp4, balanced and rotated")

SCHEMES = (MXFP4, MXFP4_ROT)
