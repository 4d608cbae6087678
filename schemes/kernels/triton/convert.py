"""Turns words of four bytes into four scaled weights. A byte is E4M3, or stands for itself less ZERO."""

import triton
import triton.language as tl

from .tiles import interleave


def _two_pairs(before: str, each: str, picks: tuple[str, str] = ("0x4140", "0x4342")) -> tl.constexpr:
    """$4 is the word, $5 its scale, and $6 holds ZERO in both halves."""
    pairs = (f"{each.format(pick)} mov.b32 {{${2 * i}, ${2 * i + 1}}}, pair;" for i, pick in enumerate(picks))
    return tl.constexpr(f"{{.reg .b32 scale, offset, pair, constant; {before} {''.join(pairs)}}}")


# A byte b under a zero byte is the bfloat16 b * 2^-133, so one multiply-add removes ZERO and applies the
# scale. The scale comes in times 2^111, and the weights go out times 2^-22.
_TO_BFLOAT16 = _two_pairs(
    "cvt.rn.bf16x2.f32 scale, $5, $5; or.b32 offset, $6, 0x80008000; mov.b32 constant, 0x80008000;"
    "fma.rn.bf16x2 offset, scale, offset, constant;",
    "prmt.b32 pair, $4, 0, {}; fma.rn.bf16x2 pair, pair, scale, offset;",
)
# E4M3's bits in a bfloat16's places are its value times 2^-120. The scale comes in times 2^98.
_FLOAT8_TO_BFLOAT16 = _two_pairs(
    "cvt.rn.bf16x2.f32 scale, $5, $5; mov.b32 constant, 0x80008000;",
    "prmt.b32 pair, $4, 0, {}; shl.b32 pair, pair, 4; and.b32 pair, pair, 0x87F087F0;"
    "fma.rn.bf16x2 pair, pair, scale, constant;",
    ("0x9180", "0xB3A2"),
)
# Under the byte 0x64 it is the float16 1024 + b.
_FLOAT16_TERMS = "cvt.rn.f16x2.f32 scale, $5, $5; or.b32 offset, $6, 0x64006400;"
_FLOAT16_PAIR = "prmt.b32 pair, $4, 0x64, {}; sub.f16x2 pair, pair, offset;"
_TO_FLOAT16 = _two_pairs(_FLOAT16_TERMS, f"{_FLOAT16_PAIR} mul.f16x2 pair, pair, scale;")
# Adding 1536 rounds to an integer, which is then the low byte.
_TO_LOW_BYTES = _two_pairs(
    f"{_FLOAT16_TERMS} mov.b32 constant, 0x66006600;", f"{_FLOAT16_PAIR} fma.rn.f16x2 pair, pair, scale, constant;"
)
_OPERANDS = tl.constexpr("=h,=h,=h,=h,r,f,r")
_FOUR_BFLOAT16, _FOUR_FLOAT16 = tl.constexpr([tl.bfloat16] * 4), tl.constexpr([tl.float16] * 4)
BFLOAT16_SHRINK = tl.constexpr(2.0**22)


@triton.jit
def low_bytes(tile: tl.tensor) -> tl.tensor:
    """Of a 16-bit tile, on NVIDIA's cards."""
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, 0x6420;", "=r,r,r", [tile], tl.int8, True, 4)


@triton.jit
def float8(top_byte: tl.tensor) -> tl.tensor:
    """E4M3 by way of float32's bits, since not every card converts it."""
    return ((top_byte >> 4) & -0x78100000).to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _on_nvidia(
    words: tl.tensor, scale: tl.tensor, ZERO: tl.constexpr, W: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    if tl.bfloat16 == DTYPE:
        scale *= 2.0**98 if W.kind == "float8_e4m3" else 2.0**111
    operands = [words, scale, tl.zeros_like(words) + ZERO * 0x10001]
    if tl.bfloat16 == DTYPE:
        code: tl.constexpr = _FLOAT8_TO_BFLOAT16 if W.kind == "float8_e4m3" else _TO_BFLOAT16
        tile = interleave(tl.inline_asm_elementwise(code, _OPERANDS, operands, _FOUR_BFLOAT16, True, 1))
    elif tl.float16 == DTYPE:
        tile = interleave(tl.inline_asm_elementwise(_TO_FLOAT16, _OPERANDS, operands, _FOUR_FLOAT16, True, 1))
    else:
        tile = interleave(tl.inline_asm_elementwise(_TO_LOW_BYTES, _OPERANDS, operands, _FOUR_FLOAT16, True, 1))
        tile = low_bytes(tile)
    return tile


@triton.jit
def _weight(words: tl.tensor, AT: tl.constexpr, scale: tl.tensor, ZERO: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    if W.kind == "float8_e4m3":
        weight = float8(words << 24 - AT) * scale
    else:
        weight = (words.to(tl.uint32, bitcast=True) >> AT & 255).to(tl.float32) * scale + scale * -ZERO
    return weight


@triton.jit
def weights(words: tl.tensor, scale: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """[N, K / 4] to [N, K]. In bfloat16, those of NVIDIA's cards are BFLOAT16_SHRINK times too small."""
    ZERO: tl.constexpr = 128 if W.kind == "table" else 2 ** (W.bits - 1)
    # An FP8 block's scale may be too small for float16.
    if W.vendor == "nvidia" and tl.float32 != DTYPE and (W.kind != "float8_e4m3" or tl.bfloat16 == DTYPE):
        tile = _on_nvidia(words, scale, ZERO, W, DTYPE)
    else:
        tile = interleave([_weight(words, at, scale, ZERO, W) for at in (0, 8, 16, 24)])
        if tl.int8 == DTYPE:
            tile = nearest_int8(tile)
        elif W.vendor == "amd" and tl.bfloat16 == DTYPE:
            # Most of these cards round in software. Ties away from zero need one addition, where even ones need four.
            tile = (tile.to(tl.int32, bitcast=True) + 0x8000 >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return tile.to(DTYPE)


@triton.jit
def nearest_int8(tile: tl.tensor) -> tl.tensor:
    """Beside 1.5 * 2^23, a float32 keeps whole numbers only."""
    return (tile + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def reciprocal(balance: tl.tensor) -> tl.tensor:
    """From float16 to float32, in half the instructions of a division, which guards a wider range."""
    value = balance.to(tl.float32)
    root = tl.rsqrt(value * value)
    return value * root * root
