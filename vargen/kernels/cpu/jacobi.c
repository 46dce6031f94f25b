/* Jacobi drafts: first guesses, and the redrawing after a pass. */
#include "step.h"

enum { RANDOM, REPEAT, SAMPLE }; /* `GUESSES` of `engine/jacobi.py` */
enum { GUESS_COST = 192, REDRAW_COST = 32 };

typedef struct {
    int64_t *tokens; /* [lanes][length + 1], as is the next */
    uint8_t *drafted;
    float *draft_probs; /* [lanes][ring + 3][vocab]: the ring, then uniform and certain rows */
    int64_t length, stride, columns, vocab, ring, guess, distance;
} Table;

typedef struct {
    Table table;
    Noise noise;
    const int64_t *positions;
    const uint8_t *live; /* or NULL */
    int64_t lanes, inputs;
} Drafts;

static int is_live(const Drafts *d, int64_t at) {
    return d->positions[at] >= 0 && d->positions[at] < d->table.length && (!d->live || d->live[at]);
}

static int is_end_of_line(const Table *t, int64_t position) {
    return position % t->stride >= t->columns;
}

static float *ring_row(const Table *t, int64_t lane, int64_t row) {
    return t->draft_probs + (lane * (t->ring + 3) + row) * t->vocab;
}

typedef struct {
    Drafts drafts;
    int64_t *tokens;
    uint8_t *offered, *drawn;
    float *q; /* [lanes][inputs][vocab], or NULL */
    int64_t window;
} Guess;

/* The nearest position with a token in the direction of the guesses, or -1. */
static int64_t neighbour(const Guess *a, int64_t at) {
    const Table *t = &a->drafts.table;
    int64_t run = at - at % a->window, last = a->drafts.positions[run] - 1;
    for (int64_t i = run; i < run + a->window; i++) last += a->drawn[i];
    int64_t source = a->drafts.positions[at];
    while (source > last) source -= t->distance;
    if (t->distance == 1) source = last - (last >= 0 && is_end_of_line(t, last));
    return source >= 0 && t->drafted[at / a->drafts.inputs * (t->length + 1) + source] ? source : -1;
}

static void guess_row(const void *arguments, const Routines *routines, int64_t at, float *scratch) {
    const Guess *a = arguments;
    const Table *t = &a->drafts.table;
    int64_t lane = at / a->drafts.inputs, position = a->drafts.positions[at], row = t->ring;
    const int64_t *tokens = t->tokens + lane * (t->length + 1);
    float *q = a->q ? a->q + at * t->vocab : NULL;
    a->tokens[at] = 0;
    if (!a->offered[at]) return;
    if (a->drawn[at]) {
        a->tokens[at] = tokens[position], row = position % t->ring;
    } else {
        int64_t source = t->guess == RANDOM ? -1 : neighbour(a, at);
        if (is_end_of_line(t, position) || (source >= 0 && t->guess == REPEAT)) {
            if (!is_end_of_line(t, position)) a->tokens[at] = tokens[source];
            one_hot(q, t->vocab, a->tokens[at], 1, 0);
            return;
        }
        if (source >= 0) row = source % t->ring;
        uint64_t stream = shared_stream(a->drafts.noise.keys, lane, position);
        a->tokens[at] = routines->pick(ring_row(t, lane, row), t->vocab, stream, scratch);
    }
    if (q) memcpy(q, ring_row(t, lane, row), t->vocab * sizeof(float));
}

int vargen_guess(const Machine *machine, const Guess *a) {
    const Drafts *d = &a->drafts;
    int64_t count = d->lanes * d->inputs;
    for (int64_t at = 0; at < count; at++) {
        int64_t cell = at / d->inputs * (d->table.length + 1) + d->positions[at];
        a->drawn[at] = is_live(d, at) && d->table.drafted[cell];
        a->offered[at] = a->drawn[at] || (is_live(d, at) && at % a->window < a->window - 1);
    }
    return each_row(machine, guess_row, a, count, a->offered, d->table.vocab, GUESS_COST);
}

typedef struct {
    Drafts drafts;
    const float *p;        /* [lanes][nodes][vocab] */
    const int64_t *tokens; /* [lanes][nodes], or NULL to draw them */
    int64_t nodes;
} Redraw;

static void redraw_row(const void *arguments, const Routines *routines, int64_t at, float *scratch) {
    (void)scratch;
    const Redraw *a = arguments;
    const Drafts *d = &a->drafts;
    const Table *t = &d->table;
    if (!is_live(d, at)) return;
    int64_t lane = at / d->inputs, position = d->positions[at];
    int64_t node = lane * a->nodes + at % d->inputs, cell = lane * (t->length + 1) + position;
    const float *p = a->p + node * t->vocab;
    float u = first_uniform(routines, fresh_stream(d->noise, lane, position, REDRAW, 0));
    t->tokens[cell] = a->tokens ? a->tokens[node] : draw_weighted(p, t->vocab, u);
    t->drafted[cell] = 1;
    memcpy(ring_row(t, lane, position % t->ring), p, t->vocab * sizeof(float));
}

int vargen_redraw(const Machine *machine, const Redraw *a) {
    const Drafts *d = &a->drafts;
    return each_row(machine, redraw_row, a, d->lanes * d->inputs, d->live, d->table.vocab,
                    REDRAW_COST);
}
