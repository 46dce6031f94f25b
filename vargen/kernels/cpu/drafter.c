/* A whole round of the drafter of `models/drafters/lookup.py`: every depth, with its sampling. */
#include <math.h>
#include <stdlib.h>

#include "step.h"

enum { ABOVE = 3 };

/* `drafter.py` mirrors this. */
typedef struct {
    Matrix mix, head_hidden, head;
    const Matrix *blocks; /* each block's gate_up, then its down */
    const float *edges, *ones;
    int64_t block_count, width, vocab;
    double norm_eps;
} Drafter;

typedef struct {
    const Drafter *drafter;
    Sampler sampler;
    Embedder embedder;
    Noise noise;
    const float *vectors;          /* of the prompts, [lanes][branches][length][width]; or NULL */
    const int64_t *above, *edge;   /* the tables of `surroundings` */
    const int64_t *tokens, *count; /* the decoder's */
    int64_t *passes;               /* [lanes] */
    float *states; /* guided, by the position predicted; [lanes][length + 1][width] */
    const int64_t *parent, *depth, *rank, *children; /* [nodes] */
    int64_t *candidates;                             /* [lanes][nodes][siblings], as is the next */
    uint8_t *offered;
    /* What they were drawn from, [lanes][nodes][vocab]. With neither, the noise is the shared. */
    float *logits, *probs;
    int64_t lanes, branches, nodes, spine, siblings;
} Round;

/* One state to estimate: that which predicts `position`, given the token and state before it. */
typedef struct {
    int64_t lane, node, position, token;
    const float *left;
} Cell;

typedef struct {
    Cell *cells;
    float *x, *narrow, *wide, *inner; /* [rows][...]: the estimates, and the products' two sides */
    int64_t padded;
} Scratch;

static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

/* Returns the memory to free, or NULL if there is none. `extra` floats follow `inner`'s rows. */
static void *allocate(Scratch *s, const Drafter *d, int64_t rows, int64_t extra, float **rest) {
    int64_t wide = most(d->head.outputs, d->blocks[0].outputs);
    int64_t inner = most(d->mix.inputs, most(d->blocks[1].inputs, d->head.inputs));
    s->padded = d->mix.outputs;
    int64_t floats = rows * (2 * s->padded + wide + inner) + round_up(extra, PANEL);
    float *memory = malloc(floats * sizeof(float) + rows * sizeof(Cell));
    if (!memory) return NULL;
    s->x = memory;
    s->narrow = s->x + rows * s->padded;
    s->wide = s->narrow + rows * s->padded;
    s->inner = s->wide + rows * wide;
    *rest = s->inner + rows * inner;
    s->cells = (Cell *)(memory + floats);
    return memory;
}

static float *state_at(const Round *l, int64_t lane, int64_t position) {
    return l->states + (lane * (l->sampler.length + 1) + position) * l->drafter->width;
}

/* Guide a vector as the logits of `position` are. Its other branch lies `gap` floats on, if any. */
static void guide(const Sampler *s, int64_t lane, int64_t position, const float *conditional,
                  int64_t gap, int64_t width, float *out) {
    if (!gap || position > s->guided_until[lane]) {
        memcpy(out, conditional, width * sizeof(float));
        return;
    }
    float scale = guidance_at(s, lane, position);
    for (int64_t i = 0; i < width; i++)
        out[i] = (conditional[i] - conditional[gap + i]) * scale + conditional[gap + i];
}

static void gather(const Round *l, const Cell *q, float *row) {
    int64_t width = l->drafter->width, before = q->position - 1, length = l->sampler.length;
    size_t bytes = width * sizeof(float);
    float *fed = row + width;
    memset(row, 0, l->drafter->mix.inputs * sizeof(float));
    memcpy(row, q->left, bytes);
    if (l->vectors) {
        const float *vector = l->vectors + (q->lane * l->branches * length + before) * width;
        int64_t gap = (l->branches - 1) * length * width;
        guide(&l->sampler, q->lane, q->position, vector, gap, width, fed);
    }
    add_embedding(&l->embedder, q->token, before, fed);
    for (int k = 0; k < ABOVE; k++) {
        int64_t above = l->above[q->position * ABOVE + k];
        if (above >= 0) memcpy(row + (2 + k) * width, state_at(l, q->lane, above), bytes);
    }
}

