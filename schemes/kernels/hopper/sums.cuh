// A warp's share of the product, for `steps` steps. Sum [half][4i + 2j + r] is that of the lane's output 2 half + j,
// for row 8i + 2 (lane % 4) + r.

#include "inputs.cuh"

constexpr int ROW_TILES = (ROWS + 7) / 8;
typedef float Sums[2][4 * ROW_TILES];

// Eight columns of a lane's four rows, by four columns and row.
struct Decoded {
    uint2 fours[2][4];
};

// One lane's share of the next step: 32 columns of four rows.
struct Held {
    uint4 codes[4];
    u32 scales[4];

    INLINE Held(WeightQueue& weights) {
        const Step& loaded = weights.arrived();
#pragma unroll
        for (int j = 0; j < 4; j++)
            codes[j] = loaded.codes[j][threadIdx.x % 32 / 4][threadIdx.x % 4], scales[j] = own_scales(loaded, j);
        weights.release();
    }

    INLINE Decoded decode(const Table& table, int w) const {
        Decoded decoded;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u32 own = word(codes[j], w), flipped = own ^ 0x88888888, terms = scale_terms(scales[j], w / 2);
            decoded.fours[0][j] = table.four(own, flipped, terms);
            decoded.fours[1][j] = table.four(own >> 16, flipped >> 16, terms);
        }
        return decoded;
    }
};

// Each warp by itself. This instruction holds up the decoding, which matters little for a few rows.
INLINE void sum_by_warp(Sums& sums, const Table& table, WeightQueue& weights, InputQueue& inputs, Chunk* chunks,
                        int steps) {
    const u32 row = threadIdx.x % 32 / 4 % ROWS, quarter = threadIdx.x % 4;
    for (int buffer = 0; steps > 0; steps -= ROUNDS, buffer ^= 1) {
        inputs.advance(chunks[buffer]);
        await_team();
        const uint4* line = chunks[buffer] + row * PIECES_IN_STEP;
#pragma unroll 1
        for (int left = min(steps, ROUNDS); left; left--, line += ROWS * PIECES_IN_STEP) {
            const Held held(weights);
#pragma unroll
            for (int w = 0; w < 4; w++) {
                const Decoded d = held.decode(table, w);
#pragma unroll
                for (int tile = 0; tile < ROW_TILES; tile++) {
                    const uint4 x = (line + swizzled(4 * quarter + w, row))[8 * tile * PIECES_IN_STEP];
                    multiply(sums[0] + 4 * tile, d.fours[0][0], d.fours[0][1], x.x, x.y);
                    multiply(sums[1] + 4 * tile, d.fours[0][2], d.fours[0][3], x.x, x.y);
                    multiply(sums[0] + 4 * tile, d.fours[1][0], d.fours[1][1], x.z, x.w);
                    multiply(sums[1] + 4 * tile, d.fours[1][2], d.fours[1][3], x.z, x.w);
                }
            }
        }
    }
}

INLINE void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; i++) pin(sums[0][i]), pin(sums[1][i]);
}

// Four warps together, decoding the next weights while the last are multiplied.
INLINE void sum_by_group(Sums& sums, const Table& table, WeightQueue& weights, InputQueue& inputs, Chunk* chunks,
                         int steps) {
    if (steps <= 0) return;
    Held held(weights);
    Decoded d = held.decode(table, 0);
    inputs.advance(chunks[0]);
    pin(sums);
    int buffer = 0;
#pragma unroll 1
    do {
        const u32 rows = product_address(chunks[buffer]);
        buffer ^= 1;
        await_team();
#pragma unroll
        for (int w = 0; w < 4; w++) {
#pragma unroll
            for (int j = 0; j < 4; j++) pin(d.fours[0][j]), pin(d.fours[1][j]);
            open_products();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint2* fours = d.fours[i / 2] + i % 2 * 2;
                start_product(sums[i % 2], fours[0], fours[1], rows + i / 2 * ROWS * 8 + 2 * w);
            }
            close_products();
            if (w == 1) inputs.advance(chunks[buffer]);
            if (w == 3) held = Held(weights);
            await_products<1>();
            d = held.decode(table, (w + 1) % 4);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) pin(d.fours[0][j]), pin(d.fours[1][j]);
        await_products<0>();  // With any open at the loop's end, the assembler would wait after every one.
    } while (--steps);
    pin(sums);
}
