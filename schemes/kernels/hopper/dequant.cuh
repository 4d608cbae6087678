// Dequantizes a lane's share of a step in registers, to 16-bit floats or to int8, as triton/dequant.py does.

#include "trellis.cuh"

// The products come out this many times too small. With an OFFSET, a trellis's values plus 128 enter the MMA as they
// are, as subnormals, and piece.cuh scales bfloat16 inputs up.
constexpr float SHRINK = OFFSET ? (BFLOAT16 ? 0x1p63f : 0x1p24f) : BFLOAT16_WEIGHTS ? 0x1p22f : 1.0f;
constexpr int ZERO = VALUES == integers ? 1 << BITS - 1 : 128;  // the byte that stands for 0

INLINE float scale_value(u32 stored) {
    if constexpr (SCALES == scales_none) return 1.0f;
    else if constexpr (SCALES == scales_int8) return (signed char)stored;
    else if constexpr (SCALES == scales_float16) return from_float16(stored);
    else if constexpr (SCALES == scales_bfloat16) return __uint_as_float(stored << 16);
    else if constexpr (SCALES == scales_float32) return __uint_as_float(stored);
    else if constexpr (SCALES == scales_e8m0) return __uint_as_float((stored & 255) << 23);
    else return __uint_as_float((stored & 127) << 20) * 0x1p120f;
}

// For `fma_pair`. triton/convert.py explains the constants.
INLINE u32 scale_terms(float scale) {
    if (!BFLOAT16_WEIGHTS) return weight_pair(scale, INT8 ? 1536.0f : 0.0f);
    if (VALUES == float8_e4m3) return weight_pair(scale * 0x1p98f, 0.0f);
    return weight_pair(scale * 0x1p111f, scale * (ZERO * -0x1p-22f));
}

// Above a byte, this makes the float16 1024 + byte.
constexpr u32 TOP_BYTE = BFLOAT16_WEIGHTS || OFFSET ? 0 : 0x64;
INLINE u32 centred(u32 pair) { return BFLOAT16_WEIGHTS ? pair : fma_pair(pair, 0xE400u + ZERO << 16 | 0x3C00); }

// Four bytes to four weights.
INLINE uint2 scaled(u32 bytes, u32 terms) {
    if (VALUES == float8_e4m3) {
        const auto widened = [&](u32 selectors) { return prmt(bytes, 0, selectors) << 4 & 0x87F087F0; };
        return {fma_pair(widened(0x9180), terms), fma_pair(widened(0xB3A2), terms)};
    }
    const u32 low = prmt(bytes, TOP_BYTE, 0x4140), high = prmt(bytes, TOP_BYTE, 0x4342);
    return {fma_pair(centred(low), terms), fma_pair(centred(high), terms)};
}

// The entries plus 128; for 16 of them, `repack._halves`.
struct Table {
    u32 words[4], middle;
    int side, opposite;

    // Through a shuffle, or the assembler would fetch each from the arguments again before every use.
    INLINE Table(const Arguments& a) {
        if (VALUES != table) return;
#pragma unroll
        for (int i = 0; i < (BITS == 4 ? 4 : 2); i++) words[i] = held(a.table[i]);
        if (BITS == 4) middle = held(a.table[4]), side = a.table[5], opposite = held(-side);
    }

    static INLINE u32 held(u32 value) { return __shfl_xor_sync(~0u, value + threadIdx.z, 1); }

    // Of a word's first four nibbles, or its last.
    INLINE u32 entries(u32 nibbles, int half) const {
        const u32 low = prmt(words[0], words[1], nibbles >> 16 * half);
        if (BITS < 4) return low;
        return prmt(words[2], words[3], (nibbles ^ 0x88888888) >> 16 * half) * opposite + (low * side + middle);
    }
};

// 32 columns of each of the lane's rows. If x is ORDERED to suit them they are neighbours. If not, they are those
// that the MMA deals to the lane: two of every eight.
class Share {
    static constexpr int WORDS = BITS / PLANES, LANE = VALUES == table ? 4 : 8,
                         TERMS = !ORDERED ? BLOCK_K / GROUP : GROUP == 16 ? 2 : 1;
    struct alignas(WORDS < 4 ? 4 * WORDS : 16) Words {
        u32 own[WORDS];
    };

    u32 words[LANE_ROWS][ORDERED ? BITS + 1 : 8], terms[LANE_ROWS][TERMS];