/* Estimate the cells: the states go to `x`, and their logits to `wide`. */
static int estimate(const Machine *machine, const Round *l, const Scratch *s, int64_t rows) {
    const Drafter *d = l->drafter;
    const Routines *routines = machine->routines;
    int64_t n = s->padded;
    for (int64_t r = 0; r < rows; r++) gather(l, s->cells + r, s->inner + r * d->mix.inputs);
    if (vargen_linear(machine, &d->mix, s->inner, rows, s->x)) return 1;
    for (int64_t r = 0; r < rows; r++)
        add(s->x + r * n, d->edges + l->edge[s->cells[r].position] * d->width, d->width);
    for (const Matrix *up = d->blocks; up < d->blocks + 2 * d->block_count; up += 2) {
        int64_t ffn = up[1].inputs;
        for (int64_t r = 0; r < rows; r++)
            routines->rms_norm(s->x + r * n, d->ones, n, d->width, (float)d->norm_eps,
                               s->narrow + r * n);
        if (vargen_linear(machine, up, s->narrow, rows, s->wide)) return 1;
        for (int64_t r = 0; r < rows; r++)
            routines->swiglu(s->wide + 2 * r * ffn, s->wide + (2 * r + 1) * ffn, ffn,
                             s->inner + r * ffn);
        if (vargen_linear(machine, up + 1, s->inner, rows, s->narrow)) return 1;
        add(s->x, s->narrow, rows * n);
    }
    if (!d->head_hidden.values) return vargen_linear(machine, &d->head, s->x, rows, s->wide);
    if (vargen_linear(machine, &d->head_hidden, s->x, rows, s->inner)) return 1;
    routines->activate(s->inner, rows * d->head.inputs, GELU);
    return vargen_linear(machine, &d->head, s->inner, rows, s->wide);
}

typedef struct {
    Sampler sampler;
    const float *hidden; /* [lanes][branches][inputs][width] */
    const int64_t *positions;
    const uint8_t *wanted;
    float *states;
    int64_t lanes, branches, inputs, width;
} Keep;

/* Store the guided states of a step's `wanted` inputs. */
int vargen_draft_keep(const Machine *machine, const Keep *a) {
    (void)machine;
    int64_t width = a->width, length = a->sampler.length;
    for (int64_t at = 0; at < a->lanes * a->inputs; at++) {
        int64_t lane = at / a->inputs, position = a->positions[at] + 1;
        if (!a->wanted[at] || position < 0 || position >= length) continue;
        const float *state = a->hidden + (lane * a->branches * a->inputs + at % a->inputs) * width;
        guide(&a->sampler, lane, position, state, (a->branches - 1) * a->inputs * width, width,
              a->states + (lane * (length + 1) + position) * width);
    }
    return DONE;
}

/* The best of logits plus the noise in `keys`, in order: a sample without replacement. */
static void choose_children(const float *logits, float *keys, int64_t vocab, int64_t count,
                            int64_t *codes, uint8_t *offered) {
    int64_t found = 0;
    add(keys, logits, vocab);
    for (int64_t code = 0; code < vocab; code++) {
        if (!(keys[code] > (found < count ? -INFINITY : keys[codes[count - 1]]))) continue;
        int64_t place = found < count ? found++ : count - 1;
        for (; place && keys[codes[place - 1]] < keys[code]; place--) codes[place] = codes[place - 1];
        codes[place] = code;
    }
    memset(offered, 1, found);
}

