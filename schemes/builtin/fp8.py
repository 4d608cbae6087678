from schemes.codecs.scalar.scales import BlockScales
from schemes.codecs.scalar.values import Float8
from schemes.scheme import Scheme

FP8_BLOCK = Scheme("fp8_block", Float8(), BlockScales(128, 128), summary="E4M3 values, a scale per 128 x 128")
FP8_CHANNEL = Scheme(
    "fp8_channel", Float8(), BlockScales(1, 0), summary="E4M3 values, a scale per row", aliases=("ptpc_fp8",)
)

SCHEMES = (FP8_BLOCK, FP8_CHANNEL)
