"""Decodes trellis-coded tiles in registers. `repack._trellis_planes` has their layout, and `format_of` `W.table`."""

import triton
import triton.language as tl

from .tiles import interleave

# Each of a hash's bytes counts 64 times, so the sum's second byte is the value plus 128, and its third is zero.
_TWO_BYTES = tl.constexpr("""{
    .reg .b32 a, b;
    dp4a.u32.u32 a, $1, 0x40404040, 192;
    dp4a.u32.u32 b, $2, 0x40404040, 192;
    prmt.b32 $0, a, b, 0x6521;
}""")
# With 0x8000 more, that byte is the value itself.
_FOUR_INT8 = tl.constexpr("""{
    .reg .b32 a, b, c;
    dp4a.u32.u32 a, $1, 0x40404040, 0x80C0;
    dp4a.u32.u32 b, $2, 0x40404040, 0x80C0;
    prmt.b32 a, a, b, 0x51;
    dp4a.u32.u32 b, $3, 0x40404040, 0x80C0;
    dp4a.u32.u32 c, $4, 0x40404040, 0x80C0;
    prmt.b32 b, b, c, 0x51;
    prmt.b32 $0, a, b, 0x5410;
}""")
# Subnormal bfloat16 weights are so small that the inputs must be scaled up.
BFLOAT16_INPUT_GAIN = tl.constexpr(2.0**70)


@triton.jit
def ring_starts(Codes: tl.tensor, row: tl.tensor, W: tl.constexpr) -> tl.tuple:
    """Where each row starts, and the row that follows it in its tiles' rings."""
    span: tl.constexpr = W.k // 32 // W.panels
    tiles = Codes + row // 16 * (16 * W.words)
    return tiles + row % 16 * span, tiles + (row + 1) % 16 * span


