// The warpgroup that loads for gemm_prefill.cu: x by TMA, and the weights by cp.async, which reads any layout.
// Starting a copy stalls a warp for long, which the warps that dequantize cannot afford.

#include "epilogue.cuh"
#include "ring.cuh"

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

constexpr int LINES = INT8 ? 1 : 2;  // for a token's step, since a swizzled line has 128 bytes
typedef uint4 TmaStage[LINES][BLOCK_M][8];

// Each of its warps has a ring of weights for SERVED consumer warps, and each K slice has a ring of x.
constexpr int PRODUCERS = 4, SERVED = WARPS_N * SLICES_K / PRODUCERS;

struct Stages {
    TmaStage x[SLICES_K][TMA_STAGES];
    Step weights[PRODUCERS][STAGES][SERVED];
};

struct Rings {
    Barriers x[SLICES_K], weights[PRODUCERS];
};

// A block's K steps. A slice takes every SLICES_K-th.
struct Steps {
    int first, end;
};

// All warps meet once the rings are set up.
INLINE u32 meet(bool counted = false) { return named_barrier_count(1, THREADS + 32 * PRODUCERS, counted); }

// The barrier counts the bytes as they arrive. Rows beyond the tile's height keep what they had, to no effect.
INLINE void tma_load(const Arguments& a, TmaStage& to, const TensorMap& map, int step, int row, Barrier& barrier) {
    mbarrier_arrive_expecting(barrier, a.height * LINES * sizeof to[0][0]);
#pragma unroll
    for (int line = 0; line < LINES; line++) {
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3}], [%4];" ::"r"(shared_address(to[line])),
                     "l"(&map), "r"(step * BLOCK_K + line * BLOCK_K / 2), "r"(row), "r"(shared_address(&barrier))
                     : "memory");
    }
}

INLINE void prepare_x(const TensorMap& map, Barriers& ring) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
    ring.init(TMA_STAGES, 1, WARPS_N);
    fence_mbarrier_init();
    fence_proxy_async();
}

// The first round of x. A consumer thread of each slice starts it, while the producers are busy with the weights.
INLINE void start_x(const Arguments& a, const TensorMap& map, Stages& stages, Rings& rings, Tile tile, u32 slice,
                    Steps steps) {
#pragma unroll 1
    for (int i = 0, step = steps.first + slice; i < TMA_STAGES && step < steps.end; i++, step += SLICES_K)
        tma_load(a, stages.x[slice][i], map, step, tile.row, rings.x[slice].full[i]);
}

// Consumers take their weights one step ahead, also at the end, where there are none.
INLINE void produce(const Arguments& a, const TensorMap& map, Stages& stages, Rings& rings, Tile tile, int slot,
                    u32 warp, Steps steps) {
    const u32 slice = warp * SERVED / WARPS_N, before = warp * SERVED % WARPS_N, lane = threadIdx.x % 32;
    const int output = tile.output + before * WARP_ROWS, first = steps.first + slice;
    if (lane == 0) rings.weights[warp].init(STAGES, 32, SERVED);
    __syncwarp();
    WeightLoader loader(a, (long long)slot * a.n + output, first);
    Ring<STAGES> weights{rings.weights[warp]};
    Ring<TMA_STAGES> x{rings.x[slice], 0, 1};  // in its second round

    // Each stage is refilled in the order in which the consumers release them.
#pragma unroll 1
    for (int turn = 0, step = first;; turn++, step += SLICES_K) {
        if (turn == STAGES) meet(), wait_for_inputs(a);
        if (step < steps.end + SLICES_K) {
            weights.wait_until_empty();
#pragma unroll
            for (int i = 0; i < SERVED; i++) {
                if (step >= steps.end || output + i * WARP_ROWS >= a.n) break;
                loader.load(stages.weights[warp][weights.stage][i], step, output, i * WARP_ROWS);
            }
            if (SCALE_ALIGNMENT < 4) __threadfence_block();  // Such scales come by plain stores.
            cp_async_arrive(weights.full());
            loader.advance(step), weights.advance();
        }
        if (turn <= STAGES) continue;
        const int x_step = step + (TMA_STAGES - STAGES - 1) * SLICES_K;
        if (step >= steps.end && x_step >= steps.end) break;
        if (before == 0 && x_step < steps.end) {
            x.wait_until_empty();
            if (lane == 0) tma_load(a, stages.x[slice][x.stage], map, x_step, tile.row, x.full());
            x.advance();
        }
    }
    cp_async_commit();
    cp_async_wait<0>();
}
