// A warp's share of gemm_decode.cu's GEMM, for `steps` K steps.

#include "inputs.cuh"

// A warp's steps, every SLICES_K-th from `step` to `end`. STAGES of them are always on their way.
class WeightPipeline {
    WeightLoader loader;
    Step* const stages;
    const u32 k;
    const int end;
    int step, stage = 0;

    INLINE void start_loading(Step& to) {
        if (step < end) loader.load(to, step);
        cp_async_commit();
        loader.advance(step), step += SLICES_K;
    }

  public:
    INLINE WeightPipeline(const Arguments& a, Step* stages, long long first_row, int first, int end)
        : loader(a, first_row, first), stages(stages), k(a.k), end(end), step(first) {
#pragma unroll
        for (int i = 0; i < STAGES; i++) start_loading(stages[i]);
    }

    INLINE Share next() {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        Step& loaded = stages[stage];
        const Share share(loaded, k, step - STAGES * SLICES_K);
        stage = stage + 1 < STAGES ? stage + 1 : 0;
        __syncwarp();
        start_loading(loaded);
        return share;
    }
};

// Eight columns of a lane's four rows, by four columns and row.
struct Dequantized {
    uint2 fours[2][4];

    INLINE Dequantized(const Share& share, const Table& lookup, int w) {
#pragma unroll
        for (int j = 0; j < 4; j++)
            fours[0][j] = share.operand(lookup, j, 2 * w), fours[1][j] = share.operand(lookup, j, 2 * w + 1);
    }
};

// Each warp by itself. mma.sync holds up dequantizing, which matters little for a few tokens.
INLINE void mainloop_mma(Accumulators& acc, const Table& lookup, WeightPipeline& weights, InputPipeline& inputs,
                         Chunk* chunks, int steps) {
    const u32 row = threadIdx.x % 32 / 4 % BLOCK_M, quarter = threadIdx.x % 4;
    float offsets[M_TILES][4] = {};  // With x as the A operand, one MMA adds up twice as much of it.
    for (int buffer = 0; steps > 0; steps -= ROUNDS, buffer ^= 1) {
        inputs.advance(chunks[buffer]);
        sync_slice();
        const uint4* line = chunks[buffer] + row * PIECES_IN_STEP;
#pragma unroll 1
        for (int left = min(steps, ROUNDS); left; left--, line += BLOCK_M * PIECES_IN_STEP) {
            const Share share = weights.next();
#pragma unroll
            for (int w = 0; w < 4; w++) {
                const Dequantized d(share, lookup, w);
#pragma unroll
                for (int tile = 0; tile < M_TILES; tile++) {
                    const uint4 x = (line + swizzled(4 * quarter + w, row))[8 * tile * PIECES_IN_STEP];
                    mma(acc[0] + 4 * tile, d.fours[0][0], d.fours[0][1], x.x, x.y);
                    mma(acc[1] + 4 * tile, d.fours[0][2], d.fours[0][3], x.x, x.y);
                    mma(acc[0] + 4 * tile, d.fours[1][0], d.fours[1][1], x.z, x.w);
                    mma(acc[1] + 4 * tile, d.fours[1][2], d.fours[1][3], x.z, x.w);
                    if (OFFSET) mma(offsets[tile], {x.x, x.z}, {x.y, x.w}, 0x00800080, 0x00800080);
                }
            }
        }
    }
#pragma unroll
    for (int i = 0; i < 2 * M_TILES * OFFSET; i++) {
        const float offset = __shfl_sync(~0u, offsets[i / 2][0] + offsets[i / 2][2], 4 * (2 * quarter + i % 2));
#pragma unroll
        for (int j = 0; j < 4; j++) acc[j / 2][i / 2 * 4 + j % 2 * 2 + i % 2] -= offset;
    }
}

// A warpgroup together, dequantizing the next weights while the last are multiplied.
INLINE void mainloop_wgmma(Accumulators& acc, const Table& lookup, WeightPipeline& weights, InputPipeline& inputs,
                           Chunk* chunks, int steps) {
    if (steps <= 0) return;
    Share share = weights.next();
    Dequantized d(share, lookup, 0);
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
            if (w == 3) share = weights.next();
            wgmma_wait<1>();
            d = Dequantized(share, lookup, (w + 1) % 4);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) fence_operand(d.fours[0][j]), fence_operand(d.fours[1][j]);
        wgmma_wait<0>();  // With any open at the loop's end, the assembler would wait after every one.
    } while (--steps);
    fence_operand(acc);
}
