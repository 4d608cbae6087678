// A ring of stages in shared memory, which a producer fills and some consumer warps read.

struct Barriers {
    Barrier full[4], empty[4];  // for the most stages

    // By one thread. With an address for each lane, it would be a loop that takes a microsecond.
    INLINE void init(int stages, u32 producer_threads, u32 consumer_warps) {
#pragma unroll
        for (int i = 0; i < stages; i++) {
            mbarrier_init(full[i], producer_threads);
            mbarrier_init(empty[i], consumer_warps);
        }
    }
};

// One side's place in it.
template <int COUNT>
struct Ring {
    Barriers& barriers;
    int stage = 0, parity = 0;

    INLINE Barrier& full() const { return barriers.full[stage]; }
    INLINE Barrier& empty() const { return barriers.empty[stage]; }
    INLINE void wait_until_full() const { mbarrier_wait(full(), parity); }
    INLINE void wait_until_empty() const { mbarrier_wait(empty(), parity ^ 1); }  // A new ring passes at once.

    INLINE void advance() {
        if (++stage == COUNT) stage = 0, parity ^= 1;
    }
};
