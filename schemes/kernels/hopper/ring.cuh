// The inputs' way into shared memory for tiled.cu: the copy engine fills a ring of slots, a step each.

#include "weights.cuh"

struct alignas(64) TensorMap {
    unsigned long long opaque[16];
};

typedef unsigned long long Barrier;
typedef uint4 Slot[2][ROWS][STEP / 16];  // In halves, since a swizzled line has 128 bytes.

struct Barriers {
    Barrier full[SLOTS], empty[SLOTS];
};

INLINE void await_barrier(const Barrier& barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
        :
        : "r"(shared_address(&barrier)), "r"(parity)
        : "memory");
}

// `barrier` counts the bytes as they arrive.
INLINE void start_tile_copy(uint4* to, const TensorMap& map, int column, int row, Barrier& barrier) {
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :
                 : "r"(shared_address(to)), "l"(&map), "r"(column), "r"(row), "r"(shared_address(&barrier))
                 : "memory");
}

// One for each team: the ACROSS groups that work on the same steps.
class Ring {
    const TensorMap& map;
    Slot* const slots;
    Barriers& barriers;
    const int inputs;
    int column, slot = 0, parity = 0, last_slot = -1, last_parity = 0;

    static INLINE bool leads() { return threadIdx.x % (128 * ACROSS) == 0; }

    INLINE void fetch(int to) const {
        const u32 row = blockIdx.z * ROWS;
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barriers.full + to)),
                     "n"(sizeof(Slot))
                     : "memory");
        start_tile_copy(slots[to][0][0], map, column, row, barriers.full[to]);
        start_tile_copy(slots[to][1][0], map, column + STEP / 2, row, barriers.full[to]);
    }

  public:
    // All who share the ring must meet between this and `start`.
    INLINE Ring(const TensorMap& map, Slot* slots, Barriers& barriers, int first_step, int inputs)
        : map(map), slots(slots), barriers(barriers), inputs(inputs), column(first_step * STEP) {
        if (!leads()) return;
        asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
#pragma unroll
        for (int i = 0; i < SLOTS; i++) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1; mbarrier.init.shared::cta.b64 [%1], %2;" ::"r"(
                             shared_address(barriers.full + i)),
                         "r"(shared_address(barriers.empty + i)), "n"(4 * ACROSS)
                         : "memory");
        }
        asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
    }

    INLINE void start() {
#pragma unroll 1
        for (int to = 0; to < SLOTS; to++, column += DEEP * STEP) {
            if (leads() && column < inputs) fetch(to);
        }
        __syncwarp();
    }

    INLINE const Slot& arrived() const {
        await_barrier(barriers.full[slot], parity);
        return slots[slot];
    }

    // The slot of the step before. Called once this step's products are under way, so that waiting costs nothing.
    INLINE void refill() {
        if (last_slot < 0) return;
        if (leads() && column < inputs) {
            await_barrier(barriers.empty[last_slot], last_parity);
            fetch(last_slot);
        }
        column += DEEP * STEP;
        __syncwarp();
    }

    INLINE void release() {
        const u32 empty = shared_address(barriers.empty + slot);
        last_slot = slot, last_parity = parity;
        if (++slot == SLOTS) slot = 0, parity ^= 1;
        if (threadIdx.x % 32 == 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(empty) : "memory");
    }
};
