// The GEMM for many tokens: out [M, N] = x [M, K] times the transposed weights [N, K]. A block has WARPS_N x SLICES_K
// warps: each takes WARP_ROWS of N and every SLICES_K-th step along K, for BLOCK_M tokens, which TMA loads. The blocks
// of a cluster split K further. In a grouped GEMM, x is sorted by expert, and each M tile has its own expert's weights.

#include "tma.cuh"

// A step's wgmmas are issued in PARTS, each while the next is dequantized.
constexpr int PARTS = LANE_ROWS == 4 && !INT8 ? 4 : 2, PART_MMAS = (INT8 ? 4 : 8) / PARTS;
static_assert(BLOCK_M <= THREADS, "each token needs a thread to fetch its scale");

// The cluster's parts of this block's results follow `sums`.
struct Memory {
    Barriers barriers[SLICES_K];
    Margins margins;
    union alignas(1024) {
        struct {
            TmaStage x_stages[SLICES_K][TMA_STAGES];
            Step steps[WARPS_N * SLICES_K][STAGES];
        };
        PartialSums sums;
    };
};
static_assert(sizeof(Memory) == SHARED_BYTES, "configs.py counts otherwise");

struct Operands {
    uint2 own[PART_MMAS][LANE_ROWS];

    INLINE Operands(const Share& share, const Table& lookup, int part) {
#pragma unroll
        for (int i = 0; i < PART_MMAS * LANE_ROWS; i++) {
            uint2& operand = own[i / LANE_ROWS][i % LANE_ROWS];
            operand = share.operand(lookup, i % LANE_ROWS, part * PART_MMAS + i / LANE_ROWS);
        }
#pragma unroll
        for (int i = 0; i < PART_MMAS * LANE_ROWS; i++) fence_operand(own[i / LANE_ROWS][i % LANE_ROWS]);
    }

    INLINE void issue(Accumulators& acc, u32 x_tile, int part) const {
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < PART_MMAS; i++) {
            const int number = part * PART_MMAS + i;
#pragma unroll
            for (int j = 0; j < LANE_ROWS; j += 2)
                wgmma(acc[j / 2], own[i][j], own[i][j + 1], x_tile + number / 4 * BLOCK_M * 8 + number % 4 * 2);
        }
        wgmma_commit();
    }
};

INLINE void mainloop(Accumulators& acc, const Table& lookup, const float* factors, WeightPipeline& weights,
                     TmaPipeline& tma, int steps) {
    if (steps <= 0) return;
    Share share(weights, factors);
    Operands operands(share, lookup, 0);
    fence_operand(acc);
#pragma unroll 1
    do {
        const u32 x_tile = wgmma_address(tma.arrived()[0][0]);
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            operands.issue(acc, x_tile, part);
            if (part == PARTS - 1) share = Share(weights, factors);
            operands = Operands(share, lookup, (part + 1) % PARTS);
            if (part == 0) tma.refill();
            wgmma_wait<0>();  // The other warpgroups fill the gap. Keeping two parts under way was no faster.
        }
        tma.release();
    } while (--steps);
    fence_operand(acc);
}

extern "C" __global__ __launch_bounds__(THREADS, BLOCKS_PER_SM) void gemm_prefill(
    const __grid_constant__ Arguments a, const __grid_constant__ TensorMap x) {
    Memory& memory = *(Memory*)shared;
    // Through a shuffle, which tells the assembler that the whole warp agrees.
    const u32 thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), slice = warp / WARPS_N;
    const u32 rank = blockIdx.y, ranks = ROLE == linear ? gridDim.y : 1;

    // The thread's token, or in a grouped GEMM its pair; else -1.
    int slot = 0, first_row = blockIdx.z * BLOCK_M;
    int pair = thread < BLOCK_M && first_row + thread < a.m ? first_row + thread : -1;
    if (ROLE == grouped) {  // The routes are older than the launch before this one, which sorted x by them.
        const int expert = __ldcg(a.experts + blockIdx.z), first_pair = __ldcg(a.pairs + first_row);
        pair = thread < BLOCK_M ? __ldcg(a.pairs + first_row + thread) : -1;
        if (expert >= 0) first_row = __ldcg(a.positions + first_pair);
        slot = expert < 0 ? -1 : a.slots[expert];
        if (slot < 0) return pdl_wait();  // The next launch waits for this one only.
    }
    const u32 all_steps = (a.k + BLOCK_K - 1) / BLOCK_K;
    const int first = all_steps * rank / ranks + slice, end = all_steps * (rank + 1) / ranks;
    const int output = WARP_ROWS * (blockIdx.x * WARPS_N + warp % WARPS_N);
    const long long row = (long long)slot * a.n + min(output, a.n - WARP_ROWS);
    WeightPipeline weights(a, memory.steps[warp], row, first, end);
    TmaPipeline tma(x, memory.x_stages[slice], memory.barriers[slice], first_row, first, end);
    memory.margins.fetch_outputs(a, slot);
    float factors[LANE_ROWS];
#pragma unroll
    for (int j = 0; j < LANE_ROWS; j++)
        factors[j] = INT8 && VALUES != trellis ? a.int8_factors[row + thread % 32 / 4 * LANE_ROWS + j] : 1.0f;
    const Table lookup(a);
    const u32 rows = __syncthreads_count(pair >= 0);
    pdl_wait();
    pdl_launch_dependents();
    tma.start();
    if (ROLE == grouped && pair >= 0) memory.margins.pairs[thread] = pair;
    if (INT8 && pair >= 0)
        memory.margins.token_scales[thread] = __ldcg(a.token_scales + (ROLE == grouped ? pair / a.top_k : pair));

    Accumulators acc = {};
    mainloop(acc, lookup, factors, weights, tma, (end - first + SLICES_K - 1) / SLICES_K);
    if (ranks > 1) cp_async_wait<0>(), cluster_arrive();
    epilogue(a, acc, memory.sums, (float4*)(&memory.sums + 1), memory.margins, rows, SHRINK);
}
