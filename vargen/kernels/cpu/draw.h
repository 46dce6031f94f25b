/* Noise and sampling for one position. `routines.h` includes this for each instruction set.
 *
 * Guidance, temperature and top-k round as torch does, so they give its bits.
 */

/* For positive normal x: 2^n * m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)). */
INLINE Floats logarithm(Floats x) {
    Ints n = ((Ints)x - 0x3f3504f3) >> 23;
    Floats m = (Floats)((Bits)x - ((Bits)n << 23)), z = (m - 1.0f) / (m + 1.0f);
    Floats series = splat(2.0f / 9);
    for (int i = 7; i > 0; i -= 2) series = fused(series, z * z, splat(2.0f / i));
    return fused(__builtin_convertvector(n, Floats), splat(0.693147181f), series * z);
}

INLINE Floats gumbel_of(Floats u) {
    /* -log(1 - u), corrected for the rounding of 1 - u: tiny u makes the rare winners. */
    Floats rest = 1.0f - u;
    return -logarithm(choose(rest == 1.0f, u, logarithm(rest) * (u / (rest - 1.0f))));
}

/* The generator of `engine/noise.py`: a SplitMix64 stream, as uniform or Gumbel floats. */
static void noise(uint64_t state, int64_t n, int gumbel, float *out) {
    for (int64_t i = 0; i < n; i++, state += GOLDEN) {
        uint64_t z = (state ^ state >> 30) * 0xbf58476d1ce4e5b9u;
        z = (z ^ z >> 27) * 0x94d049bb133111ebu;
        float u = (float)(int64_t)(z >> 1 | 1) * 0x1p-63f;
        out[i] = u < 0x1.fffffep-1f ? u : 0x1.fffffep-1f;
    }
    for (int64_t i = 0; i < n && gumbel; i += LANES) store(out + i, gumbel_of(load(out + i)));
}

INLINE int any(Ints mask) {
    uint64_t words[4];
    memcpy(words, &mask, sizeof words);
    return (words[0] | words[1] | words[2] | words[3]) != 0;
}

/* The first argmax of x plus the Gumbel noise of `uniform`, or of x alone if that is NULL. */
static int64_t race(const float *x, const float *uniform, int64_t n) {
    int64_t code = 0;
    float best = -INFINITY;
    for (int64_t i = 0; i < n; i += LANES) {
        Floats keys = load(x + i);
        if (uniform) {
            /* The noise is below -log u, and a float's bits are below its log2 as integers. So
             * few codes can lead, and only those need their logarithms. */
            Floats u = load(uniform + i), bits = __builtin_convertvector((Ints)u, Floats);
            Floats most = fused(bits, splat(-0.693147181f * 0x1p-23f), splat(88.04f));
            if (!any(keys + most > best)) continue;
            keys += gumbel_of(u);
        }
        if (!any(keys > best)) continue;
        for (int j = 0; j < LANES; j++)
            if (keys[j] > best) code = i + j, best = keys[j];
    }
    return code;
}

/* The finite floats in order, as the integers from -LAST_FLOAT to LAST_FLOAT. */
enum { LAST_FLOAT = 0x7f7fffff };
static float nth_float(int64_t n) {
    uint32_t bits = n < 0 ? 0x80000000u | (uint32_t)-n : (uint32_t)n;
    float value;
    memcpy(&value, &bits, sizeof bits);
    return value;
}

/* Ties with the k-th stay. */
static void keep_top_k(float *x, int64_t n, int64_t k) {
    float edge;
    for (int64_t low = -LAST_FLOAT, high = LAST_FLOAT;;) {
        int64_t middle = low + (high - low + 1) / 2;
        int32_t count = 0;
        edge = nth_float(middle);
        for (int64_t i = 0; i < n; i++) count += x[i] >= edge;
        if (count == k || low == high) break;
        if (count > k)
            low = middle;
        else
            high = middle - 1;
    }
    for (int64_t i = 0; i < n; i++) x[i] = x[i] < edge ? -INFINITY : x[i];
}