    // For 4 and 8 bits: the lane's four codes among a row's i-th 16, in nibbles for a table, else in bytes.
    static INLINE u32 dealt_codes(const u8* row, int i) {
        const u32 quarter = threadIdx.x % 4, halves = quarter % 2 ? 0x7632 : 0x5410;
        const u32* own = (const u32*)row + 4 * i + quarter / 2;
        if (BITS == 8) return prmt(own[0], own[2], halves);
        const uint4 four = ((const uint4*)row)[i / 2];
        const u32 first = i % 2 ? four.z : four.x, second = i % 2 ? four.w : four.y;
        if (VALUES == table) return prmt(first, second, 0x40 + 0x11 * quarter);
        return prmt(first, second, halves) >> quarter / 2 * 4 & 0x0F0F0F0F;
    }

    INLINE void load_codes(const Step& step, int j) {
        const u32 g = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
#pragma unroll
        for (int i = 0; i < (ORDERED ? BITS : 8); i++) {
            if constexpr (ORDERED) words[j][i] = ((const Words*)step.row(i / WORDS, j, g))[quarter].own[i % WORDS];
            else words[j][i] = dealt_codes(step.row(0, j, g), i);
        }
        if constexpr (VALUES == trellis) {
            constexpr u32 RING = 16 / LANE_ROWS;  // A tile's last row is followed by its first.
            const u8* next = j + 1 < LANE_ROWS ? step.row(0, j + 1, g) : step.row(0, 0, g - g % RING + (g + 1) % RING);
            words[j][BITS] = ((const u32*)next)[quarter];
        }
    }

    // Each lane works out its own quarter's terms, and fetches any others from its neighbours.
    INLINE void load_terms(const u8* row, int j, float factor) {
        constexpr int OWN = GROUP == 16 ? 2 : 1, SIZE = OWN * SCALE_SIZE;
        const u8* place = row + threadIdx.x % 4 * 32 / GROUP * SCALE_SIZE;
        const u32 stored = SIZE == 4 ? *(const u32*)place : SIZE == 2 ? *(const unsigned short*)place : *place;
#pragma unroll
        for (int i = 0; i < TERMS; i++) {
            const u32 own = scale_terms(scale_value(stored >> i % OWN * 8 * SCALE_SIZE) * factor);
            terms[j][i] = ORDERED || TERMS == 1 ? own : __shfl_sync(~0u, own, i * GROUP / 32, 4);
        }
    }

    // The i-th word of codes, one in each nibble for a table, else in each byte. It undoes `repack._planes`.
    INLINE u32 field(int j, int i) const {
        constexpr int FIELDS = PLANES * LANE / BITS;
        constexpr u32 ONES = LANE == 4 ? 0x11111111 : 0x01010101;
        const int at = i % FIELDS * BITS, own = at / LANE * WORDS + i / FIELDS, room = LANE - at % LANE;
        if (BITS == LANE) return words[j][own];
        const u32 low = words[j][own] >> at % LANE & ((1 << min(BITS, room)) - 1) * ONES;
        return BITS <= room ? low : low | words[j][own + WORDS] << room & ((1 << BITS) - (1 << room)) * ONES;
    }

    // The i-th four weights.
    INLINE uint2 floats(const Table& lookup, int j, int i) const {
        if (VALUES == trellis) {
            const auto pair = [&](int column) {
                const u32 bytes = trellis_pair(words[j], column, TOP_BYTE << 8, 0x6521);
                if (OFFSET) return bytes;
                return BFLOAT16_WEIGHTS ? fma_pair(bytes, terms[j][0]) : centred(bytes);
            };
            return {pair(4 * i), pair(4 * i + 2)};
        }
        const u32 codes = ORDERED ? field(j, VALUES == table ? i / 2 : i) : words[j][i];
        return scaled(VALUES == table ? lookup.entries(codes, ORDERED ? i % 2 : 0) : codes, terms[j][i * TERMS / 8]);
    }

    INLINE u32 int8s(const Table& lookup, int j, int i) const {
        if (VALUES == trellis) {
            return prmt(trellis_pair(words[j], 4 * i, 128, 0x51), trellis_pair(words[j], 4 * i + 2, 128, 0x51), 0x5410);
        }
        const uint2 rounded = floats(lookup, j, i);
        return prmt(rounded.x, rounded.y, 0x6420);
    }

  public:
    // The step has that `number` along K. The factors fit the rows to int8.
    INLINE Share(const Step& step, u32 k, int number, const float* factors = nullptr) {
#pragma unroll
        for (int j = 0; j < LANE_ROWS; j++) {
            load_codes(step, j);
            load_terms(step.scales[j][threadIdx.x % 32 / 4] + scales_offset(k, number, j), j, INT8 ? factors[j] : 1.0f);
        }
    }

    // What the lane gives of its j-th row to the step's i-th MMA: four 16-bit weights, or eight in int8.
    INLINE uint2 operand(const Table& lookup, int j, int i) const {
        return INT8 ? uint2{int8s(lookup, j, 2 * i), int8s(lookup, j, 2 * i + 1)} : floats(lookup, j, i);
    }
};
