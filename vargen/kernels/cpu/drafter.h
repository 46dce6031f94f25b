/* What the rounds of vargen's own drafters share. `corrector.c` and `lookup.c` each have one. */
#ifndef VARGEN_DRAFTER_H
#define VARGEN_DRAFTER_H

#include "step.h"

/* `drafter.py` mirrors this. A lookup drafter has no `context`, `gate` or `codes`. */
typedef struct {
    Matrix context, mix, gate, head_hidden, head;
    const Matrix *blocks; /* each block's gate_up, then its down */
    const float *kinds, *codes, *ones;
    int64_t block_count, width, vocab, rank;
    double norm_eps;
} Drafter;

/* See `engine/last_pass.py`. */
typedef struct {
    int64_t *tokens, *fed; /* [lanes][length + 1] */
    const int64_t *count;
    int64_t *last;
    float *states; /* [lanes][length + 1][width] */
} Memory;

typedef struct {
    const Drafter *drafter;
    Sampler sampler;
    Noise noise;
    Memory memory;
    const float *vectors; /* of the prompts, [lanes][branches][length][width]; or NULL */
    const int64_t *edge;  /* [length + 1] */
    int64_t *passes;      /* [lanes] */
    const int64_t *parent, *depth, *rank, *children; /* [nodes] */
    int64_t *candidates;                             /* [lanes][nodes][siblings], as is the next */
    uint8_t *offered;
    float *logits, *probs; /* what they were drawn from, [lanes][nodes][vocab]; or NULL */
    int64_t lanes, branches, nodes, spine, siblings;
} Round;

/* A node whose children are to be drafted, and the position of those. */
typedef struct {
    int64_t lane, node, position;
} Cell;

/* One pass of a drafter, over `rows` cells. */
typedef struct {
    const Round *round;
    Cell *cells;
    float *x, *narrow, *wide, *inner; /* [rows][...]: the estimates, and the products' two sides */
    float *filtered;                  /* [rows][vocab], if nodes have siblings */
    int64_t rows, padded;
    int fresh_noise;
} Sweep;

/* Empty the round's drafts, and make room for a cell for each node. Returns `extra` floats at the
 * start of the memory to free, or NULL if there is none. */
float *start_round(Sweep *s, const Round *round, int64_t extra);

/* Whether a lane's position needs a draft. The last token is never fed, so it needs none. */
static inline int is_drafted(const Round *l, int64_t position) {
    return position >= 1 && position < l->sampler.length - 1;
}

static inline float *state_at(const Round *l, int64_t lane, int64_t position) {
    return l->memory.states + (lane * (l->sampler.length + 1) + position) * l->drafter->width;
}

/* The guided vector of the prompt that is fed to predict a cell's position, if there are any. */
void prompt_vector(const Round *l, const Cell *cell, float *out);

/* `narrow` gets `x` at unit mean square. */
void normalise_cells(const Machine *machine, const Sweep *s);

/* Pass `x` through the blocks. */
int run_blocks(const Machine *machine, const Sweep *s);

/* Draw each cell's children from the head's view of `x`. */
int branch_cells(const Machine *machine, const Sweep *s);

#endif
