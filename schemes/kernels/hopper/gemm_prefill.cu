// The GEMM for many tokens: out [M, N] = x [M, K] times the transposed weights [N, K]. A block has WARPS_N x SLICES_K
// consumer warps: each takes WARP_ROWS of N and every SLICES_K-th step along K, for BLOCK_M tokens. One more warpgroup
// loads for them. The blocks of a cluster split K further. In a grouped GEMM, x is sorted by expert, and each M tile
// has its own expert's weights.

#include "producer.cuh"

// A step's wgmmas are issued in PARTS, each while the next is dequantized.
constexpr int PARTS = LANE_ROWS == 4 && !INT8 ? 4 : 2, PART_MMAS = (INT8 ? 4 : 8) / PARTS;
static_assert(BLOCK_M <= THREADS, "each token needs a thread to fetch its scale");

// The cluster's parts of this block's results follow `sums`.
struct Memory {
    Rings rings;
    Margins margins;
    union alignas(1024) {
        Stages stages;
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

// A tall tile gains from keeping two parts under way, and int8 from reading its next codes early, if it has room.
constexpr bool TWO_PARTS = BLOCK_M >= 160 && !INT8, EARLY = INT8 && LANE_ROWS == 2;

INLINE void mainloop(const Arguments& a, Accumulators& acc, const float* factors, Memory& memory, u32 warp,
                     Steps steps) {
    int step = steps.first + warp / WARPS_N, last_stage = -1;
    if (step >= steps.end) return;
    const Table lookup(a);
    Ring<STAGES> weights{memory.rings.weights[warp / SERVED]};
    Ring<TMA_STAGES> x{memory.rings.x[warp / WARPS_N]};
    const auto next_share = [&] {
        weights.wait_until_full();
        return Share(memory.stages.weights[warp / SERVED][weights.stage][warp % SERVED], a.k, step, factors);
    };
    const auto release_weights = [&] { __syncwarp(), mbarrier_arrive(weights.empty()), weights.advance(); };
    Share share = next_share(), next = share;
    release_weights();
    Operands operands(share, lookup, 0);
    fence_operand(acc);
#pragma unroll 1
    do {
        x.wait_until_full();
        const u32 x_tile = wgmma_address(memory.stages.x[warp / WARPS_N][x.stage][0][0]);
        step += SLICES_K;
#pragma unroll
        for (int part = 0; part < PARTS; part++) {
            operands.issue(acc, x_tile, part);
            if (part == PARTS - 1 - EARLY) next = next_share();
            if (TWO_PARTS) wgmma_wait<1>();
            if (TWO_PARTS && part == 0) mbarrier_arrive(x.barriers.empty[last_stage], last_stage >= 0);
            if (part == PARTS - 1) share = next;
            operands = Operands(share, lookup, (part + 1) % PARTS);
            if (part == PARTS - 1) release_weights();
            if (!TWO_PARTS) wgmma_wait<0>();
        }
        if (!TWO_PARTS) mbarrier_arrive(x.empty());
        last_stage = x.stage, x.advance();
    } while (step < steps.end);
    wgmma_wait<0>();
    fence_operand(acc);
}

extern "C" __global__ __maxnreg__(REGISTERS) void gemm_prefill(const __grid_constant__ Arguments a,
                                                               const __grid_constant__ TensorMap x) {
    Memory& memory = *(Memory*)shared;
    // Through a shuffle, which tells the assembler that the whole warp agrees.
    const u32 thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0);
    const u32 rank = blockIdx.y, ranks = ROLE == linear ? gridDim.y : 1, all_steps = (a.k + BLOCK_K - 1) / BLOCK_K;
    const Steps steps = {(int)(all_steps * rank / ranks), (int)(all_steps * (rank + 1) / ranks)};
    Tile tile = {(int)blockIdx.z * a.height, a.first_output + (int)blockIdx.x * BLOCK_N};

    // The thread's token, or in a grouped GEMM its pair; else -1.
    int slot = 0, pair = thread < a.height && tile.row + thread < a.m ? tile.row + thread : -1;
    if (ROLE == grouped) {  // The routes are older than the launch before this one, which sorted x by them.
        const int expert = __ldcg(a.experts + blockIdx.z), first_pair = __ldcg(a.pairs + tile.row);
        pair = thread < BLOCK_M ? __ldcg(a.pairs + tile.row + thread) : -1;
        if (expert >= 0) tile.row = __ldcg(a.positions + first_pair);
        slot = expert < 0 ? -1 : a.slots[expert];
        if (slot < 0) return pdl_wait();  // The next launch waits for this one only.
    }
    if (warp >= THREADS / 32) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(PRODUCER_REGISTERS));
        return produce(a, x, memory.stages, memory.rings, tile, slot, warp - THREADS / 32, steps);
    }

    const bool leads = thread % (32 * WARPS_N) == 0;
    if (ranks > 1) memory.margins.init_delivered();
    if (leads) prepare_x(x, memory.rings.x[warp / WARPS_N]);
    memory.margins.fetch_outputs(a, slot, tile);
    const int output = min(tile.output + WARP_ROWS * (int)(warp % WARPS_N), a.n - WARP_ROWS);
    const float* own_factors = a.int8_factors + (long long)slot * a.n + output + thread % 32 / 4 * LANE_ROWS;
    float factors[LANE_ROWS];
#pragma unroll
    for (int j = 0; j < LANE_ROWS; j++) factors[j] = INT8 && VALUES != trellis ? own_factors[j] : 1.0f;
    wait_for_inputs(a);
    if (leads) start_x(a, x, memory.stages, memory.rings, tile, warp / WARPS_N, steps);
    if (ROLE == grouped && pair >= 0) memory.margins.pairs[thread] = pair;
    const int token = ROLE == grouped ? pair / a.top_k : pair;
    const float token_scale = INT8 && pair >= 0 ? __ldcg(a.token_scales + token) : 0;
    __syncwarp();
    const u32 rows = meet(pair >= 0);
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(CONSUMER_REGISTERS));

    Accumulators acc = {};
    mainloop(a, acc, factors, memory, warp, steps);
    if (ranks > 1) cluster_arrive();
    if (INT8 && pair >= 0) memory.margins.token_scales[thread] = token_scale;
    epilogue(a, acc, memory.sums, (float4*)(&memory.sums + 1), memory.margins, tile, rows, SHRINK);
    // The next launch waits for this one only, so a tail must not end before the launch beside it.
    if (blockIdx.x + 1 == gridDim.x && blockIdx.z + 1 == gridDim.z) pdl_wait();
}
