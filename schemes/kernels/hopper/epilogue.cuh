// From a block's accumulators to its outputs, through shared memory: the K slices' sum, the cluster's, the scales,
// a trellis's rotation and the bias.

#include "dequant.cuh"
#include "hadamard.cuh"

constexpr int M_TILES = (BLOCK_M + 7) / 8, THREADS = 32 * WARPS_N * SLICES_K, BLOCK_N = WARPS_N * WARP_ROWS,
              QUADS = BLOCK_N / 4, ROWS_AT_ONCE = THREADS / QUADS;

// Sum [half][4i + 2j + r] is that of the lane's output 2 half + j, for row 8i + 2 (lane % 4) + r.
typedef Sum Accumulators[LANE_ROWS / 2][4 * M_TILES];
typedef float4 PartialSums[SLICES_K][BLOCK_M][QUADS + 1];

// A block's first row of x, and its first output.
struct Tile {
    int row, output;
};

// Not the producers, if the block has any.
INLINE void sync_consumers() { named_barrier_sync(0, THREADS); }

INLINE void fence_operand(Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 2 * LANE_ROWS * M_TILES; i++) fence_operand(acc[i / (4 * M_TILES)][i % (4 * M_TILES)]);
}

// What the epilogue needs of each output and each token. It is fetched before the main loop, which hides the wait.
struct Margins {
    float4 row_scales[QUADS], factors[QUADS];
    uint2 balances[QUADS];
    Barrier delivered;  // the cluster's parts
    float token_scales[BLOCK_M];
    int pairs[BLOCK_M];

    // Before the block arrives at the cluster's barrier.
    INLINE void init_delivered() {
        if (threadIdx.x == 32) mbarrier_init(delivered, 1), fence_mbarrier_init();
        __syncwarp();
    }

    INLINE void fetch_outputs(const Arguments& a, long long matrix, Tile tile) {
        const u32 quad = threadIdx.x, output = tile.output + 4 * quad;
        const long long row = matrix * a.n + output;
        if (quad >= QUADS) return;
        cp_async<16>(row_scales + quad, a.row_scales + row, output < a.n);
        if (VALUES == trellis) cp_async<8>(balances + quad, a.output_balance + row, output < a.n);
        else if (INT8) cp_async<16>(factors + quad, a.int8_factors + row, output < a.n);
    }
};

INLINE float4 reciprocal(float4 v) { return {reciprocal(v.x), reciprocal(v.y), reciprocal(v.z), reciprocal(v.w)}; }

INLINE void store_partial_sums(PartialSums& sums, const Accumulators& acc) {
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; i++) {
        const u32 row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        const auto sum = [&](int output) { return (float)acc[output / 2][i / 2 * 4 + output % 2 * 2 + i % 2]; };
        if (BLOCK_M < 8 && row >= BLOCK_M) continue;
        float4* line = sums[warp / WARPS_N][row];
        if constexpr (LANE_ROWS == 4) line[warp % WARPS_N * 8 + lane / 4] = {sum(0), sum(1), sum(2), sum(3)};
        else ((float2*)line)[warp % WARPS_N * 8 + lane / 4] = {sum(0), sum(1)};
    }
}

