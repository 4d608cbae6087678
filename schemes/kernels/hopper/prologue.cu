// A GEMM's prologue, as triton/inputs.py: x [M, K], or gate and up [M, 2K], to out, whose rows are N long. A block
// takes a part of one row, or in int8 all of it. With `positions`, a row goes to each of its `top_k` places.

#include "arguments.cuh"
#include "hadamard.cuh"
#include "piece.cuh"

struct Memory {
    u32 largest[32];
    u32 steps[32][INT8 ? 32 : 64];  // one for each 16 lanes; only those of the block's warps are allocated
};

// The MMA deals x to four lanes, a word at a time. So ordered, each gets 32 neighbouring columns of a step.
template <class Words>
INLINE Words in_order(Words own) {
    constexpr int COUNT = sizeof(Words) / 4;
    if (!ORDERED) return own;
    u32* step = ((Memory*)shared)->steps[threadIdx.x / 16];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < COUNT; i++) step[(threadIdx.x % 4 * COUNT + i) * 4 + threadIdx.x / 4 % 4] = ((u32*)&own)[i];
    __syncwarp();
    return ((const Words*)step)[threadIdx.x % 16];
}

// As integers, so that a NaN wins and spoils the token's results, which rounding would hide.
INLINE float largest_magnitude(const float (&v)[PIECES][8]) {
    u32 *const largest = ((Memory*)shared)->largest, own = 0;
#pragma unroll
    for (int i = 0; i < 8 * PIECES; i++) own = max(own, __float_as_uint(v[i / 8][i % 8]) & 0x7FFFFFFF);
    largest[threadIdx.x / 32] = __reduce_max_sync(~0u, own);
    __syncthreads();
    own = threadIdx.x % 32 < blockDim.x / 32 ? largest[threadIdx.x % 32] : 0;
    return __uint_as_float(max(__reduce_max_sync(~0u, own), __float_as_uint(1e-30f)));
}

// Beside 1.5 * 2^23, a float32 keeps whole numbers only.
INLINE u32 nearest_int8s(const float* v, float factor) {
    const auto rounded = [&](int i) { return __float_as_uint(v[i] * factor + 12582912.0f); };
    return prmt(prmt(rounded(0), rounded(1), 0x40), prmt(rounded(2), rounded(3), 0x40), 0x5410);
}

template <class Words>
INLINE void store(const Arguments& a, int column, Words own) {
    own = in_order(own);
    if (column >= a.n) return;
#pragma unroll 4
    for (int copy = 0; copy < a.top_k; copy++) {
        const int row = a.positions ? __ldcg(a.positions + blockIdx.x * a.top_k + copy) : blockIdx.x;
        if (row >= 0) ((Words*)a.out)[(size_t)row * (a.n / 8u) + column / 8u] = own;
    }
}

extern "C" __global__ __launch_bounds__(512) void prologue(const __grid_constant__ Arguments a) {
    const auto column = [](int i) -> int { return 8 * ((blockIdx.z * PIECES + i) * blockDim.x + threadIdx.x); };
    // An expert's row has its own balance, or belongs to another bank and is left out.
    const int expert = ACTIVATION == none ? 0 : __ldcg(a.experts + blockIdx.x);
    const int slot = ACTIVATION == none ? 0 : expert < 0 ? -1 : a.slots[expert];
    if (slot < 0) return pdl_wait();  // The next launch waits for this one only.
    Piece pieces[PIECES];
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        if (column(i) < a.k) pieces[i].fetch_balance(a.balance + (size_t)slot * a.k + column(i));
    }
    pdl_wait();
    pdl_launch_dependents();
#pragma unroll
    for (int i = 0; i < PIECES; i++) {
        if (column(i) < a.k) pieces[i].fetch_values(a.x + (size_t)blockIdx.x * (1 + GATED) * a.k + column(i), a.k);
    }
    if constexpr (INT8) {
        float v[PIECES][8];
#pragma unroll
        for (int i = 0; i < PIECES; i++) pieces[i].transform(v[i]);
        const float scale = largest_magnitude(v) * (1.0f / 127), factor = reciprocal(scale);
        if (threadIdx.x == 0) a.token_scales[blockIdx.x] = scale;
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            store(a, column(i), uint2{nearest_int8s(v[i], factor), nearest_int8s(v[i] + 4, factor)});
    } else {
#pragma unroll
        for (int i = 0; i < PIECES; i++) store(a, column(i), pieces[i].transformed());
    }
}
