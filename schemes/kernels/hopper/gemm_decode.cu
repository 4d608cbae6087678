// The GEMM for few tokens: out [M, N] = x [M, K] times the transposed weights [N, K]. A block has WARPS_N x SLICES_K
// warps: each takes 32 of N and every SLICES_K-th step along K, for BLOCK_M tokens. The blocks of a cluster split K
// further, or else a token's experts. launchers.py defines the constants in capitals.

#include "mainloop.cuh"

struct Stages {
    Chunk chunks[SLICES_K][2];
    Step steps[WARPS_N * SLICES_K][STAGES];
};

// The cluster's parts of this block's results follow it.
struct Memory {
    union {
        Stages stages;
        PartialSums sums;
    };
    Margins margins;
};
static_assert(sizeof(Memory) == SHARED_BYTES, "configs.py counts otherwise");

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemm_decode(const __grid_constant__ Arguments a) {
    Memory& memory = *(Memory*)shared;
    // Through a shuffle, which tells the assembler that the whole warp agrees.
    const u32 thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), slice = warp / WARPS_N;
    const u32 rank = blockIdx.y, ranks = gridDim.y;
    if (ranks > 1) memory.margins.init_delivered(), cluster_arrive();

    // Weights never change, so loading them starts while the launch before still runs. For `down`, that launch is
    // `gate_up`, which has already waited for the router.
    if (ROLE == gate_up) pdl_wait();
    const int pair = ROLE == down ? blockIdx.z * ranks + rank : blockIdx.z;
    const int expert = ROLE == linear ? 0 : __ldcg(a.experts + pair);
    const int slot = ROLE == linear ? 0 : expert < 0 ? -1 : a.slots[expert];
    const long long matrix = max(slot, 0);

    const u32 all_steps = slot < 0 ? 0 : (a.k + BLOCK_K - 1) / BLOCK_K;
    const bool splits = ROLE == linear && ranks > 1;
    const int first = (splits ? all_steps * rank / ranks : 0) + slice,
              end = splits ? all_steps * (rank + 1) / ranks : all_steps;
    const Tile tile = {(int)blockIdx.z * BLOCK_M, (int)blockIdx.x * BLOCK_N};
    const int panel = min(tile.output + 32 * (int)(warp % WARPS_N), a.n - 32);
    WeightPipeline weights(a, memory.stages.steps[warp], matrix * a.n + panel, first, end);
    memory.margins.fetch_outputs(a, matrix, tile);

    const long long row = ROLE == linear ? tile.row : ROLE == gate_up ? pair / a.top_k : 2 * pair;
    const unsigned short* balance = a.balance + (ROLE == down ? matrix * a.k : 0);
    const int rows = min(BLOCK_M, a.m - tile.row);
    InputPipeline inputs(a.x + row * a.k, balance, a.k, rows, first, end);
    const Table lookup(a);
    const float topk_weight = ROLE == down && slot >= 0 ? __ldcg(a.topk_weights + pair) : 1.0f;
    if (ROLE != gate_up) pdl_wait();
    pdl_launch_dependents();

    inputs.fetch();
    Accumulators acc = {};
    const int steps = (end - first + SLICES_K - 1) / SLICES_K;
    if constexpr (WGMMA) mainloop_wgmma(acc, lookup, weights, inputs, memory.stages.chunks[slice], steps);
    else mainloop_mma(acc, lookup, weights, inputs, memory.stages.chunks[slice], steps);
    epilogue(a, acc, memory.sums, (float4*)(&memory + 1), memory.margins, tile, rows, SHRINK * topk_weight);
}
