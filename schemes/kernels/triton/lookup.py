"""Table look-ups in registers: a table's 16 bytes fill four words, and byte permutes pick from them.

`W` is a `WeightLayout`; `repack.format_of` says what its table holds.
"""

import triton
import triton.language as tl

# A selector with its top bit set copies the sign of the byte that it picks, which for a distance is 0. So each
# permute answers for its own half of the table, and gives nothing for the other.
# The two lane masks have no bit in common. Mixing them in keeps the assembler from seeing constants, which it
# would rebuild before each use, and keeps the sums off the busy integer unit.
_SIXTEEN_ENTRIES = tl.constexpr("""{
    .reg .b32 own, other, a, b, t0, t2, side, opposite;
    mov.u32 a, %lanemask_eq;
    mov.u32 b, %lanemask_lt;
    lop3.b32 t0, a, b, $3, 0xEA;
    lop3.b32 t2, a, b, $5, 0xEA;
    lop3.b32 side, a, b, $8, 0xEA;
    neg.s32 opposite, side;
    xor.b32 other, $2, 0x88888888;
    shr.u32 own, $2, 16;
    prmt.b32 a, t0, $4, $2;
    prmt.b32 b, t2, $6, other;
    mad.lo.s32 a, a, side, $7;
    mad.lo.s32 $0, b, opposite, a;
    shr.u32 other, other, 16;
    prmt.b32 a, t0, $4, own;
    prmt.b32 b, t2, $6, other;
    mad.lo.s32 a, a, side, $7;
    mad.lo.s32 $1, b, opposite, a;
}""")
_EIGHT_ENTRIES = tl.constexpr("""{
    .reg .b32 own, a, b, t0;
    mov.u32 a, %lanemask_eq;
    mov.u32 b, %lanemask_lt;
    lop3.b32 t0, a, b, $3, 0xEA;
    shr.u32 own, $2, 16;
    prmt.b32 $0, t0, $4, $2;
    prmt.b32 $1, t0, $4, own;
}""")
_TWO_WORDS = tl.constexpr([tl.int32] * 2)


@triton.jit
def entries_on_nvidia(nibbles: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Two words, for the first four nibbles and the last. A table of 16 needs its `_halves`."""
    zero = tl.zeros_like(nibbles)
    if W.bits == 4:
        d0, d1, d2, d3, middle, side = [zero + W.table[i] for i in (4, 5, 6, 7, 8, 9)]
        operands = [nibbles, d0, d1, d2, d3, middle, side]
        words = tl.inline_asm_elementwise(_SIXTEEN_ENTRIES, "=r,=r,r,r,r,r,r,r,r", operands, _TWO_WORDS, True, 1)
    else:
        operands = [nibbles, zero + W.table[0], zero + W.table[1]]
        words = tl.inline_asm_elementwise(_EIGHT_ENTRIES, "=r,=r,r,r,r", operands, _TWO_WORDS, True, 1)
    return words[0], words[1]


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
            index = selectors >> 8 * i
            picked |= (tl.where(index & 4 != 0, high, low) >> (index & 3) * 8 & 255) << 8 * i
    return picked


@triton.jit
def _four_entries(codes: tl.tensor, W: tl.constexpr) -> tl.tensor:
    """For the code in the low nibble of each byte."""
    zero, low = tl.zeros_like(codes), codes & 0x07070707
    picked = _permute(zero + W.table[0], zero + W.table[1], low, W)
    if W.bits == 4:
        second = _permute(zero + W.table[2], zero + W.table[3], low, W)
        picked = _permute(picked, second, ((codes >> 1) & 0x04040404) | 0x03020100, W)
    return picked


@triton.jit
def entries(nibbles: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """On any device. Two words, for the even nibbles and the odd."""
    return _four_entries(nibbles, W), _four_entries(nibbles >> 4, W)
