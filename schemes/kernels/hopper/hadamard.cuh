// The Hadamard transform, without its factor, of the values that so many neighbouring lanes hold.
template <int LANES, int COUNT>
INLINE void hadamard(float (&v)[COUNT]) {
#pragma unroll
    for (int stride = 1; stride < COUNT; stride *= 2) {
#pragma unroll
        for (int i = 0; i < COUNT; i++) {
            if (i & stride) continue;
            const float first = v[i], second = v[i + stride];
            v[i] = first + second, v[i + stride] = first - second;
        }
    }
#pragma unroll
    for (int lanes = 1; lanes < LANES; lanes *= 2) {
        const float sign = threadIdx.x & lanes ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < COUNT; i++) v[i] = sign * v[i] + __shfl_xor_sync(~0u, v[i], lanes);
    }
}
