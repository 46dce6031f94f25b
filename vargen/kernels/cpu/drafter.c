#include "drafter.h"

#include <math.h>
#include <stdlib.h>

enum { DRAW_COST = 384 }; /* for each code, in multiply-adds */

static int64_t most(int64_t a, int64_t b) { return a > b ? a : b; }

float *start_round(Sweep *s, const Round *l, int64_t extra) {
    const Drafter *d = l->drafter;
    int64_t rows = l->lanes * l->nodes, padded = d->mix.outputs;
    memset(l->candidates, 0, rows * l->siblings * sizeof *l->candidates);
    memset(l->offered, 0, rows * l->siblings);
    int64_t wide = most(d->head.outputs, d->blocks[0].outputs);
    int64_t inner = most(d->mix.inputs, d->context.inputs);
    inner = most(most(inner, padded), most(d->blocks[1].inputs, d->head.inputs));
    int64_t filtered = l->siblings > 1 ? d->head.outputs : 0;
    int64_t floats = (extra = round_up(extra, PANEL)) + rows * (2 * padded + wide + inner + filtered);
    float *memory = malloc(floats * sizeof(float) + rows * sizeof(Cell));
    if (!memory) return NULL;
    *s = (Sweep){.round = l, .cells = (Cell *)(memory + floats), .padded = padded};
    s->x = memory + extra;
    s->narrow = s->x + rows * padded;
    s->wide = s->narrow + rows * padded;
    s->inner = s->wide + rows * wide;
    s->filtered = s->inner + rows * inner;
    return memory;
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

void prompt_vector(const Round *l, const Cell *q, float *out) {
    if (!l->vectors) return;
    int64_t width = l->drafter->width, length = l->sampler.length;
    const float *vector = l->vectors + (q->lane * l->branches * length + q->position - 1) * width;
    guide(&l->sampler, q->lane, q->position, vector, (l->branches - 1) * length * width, width, out);
}

void normalise_cells(const Machine *machine, const Sweep *s) {
    const Drafter *d = s->round->drafter;
    for (int64_t at = 0; at < s->rows * s->padded; at += s->padded)
        machine->routines->rms_norm(s->x + at, d->ones, s->padded, d->width, (float)d->norm_eps,
                                    s->narrow + at);
}

int run_blocks(const Machine *machine, const Sweep *s) {
    const Drafter *d = s->round->drafter;
    for (const Matrix *up = d->blocks; up < d->blocks + 2 * d->block_count; up += 2) {
        int64_t ffn = up[1].inputs;
        normalise_cells(machine, s);
        if (vargen_linear(machine, up, s->narrow, s->rows, s->wide)) return NO_MEMORY;
        for (int64_t r = 0; r < s->rows; r++)
            machine->routines->swiglu(s->wide + 2 * r * ffn, s->wide + (2 * r + 1) * ffn, ffn,
                                      s->inner + r * ffn);
        if (vargen_linear(machine, up + 1, s->inner, s->rows, s->narrow)) return NO_MEMORY;
        add(s->x, s->narrow, s->rows * s->padded);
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

static void branch(const void *sweep, const Routines *routines, int64_t row, float *scratch) {
    const Sweep *s = sweep;
    const Round *l = s->round;
    const Cell *q = s->cells + row;
    int64_t vocab = l->drafter->vocab, at = q->lane * l->nodes + q->node;
    int64_t *codes = l->candidates + at * l->siblings, children = l->children[q->node];
    uint8_t *offered = l->offered + at * l->siblings;
    Draw d = draw_for(&l->sampler, q->lane, s->wide + row * l->drafter->head.outputs);
    d.logits = l->logits ? l->logits + at * vocab : children > 1 ? s->filtered + row * vocab : NULL;
    d.probs = l->probs ? l->probs + at * vocab : NULL;
    d.picks = children == 1, d.stream = shared_stream(l->noise.keys, q->lane, q->position);
    if (s->fresh_noise) { /* stored pictures were drafted so, and with no top-p */
        d.top_p = 1;
        d.stream = fresh_stream(l->noise, q->lane, q->position, DRAFT, q->node);
    }
    int64_t code = forced(&l->sampler, q->lane, q->position);
    if (code >= 0) {
        one_hot(d.logits, vocab, code, 0, -INFINITY);
        one_hot(d.probs, vocab, code, 1, 0);
    } else if ((code = routines->draw(&d, scratch)) == NOT_FINITE) {
        codes[0] = offered[0] = 0; /* the drafter has overflowed, and offers nothing */
        return;
    } else if (children > 1) {
        if (d.temperature == 0) /* the children are the likeliest codes */
            memset(scratch, 0, vocab * sizeof(float));
        else
            routines->noise(d.stream, round_up(vocab, LANES), 1, scratch);
        choose_children(d.temperature == 0 ? d.conditional : d.logits, scratch, vocab, children,
                        codes, offered);
        return;
    }
    codes[0] = code, offered[0] = 1;
}

int branch_cells(const Machine *machine, const Sweep *s) {
    const Drafter *d = s->round->drafter;
    const float *features = s->x;
    if (d->head_hidden.values) {
        if (vargen_linear(machine, &d->head_hidden, s->x, s->rows, s->inner)) return NO_MEMORY;
        machine->routines->activate(s->inner, s->rows * d->head.inputs, GELU);
        features = s->inner;
    }
    if (vargen_linear(machine, &d->head, features, s->rows, s->wide)) return NO_MEMORY;
    return each_row(machine, branch, s, s->rows, NULL, d->vocab, DRAW_COST);
}

typedef struct {
    Sampler sampler;
    Memory memory;
    const float *hidden; /* [lanes][branches][inputs][width] */
    const int64_t *tokens, *positions, *chosen;
    const uint8_t *active, *on_path, *on_spine;
    int64_t lanes, branches, inputs, trees, width;
} Keep;

int vargen_keep(const Machine *machine, const Keep *a) {
    (void)machine;
    const Memory *m = &a->memory;
    int64_t width = a->width, length = a->sampler.length;
    for (int64_t lane = 0; lane < a->lanes; lane++) {
        m->last[lane] = 0;
        /* The spine first, and over it the rest of the accepted path. */
        for (int64_t turn = 0; turn < 2 * a->inputs; turn++) {
            int64_t input = turn % a->inputs, at = lane * a->inputs + input;
            int64_t position = a->positions[at] + 1, place = lane * (length + 1) + position;
            int spine = a->on_spine[a->trees > 1 ? at : input] && a->active[at];
            if (turn < a->inputs ? !spine : spine || !a->on_path[at]) continue;
            if (position < 1 || position >= length) return BAD_SLOT;
            const float *state = a->hidden + (lane * a->branches * a->inputs + input) * width;
            guide(&a->sampler, lane, position, state, (a->branches - 1) * a->inputs * width, width,
                  m->states + place * width);
            if (spine) m->fed[place - 1] = a->tokens[at], m->tokens[place] = a->chosen[at];
            m->last[lane] = most(m->last[lane], position);
        }
    }
    return DONE;
}
