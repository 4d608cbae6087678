// A warp's share of the GEMM, for `steps` K steps. Sum [half][4i + 2j + r] is that of the lane's output 2 half + j,
// for row 8i + 2 (lane % 4) + r.

#include "inputs.cuh"

constexpr int M_TILES = (BLOCK_M + 7) / 8;
typedef float Accumulators[2][4 * M_TILES];

// Eight columns of a lane's four rows, by four columns and row.
struct Dequantized {
    uint2 fours[2][4];
};

// One lane's share of the next step: 32 columns of four rows.
struct Held {
    uint4 codes[4];
    u32 scales[4];

    INLINE Held(WeightPipeline& weights) {
        const Step& loaded = weights.arrived();
#pragma unroll
        for (int j = 0; j < 4; j++)
            codes[j] = loaded.codes[j][threadIdx.x % 32 / 4][threadIdx.x % 4], scales[j] = own_scales(loaded, j);
        weights.release();
    }

    INLINE Dequantized dequantize(const Table& table, int w) const {
        Dequantized dequantized;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const u32 own = word(codes[j], w), flipped = own ^ 0x88888888, terms = scale_terms(scales[j], w / 2);
            dequantized.fours[0][j] = table.four(own, flipped, terms);
            dequantized.fours[1][j] = table.four(own >> 16, flipped >> 16, terms);
        }
        return dequantized;
    }
};

// Each warp by itself. mma.sync holds up dequantizing, which matters little for a few tokens.
INLINE void mainloop_mma(Accumulators& acc, const Table& table, WeightPipeline& weights, InputPipeline& inputs,
                         Chunk* chunks, int steps) {
    const u32 row = threadIdx.x % 32 / 4 % BLOCK_M, quarter = threadIdx.x % 4;
    for (int buffer = 0; steps > 0; steps -= ROUNDS, buffer ^= 1) {
        inputs.advance(chunks[buffer]);
        sync_slice();
        const uint4* line = chunks[buffer] + row * PIECES_IN_STEP;
#pragma unroll 1
        for (int left = min(steps, ROUNDS); left; left--, line += BLOCK_M * PIECES_IN_STEP) {
            const Held held(weights);
#pragma unroll
            for (int w = 0; w < 4; w++) {
                const Dequantized d = held.dequantize(table, w);
#pragma unroll
                for (int tile = 0; tile < M_TILES; tile++) {
                    const uint4 x = (line + swizzled(4 * quarter + w, row))[8 * tile * PIECES_IN_STEP];
                    mma(acc[0] + 4 * tile, d.fours[0][0], d.fours[0][1], x.x, x.y);
                    mma(acc[1] + 4 * tile, d.fours[0][2], d.fours[0][3], x.x, x.y);
                    mma(acc[0] + 4 * tile, d.fours[1][0], d.fours[1][1], x.z, x.w);
                    mma(acc[1] + 4 * tile, d.fours[1][2], d.fours[1][3], x.z, x.w);
                }
            }
        }
    }
}

INLINE void fence_operand(Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 4 * M_TILES; i++) fence_operand(acc[0][i]), fence_operand(acc[1][i]);
}

// A warpgroup together, dequantizing the next weights while the last are multiplied.
INLINE void mainloop_wgmma(Accumulators& acc, const Table& table, WeightPipeline& weights, InputPipeline& inputs,
                           Chunk* chunks, int steps) {
    if (steps <= 0) return;
    Held held(weights);
    Dequantized d = held.dequantize(table, 0);
    inputs.advance(chunks[0]);
    fence_operand(acc);
    int buffer = 0;
#pragma unroll 1
    do {
        const u32 x_tile = wgmma_address(chunks[buffer]);
        buffer ^= 1;
        sync_slice();
#pragma unroll
        for (int w = 0; w < 4; w++) {
#pragma unroll
            for (int j = 0; j < 4; j++) fence_operand(d.fours[0][j]), fence_operand(d.fours[1][j]);
            wgmma_fence();
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint2* fours = d.fours[i / 2] + i % 2 * 2;
                wgmma(acc[i % 2], fours[0], fours[1], x_tile + i / 2 * BLOCK_M * 8 + 2 * w);
            }
            wgmma_commit();
            if (w == 1) inputs.advance(chunks[buffer]);
            if (w == 3) held = Held(weights);
            wgmma_wait<1>();
            d = held.dequantize(table, (w + 1) % 4);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) fence_operand(d.fours[0][j]), fence_operand(d.fours[1][j]);
        wgmma_wait<0>();  // With any open at the loop's end, the assembler would wait after every one.
    } while (--steps);
    fence_operand(acc);
}
