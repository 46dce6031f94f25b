/* A whole round of the drafter of `models/drafters/corrector.py`: every sweep, with its sampling. */
#include <math.h>
#include <stdlib.h>

#include "drafter.h"

enum { STATES = 5, LEFT = 3, PRESENT = 5, TOKENS = 8, EDGE_KINDS = 15, REACHES = 8 };

typedef struct {
    Round round;
    const int64_t *states_read, *tokens_read; /* [length + 1][STATES], and [...][PRESENT] */
    int64_t sweeps;
} Corrector;

static int64_t *tokens_of(const Round *l, int64_t lane) {
    return l->memory.tokens + lane * (l->sampler.length + 1);
}

/* Work out `contexts` [lanes][spine][padded], and guess the tokens that the last pass did not. */
static int read_contexts(const Machine *machine, const Corrector *a, Sweep *s, float *contexts) {
    const Round *l = &a->round;
    const Drafter *d = l->drafter;
    for (int64_t at = 0; at < l->lanes * l->spine; at++) {
        int64_t lane = at / l->spine, node = at % l->spine, last = l->memory.last[lane];
        Cell q = {lane, node, l->memory.count[lane] + node};
        if (!l->children[node] || !is_drafted(l, q.position)) continue;
        float *row = s->inner + s->rows * d->context.inputs;
        s->cells[s->rows++] = q;
        for (int k = 0; k < STATES; k++, row += d->width) {
            int64_t place = least(a->states_read[q.position * STATES + k], last);
            memcpy(row, state_at(l, lane, place), d->width * sizeof(float));
        }
        memset(row, 0, (d->context.inputs - STATES * d->width) * sizeof(float));
        prompt_vector(l, &q, row);
        tokens_of(l, lane)[q.position] = tokens_of(l, lane)[least(q.position, last)];
    }
    if (vargen_linear(machine, &d->context, s->inner, s->rows, s->x)) return NO_MEMORY;
    for (int64_t r = 0; r < s->rows; r++) {
        const Cell *q = s->cells + r;
        float *context = contexts + (q->lane * l->spine + q->node) * s->padded;
        int64_t reach = clamp(q->position - l->memory.last[q->lane], 0, REACHES - 1);
        memcpy(context, s->x + r * s->padded, s->padded * sizeof(float));
        add(context, d->kinds + l->edge[q->position] * d->width, d->width);
        add(context, d->kinds + (EDGE_KINDS + reach) * d->width, d->width);
    }
    return DONE;
}

/* The `TOKENS` that a cell reads now. Off the spine, those to its left are the tree's. */
static void read_tokens(const Corrector *a, const Cell *q, int64_t *out) {
    const Round *l = &a->round;
    const int64_t *fed = l->memory.fed + q->lane * (l->sampler.length + 1);
    int64_t stale = least(q->position, l->memory.last[q->lane]);
    for (int k = 0; k < PRESENT; k++)
        out[k] = tokens_of(l, q->lane)[a->tokens_read[q->position * PRESENT + k]];
    for (int k = 0; k < LEFT; k++) out[PRESENT + k] = fed[a->tokens_read[stale * PRESENT + k]];
    for (int64_t k = 0, node = q->node; k < LEFT && node >= l->spine; k++, node = l->parent[node])
        out[k] = l->candidates[(q->lane * l->nodes + l->parent[node]) * l->siblings + l->rank[node]];
}

/* Draft the sweep's cells, whose `tokens` are [lanes][nodes][TOKENS]. */
static int correct(const Machine *machine, const Sweep *s, const float *contexts,
                   const int64_t *tokens) {
    const Round *l = s->round;
    const Drafter *d = l->drafter;
    int64_t n = s->padded;
    memset(s->inner, 0, s->rows * d->mix.inputs * sizeof(float));
    for (int64_t r = 0; r < s->rows; r++) {
        const int64_t *own = tokens + (s->cells[r].lane * l->nodes + s->cells[r].node) * TOKENS;
        for (int k = 0; k < TOKENS; k++) {
            if (own[k] < 0 || own[k] >= d->vocab) return BAD_CODE;
            memcpy(s->inner + r * d->mix.inputs + k * d->rank, d->codes + own[k] * d->rank,
                   d->rank * sizeof(float));
        }
    }
    if (vargen_linear(machine, &d->mix, s->inner, s->rows, s->x)) return NO_MEMORY;
    for (int64_t r = 0; r < s->rows; r++) {
        const Cell *q = s->cells + r;
        const int64_t *own = tokens + (q->lane * l->nodes + q->node) * TOKENS;
        int64_t kind = EDGE_KINDS + REACHES;
        for (int k = 0; k < LEFT; k++) kind += (own[k] != own[PRESENT + k]) << k;
        add(s->x + r * n, contexts + (q->lane * l->spine + l->depth[q->node]) * n, n);
        add(s->x + r * n, d->kinds + kind * d->width, d->width);
    }
    if (run_blocks(machine, s)) return NO_MEMORY;
    normalise_cells(machine, s);
    if (vargen_linear(machine, &d->gate, s->narrow, s->rows, s->inner)) return NO_MEMORY;
    for (int64_t r = 0; r < s->rows; r++) {
        const Cell *q = s->cells + r;
        const float *stale = state_at(l, q->lane, least(q->position, l->memory.last[q->lane]));
        const float *gate = s->inner + r * n;
        float *x = s->x + r * n;
        for (int64_t i = 0; i < d->width; i++)
            x[i] = stale[i] + (0.5f + 0.5f * gate[i] / (1 + fabsf(gate[i]))) * (x[i] - stale[i]);
    }
    if (branch_cells(machine, s)) return NO_MEMORY;
    for (const Cell *q = s->cells; q < s->cells + s->rows; q++) {
        int64_t first = l->candidates[(q->lane * l->nodes + q->node) * l->siblings];
        if (q->node < l->spine) tokens_of(l, q->lane)[q->position] = first;
    }
    return DONE;
}

int vargen_correct(const Machine *machine, const Corrector *a) {
    const Round *l = &a->round;
    int64_t all = l->lanes * l->nodes, room = l->lanes * l->spine * l->drafter->mix.outputs;
    Sweep s;
    float *contexts = start_round(&s, l, room + 2 * all * TOKENS);
    if (!contexts) return NO_MEMORY;
    int64_t *tokens = memset(contexts + room, -1, all * TOKENS * sizeof *tokens);
    int in_order = l->spine < l->nodes || a->sweeps >= l->spine - 1;
    int status = read_contexts(machine, a, &s, contexts);
    for (int64_t sweep = 0; sweep < (in_order ? l->spine - 1 : a->sweeps) && !status; sweep++) {
        s.rows = 0;
        for (int64_t at = 0; at < all; at++) {
            int64_t lane = at / l->nodes, node = at % l->nodes, now[TOKENS];
            Cell q = {lane, node, l->memory.count[lane] + l->depth[node]};
            if (in_order && l->depth[node] != sweep) continue;
            if (!l->children[node] || !is_drafted(l, q.position)) continue;
            read_tokens(a, &q, now);
            if (!memcmp(now, tokens + at * TOKENS, sizeof now)) continue; /* its draft stands */
            memcpy(tokens + at * TOKENS, now, sizeof now);
            l->passes[lane] += !s.rows || s.cells[s.rows - 1].lane != lane;
            s.cells[s.rows++] = q;
        }
        if (s.rows) status = correct(machine, &s, contexts, tokens);
    }
    free(contexts);
    return status;
}