// Adds the parts up in a fixed order: the block's own, then the cluster's. Each block finishes some of the rows.
// The cluster's blocks must have arrived at its barrier, each once its `inbox` is free.
INLINE void epilogue(const Arguments& a, const Accumulators& acc, PartialSums& sums, float4* inbox,
                     Margins& margins, Tile tile, u32 rows, float factor) {
    const u32 rank = blockIdx.y, ranks = ROLE == grouped || ROLE == gate_up ? 1 : gridDim.y;
    const u32 quad = threadIdx.x % QUADS, line = threadIdx.x / QUADS, output = tile.output + 4 * quad;
    float4 bias = {};
    if (ROLE == linear && a.bias && output < a.n) {
        const unsigned short* own = a.bias + output;
        bias = {from_half(own[0]), from_half(own[1]), from_half(own[2]), from_half(own[3])};
    }
    cp_async_commit();
    cp_async_wait<0>();
    sync_consumers();
    store_partial_sums(sums, acc);
    sync_consumers();

    float4 row_scales = margins.row_scales[quad] * (VALUES == trellis ? factor / 8 : factor), inverse_balance;
    if (VALUES == trellis) {
        const uint2 b = margins.balances[quad];
        inverse_balance =
            reciprocal({from_float16(b.x), from_float16(b.x >> 16), from_float16(b.y), from_float16(b.y >> 16)});
    } else if (INT8) {
        row_scales = row_scales * reciprocal(margins.factors[quad]);
    }
    // Whole warps take part in its shuffles, so every thread makes the same turns of the loops below.
    const auto rotated = [&](float4 own) {
        if (VALUES != trellis) return own;
        float v[4] = {own.x, own.y, own.z, own.w};
        hadamard<16>(v);
        return float4{v[0], v[1], v[2], v[3]} * inverse_balance;
    };
    const auto own_part = [&](u32 row) {
        row = min(row, BLOCK_M - 1);
        float4 total = sums[0][row][quad];
#pragma unroll
        for (int slice = 1; slice < SLICES_K; slice++) total = total + sums[slice][row][quad];
        return ROLE == down ? rotated(total * row_scales) : total * row_scales;  // Each expert has its own balance.
    };
    const auto finish = [&](u32 row, float4 total) {
        const u32 held = min(row, BLOCK_M - 1);
        const u32 out_row = ROLE == grouped ? margins.pairs[held] : tile.row + row;
        const float4 v = (ROLE == down ? total : rotated(total)) * (INT8 ? margins.token_scales[held] : 1.0f) + bias;
        unsigned short* place = a.out + (size_t)out_row * (u32)a.n + output;
        store_if(row < rows && output < a.n, place, {pair_of(v.x, v.y), pair_of(v.z, v.w)});
    };
    // Several rows a turn, and all their loads first.
    constexpr int TURNS = (BLOCK_M + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE, UNROLL = TURNS >= 4 ? 4 : TURNS > 1 ? 2 : 1;
    const auto for_own_parts = [&](auto use) {
#pragma unroll 1
        for (u32 first = 0; first < rows; first += UNROLL * ROWS_AT_ONCE) {
            float4 parts[UNROLL];
#pragma unroll
            for (int i = 0; i < UNROLL; i++) parts[i] = own_part(first + i * ROWS_AT_ONCE + line);
#pragma unroll
            for (int i = 0; i < UNROLL; i++) use(first + i * ROWS_AT_ONCE + line, parts[i]);
        }
    };
    if (ranks == 1) return for_own_parts(finish);

    const u32 inverse = 65535 / ranks + 1;  // Exact for so few rows, and faster than dividing each.
    const u32 own_rows = (rows + ranks - 1 - rank) * inverse >> 16;
    const u32 bytes = own_rows * ranks * QUADS * sizeof(float4);
    if (threadIdx.x == THREADS - 1) mbarrier_arrive_expecting(margins.delivered, bytes);
    __syncwarp();
    cluster_wait();
    for_own_parts([&](u32 row, float4 part) {
        const u32 group = (row * inverse >> 16) * ranks;
        store_to_rank(inbox + (group + rank) * QUADS + quad, margins.delivered, row - group, part, row < rows);
    });
    mbarrier_wait(margins.delivered, 0);
#pragma unroll 1
    for (u32 first = 0; first < own_rows; first += ROWS_AT_ONCE) {
        const u32 group = (first + line) * ranks;
        float4 total = {};
#pragma unroll
        for (int part = 0; part < 8; part++) {
            if (part < ranks && group + rank < rows) total = total + inbox[(group + part) * QUADS + quad];
        }
        finish(group + rank, total);
    }
}
