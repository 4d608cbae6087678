// Eight neighbouring inputs, on their way through the experts' activation, balancing and rotation.

enum Activation { none, relu2, silu, capped_silu, gelu, gelu_tanh, situ };
constexpr bool GATED = ACTIVATION > relu2;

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

INLINE u32 word(uint4 words, int i) { return i == 0 ? words.x : i == 1 ? words.y : i == 2 ? words.z : words.w; }

// The transform's factor, and the gain that subnormal weights need.
constexpr float NORMAL = (ROTATION == 64 ? 0.125f : 0.17677670f) * (OFFSET && BFLOAT16 ? 0x1p70f : 1.0f);

struct Piece {
    uint4 values = {}, up = {}, balance = {0x3C003C00, 0x3C003C00, 0x3C003C00, 0x3C003C00};

    INLINE void fetch_balance(const unsigned short* balances) {
        if (ROTATION) balance = *(const uint4*)balances;
    }

    // Past the cache, whose lines may be older than the launch before this.
    INLINE void fetch_values(const unsigned short* x, int k) {
        values = __ldcg((const uint4*)x);
        if (GATED) up = __ldcg((const uint4*)(x + k));
    }

    // A run of the rotation lies in neighbouring lanes.
    INLINE void transform(float (&v)[8]) const {
#pragma unroll
        for (int i = 0; i < 8; i++) {
            const int shift = i % 2 * 16;
            v[i] = from_half(word(values, i / 2) >> shift);
            if (ACTIVATION == relu2) v[i] = v[i] < 0 ? 0 : v[i] * v[i];
            if (GATED) v[i] = gated(v[i], from_half(word(up, i / 2) >> shift));
            if (ROTATION) v[i] *= reciprocal(from_float16(word(balance, i / 2) >> shift)) * NORMAL;
        }
        if (ROTATION) hadamard<ROTATION / 8>(v);
    }

    INLINE uint4 transformed() const {
        if (ACTIVATION == none && !ROTATION) return values;
        float v[8];
        transform(v);
        return {pair_of(v[0], v[1]), pair_of(v[2], v[3]), pair_of(v[4], v[5]), pair_of(v[6], v[7])};
    }
};
