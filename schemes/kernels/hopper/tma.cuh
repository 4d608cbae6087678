// For gemm_prefill.cu, TMA loads x into a ring of stages in shared memory, one K step each.

#include "epilogue.cuh"

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

typedef unsigned long long Barrier;
constexpr int LINES = INT8 ? 1 : 2;  // for a token's step, since a swizzled line has 128 bytes
typedef uint4 TmaStage[LINES][BLOCK_M][8];

struct Barriers {
    Barrier full[4], empty[4];  // for the most stages
};

INLINE void mbarrier_wait(const Barrier& barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
        :
        : "r"(shared_address(&barrier)), "r"(parity)
        : "memory");
}

// `barrier` counts the bytes as they arrive.
INLINE void tma_load(uint4* to, const TensorMap& map, int column, int row, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
                 : "memory");
}

// One for each K slice: the WARPS_N warps that work on the same steps.
class TmaPipeline {
    const TensorMap& map;
    TmaStage* const stages;
    Barriers& barriers;
    const int row, end;
    int column, stage = 0, parity = 0, last_stage = -1, last_parity = 0;

    static INLINE bool leads() { return threadIdx.x % (32 * WARPS_N) == 0; }

    INLINE void fetch(int to) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barriers.full + to)),
                     "n"(sizeof(TmaStage))
                     : "memory");
        tma_load(stages[to][0][0], map, column, row, barriers.full[to]);
        if (LINES > 1) tma_load(stages[to][LINES - 1][0], map, column + BLOCK_K / 2, row, barriers.full[to]);
    }

  public:
    // All who share the ring must meet between this and `start`.
    INLINE TmaPipeline(const TensorMap& map, TmaStage* stages, Barriers& barriers, int row, int first, int end)
        : map(map), stages(stages), barriers(barriers), row(row), end(end * BLOCK_K), column(first * BLOCK_K) {
        if (!leads()) return;
        asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#pragma unroll
        for (int i = 0; i < TMA_STAGES; i++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], %2;" ::"r"(
                             shared_address(barriers.full + i)),
                         "r"(shared_address(barriers.empty + i)), "n"(WARPS_N)
                         : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }

    INLINE void start() {
#pragma unroll 1
        for (int to = 0; to < TMA_STAGES; to++, column += SLICES_K * BLOCK_K) {
            if (leads() && column < end) fetch(to);
        }
        __syncwarp();
    }

    INLINE const TmaStage& arrived() const {
        mbarrier_wait(barriers.full[stage], parity);
        return stages[stage];
    }

    // The stage of the step before. Called once this step's wgmmas are under way, so that waiting costs nothing.
    INLINE void refill() {
        if (last_stage < 0) return;
        if (leads() && column < end) {
            mbarrier_wait(barriers.empty[last_stage], last_parity);
            fetch(last_stage);
        }
        column += SLICES_K * BLOCK_K;
        __syncwarp();
    }

    INLINE void release() {
        const u32 empty = shared_address(barriers.empty + stage);
        last_stage = stage, last_parity = parity;
        if (++stage == TMA_STAGES) stage = 0, parity ^= 1;
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty) : "memory");
    }
};
