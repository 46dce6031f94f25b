/* Rejection sampling: the test of one sibling's drafts, and the draw from what they leave. */
#include "rows.h"
#include "step.h"

enum { BLOCK = 256, CODE_COST = 32 };

/* In blocks, so that the sum is both fast and nearly exact. */
static double mass_of(const float *x, int64_t n) {
    double mass = 0;
    for (int64_t i = 0; i < n; i += BLOCK) mass += total_of(x + i, least(BLOCK, n - i), 0);
    return mass;
}

int64_t draw_weighted(const float *weights, int64_t n, float u) {
    double left = u * mass_of(weights, n), within = 0;
    int64_t first = 0, code = 0;
    /* Rounding may carry the target past the end. The last code with weight then takes it. */
    for (int64_t i = 0; i < n && left > 0; i += BLOCK) {
        float part = total_of(weights + i, least(BLOCK, n - i), 0);
        if (part > 0) first = i, within = left, left -= part;
    }
    for (int64_t i = first; i < least(n, first + BLOCK) && within > 0; i++)
        if (weights[i] > 0) code = i, within -= weights[i];
    return code;
}

typedef struct {
    Noise noise;
    const float *p, *q;        /* [lanes][inputs][vocab] */
    const int64_t *candidates; /* [lanes][inputs][siblings], as is the next */
    const uint8_t *offered, *drawn;
    const float *chance;                              /* or NULL */
    const int64_t *earlier_token, *earlier_unbiased; /* NULL at rank 0 */
    const int64_t *target_token, *positions;
    int64_t *token, *unbiased;
    float *next_p, *next_q; /* NULL at the last rank */
    int64_t lanes, inputs, siblings, rank, vocab;
} Verify;

static void normalise(const float *x, int64_t n, float *out) {
    float mass = (float)mass_of(x, n);
    for (int64_t i = 0; i < n; i++) out[i] = x[i] / mass;
}

static void verify_row(const void *arguments, const Routines *routines, int64_t at, float *residual) {
    const Verify *a = arguments;
    int64_t vocab = a->vocab, lane = at / a->inputs, draft = a->candidates[at * a->siblings + a->rank];
    int64_t token = a->rank ? a->earlier_token[at] : -1;
    int64_t unbiased = a->rank ? a->earlier_unbiased[at] : -1;
    const float *p = a->p + at * vocab, *q = a->q + at * vocab;
    int offered = a->offered[at * a->siblings + a->rank];
    if (!a->offered[at * a->siblings]) token = unbiased = a->target_token[at], offered = 0;
    if (offered) {
        uint64_t stream = fresh_stream(a->noise, lane, a->positions[at], ACCEPT, a->rank);
        float luck = first_uniform(routines, stream), strict = p[draft] / q[draft];
        if (token < 0 && luck < (a->chance && a->drawn[at] ? a->chance[at] : strict)) token = draft;
        if (unbiased < 0 && luck < strict) unbiased = draft;
    }
    a->token[at] = token, a->unbiased[at] = unbiased;
    if (token >= 0 && unbiased >= 0) return;

    for (int64_t i = 0; offered && i < vocab; i++) residual[i] = p[i] > q[i] ? p[i] - q[i] : 0;
    if (offered && mass_of(residual, vocab) > 0) p = residual; /* rounding can empty it */
    if (a->next_p) {
        normalise(p, vocab, a->next_p + at * vocab);
        float *rest = memcpy(a->next_q + at * vocab, q, vocab * sizeof(float));
        if (offered) rest[draft] = 0, normalise(rest, vocab, rest);
        return;
    }
    uint64_t stream = fresh_stream(a->noise, lane, a->positions[at], RESIDUAL, 0);
    int64_t other = draw_weighted(p, vocab, first_uniform(routines, stream));
    if (token < 0) a->token[at] = other;
    if (unbiased < 0) a->unbiased[at] = other;
}

int vargen_verify(const Machine *machine, const Verify *a) {
    int64_t count = a->lanes * a->inputs;
    for (int64_t i = a->rank; i < count * a->siblings; i += a->siblings)
        if (a->offered[i] && (a->candidates[i] < 0 || a->candidates[i] >= a->vocab)) return BAD_CODE;
    return each_row(machine, verify_row, a, count, a->drawn, a->vocab, CODE_COST);
}
