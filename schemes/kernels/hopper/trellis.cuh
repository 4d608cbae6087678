// Decodes a trellis code, as triton/trellis.py does.

#include "weights.cuh"

// A row of two neighbouring tiles: its word of each plane, then the next row's first.
typedef const u32* TrellisRow;

// Of a tile's row: its own bits, then the next row's first 16, then anything.
INLINE u32 stream_word(TrellisRow row, int tile, int i) {
    return 2 * i < BITS ? prmt(row[2 * i], row[2 * i + 1], tile ? 0x7632 : 0x5410) : row[BITS] >> 16 * tile;
}

// At least `count` of those bits, from `at` on.
INLINE u32 stream_bits(TrellisRow row, int tile, int at, int count) {
    const u32 low = stream_word(row, tile, at / 32);
    return at % 32 + count <= 32 ? low >> at % 32 : __funnelshift_r(low, stream_word(row, tile, at / 32 + 1), at % 32);
}

INLINE u32 window(TrellisRow row, int column) {
    const int tile = column / 16, at = column % 16 * BITS;
    if (BITS % 2 || at + 8 >= 16 * BITS) return stream_bits(row, tile, at, WINDOW) & (1 << WINDOW) - 1;
    // Windows that lie whole bytes apart share a shift and a mask. The masked byte's sign supplies the zeros.
    const u32 low = stream_bits(row, tile, at / 32 * 32 + at % 8, 32);
    const u32 high = stream_bits(row, tile, (at + 8) / 32 * 32 + at % 8, 32) & ((1 << WINDOW - 8) - 1) * 0x01010101u;
    return prmt(low, high, 0xCC40 + (at / 8 + 1) % 4 * 16 + at / 8 % 4);
}

// Picks bytes of two neighbouring weights' sums, which from the second byte on are the value plus 128 plus `plus`.
INLINE u32 trellis_pair(TrellisRow row, int column, u32 plus, u32 selectors) {
    const auto sum = [&](int own) { return dp4a(window(row, own) * MULTIPLIER, 0x40404040, 192 + (plus << 8)); };
    return prmt(sum(column), sum(column + 1), selectors);
}
