// Brings x into shared memory, by way of the experts' activation, balancing and rotation.

#include "weights.cuh"

enum Activation { none, silu, capped_silu, gelu, gelu_tanh, situ };

INLINE float sigmoid(float x) { return reciprocal(1.0f + __expf(-x)); }

// `Activation.apply` is the specification.
INLINE float gated(float gate, float up) {
    constexpr float limit = LIMIT, alpha = ALPHA, beta = BETA;
    if (limit > 0) up = fminf(fmaxf(up, -limit), limit);
    if (ACTIVATION == silu) {
        gate = limit > 0 ? fminf(gate, limit) : gate;
        return gate * sigmoid(alpha * gate) * (up + beta);
    }
    if (ACTIVATION == capped_silu) return fminf(gate * sigmoid(gate), limit) * up;
    if (ACTIVATION == gelu) return 0.5f * gate * (1 + erff(gate * 0.70710678f)) * up;
    if (ACTIVATION == gelu_tanh) return gate * sigmoid(1.5957691f * (gate + 0.044715f * gate * gate * gate)) * up;
    return alpha * tanhf(gate / alpha) * sigmoid(gate) * (beta > 0 ? beta * tanhf(up / beta) : up);
}

// The transform's factor. In bfloat16 it is applied to the sums instead, since nothing can overflow.
constexpr float NORMAL = 0.17677670f;

// Over the 32 values of four neighbouring lanes.
INLINE void hadamard(float (&v)[8]) {
#pragma unroll
    for (int stride = 1; stride < 8; stride *= 2) {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            if (i & stride) continue;
            const float first = v[i], second = v[i + stride];
            v[i] = first + second, v[i + stride] = first - second;
        }
    }
#pragma unroll
    for (int lanes = 1; lanes < 4; lanes *= 2) {
        const float sign = threadIdx.x & lanes ? -1.0f : 1.0f;
#pragma unroll
        for (int i = 0; i < 8; i++) v[i] = sign * v[i] + __shfl_xor_sync(~0u, v[i], lanes);
    }
}

// Eight neighbouring inputs.
struct Piece {
    uint4 values, up, balance;

    INLINE void fetch(const unsigned short* x, const unsigned short* balances, int k, bool wanted) {
        // Only a last step that is not whole multiplies what is not wanted into a result.
        if (!PANELS) values = up = {}, balance = {0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00};
        if (!wanted) return;
        values = __ldcg((const uint4*)x);  // Past the cache, whose lines may be older than the launch before this.
        if (ACTIVATION != none) up = __ldcg((const uint4*)(x + k));
        if (ROTATED) balance = *(const uint4*)balances;
    }

    INLINE uint4 transformed() const {
        if (ACTIVATION == none && !ROTATED) return values;
        float v[8];
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int shift = i % 2 * 16;
            v[i] = from_half(word(values, i / 2) >> shift);
            if (ACTIVATION != none) v[i] = gated(v[i], from_half(word(up, i / 2) >> shift));
            if (ROTATED) v[i] *= reciprocal(from_float16(word(balance, i / 2) >> shift)) * (BFLOAT16 ? 1 : NORMAL);
        }
        if (ROTATED) hadamard(v);
        return {pair_of(v[0], v[1]), pair_of(v[2], v[3]), pair_of(v[4], v[5]), pair_of(v[6], v[7])};
    }
};

// The TILES_N warps that work on the same steps are a K slice. They bring in x for ROUNDS steps at a time.
constexpr int PIECES_IN_STEP = BLOCK_K / 8, LINES_AT_ONCE = 32 * TILES_N / PIECES_IN_STEP,
              PIECES = ROUNDS * BLOCK_M / LINES_AT_ONCE;
typedef uint4 Chunk[ROUNDS * BLOCK_M * PIECES_IN_STEP];

// Spreads what eight lanes read or write together over all the banks.
INLINE u32 swizzled(u32 piece, u32 row) { return piece ^ (piece >> 2 & 2) ^ (BLOCK_M > 1 ? row & 1 : 0); }

class InputPipeline {
    const unsigned short *const x, *const balance;
    const int k, rows, end;
    int column;
    Piece pieces[PIECES] = {};

    static INLINE u32 own_line() { return threadIdx.x % (32 * TILES_N) / PIECES_IN_STEP; }
    static INLINE u32 own_piece() { return WGMMA ? threadIdx.x % 4 * 4 + threadIdx.x / 4 % 4 : threadIdx.x % 16; }

  public:
    INLINE InputPipeline(const unsigned short* x, const unsigned short* balance, int k, int rows, int first, int end)
        : x(x + own_line() % BLOCK_M * k),
          balance(balance),
          k(k),
          rows(rows - own_line() % BLOCK_M),
          end(min(end * BLOCK_K, k)),
          column((first + own_line() / BLOCK_M * SLICES_K) * BLOCK_K + own_piece() * 8) {
        if (ROTATED && threadIdx.x * 64 < k) prefetch(balance + threadIdx.x * 64);
    }

    INLINE void fetch() {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int row = i * LINES_AT_ONCE % BLOCK_M, at = column + i * LINES_AT_ONCE / BLOCK_M * SLICES_K * BLOCK_K;
            pieces[i].fetch(x + at + row * k, balance + at, k, row < rows && at < end);
        }
        column += ROUNDS * SLICES_K * BLOCK_K;
    }

    // Stores what was fetched, and fetches the next chunk.
    INLINE void advance(uint4* chunk) {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            if constexpr (WGMMA) {
                // Reordered so that each lane's weights are neighbours:
                // pair j of word w goes to [j / 2][row][w][j % 2].
                const u32 lane = threadIdx.x % 32, row = own_line() / 2 * 2 + lane / 4 % 2;
                uint4* place = chunk + (lane / 16 * BLOCK_M + row) * 8 + ((lane % 4 * 2 + lane / 8 % 2) ^ row % 8);
                stmatrix(place + i * LINES_AT_ONCE * 8, pieces[i].values);
            } else {
                uint4* place = chunk + own_line() * PIECES_IN_STEP + swizzled(own_piece(), own_line());
                place[i * LINES_AT_ONCE * PIECES_IN_STEP] = pieces[i].transformed();
            }
        }
        if (WGMMA) fence_proxy_async();
        fetch();
    }
};

INLINE void sync_slice() {
    if (TILES_N == 1) __syncwarp();
    else named_barrier_sync(SLICES_K == 1 ? 0 : 1 + threadIdx.x / (32 * TILES_N), 32 * TILES_N);
}
