/* A whole round of the drafter of `models/drafters/lookup.py`: every depth, with its sampling. */
#include <stdlib.h>

#include "drafter.h"

enum { ABOVE = 3 };

typedef struct {
    Round round;
    const int64_t *above; /* [length + 1][ABOVE] */
    Embedder embedder;
} Lookup;

/* The input of a cell. `estimates` are those of all nodes so far. */
static int gather(const Lookup *a, const Cell *q, const float *estimates, float *row) {
    const Round *l = &a->round;
    int64_t width = l->drafter->width, before = q->position - 1;
    int64_t parent = q->lane * l->nodes + l->parent[q->node];
    int64_t token = q->node ? l->candidates[parent * l->siblings + l->rank[q->node]]
                            : l->memory.tokens[q->lane * (l->sampler.length + 1) + before];
    if (token < 0 || token >= a->embedder.code_count) return BAD_CODE;
    size_t bytes = width * sizeof(float);
    memset(row, 0, l->drafter->mix.inputs * sizeof(float));
    memcpy(row, q->node ? estimates + parent * width : state_at(l, q->lane, before), bytes);
    prompt_vector(l, q, row + width);
    add_embedding(&a->embedder, token, before, row + width);
    for (int k = 0; k < ABOVE; k++) {
        int64_t above = a->above[q->position * ABOVE + k];
        if (above >= 0) memcpy(row + (2 + k) * width, state_at(l, q->lane, above), bytes);
    }
    return DONE;
}

static int draft_level(const Machine *machine, const Lookup *a, Sweep *s, float *estimates) {
    const Round *l = &a->round;
    const Drafter *d = l->drafter;
    for (int64_t r = 0; r < s->rows; r++)
        if (gather(a, s->cells + r, estimates, s->inner + r * d->mix.inputs)) return BAD_CODE;
    if (vargen_linear(machine, &d->mix, s->inner, s->rows, s->x)) return NO_MEMORY;
    for (int64_t r = 0; r < s->rows; r++)
        add(s->x + r * s->padded, d->kinds + l->edge[s->cells[r].position] * d->width, d->width);
    if (run_blocks(machine, s)) return NO_MEMORY;
    for (int64_t r = 0; r < s->rows; r++) {
        const Cell *q = s->cells + r;
        const float *state = s->x + r * s->padded;
        size_t bytes = d->width * sizeof(float);
        memcpy(estimates + (q->lane * l->nodes + q->node) * d->width, state, bytes);
        if (q->node < l->spine) memcpy(state_at(l, q->lane, q->position), state, bytes);
    }
    return branch_cells(machine, s);
}

int vargen_look_up(const Machine *machine, const Lookup *a) {
    const Round *l = &a->round;
    Sweep s;
    float *estimates = start_round(&s, l, l->lanes * l->nodes * l->drafter->width);
    if (!estimates) return NO_MEMORY;
    s.fresh_noise = l->logits || l->probs;
    int status = DONE;
    for (int64_t level = 0; level < l->spine - 1 && !status; level++) {
        s.rows = 0;
        for (int64_t at = 0; at < l->lanes * l->nodes; at++) {
            int64_t lane = at / l->nodes, node = at % l->nodes;
            int64_t position = l->memory.count[lane] + level;
            if (l->depth[node] != level || !l->children[node] || !is_drafted(l, position)) continue;
            l->passes[lane] += node < l->spine;
            s.cells[s.rows++] = (Cell){lane, node, position};
        }
        if (s.rows) status = draft_level(machine, a, &s, estimates);
    }
    free(estimates);
    return status;
}