@triton.jit
def _zip(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    return interleave((even, odd))


@triton.jit
def _prmt(low: tl.tensor, high: tl.tensor, PICK: tl.constexpr) -> tl.tensor:
    operands = [low, high, tl.zeros_like(low) + PICK]
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", operands, tl.uint32, True, 1)


@triton.jit
def _streams(
    rows: tl.tensor, next_rows: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr
) -> tl.tuple:
    """Four words [BLOCK_N, tiles]: the bits of a tile's row, then the next row's first 16, then anything."""
    span: tl.constexpr = W.k // 32 // W.panels
    count: tl.constexpr = BLOCK_K // 32
    run: tl.constexpr = min(count, span)
    # With an axis for the panels, neighbouring threads read neighbouring rows, as they lie in memory.
    panel = step * count // span + tl.arange(0, count // run)[None, :, None]
    offsets = panel * (span * 16 * W.bits) + tl.arange(0, run)[None, None, :] + step % (span // run) * run
    planes: tl.tuple = ()
    for plane in tl.static_range(W.bits + 1):
        pointers = (rows + plane * 16 * span if plane < W.bits else next_rows)[:, None, None] + offsets
        words = tl.load(pointers) if W.k % BLOCK_K == 0 else tl.load(pointers, panel < W.panels, other=0)
        planes += (tl.reshape(words, [rows.shape[0], count]).to(tl.uint32, bitcast=True),)
    streams: tl.tuple = ()
    for word in tl.static_range(4):
        if 2 * word >= W.bits:
            streams += (_zip(planes[W.bits], planes[W.bits] >> 16),)
        elif W.vendor == "nvidia":
            low, high = planes[2 * word], planes[2 * word + 1]
            streams += (_zip(_prmt(low, high, 0x5410), _prmt(low, high, 0x7632)),)
        else:
            low, high = planes[2 * word], planes[2 * word + 1]
            streams += (_zip(low & 0xFFFF | high << 16, low >> 16 | high & 0xFFFF0000),)
    return streams


@triton.jit
def _shifted(streams: tl.tuple, AT: tl.constexpr) -> tl.tensor:
    return streams[AT // 32] if AT % 32 == 0 else streams[AT // 32] >> AT % 32 | streams[AT // 32 + 1] << 32 - AT % 32


@triton.jit
def _windows(streams: tl.tuple, FIRST: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Of every other column, from FIRST on."""
    windows: tl.tuple = ()
    for at in tl.static_range(FIRST * W.bits, 16 * W.bits, 2 * W.bits):
        if W.vendor == "nvidia" and W.bits % 2 == 0 and at + 8 < 16 * W.bits:
            # Windows that lie whole bytes apart share a shift and a mask. The masked byte's sign supplies the zeros.
            low = _shifted(streams, at // 32 * 32 + at % 8)
            high = _shifted(streams, (at + 8) // 32 * 32 + at % 8) & (2 ** (W.table[0] - 8) - 1) * 0x01010101
            windows += (_prmt(low, high, 0xCC40 + (at // 8 + 1) % 4 * 16 + at // 8 % 4),)
        elif at % 32 + W.table[0] <= 32:
            windows += (streams[at // 32] >> at % 32 & 2 ** W.table[0] - 1,)
        else:
            windows += (_shifted(streams, at) & 2 ** W.table[0] - 1,)
    return interleave(windows)


@triton.jit
def _byte_sums(windows: tl.tensor, PLUS: tl.constexpr, W: tl.constexpr) -> tl.tensor:
    """Of the windows' hashes."""
    zero = tl.zeros_like(windows)
    if W.vendor == "amd" and len(W.table) == 4:  # Two 24-bit multiplies take half as long as one of 32 bits.
        factors = [zero + W.table[3], windows * W.table[2]]
        hashes = tl.inline_asm_elementwise("v_mul_u32_u24 $0, $1, $2", "=v,v,v", factors, tl.uint32, True, 1)
    else:
        hashes = windows * W.table[1]
    if W.vendor == "amd":
        sums = tl.inline_asm_elementwise("v_sad_u8 $0, $1, 0, $2", "=v,v,v", [hashes, zero + PLUS], tl.uint32, True, 1)
    else:
        pairs = (hashes & 0x00FF00FF) + (hashes >> 8 & 0x00FF00FF)
        sums = (pairs * 0x00010001 >> 16) + PLUS
    return sums


@triton.jit
def trellis_tile(
    rows: tl.tensor, next_rows: tl.tensor, step: tl.tensor, W: tl.constexpr, BLOCK_K: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """`code.values` specifies it. NVIDIA's 16-bit floats get it plus 128, as subnormals (`without_offset`)."""
    streams = _streams(rows, next_rows, step, W, BLOCK_K)
    windows = _zip(_windows(streams, 0, W), _windows(streams, 1, W))
    if W.vendor == "nvidia" and tl.int8 == DTYPE:
        tile = tl.inline_asm_elementwise(_FOUR_INT8, "=r,r,r,r,r", [windows * W.table[1]], tl.int8, True, 4)
    elif W.vendor == "nvidia" and tl.float32 != DTYPE:
        tile = tl.inline_asm_elementwise(_TWO_BYTES, "=r,r,r", [windows * W.table[1]], DTYPE.value, True, 2)
    else:
        tile = _byte_sums(windows, 2**32 + 3 - 512, W).to(tl.int32, bitcast=True) >> 2
        if tl.bfloat16 == DTYPE:  # Nothing is left to round, which AMD's cards would do in software.
            tile = (tile.to(tl.float32).to(tl.int32, bitcast=True) >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    return tile.to(DTYPE)


@triton.jit
def without_offset(products: tl.tensor, input_sums: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Products [BLOCK_N, BLOCK_M] with subnormal weights, as those with the values. The main loop saves a tenth."""
    if tl.bfloat16 == DTYPE:
        products, input_sums = products * (2.0**133 / BFLOAT16_INPUT_GAIN), input_sums / BFLOAT16_INPUT_GAIN
    else:
        products *= 2.0**24
    return products - 128 * input_sums[None, :]
