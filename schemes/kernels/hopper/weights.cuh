// Brings a warp's rows of weights into shared memory, 128 columns a K step, and dequantizes them as in Triton.

#include "instructions.cuh"

// `Arguments` in launchers.py has the same fields.
struct Arguments {
    const unsigned short* x;
    const u8 *codes, *scales;
    const float* row_scales;
    const unsigned short *bias, *balance;
    unsigned short* out;
    const int *topk_ids, *slots;
    const float* topk_weights;
    int m, n, k, top_k;
    u32 distances[4], middle;
    int side;
};

enum Scales { scales_int8, scales_float16, scales_e8m0, scales_e4m3 };
constexpr int BLOCK_K = 128, SCALE_SIZE = SCALES == scales_float16 ? 2 : 1, SCALE_BYTES = BLOCK_K / GROUP * SCALE_SIZE;

// Lanes 4g to 4g + 3 work on the same LANE_ROWS neighbouring rows, of which the j-th lies at [j][g].
struct Step {
    uint4 codes[LANE_ROWS][8][4];
    u8 scales[LANE_ROWS][8][SCALE_BYTES];
};

// Of the lane's quarter of a step.
INLINE u32 own_scales(const Step& step, int j) {
    const u8* own = step.scales[j][threadIdx.x % 32 / 4] + threadIdx.x % 4 * SCALE_BYTES / 4;
    return SCALE_BYTES == 16 ? *(const u32*)own : SCALE_BYTES == 8 ? *(const unsigned short*)own : *own;
}

// A warp's steps, every SLICES_K-th from `step` to `end`. STAGES of them are always on their way.
class WeightPipeline {
    Step* const stages;
    const u8 *codes, *scales;
    const int k, end;
    int step, stage = 0;

    // From one row to the next, and to a step, for something that has so many bytes a step.
    INLINE int pitch(int bytes) const { return PANELS ? 2 * bytes : k * bytes / BLOCK_K; }
    static INLINE int steps_before(u32 step) { return PANELS ? step / 2 * 64 + step % 2 : step; }

    INLINE void start_loading(Step& to) {
        const u32 lane = threadIdx.x % 32, left = PANELS ? BLOCK_K : k - step * BLOCK_K;
        if (step < end) {
#pragma unroll
            for (int j = 0; j < LANE_ROWS; j++) {
                cp_async<16>(&to.codes[j][lane / 4][lane % 4], codes + j * pitch(BLOCK_K / 2), lane % 4 * 32 < left);
            }
#pragma unroll
            for (int at = 0; at < SCALE_BYTES; at += SCALE_ALIGNMENT < 4 ? 1 : SCALE_ALIGNMENT) {
                if (lane >= 8 * LANE_ROWS) break;
                u8* place = to.scales[lane % LANE_ROWS][lane / LANE_ROWS] + at;
                const bool inside = at * BLOCK_K / SCALE_BYTES < left;
                if constexpr (SCALE_ALIGNMENT < 4) *place = inside ? scales[at] : 0;
                else cp_async<SCALE_ALIGNMENT>(place, scales + at, inside);
            }
        }
        cp_async_commit();
        const int ahead = SLICES_K % 2 ? steps_before(step % 2u + SLICES_K) - step % 2u : steps_before(SLICES_K);
        codes += ahead * (BLOCK_K / 2), scales += ahead * SCALE_BYTES, step += SLICES_K;
    }

  public:
    INLINE WeightPipeline(const Arguments& a, Step* stages, long long first_row, int first, int end)
        : stages(stages), k(a.k), end(end), step(first) {
        const u32 lane = threadIdx.x % 32, within = LANE_ROWS == 4 ? 0 : first_row % 32;
        const long long panel = first_row - within;
        codes = a.codes + panel * (k / 2) + (within + lane / 4 * LANE_ROWS) * pitch(BLOCK_K / 2) + lane % 4 * 16;
        scales = a.scales + panel * (k / GROUP * SCALE_SIZE) + (within + lane) * pitch(SCALE_BYTES);
        codes += steps_before(step) * (BLOCK_K / 2), scales += steps_before(step) * SCALE_BYTES;
#pragma unroll
        for (int i = 0; i < STAGES; i++) start_loading(stages[i]);
    }

    INLINE const Step& arrived() const {
        cp_async_wait<STAGES - 1>();
        __syncwarp();
        return stages[stage];
    }

    INLINE void release() {
        Step& loaded = stages[stage];
        stage = stage + 1 < STAGES ? stage + 1 : 0;
        __syncwarp();
        start_loading(loaded);
    }
};

// In bfloat16, weights come out this many times too small.
constexpr float SHRINK = BFLOAT16 ? 0x1p22f : 1.0f;

// The scale of a lane's first or second 16 columns, and what removes the table's offset of 128.
INLINE u32 scale_terms(u32 stored, int half) {
    stored >>= GROUP == 16 ? half * 8 * SCALE_SIZE : 0;
    float value;
    if constexpr (SCALES == scales_int8) value = (signed char)stored;
    else if constexpr (SCALES == scales_float16) value = from_float16(stored);
    else if constexpr (SCALES == scales_e8m0) value = __uint_as_float((stored & 255) << 23);
    else value = __uint_as_float((stored & 127) << 20) * 0x1p120f;
    return BFLOAT16 ? pair_of(value * 0x1p111f, value * -0x1p-15f) : pair_of(value, 0.0f);
}

INLINE u32 word(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }

struct Table {
    u32 distances[4], middle;
    int side, opposite;

    // Through a shuffle, or the assembler would fetch each from the arguments again before every use.
    INLINE Table(const Arguments& a) : middle(held(a.middle)), side(a.side), opposite(held(-a.side)) {
#pragma unroll
        for (int i = 0; i < 4; i++) distances[i] = held(a.distances[i]);
    }

    static INLINE u32 held(u32 value) { return __shfl_xor_sync(~0u, value + threadIdx.z, 1); }

    // The four lowest nibbles. `flipped` is `codes` with each nibble's top bit inverted.
    INLINE uint2 four(u32 codes, u32 flipped, u32 terms) const {
        const u32 low = prmt(distances[0], distances[1], codes), high = prmt(distances[2], distances[3], flipped);
        const u32 entries = high * opposite + (low * side + middle), top = BFLOAT16 ? 0 : 0x64;
        const auto scaled = [&](u32 pair) { return fma_pair(BFLOAT16 ? pair : fma_pair(pair, 0xE4803C00), terms); };
        return {scaled(prmt(entries, top, 0x4140)), scaled(prmt(entries, top, 0x4342))};
    }
};
