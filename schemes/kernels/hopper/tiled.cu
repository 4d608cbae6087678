// Out = X times the transposed weights, for many rows. A block has ACROSS x DEEP groups of four warps: each takes 64
// outputs and every DEEP-th step of the inputs, for ROWS rows. Unlike in product.cu no thread touches X, so the lanes
// pick their weights in the order that the matrix instruction wants.

#include "ring.cuh"

constexpr int TEAM = 128 * ACROSS, THREADS = TEAM * DEEP, ROW_TILES = ROWS / 8, TILES = STEP / 32;

struct Memory {
    union {
        Slot slots[DEEP][SLOTS];
        float4 sums[DEEP > 1 ? DEEP : 1][DEEP > 1 ? ROW_TILES : 1][TEAM];
    };
    Step steps[4 * ACROSS * DEEP][STAGES];
    Barriers barriers[DEEP];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "tiles.py counts otherwise");

// Sum [4i + 2j + r] is that of the lane's output j, for row 8i + 2 (lane % 4) + r.
typedef float Sums[4 * ROW_TILES];

// Half a step of the lane's two outputs.
struct Operands {
    uint2 fours[TILES][2];

    INLINE void hold() {
#pragma unroll
        for (int tile = 0; tile < TILES; tile++) pin(fours[tile][0]), pin(fours[tile][1]);
    }
};

// Each lane works out the terms of a quarter of a step's scales, and fetches the others from its neighbours.
struct StepDecoder {
    const Step* step;
    u32 terms[2][2];

    INLINE StepDecoder(const Step& loaded) : step(&loaded) {
#pragma unroll
        for (int i = 0; i < 4; i++) terms[i / 2][i % 2] = scale_terms(own_scales(loaded, i / 2), i % 2);
    }

    INLINE Operands decode(const Table& table, int half) const {
        const u32 lane = threadIdx.x % 32, own_bytes = 0x40 + 0x11 * (lane % 4);
        Operands operands;
#pragma unroll
        for (int i = 0; i < TILES; i++) {
            const int j = i % 2, piece = 2 * half + i / 2;
            const uint4 words = step->codes[j][lane / 4][piece];
            const u32 first = permute(words.x, words.y, own_bytes), second = permute(words.z, words.w, own_bytes);
            const u32 early = __shfl_sync(~0u, terms[j][0], piece, 4),
                      late = GROUP == 16 ? __shfl_sync(~0u, terms[j][1], piece, 4) : early;
            operands.fours[i / 2 * 2][j] = table.four(first, first ^ 0x8888, early);
            operands.fours[i / 2 * 2 + 1][j] = table.four(second, second ^ 0x8888, late);
        }
        operands.hold();
        return operands;
    }
};

INLINE void start_products(Sums& sums, const Operands& operands, u32 rows) {
    open_products();
#pragma unroll
    for (int tile = 0; tile < TILES; tile++)
        start_product(sums, operands.fours[tile][0], operands.fours[tile][1], rows + 2 * tile);
    close_products();
}

INLINE void pin(Sums& sums) {
#pragma unroll
    for (int i = 0; i < 4 * ROW_TILES; i++) pin(sums[i]);
}

// Adds the teams' parts up in a fixed order. Each team finishes some of the rows.
INLINE void finish(const Arguments& a, Memory& memory, const Sums& sums, int depth, int output, float2 factors) {
    const u32 member = threadIdx.x % TEAM;
    if (DEEP > 1) {
        __syncthreads();
#pragma unroll
        for (int i = 0; i < ROW_TILES; i++)
            memory.sums[depth][i][member] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        __syncthreads();
    }
    if (output >= a.outputs) return;
    const float2 bias = a.bias ? float2{from_half(a.bias[output]), from_half(a.bias[output + 1])} : float2{};
    const int first = blockIdx.z * ROWS + member % 4 * 2;
    const auto store = [&](int row, float even, float odd) {
        u32* place = (u32*)(a.out + (long long)row * a.outputs + output);
        if (row < a.rows) *place = pair_of(even * factors.x + bias.x, odd * factors.y + bias.y);
    };
#pragma unroll
    for (int turn = 0; turn < ROW_TILES; turn += DEEP) {
        const int i = turn + (DEEP > 1 ? depth : 0);
        if (i >= ROW_TILES) break;
        float4 total = {sums[4 * turn], sums[4 * turn + 1], sums[4 * turn + 2], sums[4 * turn + 3]};
        if (DEEP > 1) total = memory.sums[0][i][member];
#pragma unroll
        for (int other = 1; other < DEEP; other++) total = total + memory.sums[other][i][member];
        store(first + 8 * i, total.x, total.z), store(first + 8 * i + 1, total.y, total.w);
    }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void tiled(const __grid_constant__ Arguments a,
                                                               const __grid_constant__ TensorMap x) {
    Memory& memory = *(Memory*)shared;
    const u32 warp = __shfl_sync(~0u, threadIdx.x / 32, 0), depth = warp / (4 * ACROSS);
    const int all_steps = (a.inputs + STEP - 1) / STEP;
    const int first_output = 16 * (blockIdx.x * 4 * ACROSS + warp % (4 * ACROSS));
    const int first_held = min(first_output, a.outputs - 16), own = threadIdx.x % 32 / 4 * 2;
    int steps = (all_steps - (int)depth + DEEP - 1) / DEEP;

    WeightQueue weights(a, memory.steps[warp], first_held, depth, all_steps);
    Ring ring(x, memory.slots[depth], memory.barriers[depth], depth, a.inputs);
    const float2 factors = *(const float2*)(a.factors + first_held + own);
    const Table table(a);
    __syncthreads();
    await_earlier_launch();
    allow_next_launch();
    ring.start();

    Sums sums = {};
    if (steps > 0) {
        StepDecoder decoder(weights.arrived());
        Operands early = decoder.decode(table, 0);
        pin(sums);
#pragma unroll 1
        do {
            const u32 rows = product_address(ring.arrived()[0][0]);
            start_products(sums, early, rows);
            const Operands late = decoder.decode(table, 1);
            weights.release();
            ring.refill();
            await_products<0>();
            start_products(sums, late, rows + sizeof(Slot) / 32);
            decoder = StepDecoder(weights.arrived());
            early = decoder.decode(table, 0);
            await_products<0>();
            ring.release();
        } while (--steps);
        pin(sums);
    }
    finish(a, memory, sums, depth, first_output + own, {factors.x * SHRINK, factors.y * SHRINK});
}
