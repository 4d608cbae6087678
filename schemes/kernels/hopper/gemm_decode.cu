// The GEMM for few tokens: out [M, N] = x [M, K] times the transposed weights [N, K]. A block has TILES_N x SLICES_K
// warps: each takes 32 of N and every SLICES_K-th step along K, for BLOCK_M tokens. The blocks of a cluster split K
// further, or else a token's experts. launchers.py defines the constants in capitals.

#include "mainloop.cuh"

enum Role { linear, gate_up, down };

constexpr int THREADS = 32 * TILES_N * SLICES_K, QUADS = 8 * TILES_N, ROWS_AT_ONCE = THREADS / QUADS;

// The cluster's parts of this block's results follow it.
struct Memory {
    union {
        struct {
            Chunk chunks[SLICES_K][2];
            Step steps[TILES_N * SLICES_K][STAGES];
        };
        float4 acc[SLICES_K][BLOCK_M][QUADS + 1];
    };
    float4 row_scales[QUADS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "configs.py counts otherwise");

// Adds the parts up in a fixed order: the block's own, then the cluster's. Each block finishes some of the rows.
INLINE void epilogue(const Arguments& a, Memory& memory, const Accumulators& acc, float factor) {
    const u32 thread = threadIdx.x, warp = thread / 32, lane = thread % 32, rank = blockIdx.y, ranks = gridDim.y;
    const u32 quad = thread % QUADS, output = 4 * (blockIdx.x * QUADS + quad),
              rows = min(BLOCK_M, a.m - (int)blockIdx.z * BLOCK_M);
    const bool inside = output < a.n;
    float4 bias = {};
    if (a.bias && inside) {
        const unsigned short* own = a.bias + output;
        bias = {from_half(own[0]), from_half(own[1]), from_half(own[2]), from_half(own[3])};
    }
    unsigned short* out = a.out + (long long)blockIdx.z * BLOCK_M * a.n + output;
    const auto store = [&](u32 row, float4 v) {
        if (inside) *(uint2*)(out + row * a.n) = {pair_of(v.x, v.y), pair_of(v.z, v.w)};
    };
    cp_async_commit();
    cp_async_wait<0>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * M_TILES; i++) {
        const float *upper = acc[0] + i / 2 * 4 + i % 2, *lower = acc[1] + i / 2 * 4 + i % 2;
        const u32 row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (row < BLOCK_M)
            memory.acc[warp / TILES_N][row][warp % TILES_N * 8 + lane / 4] = {upper[0], upper[2], lower[0], lower[2]};
    }
    __syncthreads();
    const float4 row_scales = memory.row_scales[quad] * float4{factor, factor, factor, factor};
    const auto own_part = [&](u32 row) {
        float4 total = memory.acc[0][row][quad];
#pragma unroll
        for (int slice = 1; slice < SLICES_K; slice++) total = total + memory.acc[slice][row][quad];
        return total * row_scales;
    };
    if (ranks == 1) {
#pragma unroll 2
        for (u32 row = thread / QUADS; row < rows; row += ROWS_AT_ONCE) store(row, own_part(row) + bias);
        return;
    }
    cluster_wait();
    float4* inbox = (float4*)(&memory + 1) + quad;
    const u32 inverse = 65535 / ranks + 1;  // Exact for so few rows, and faster than dividing each.
#pragma unroll 2
    for (u32 row = thread / QUADS; row < rows; row += ROWS_AT_ONCE) {
        const u32 first = (row * inverse >> 16) * ranks;
        store_to_rank(inbox + (first + rank) * QUADS, row - first, own_part(row));
    }
    cluster_arrive();
    cluster_wait();
#pragma unroll 1
    for (u32 first = thread / QUADS * ranks; first + rank < rows; first += ROWS_AT_ONCE * ranks) {
        float4 total = bias;
#pragma unroll
        for (int part = 0; part < 8; part++) {
            if (part < ranks) total = total + inbox[(first + part) * QUADS];
        }
        store(first + rank, total);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemm_decode(const __grid_constant__ Arguments a) {
    Memory& memory = *(Memory*)shared;
    // Through a shuffle, which tells the assembler that the whole warp agrees.
    const u32 thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), slice = warp / TILES_N;
    const u32 rank = blockIdx.y, ranks = gridDim.y;
    if (ranks > 1) cluster_arrive_relaxed();

    // Weights never change, so loading them starts while the launch before still runs. For `down`, that launch is
    // `gate_up`, which has already waited for the router.
    if (ROLE == gate_up) pdl_wait();
    const int pair = ROLE == down ? blockIdx.z * ranks + rank : blockIdx.z;
    const int expert = ROLE == linear ? 0 : __ldcg(a.topk_ids + pair);
    const int slot = ROLE == linear ? 0 : expert < 0 ? -1 : a.slots[expert];
    const long long matrix = max(slot, 0);

    const u32 all_steps = slot < 0 ? 0 : (a.k + BLOCK_K - 1) / BLOCK_K;
    const bool splits = ROLE == linear && ranks > 1;
    const int first = (splits ? all_steps * rank / ranks : 0) + slice,
              end = splits ? all_steps * (rank + 1) / ranks : all_steps;
    const int panel = min(32 * (int)(blockIdx.x * TILES_N + warp % TILES_N), a.n - 32);
    WeightPipeline weights(a, memory.steps[warp], matrix * a.n + panel, first, end);
    const int output = 4 * (blockIdx.x * QUADS + thread);
    if (thread < QUADS)
        cp_async<16>(memory.row_scales + thread, a.row_scales + matrix * a.n + output, output < a.n);

    const long long row = ROLE == linear ? blockIdx.z * BLOCK_M : ROLE == gate_up ? pair / a.top_k : 2 * pair;
    const unsigned short* balance = a.balance + (ROLE == down ? matrix * a.k : 0);
    InputPipeline inputs(a.x + row * a.k, balance, a.k, min(BLOCK_M, a.m - (int)blockIdx.z * BLOCK_M), first, end);
    const Table table(a);
    const float topk_weight = ROLE == down && slot >= 0 ? __ldcg(a.topk_weights + pair) : 1.0f;
    if (ROLE != gate_up) pdl_wait();
    pdl_launch_dependents();

    inputs.fetch();
    Accumulators acc = {};
    const int steps = (end - first + SLICES_K - 1) / SLICES_K;
    if constexpr (WGMMA) mainloop_wgmma(acc, table, weights, inputs, memory.chunks[slice], steps);
    else mainloop_mma(acc, table, weights, inputs, memory.chunks[slice], steps);
    epilogue(a, memory, acc, SHRINK * topk_weight * (ROTATED && BFLOAT16 ? NORMAL : 1));
}
