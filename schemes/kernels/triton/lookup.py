"""Table look-ups in registers: a table's 16 bytes fill four words, and byte permutes pick from them.

`W` is a `WeightLayout`; `repack.format_of` says what its table holds.
"""

import triton
import triton.language as tl

# A selector with its top bit set copies the sign of the byte that it picks, which for a distance is 0. So each
# permute answers for its own half of the table, and gives nothing for the other.
# The two lane masks have no bit in common. Mixing them in keeps the assembler from seeing constants, which it
# would rebuild before each use, and keeps the sums off the busy integer unit.
_EIGHT_BYTES = """
    .reg .b32 own, other, a, b, first, second, scale, offset, r0, r1, r2, r3, t0, t2, side, opposite;
    mov.u32 a, %lanemask_eq;
    mov.u32 b, %lanemask_lt;
    lop3.b32 t0, a, b, $10, 0xEA;
    lop3.b32 t2, a, b, $12, 0xEA;
    lop3.b32 side, a, b, $15, 0xEA;
    neg.s32 opposite, side;
    xor.b32 other, $8, 0x88888888;
    prmt.b32 a, t0, $11, $8;
    prmt.b32 b, t2, $13, other;
    mad.lo.s32 first, a, side, $14;
    mad.lo.s32 first, b, opposite, first;
    shr.u32 own, $8, 16;
    shr.u32 other, other, 16;
    prmt.b32 a, t0, $11, own;
    prmt.b32 b, t2, $13, other;
    mad.lo.s32 second, a, side, $14;
    mad.lo.s32 second, b, opposite, second;
"""
_PAIRS = (("r0", "first", "0x4140"), ("r1", "first", "0x4342"), ("r2", "second", "0x4140"), ("r3", "second", "0x4342"))
_RESULTS = "".join(f"mov.b32 {{${2 * i}, ${2 * i + 1}}}, r{i};" for i in range(4))

# A byte b under a zero byte is the bfloat16 b * 2^-133, so one multiply-add removes the 128 and applies the
# scale. The scale comes in times 2^111, and the weights go out times 2^-22.
_TO_BFLOAT16 = tl.constexpr(
    f"{{{_EIGHT_BYTES} cvt.rn.bf16x2.f32 scale, $9, $9; mov.b32 a, 0x80808080; mov.b32 b, 0x80008000;"
    "fma.rn.bf16x2 offset, scale, a, b;"
    + "".join(f"prmt.b32 {r}, {word}, 0, {pick}; fma.rn.bf16x2 {r}, {r}, scale, offset;" for r, word, pick in _PAIRS)
    + f"{_RESULTS}}}"
)
# Under the byte 0x64 it is the float16 1024 + b.
_TO_FLOAT16 = tl.constexpr(
    f"{{{_EIGHT_BYTES} cvt.rn.f16x2.f32 scale, $9, $9; mov.b32 offset, 0x64806480;"
    + "".join(
        f"prmt.b32 {r}, {word}, 0x64, {pick}; sub.f16x2 {r}, {r}, offset; mul.f16x2 {r}, {r}, scale;"
        for r, word, pick in _PAIRS
    )
    + f"{_RESULTS}}}"
)
_OPERANDS = tl.constexpr("=h,=h,=h,=h,=h,=h,=h,=h,r,f,r,r,r,r,r,r")
_EIGHT_BFLOAT16, _EIGHT_FLOAT16 = tl.constexpr([tl.bfloat16] * 8), tl.constexpr([tl.float16] * 8)
BFLOAT16_SHRINK = tl.constexpr(2.0**22)


@triton.jit
def interleave(w: tl.tuple) -> tl.tensor:
    """Eight tiles [N, K / 8] to one [N, K], whose column 8i + j is column i of `w[j]`."""
    even, odd = tl.join(tl.join(w[0], w[4]), tl.join(w[2], w[6])), tl.join(tl.join(w[1], w[5]), tl.join(w[3], w[7]))
    return tl.reshape(tl.join(even, odd), [w[0].shape[0], w[0].shape[1] * 8])


@triton.jit
def nibbles_on_nvidia(words: tl.tensor, scale: tl.tensor, W: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """Eight scaled weights from each word, for a table that has `_halves`."""
    zero = tl.zeros_like(words)
    d0, d1, d2, d3, middle, side = [zero + W.table[i] for i in (4, 5, 6, 7, 8, 9)]
    operands = [words, scale, d0, d1, d2, d3, middle, side]
    if tl.bfloat16 == DTYPE:
        weights = tl.inline_asm_elementwise(_TO_BFLOAT16, _OPERANDS, operands, _EIGHT_BFLOAT16, True, 1)
    else:
        weights = tl.inline_asm_elementwise(_TO_FLOAT16, _OPERANDS, operands, _EIGHT_FLOAT16, True, 1)
    return interleave(weights)


@triton.jit
def _byte(low: tl.tensor, high: tl.tensor, index: tl.tensor) -> tl.tensor:
    return (tl.where(index >= 4, high, low) >> (index & 3) * 8) & 255


@triton.jit
def _permute(low: tl.tensor, high: tl.tensor, selectors: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """Each selector byte, 0 to 7, picks one of the bytes of the two words."""
    if W.vendor == "amd":
        picked = tl.inline_asm_elementwise(
            "v_perm_b32 $0, $1, $2, $3", "=v,v,v,v", [high, low, selectors], tl.int32, True, 1
        )
    else:
        picked = tl.zeros_like(selectors)
        for i in tl.static_range(4):
            picked |= _byte(low, high, (selectors >> 8 * i) & 7) << 8 * i
    return picked


@triton.jit
def _four_entries(codes: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """For the code in the low nibble of each byte."""
    zero, low = tl.zeros_like(codes), codes & 0x07070707
    first = _permute(zero + W.table[0], zero + W.table[1], low, W)
    second = _permute(zero + W.table[2], zero + W.table[3], low, W)
    return _permute(first, second, ((codes >> 1) & 0x04040404) | 0x03020100, W)


@triton.jit
def _scaled(entries: tl.tensor, BYTE: tl.constexpr, scale: tl.tensor) -> tl.tensor:
    return (((entries >> 8 * BYTE) & 255).to(tl.float32) - 128.0) * scale


@triton.jit
def nibbles(words: tl.tensor, scale: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """The same as float32, on any device."""
    entries = _four_entries(words, W), _four_entries(words >> 4, W)
    return interleave([_scaled(entries[i % 2], i // 2, scale) for i in (0, 1, 2, 3, 4, 5, 6, 7)])


@triton.jit
def small_table(codes: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """For tables of up to eight entries."""
    zero = tl.zeros_like(codes)
    return (_byte(zero + W.table[0], zero + W.table[1], codes) - 128).to(tl.float32)
