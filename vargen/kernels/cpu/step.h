/* What the operations of a step share. `engine/backends/operations.py` says what each one does.
 *
 * An operation takes the machine and one struct, whose fields are all addresses or int64, in the
 * order in which `engine/backends/cpu/` lists them. Arrays are [lanes][inputs] unless marked. What
 * belongs to an input that is not wanted is left unwritten. */
#ifndef VARGEN_STEP_H
#define VARGEN_STEP_H

#include <string.h>

#include "api.h"

typedef struct {
    const float *guidance_scale; /* [lanes][length] */
    const int64_t *guided_until, *top_k; /* [lanes], as are the next three */
    const float *temperature, *top_p;
    uint8_t *non_finite;
    const int64_t *known; /* [lanes][length + 1] */
    int64_t length, vocab, unit;
} Sampler;

typedef struct {
    const uint64_t *keys;
    const int64_t *steps;
} Noise;

typedef struct {
    const void *codes; /* [code_count][width] */
    const float *learned_positions, *end_of_line;
    int64_t code_count, width, bfloat16, stride, columns;
} Embedder;

typedef struct {
    Sampler sampler;
    const float *raw; /* [lanes][branches][inputs][vocab] */
    const int64_t *predicted;
    const uint8_t *wanted;          /* this and all down to the sizes may be NULL */
    const uint64_t *keys;           /* [lanes] */
    const int64_t *noise_positions;
    int64_t *tokens;
    float *guided, *logits, *probs; /* [lanes][inputs][vocab] */
    int64_t lanes, branches, inputs;
} Sample;

int vargen_sample(const Machine *machine, const Sample *a);

enum { ACCEPT = 1, RESIDUAL, REDRAW, SIBLING, DRAFT }; /* `Purpose` of `engine/noise.py` */

static inline int64_t clamp(int64_t x, int64_t low, int64_t high) {
    return x < low ? low : least(x, high);
}

static inline uint64_t shared_stream(const uint64_t *keys, int64_t lane, int64_t position) {
    return keys[lane] + position * (GOLDEN << 20);
}

static inline uint64_t fresh_stream(Noise noise, int64_t lane, int64_t position, int64_t purpose,
                                    int64_t branch) {
    int64_t counter = position + (noise.steps[lane] << 16) + (branch << 32) + (purpose << 40);
    return shared_stream(noise.keys, lane, counter);
}

static inline float first_uniform(const Routines *routines, uint64_t stream) {
    float u[LANES];
    routines->noise(stream, 1, 0, u);
    return u[0];
}

/* The token that a position must take, or -1. */
static inline int64_t forced(const Sampler *s, int64_t lane, int64_t position) {
    return s->known[lane * (s->length + 1) + clamp(position, 0, s->length)];
}

static inline float guidance_at(const Sampler *s, int64_t lane, int64_t position) {
    return s->guidance_scale[lane * s->length + clamp(position, 0, s->length - 1)];
}

/* A lane's filters, on logits that need no guidance. */
static inline Draw draw_for(const Sampler *s, int64_t lane, const float *logits) {
    return (Draw){.conditional = logits, .temperature = s->temperature[lane],
                  .top_p = s->top_p[lane], .top_k = s->top_k[lane], .vocab = s->vocab};
}

static inline void one_hot(float *x, int64_t n, int64_t code, float on, float off) {
    for (int64_t i = 0; x && i < n; i++) x[i] = i == code ? on : off;
}

static inline void add(float *x, const float *y, int64_t n) {
    for (int64_t i = 0; i < n; i++) x[i] += y[i];
}

/* Add a token's embedding to x [width]. */
void add_embedding(const Embedder *e, int64_t token, int64_t position, float *x);

/* Sample from weights [n] that need not sum to one, with u in (0, 1). */
int64_t draw_weighted(const float *weights, int64_t n, float u);

/* Call `row` for each index below `count`, on several threads if the `wanted` ones (NULL for all)
 * repay them. Its scratch is [3][vocab, padded]. */
typedef void (*Row)(const void *arguments, const Routines *routines, int64_t index, float *scratch);
int each_row(const Machine *machine, Row row, const void *arguments, int64_t count,
             const uint8_t *wanted, int64_t vocab, int64_t code_cost);

#endif
