#include "instructions.cuh"

// `Arguments` in launchers.py has the same fields.
struct Arguments {
    const unsigned short* x;
    const u8 *codes, *scales;
    const float *row_scales, *int8_factors;
    float* token_scales;
    const unsigned short *bias, *balance, *output_balance;
    unsigned short* out;
    const int *experts, *slots, *pairs, *positions;
    const float* topk_weights;
    int m, n, k, top_k, first_output, height;
    u32 table[6];
};

// A tail, which takes a GEMM's last outputs, starts beside the launch for the others, which has already waited.
INLINE void wait_for_inputs(const Arguments& a) {
    if (!a.first_output) pdl_wait();
    pdl_launch_dependents();
}
