// The instructions that need assembly. No CUDA header is included, since a server need not have any.

#define INLINE __device__ __forceinline__
typedef unsigned u32;
typedef unsigned char u8;

#if BFLOAT16
#define HALF "bf16"
#else
#define HALF "f16"
#endif

// On their way to int8, weights are float16.
#define BFLOAT16_WEIGHTS (BFLOAT16 && !INT8)
#if BFLOAT16_WEIGHTS
#define WEIGHT "bf16"
#else
#define WEIGHT "f16"
#endif

#if INT8
typedef int Sum;
#else
typedef float Sum;
#endif

extern __shared__ __align__(1024) u8 shared[];

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

INLINE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
INLINE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
INLINE float4 operator*(float4 a, float b) { return a * float4{b, b, b, b}; }

// --- Two 16-bit floats in a word.

INLINE u32 pair_of(float low, float high) {
    u32 pair;
    asm("cvt.rn." HALF "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE u32 weight_pair(float low, float high) {
    u32 pair;
    asm("cvt.rn." WEIGHT "x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float from_float16(u32 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)bits));
    return value;
}

INLINE float from_half(u32 bits) { return BFLOAT16 ? __uint_as_float(bits << 16) : from_float16(bits); }

// Each half of `pair`, times the low half of `terms`, plus its high half.
INLINE u32 fma_pair(u32 pair, u32 terms) {
    u32 result;
    asm("{.reg .b16 low, high; .reg .b32 b, c; mov.b32 {low, high}, %2; mov.b32 b, {low, low}; mov.b32 c, {high, high};"
        "fma.rn." WEIGHT "x2 %0, %1, b, c;}"
        : "=r"(result)
        : "r"(pair), "r"(terms));
    return result;
}

INLINE float reciprocal(float value) {
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// Unlike __byte_perm, a selector with its top bit set gives the sign of the byte that it picks.
INLINE u32 prmt(u32 low, u32 high, u32 selectors) {
    u32 result;
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selectors));
    return result;
}

INLINE u32 dp4a(u32 bytes, u32 factors, u32 sum) {
    asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(sum) : "r"(bytes), "r"(factors));
    return sum;
}

// --- Asynchronous copies to shared memory. Those that are not `wanted` write zeros.

template <int BYTES, bool THROUGH_L1 = false>
INLINE void cp_async(void* to, const void* from, bool wanted) {
    const u32 address = shared_address(to), size = wanted ? BYTES : 0;
    if constexpr (BYTES == 16 && !THROUGH_L1) {
        asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size)
                     : "memory");
    } else {
        asm volatile("cp.async.ca.shared.global.L2::128B [%0], [%1], %3, %2;" ::"r"(address), "l"(from), "r"(size),
                     "n"(BYTES)
                     : "memory");
    }
}

INLINE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int OPEN>
INLINE void cp_async_wait() {
    asm volatile("cp.async.wait_group %0;" ::"n"(OPEN) : "memory");
}

INLINE void prefetch(const void* place) { asm volatile("prefetch.global.L2 [%0];" ::"l"(place)); }

// Lanes 4g to 4g + 3 write their words j side by side, at the place that lane 8j + g names.
INLINE void stmatrix(uint4* place, uint4 v) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(place)),
                 "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
                 : "memory");
}

INLINE void named_barrier_sync(int barrier, int count) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(count) : "memory");
}

// It also counts the threads that are `counted`.
INLINE u32 named_barrier_count(int barrier, int count, bool counted) {
    u32 result;
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p;}"
                 : "=r"(result)
                 : "r"(barrier), "r"(count), "r"((u32)counted)
                 : "memory");
    return result;
}

// --- Programmatic dependent launch (PDL).

INLINE void pdl_wait() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
INLINE void pdl_launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

// --- Barriers in shared memory, which count arrivals and bytes.

typedef unsigned long long Barrier;

// All who use it must meet afterwards.
INLINE void mbarrier_init(Barrier& barrier, u32 arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&barrier)), "r"(arrivals) : "memory");
}

// Between that and meeting a cluster, or starting TMA.
INLINE void fence_mbarrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

// Once for the warp.
INLINE void mbarrier_arrive(Barrier& barrier, bool wanted = true) {
    asm volatile("{.reg .pred one; elect.sync _|one, -1; setp.ne.and.u32 one, %1, 0, one;"
                 "@one mbarrier.arrive.shared::cta.b64 _, [%0];}"
                 :
                 : "r"(shared_address(&barrier)), "r"((u32)wanted)
                 : "memory");
}

INLINE void mbarrier_arrive_expecting(Barrier& barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(&barrier)), "r"(bytes)
                 : "memory");
}

// Once the thread's copies are done.
INLINE void cp_async_arrive(Barrier& barrier) {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&barrier)) : "memory");
}

INLINE void mbarrier_wait(const Barrier& barrier, u32 parity) {
    asm volatile(
        "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again;}"
        :
        : "r"(shared_address(&barrier)), "r"(parity)
        : "memory");
}

// --- Blocks of one cluster.

INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
INLINE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

// That block's barrier counts the bytes.
INLINE void store_to_rank(float4* place, Barrier& barrier, int rank, float4 v, bool wanted) {
    asm volatile("{.reg .b32 to, counter; .reg .pred p; setp.ne.u32 p, %7, 0;"
                 "mapa.shared::cluster.u32 to, %0, %2; mapa.shared::cluster.u32 counter, %1, %2;"
                 "@p st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [to], {%3, %4, %5, %6}, [counter];}"
                 :
                 : "r"(shared_address(place)), "r"(shared_address(&barrier)), "r"(rank), "f"(v.x), "f"(v.y), "f"(v.z),
                   "f"(v.w), "r"((u32)wanted));
}

// A branch would take the loads for `v` with it, and they would then wait for each other.
INLINE void store_if(bool wanted, void* place, uint2 v) {
    asm volatile("{.reg .pred p; setp.ne.u32 p, %3, 0; @p st.global.v2.b32 [%0], {%1, %2};}"
                 :
                 : "l"(place), "r"(v.x), "r"(v.y), "r"((u32)wanted));
}

// --- Tensor cores. The weights are the A operand, so an instruction's m is our N, and its n our M.

// One warp: 16 of N x 16 of K x 8 tokens.
INLINE void mma(float* acc, uint2 upper, uint2 lower, u32 x0, u32 x1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(x0), "r"(x1));
}

// A warpgroup, asynchronously: 64 of N x 32 bytes of K x BLOCK_M tokens, which lie in swizzled lines of 128 bytes.
INLINE void wgmma(Sum* acc, uint2 upper, uint2 lower, u32 x_tile) {
    const unsigned long long descriptor = 1ull << 62 | 64ull << 32 | (1 << 16) + x_tile;
#if WGMMA  // The launcher spells out the instruction and the list, whose length depends on BLOCK_M.
    asm volatile(INSTRUCTION : ACCUMULATORS : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "l"(descriptor));
#endif
}

INLINE u32 wgmma_address(const uint4* x_tile) { return (shared_address(x_tile) & 0x3FFFF) / 16; }
INLINE void fence_proxy_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
INLINE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int OPEN>
INLINE void wgmma_wait() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(OPEN) : "memory");
}

// Keeps the compiler from moving a register's use across the three calls above.
INLINE void fence_operand(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void fence_operand(int& value) { asm volatile("" : "+r"(value)::"memory"); }
INLINE void fence_operand(uint2& value) { asm volatile("" : "+r"(value.x), "+r"(value.y)::"memory"); }