/* Fill in a cell's children. `spare` is [4][vocab, padded]. */
static void branch(const Machine *machine, const Round *l, const Scratch *s, int64_t row,
                   float *spare) {
    const Routines *routines = machine->routines;
    const Cell *q = s->cells + row;
    int64_t vocab = l->drafter->vocab, at = q->lane * l->nodes + q->node, n = round_up(vocab, LANES);
    int64_t *codes = l->candidates + at * l->siblings, children = l->children[q->node];
    uint8_t *offered = l->offered + at * l->siblings;
    Draw d = draw_for(&l->sampler, q->lane, s->wide + row * l->drafter->head.outputs);
    d.logits = l->logits ? l->logits + at * vocab : spare + 3 * n;
    d.probs = l->probs ? l->probs + at * vocab : NULL;
    d.picks = children == 1, d.stream = shared_stream(l->noise.keys, q->lane, q->position);
    if (l->logits || l->probs) { /* stored pictures were drafted with no top-p */
        d.top_p = 1;
        d.stream = fresh_stream(l->noise, q->lane, q->position, DRAFT, q->node);
    }
    int64_t code = forced(&l->sampler, q->lane, q->position);
    if (code >= 0) {
        one_hot(d.logits, vocab, code, 0, -INFINITY);
        one_hot(d.probs, vocab, code, 1, 0);
    } else if ((code = routines->draw(&d, spare)) == NOT_FINITE) {
        return; /* the drafter has overflowed, and offers nothing */
    } else if (children > 1) {
        if (d.temperature == 0) /* the children are the likeliest codes */
            memset(spare, 0, vocab * sizeof(float));
        else
            routines->noise(d.stream, n, 1, spare);
        choose_children(d.temperature == 0 ? d.conditional : d.logits, spare, vocab, children, codes,
                        offered);
        return;
    }
    codes[0] = code, offered[0] = 1;
}

/* Draft the children of every node. */
int vargen_draft(const Machine *machine, const Round *l) {
    int64_t width = l->drafter->width, all = l->lanes * l->nodes, length = l->sampler.length;
    memset(l->candidates, 0, all * l->siblings * sizeof *l->candidates);
    memset(l->offered, 0, all * l->siblings);
    Scratch s;
    float *estimates = NULL;
    int64_t extra = all * width + 4 * round_up(l->drafter->vocab, LANES);
    void *memory = allocate(&s, l->drafter, all, extra, &estimates);
    int status = memory ? DONE : NO_MEMORY;
    for (int64_t level = 0; level < l->spine - 1 && !status; level++) {
        int64_t rows = 0;
        for (int64_t at = 0; at < all && !status; at++) {
            int64_t lane = at / l->nodes, node = at % l->nodes, position = l->count[lane] + level;
            if (l->depth[node] != level || !l->children[node]) continue;
            /* The last token is never fed, so it needs no draft. */
            if (position < 1 || position >= length - 1) continue;
            l->passes[lane] += node < l->spine;
            int64_t parent = at - node + l->parent[node];
            int64_t token = node ? l->candidates[parent * l->siblings + l->rank[node]]
                                 : l->tokens[lane * (length + 1) + position - 1];
            if (token < 0 || token >= l->embedder.code_count) status = BAD_CODE;
            const float *left = node ? estimates + parent * width : state_at(l, lane, position - 1);
            s.cells[rows++] = (Cell){lane, node, position, token, left};
        }
        if (!rows || status) break;
        status = estimate(machine, l, &s, rows);
        for (int64_t r = 0; r < rows && !status; r++) {
            const Cell *q = s.cells + r;
            const float *state = s.x + r * s.padded;
            size_t bytes = width * sizeof(float);
            memcpy(estimates + (q->lane * l->nodes + q->node) * width, state, bytes);
            if (q->node < l->spine) memcpy(state_at(l, q->lane, q->position), state, bytes);
            branch(machine, l, &s, r, estimates + all * width);
        }
    }
    free(memory);
    return status;
}
