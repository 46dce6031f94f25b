/* The arithmetic. Each `isa_*.c` includes this after defining ISA and these primitives:
 *
 *   fused(a, b, c)            a * b + c, rounded once
 *   load_half, store_half     float16 conversion
 *   store_bytes(to, x)        integers that fit in a byte
 *   sums_of(x)                lane i is sum_of(x[i])
 *   add_products(sum, w, a)   each lane gains the products of its four bytes of w and of a
 *
 * It may also replace the defaults of `tiles.h`.
 */
#include "tiles.h"

#define ROUNDER 12582912.0f /* adding 1.5 * 2^23 leaves the nearest integer in the low bits */
#define HALF_MAX 65504.0f

INLINE Floats exponential(Floats x) {
    x = smaller(larger(x, splat(-87.0f)), splat(87.0f));
    Floats rounded = fused(x, splat(1.44269504f), splat(ROUNDER)), n = rounded - ROUNDER;
    Floats rest = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
    Floats series = splat(1.0f / 720);
    static const float taylor[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    for (int i = 0; i < 6; i++) series = fused(series, rest, splat(taylor[i]));
    return (Floats)((Bits)series + ((Bits)rounded << 23));
}

#include "attention.h"
#include "draw.h"
#include "half_products.h"
#include "products.h"

static void rms_norm(const float *x, const float *weight, int64_t n, int64_t width, float eps,
                     float *out) {
    Floats squares = splat(0);
    for (int64_t i = 0; i < n; i += LANES) squares = fused(load(x + i), load(x + i), squares);
    float scale = 1 / sqrtf(sum_of(squares) / width + eps);
    for (int64_t i = 0; i < n; i += LANES) store(out + i, load(x + i) * scale * load(weight + i));
}

static void swiglu(const float *gate, const float *up, int64_t n, float *out) {
    for (int64_t i = 0; i < n; i += LANES) {
        Floats x = load(gate + i);
        store(out + i, x / (1.0f + exponential(-x)) * load(up + i));
    }
}

/* The normal distribution function, within 1e-7 (Abramowitz and Stegun, 7.1.26). */
INLINE Floats normal_below(Floats x) {
    static const float terms[] = {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f};
    Floats z = magnitude(x) * 0.70710678f, t = 1.0f / fused(z, splat(0.3275911f), splat(1));
    Floats series = splat(1.061405429f);
    for (int i = 0; i < 4; i++) series = fused(series, t, splat(terms[i]));
    Floats tail = 0.5f * t * series * exponential(-z * z);
    return choose(x > 0.0f, 1.0f - tail, tail);
}

static void activate(float *to, int64_t n, int64_t activation) {
    for (int64_t i = 0; i < n; i += LANES) {
        Floats x = load(to + i), logit = x;
        if (activation == GELU_TANH) /* (1 + tanh y) / 2 is the logistic function of 2y */
            logit = x * fused(x * x, splat(0.0713548163f), splat(1.59576912f));
        store(to + i, activation == GELU ? x * normal_below(x) : x / (1.0f + exponential(-logit)));
    }
}

static void to_half(const float *x, int64_t n, uint16_t *out) {
    for (int64_t i = 0; i < n; i += LANES)
        store_half(out + i, smaller(larger(load(x + i), splat(-HALF_MAX)), splat(HALF_MAX)));
}

#define TEXT_OF(word) #word
#define DEFINE_TABLE(isa)                                                                      \
    const Routines isa##_routines = {TEXT_OF(isa), hadamard, quantise, round_to_nibbles, multiply, \
                                     rms_norm, swiglu, activate, to_half, attend, noise, draw,     \
                                     pick, multiply_halves};
#define DEFINE_TABLE_OF(isa) DEFINE_TABLE(isa)
DEFINE_TABLE_OF(ISA)
