// The GEMM for many tokens: out [M, N] = x [M, K] times the transposed weights [N, K]. A block has TILES_N x SLICES_K
// warpgroups: each takes 64 of N and every SLICES_K-th step along K, for BLOCK_M tokens. TMA loads x, so no thread can
// reorder it as in gemm_decode.cu, and the lanes pick their weights in the order that wgmma wants.

#include "tma.cuh"

constexpr int SLICE_THREADS = 128 * TILES_N, THREADS = SLICE_THREADS * SLICES_K, M_TILES = BLOCK_M / 8,
              TILES = BLOCK_K / 32;

struct Memory {
    union {
        TmaStage x_stages[SLICES_K][TMA_STAGES];
        float4 acc[SLICES_K > 1 ? SLICES_K : 1][SLICES_K > 1 ? M_TILES : 1][SLICE_THREADS];
    };
    Step steps[4 * TILES_N * SLICES_K][STAGES];
    Barriers barriers[SLICES_K];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "configs.py counts otherwise");

// Sum [4i + 2j + r] is that of the lane's output j, for row 8i + 2 (lane % 4) + r.
typedef float Accumulators[4 * M_TILES];

// Half a step of the lane's two outputs.
struct Operands {
    uint2 fours[TILES][2];

    INLINE void hold() {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) fence_operand(fours[tile][0]), fence_operand(fours[tile][1]);
    }
};

// Each lane works out the terms of a quarter of a step's scales, and fetches the others from its neighbours.
struct StepDequantizer {
    const Step* step;
    u32 terms[2][2];

    INLINE StepDequantizer(const Step& loaded) : step(&loaded) {
#pragma unroll
        for (int i = 0; i < 4; i++) terms[i / 2][i % 2] = scale_terms(own_scales(loaded, i / 2), i % 2);
    }

    INLINE Operands dequantize(const Table& table, int half) const {
        const u32 lane = threadIdx.x % 32, own_bytes = 0x40 + 0x11 * (lane % 4);
        Operands operands;
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            const int j = i % 2, piece = 2 * half + i / 2;
            const uint4 words = step->codes[j][lane / 4][piece];
            const u32 first = prmt(words.x, words.y, own_bytes), second = prmt(words.z, words.w, own_bytes);
            const u32 early = __shfl_sync(~0u, terms[j][0], piece, 4),
                      late = GROUP == 16 ? __shfl_sync(~0u, terms[j][1], piece, 4) : early;
            operands.fours[i / 2 * 2][j] = table.four(first, first ^ 0x8888, early);
            operands.fours[i / 2 * 2 + 1][j] = table.four(second, second ^ 0x8888, late);
        }
        operands.hold();
        return operands;
    }
};

INLINE void issue_wgmmas(Accumulators& acc, const Operands& operands, u32 x_tile) {
    wgmma_fence();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        wgmma(acc, operands.fours[tile][0], operands.fours[tile][1], x_tile + 2 * tile);
    wgmma_commit();
}

INLINE void fence_operand(Accumulators& acc) {
#pragma unroll
    for (int i = 0; i < 4 * M_TILES; i++) fence_operand(acc[i]);
}

// Adds the K slices' parts up in a fixed order. Each slice finishes some of the rows.
INLINE void epilogue(const Arguments& a, Memory& memory, const Accumulators& acc, int slice, int output,
                     float2 row_scales) {
    const u32 member = threadIdx.x % SLICE_THREADS;
    if (SLICES_K > 1) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < M_TILES; i++)
            memory.acc[slice][i][member] = {acc[4 * i], acc[4 * i + 1], acc[4 * i + 2], acc[4 * i + 3]};
        __syncthreads();
    }
    if (output >= a.n) return;
    const float2 bias = a.bias ? float2{from_half(a.bias[output]), from_half(a.bias[output + 1])} : float2{};
    const int first = blockIdx.z * BLOCK_M + member % 4 * 2;
    const auto store = [&](int row, float even, float odd) {
        u32* place = (u32*)(a.out + (long long)row * a.n + output);
        if (row < a.m) *place = pair_of(even * row_scales.x + bias.x, odd * row_scales.y + bias.y);
    };
#pragma unroll
    for (int turn = 0; turn < M_TILES; turn += SLICES_K) {
        const int i = turn + (SLICES_K > 1 ? slice : 0);
        if (i >= M_TILES) break;
        float4 total = {acc[4 * turn], acc[4 * turn + 1], acc[4 * turn + 2], acc[4 * turn + 3]};
        if (SLICES_K > 1) total = memory.acc[0][i][member];
#pragma unroll
        for (int other = 1; other < SLICES_K; other++) total = total + memory.acc[other][i][member];
        store(first + 8 * i, total.x, total.z), store(first + 8 * i + 1, total.y, total.w);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void gemm_prefill(const __grid_constant__ Arguments a,
                                                                      const __grid_constant__ TensorMap x) {
    Memory& memory = *(Memory*)shared;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), slice = warp / (4 * TILES_N);
    const int all_steps = (a.k + BLOCK_K - 1) / BLOCK_K;
    const int first_output = 16 * (blockIdx.x * 4 * TILES_N + warp % (4 * TILES_N));
    const int first_held = min(first_output, a.n - 16), own = threadIdx.x % 32 / 4 * 2;
    int steps = (all_steps - (int)slice + SLICES_K - 1) / SLICES_K;

    WeightPipeline weights(a, memory.steps[warp], first_held, slice, all_steps);
    TmaPipeline tma(x, memory.x_stages[slice], memory.barriers[slice], slice, a.k);
    const float2 row_scales = *(const float2*)(a.row_scales + first_held + own);
    const Table table(a);
    __syncthreads();
    pdl_wait();
    pdl_launch_dependents();
    tma.start();

    Accumulators acc = {};
    if (steps > 0) {
        StepDequantizer dequantizer(weights.arrived());
        Operands early = dequantizer.dequantize(table, 0);
        fence_operand(acc);
#pragma unroll 1
        do {
            const u32 x_tile = wgmma_address(tma.arrived()[0][0]);
            issue_wgmmas(acc, early, x_tile);
            const Operands late = dequantizer.dequantize(table, 1);
            weights.release();
            tma.refill();
            wgmma_wait<0>();
            issue_wgmmas(acc, late, x_tile + sizeof(TmaStage) / 32);
            dequantizer = StepDequantizer(weights.arrived());
            early = dequantizer.dequantize(table, 0);
            wgmma_wait<0>();
            tma.release();
        } while (--steps);
        fence_operand(acc);
    }
    epilogue(a, memory, acc, slice, first_output + own, {row_scales.x * SHRINK, row_scales.y * SHRINK});
}
