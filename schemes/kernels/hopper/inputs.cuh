// Brings x into shared memory for gemm_decode.cu.

#include "epilogue.cuh"
#include "piece.cuh"

// The WARPS_N warps that work on the same steps are a K slice. They bring in x for ROUNDS steps at a time.
constexpr int PIECES_IN_STEP = BLOCK_K / 8, LINES_AT_ONCE = 32 * WARPS_N / PIECES_IN_STEP,
              PIECES = ROUNDS * BLOCK_M / LINES_AT_ONCE;
typedef uint4 Chunk[ROUNDS * BLOCK_M * PIECES_IN_STEP];

// Spreads what eight lanes read or write together over all the banks.
INLINE u32 swizzled(u32 piece, u32 row) { return piece ^ (piece >> 2 & 2) ^ (BLOCK_M > 1 ? row & 1 : 0); }

class InputPipeline {
    const unsigned short *const x, *const balance;
    const int k, rows, end;
    int column;
    Piece pieces[PIECES] = {};

    static INLINE u32 own_line() { return threadIdx.x % (32 * WARPS_N) / PIECES_IN_STEP; }
    static INLINE u32 own_piece() { return WGMMA ? threadIdx.x % 4 * 4 + threadIdx.x / 4 % 4 : threadIdx.x % 16; }

  public:
    INLINE InputPipeline(const unsigned short* x, const unsigned short* balance, int k, int rows, int first, int end)
        : x(x + own_line() % BLOCK_M * k),
          balance(balance),
          k(k),
          rows(rows - own_line() % BLOCK_M),
          end(min(end * BLOCK_K, k)),
          column((first + own_line() / BLOCK_M * SLICES_K) * BLOCK_K + own_piece() * 8) {
        if (ROTATION && threadIdx.x * 64 < k) prefetch(balance + threadIdx.x * 64);
    }

    INLINE void fetch() {
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
            const int row = i * LINES_AT_ONCE % BLOCK_M, at = column + i * LINES_AT_ONCE / BLOCK_M * SLICES_K * BLOCK_K;
            if (!PANELS) pieces[i] = {};  // Only a last step that is not whole multiplies what lies beyond the end.
            if (row >= rows || at >= end) continue;
            pieces[i].fetch_values(x + at + row * k, k);
            pieces[i].fetch_balance(balance + at);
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
    if (WARPS_N == 1) __syncwarp();
    else named_barrier_sync(SLICES_K == 1 ? 0 : 1 + threadIdx.x / (32 * WARPS_N), 32 * WARPS_N);
}
