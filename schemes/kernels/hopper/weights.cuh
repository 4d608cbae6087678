// Brings a warp's rows of weights into shared memory, 128 columns a K step. repack.py has their layout.

#include "arguments.cuh"

enum Role { linear, grouped, gate_up, down };
enum Values { table, integers, float8_e4m3, trellis };
enum Scales { scales_none, scales_int8, scales_float16, scales_bfloat16, scales_float32, scales_e8m0, scales_e4m3 };

// The bytes are those of one row in one step, and for the codes in one plane.
constexpr int BLOCK_K = 128, WARP_ROWS = 8 * LANE_ROWS, CODE_BYTES = 16 * BITS / PLANES,
              SCALE_BYTES = BLOCK_K / GROUP * SCALE_SIZE;
constexpr bool PANELS = PANEL_STEPS > 0;

// Lanes 4g to 4g + 3 work on the same LANE_ROWS neighbouring rows, of which the j-th lies at [j][g]. Rows of 16 bytes
// stay in order instead, so that neighbouring lanes copy neighbours. The padding is against bank conflicts.
constexpr bool IN_ORDER = CODE_BYTES == 16;
struct alignas(16) Step {
    u8 codes[PLANES][IN_ORDER ? 9 * LANE_ROWS : WARP_ROWS][CODE_BYTES == 128 ? 144 : CODE_BYTES];
    u8 scales[LANE_ROWS][8][SCALE_BYTES < 4 ? 4 : SCALE_BYTES];

    INLINE const u8* row(int plane, int j, u32 g) const {
        return codes[plane][IN_ORDER ? g * LANE_ROWS + g * LANE_ROWS / 8 + j : 8 * j + g];
    }
};

// Copies WARP_ROWS rows, in every SLICES_K-th step.
class WeightLoader {
    static constexpr int ROW_COPIES = CODE_BYTES / CODE_ALIGNMENT, COPIES = PLANES * WARP_ROWS * ROW_COPIES;
    // L1 keeps the other half for the next step.
    static constexpr bool HALF_SECTORS = IN_ORDER && VALUES != trellis && PANEL_STEPS != 1;

    const u8 *codes, *scales;
    const u32 k;

    // From one row to the next, and to a step, for something that has so many bytes a step.
    INLINE u32 pitch(int bytes) const { return PANELS ? PANEL_STEPS * bytes : k * bytes / BLOCK_K; }
    static INLINE u32 steps_before(u32 step) {
        if (VALUES == trellis) return step * 16 * BITS;
        return PANEL_STEPS == 2 ? step / 2 * 64 + step % 2 : PANELS ? step * 32 : step;
    }

    // Of a step's copies, in memory and in a Step. Both add up over the bits of `copy`.
    INLINE u32 source(u32 copy) const {
        const u32 at = copy % ROW_COPIES * CODE_ALIGNMENT, line = copy / ROW_COPIES, plane = line / WARP_ROWS;
        const u32 row = IN_ORDER ? line % WARP_ROWS : line % 8 * LANE_ROWS + line % WARP_ROWS / 8;
        const u32 plane_bytes = k * CODE_BYTES / BLOCK_K;
        if (VALUES != trellis) {
            return row * (PANELS ? 1 : PLANES) * pitch(CODE_BYTES) + plane * plane_bytes * (PANELS ? 32 : 1) + at;
        }
        return row / 16 * 2 * BITS * k + (at / CODE_ALIGNMENT * 16 * BITS + plane * 16 + row % 16) * CODE_ALIGNMENT;
    }
    static INLINE u32 target(u32 copy) {
        const u32 line = copy / ROW_COPIES;
        return (IN_ORDER ? line + line / 8 : line) * sizeof(Step::codes[0][0]) + copy % ROW_COPIES * CODE_ALIGNMENT;
    }

    // A row's place in its panel, if a warp can start within one.
    static INLINE int within(u32 row) { return LANE_ROWS == 2 && PANELS && VALUES != trellis ? row % 32 : 0; }

  public:
    INLINE WeightLoader(const Arguments& a, long long first_row, int step) : k(a.k) {
        const u32 lane = threadIdx.x % 32, own = within(first_row);
        const long long panel = first_row - own;
        codes = a.codes + panel * (k / 8 * BITS) + own * pitch(CODE_BYTES) + source(lane);
        scales = a.scales + panel * (k / GROUP * SCALE_SIZE) + (own + lane) * pitch(SCALE_BYTES);
        codes += steps_before(step) * CODE_BYTES, scales += steps_before(step) * SCALE_BYTES;
    }

    // The rows that lie `further` on than its own, which start at `output`.
    INLINE void load(Step& to, int step, u32 output = 0, int further = 0) const {
        const u32 lane = threadIdx.x % 32, left = PANELS ? BLOCK_K : k - step * BLOCK_K;
        const int rows = within(output + further) - within(output), panels = further - rows;
        const u8* codes = this->codes + (panels * (k / 8 * BITS) + rows * pitch(CODE_BYTES));
        const u8* scales = this->scales + (panels * (k / GROUP * SCALE_SIZE) + rows * pitch(SCALE_BYTES));
#pragma unroll
        for (int first = 0; first < COPIES; first += 32) {
            if (first + 32 > COPIES && first + lane >= COPIES) break;
            u8* place = (u8*)to.codes + target(lane) + target(first);
            const bool inside = lane % ROW_COPIES * (BLOCK_K / ROW_COPIES) < left;
            cp_async<CODE_ALIGNMENT, HALF_SECTORS>(place, codes + source(first), inside);
        }
#pragma unroll
        for (int at = 0; at < SCALE_BYTES; at += SCALE_ALIGNMENT) {
            if (lane >= WARP_ROWS) break;
            u8* place = to.scales[lane % LANE_ROWS][lane / LANE_ROWS] + at;
            const bool inside = at * GROUP < left * SCALE_SIZE;
            if constexpr (SCALE_BYTES == 2) cp_async<4>(place, scales - (size_t)scales % 4, true);
            else if constexpr (SCALE_ALIGNMENT == 1) *place = inside ? scales[at] : 0;
            else if constexpr (SCALE_ALIGNMENT == 2) *(short*)place = inside ? *(const short*)(scales + at) : 0;
            else cp_async<SCALE_ALIGNMENT>(place, scales + at, inside);
        }
    }

    INLINE void advance(int step) {
        const int ahead = steps_before(step % 2u + SLICES_K) - steps_before(step % 2u);
        codes += ahead * CODE_BYTES, scales += ahead * SCALE_BYTES;
    }
};

// No copy is shorter than four bytes, so two bytes of scales arrive in either half of a word.
INLINE u32 scales_offset(u32 k, int step, int j) {
    return SCALE_BYTES == 2 ? 2 * (PANEL_STEPS == 2 ? step : PANELS ? j : j * k / BLOCK_K + step) % 4 : 0;
}
