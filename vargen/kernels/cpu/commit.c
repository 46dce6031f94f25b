/* A step's bookkeeping: which drafts stand, and the decoder's tokens and counts. */
#include "step.h"

typedef struct {
    int64_t *steps, *processed; /* [lanes], as is the next */
    const uint8_t *running, *active;
    int64_t lanes, inputs;
} Tally;

int vargen_tally(const Machine *machine, const Tally *a) {
    (void)machine;
    for (int64_t lane = 0; lane < a->lanes; lane++) {
        a->steps[lane] += a->running[lane];
        for (int64_t i = 0; i < a->inputs; i++) a->processed[lane] += a->active[lane * a->inputs + i];
    }
    return DONE;
}

typedef struct {
    Sampler sampler;
    const int64_t *fed;
    const uint8_t *active;
    const int64_t *parent; /* [trees][inputs] */
    const int64_t *predicted, *verdicts;
    int64_t *tokens;
    uint8_t *on_path;
    int64_t lanes, inputs, trees;
} Accept;

int vargen_accept(const Machine *machine, const Accept *a) {
    (void)machine;
    for (int64_t at = 0; at < a->lanes * a->inputs; at++) {
        int64_t known = forced(&a->sampler, at / a->inputs, a->predicted[at]), node = at % a->inputs;
        int64_t parent = at - node + clamp(a->parent[at % (a->trees * a->inputs)], 0, node);
        a->tokens[at] = known < 0 ? a->verdicts[at] : known;
        a->on_path[at] = a->active[at] &&
                         (parent == at || (a->on_path[parent] && a->fed[at] == a->tokens[parent]));
    }
    return DONE;
}

typedef struct {
    int64_t *committed, *settled; /* [lanes][length + 1] */
    const int64_t *steps;         /* [lanes] */
    const int64_t *positions, *tokens;
    const uint8_t *final;
    int64_t *gained; /* [lanes] */
    int64_t lanes, inputs, length;
} Commit;

int vargen_commit(const Machine *machine, const Commit *a) {
    (void)machine;
    memset(a->gained, 0, a->lanes * sizeof *a->gained);
    for (int64_t at = 0; at < a->lanes * a->inputs; at++) {
        if (!a->final[at]) continue;
        int64_t lane = at / a->inputs, position = a->positions[at];
        if (position < 0 || position > a->length) return BAD_SLOT;
        a->committed[lane * (a->length + 1) + position] = a->tokens[at];
        a->settled[lane * (a->length + 1) + position] = a->steps[lane];
        a->gained[lane]++;
    }
    return DONE;
}

typedef struct {
    int64_t *count; /* all [lanes] */
    uint8_t *running;
    const int64_t *gained;
    int64_t lanes, length;
} Advance;

int vargen_advance(const Machine *machine, const Advance *a) {
    (void)machine;
    for (int64_t lane = 0; lane < a->lanes; lane++)
        a->running[lane] &= (a->count[lane] += a->gained[lane]) < a->length;
    return DONE;
}
