from schemes.codecs.scalar.scales import E4M3Scales
from schemes.codecs.scalar.values import E2M1
from schemes.scheme import Scheme, Search

NVFP4 = Scheme(
    "nvfp4",
    E2M1,
    E4M3Scales(16),
    search=Search(steps=(0, -2, -1, 1, 2, 3, 4, 5, 6)),
    summary="NVFP4: E2M1 values, an E4M3 scale per 16",
)

SCHEMES = (NVFP4,)
