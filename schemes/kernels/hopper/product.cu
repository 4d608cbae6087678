// Out = X times the transposed weights. A block has ACROSS x DEEP warps: each takes 32 outputs and every DEEP-th step
// of the inputs, for ROWS rows. The blocks of a cluster share out the inputs too, or else a token's experts.
// launchers.py defines the constants in capitals.

#include "sums.cuh"

enum Role { linear, gate_up, down };

constexpr int THREADS = 32 * ACROSS * DEEP, QUADS = 8 * ACROSS, ROWS_AT_ONCE = THREADS / QUADS;

// The cluster's parts of this block's results follow it.
struct Memory {
    union {
        struct {
            Chunk chunks[DEEP][2];
            Step steps[ACROSS * DEEP][STAGES];
        };
        float4 sums[DEEP][ROWS][QUADS + 1];
    };
    float4 factors[QUADS];
};
static_assert(sizeof(Memory) == SHARED_BYTES, "blocks.py counts otherwise");

// Adds the parts up in a fixed order: the block's own, then the cluster's. Each block finishes some of the rows.
INLINE void finish(const Arguments& a, Memory& memory, const Sums& sums, float factor) {
    const u32 thread = threadIdx.x, warp = thread / 32, lane = thread % 32, rank = blockIdx.y, ranks = gridDim.y;
    const u32 quad = thread % QUADS, output = 4 * (blockIdx.x * QUADS + quad),
              rows = min(ROWS, a.rows - (int)blockIdx.z * ROWS);
    const bool inside = output < a.outputs;
    float4 bias = {};
    if (a.bias && inside) {
        const unsigned short* own = a.bias + output;
        bias = {from_half(own[0]), from_half(own[1]), from_half(own[2]), from_half(own[3])};
    }
    unsigned short* out = a.out + (long long)blockIdx.z * ROWS * a.outputs + output;
    const auto store = [&](u32 row, float4 v) {
        if (inside) *(uint2*)(out + row * a.outputs) = {pair_of(v.x, v.y), pair_of(v.z, v.w)};
    };
    close_copies();
    await_copies<0>();
    __syncthreads();
#pragma unroll
    for (int i = 0; i < 2 * ROW_TILES; i++) {
        const float *upper = sums[0] + i / 2 * 4 + i % 2, *lower = sums[1] + i / 2 * 4 + i % 2;
        const u32 row = i / 2 * 8 + lane % 4 * 2 + i % 2;
        if (row < ROWS)
            memory.sums[warp / ACROSS][row][warp % ACROSS * 8 + lane / 4] = {upper[0], upper[2], lower[0], lower[2]};
    }
    __syncthreads();
    const float4 factors = memory.factors[quad] * float4{factor, factor, factor, factor};
    const auto own_part = [&](u32 row) {
        float4 total = memory.sums[0][row][quad];
#pragma unroll
        for (int depth = 1; depth < DEEP; depth++) total = total + memory.sums[depth][row][quad];
        return total * factors;
    };
    if (ranks == 1) {
#pragma unroll 2
        for (u32 row = thread / QUADS; row < rows; row += ROWS_AT_ONCE) store(row, own_part(row) + bias);
        return;
    }
    await_cluster();
    float4* inbox = (float4*)(&memory + 1) + quad;
    const u32 inverse = 65535 / ranks + 1;  // Exact for so few rows, and faster than dividing each.
#pragma unroll 2
    for (u32 row = thread / QUADS; row < rows; row += ROWS_AT_ONCE) {
        const u32 first = (row * inverse >> 16) * ranks;
        send(inbox + (first + rank) * QUADS, row - first, own_part(row));
    }
    announce_writes();
    await_cluster();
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

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void product(const __grid_constant__ Arguments a) {
    Memory& memory = *(Memory*)shared;
    // Through a shuffle, which tells the assembler that the whole warp agrees.
    const u32 thread = threadIdx.x, warp = __shfl_sync(~0u, thread / 32, 0), depth = warp / ACROSS;
    const u32 rank = blockIdx.y, ranks = gridDim.y;
    if (ranks > 1) announce_start();

    // Weights never change, so loading them starts while the launch before still runs. For `down`, that launch is
    // `gate_up`, which has already waited for the router.
    if (ROLE == gate_up) await_earlier_launch();
    const int pair = ROLE == down ? blockIdx.z * ranks + rank : blockIdx.z;
    const int expert = ROLE == linear ? 0 : __ldcg(a.chosen + pair);
    const int slot = ROLE == linear ? 0 : expert < 0 ? -1 : a.slots[expert];
    const long long matrix = max(slot, 0);

    const u32 all_steps = slot < 0 ? 0 : (a.inputs + STEP - 1) / STEP;
    const bool splits = ROLE == linear && ranks > 1;
    const int first = (splits ? all_steps * rank / ranks : 0) + depth,
              end = splits ? all_steps * (rank + 1) / ranks : all_steps;
    const int panel = min(32 * (int)(blockIdx.x * ACROSS + warp % ACROSS), a.outputs - 32);
    WeightQueue weights(a, memory.steps[warp], matrix * a.outputs + panel, first, end);
    const int output = 4 * (blockIdx.x * QUADS + thread);
    if (thread < QUADS)
        start_copy<16>(memory.factors + thread, a.factors + matrix * a.outputs + output, output < a.outputs);

    const long long row = ROLE == linear ? blockIdx.z * ROWS : ROLE == gate_up ? pair / a.top : 2 * pair;
    const unsigned short* balance = a.balance + (ROLE == down ? matrix * a.inputs : 0);
    InputQueue inputs(a.x + row * a.inputs, balance, a.inputs, min(ROWS, a.rows - (int)blockIdx.z * ROWS), first, end);
    const Table table(a);
    const float routing = ROLE == down && slot >= 0 ? __ldcg(a.routing + pair) : 1.0f;
    if (ROLE != gate_up) await_earlier_launch();
    allow_next_launch();

    inputs.fetch();
    Sums sums = {};
    const int steps = (end - first + DEEP - 1) / DEEP;
    if constexpr (GROUPED) sum_by_group(sums, table, weights, inputs, memory.chunks[depth], steps);
    else sum_by_warp(sums, table, weights, inputs, memory.chunks[depth], steps);
    finish(a, memory, sums, SHRINK * routing * (ROTATED && BFLOAT16 ? NORMAL : 1));
}