/* exp(x - max x). The smallest are cut off, so that no probability is subnormal, which is slow. */
static void exponentiate(const float *x, int64_t n, float *weights) {
    Floats most = splat(-INFINITY);
    for (int64_t i = 0; i < n; i += LANES) most = larger(most, load(x + i));
    float peak = max_of(most);
    for (int64_t i = 0; i < n; i += LANES) {
        Floats gap = load(x + i) - peak;
        store(weights + i, choose(gap > -70.0f, exponential(gap), splat(0)));
    }
}

/* The sum of the weights whose x is above `level`. It never grows as the level does. */
static double mass_above(const float *x, const float *weights, int64_t n, float level) {
    double total = 0;
    for (int64_t first = 0; first < n; first += 16 * LANES) {
        Floats part = splat(0);
        for (int64_t i = first; i < least(n, first + 16 * LANES); i += LANES)
            part += choose(load(x + i) > level, load(weights + i), splat(0));
        total += sum_of(part);
    }
    return total;
}

/* Forbid each code that has more than `top_p` of the mass ranked above it, with no sort. */
static void keep_top_p(float *x, float *weights, int64_t n, float top_p) {
    exponentiate(x, n, weights);
    double limit = top_p * mass_above(x, weights, n, -INFINITY), above = 0;
    int64_t low = -LAST_FLOAT, high = LAST_FLOAT;
    while (low < high) {
        int64_t middle = low + (high - low) / 2;
        double mass = mass_above(x, weights, n, nth_float(middle));
        if (mass <= limit)
            high = middle, above = mass;
        else
            low = middle + 1;
    }
    float edge = nth_float(high);
    for (int64_t i = 0; i < n; i++) /* of codes that tie, the earlier ranks higher */
        if (x[i] == edge) x[i] = above <= limit ? edge : -INFINITY, above += weights[i];
    for (int64_t i = 0; i < n; i++) x[i] = x[i] < edge ? -INFINITY : x[i];
}

static int64_t draw(const Draw *d, float *scratch) {
    int64_t vocab = d->vocab, n = round_up(vocab, LANES), code = 0;
    float *restrict x = scratch, *uniform = x + n, *weights = uniform + n;
    const float *conditional = d->conditional, *unconditional = d->unconditional;
    float scale = d->guidance_scale, temperature = d->temperature;

    if (unconditional)
        for (int64_t i = 0; i < vocab; i++)
            x[i] = (conditional[i] - unconditional[i]) * scale + unconditional[i];
    else
        memcpy(x, conditional, vocab * sizeof(float));
    if (d->guided) memcpy(d->guided, x, vocab * sizeof(float));
    if (temperature != 0 && temperature != 1)
        for (int64_t i = 0; i < vocab; i++) x[i] /= temperature;
    int32_t broken = 0;
    for (int64_t i = 0; i < vocab; i++) broken |= x[i] - x[i] != 0;
    if (broken) return NOT_FINITE;
    for (int64_t i = vocab; i < n; i++) x[i] = -INFINITY;

    if (temperature == 0) {
        code = race(x, NULL, n);
        for (int64_t i = 0; i < vocab; i++) x[i] = -INFINITY;
        x[code] = 0;
    } else {
        if (d->top_k < vocab) keep_top_k(x, n, d->top_k);
        if (d->top_p < 1) keep_top_p(x, weights, n, d->top_p);
        if (d->picks) noise(d->stream, n, 0, uniform), code = race(x, uniform, n);
    }
    if (d->logits) memcpy(d->logits, x, vocab * sizeof(float));
    if (d->probs) {
        exponentiate(x, n, weights);
        float share = (float)(1 / mass_above(x, weights, n, -INFINITY));
        for (int64_t i = 0; i < vocab; i++) d->probs[i] = weights[i] * share;
    }
    return code;
}

static int64_t pick(const float *probs, int64_t vocab, uint64_t stream, float *scratch) {
    int64_t n = round_up(vocab, LANES);
    float *x = scratch, *uniform = x + n;
    store(x + n - LANES, splat(0));
    memcpy(x, probs, vocab * sizeof(float));
    for (int64_t i = 0; i < n; i += LANES) {
        Ints possible = load(x + i) > 0.0f;
        Floats logs = any(possible) ? logarithm(load(x + i)) : splat(0);
        store(x + i, choose(possible, logs, splat(-INFINITY)));
    }
    noise(stream, n, 0, uniform);
    return race(x, uniform, n);
}
