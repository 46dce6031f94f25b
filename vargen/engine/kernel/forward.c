/* The transformer core of `models/core.py`, one whole pass to a call. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "linear.h"

enum { ELEMENT_COST = 16 }; /* of elementwise work on one float, in multiply-adds */

typedef struct {
    const Machine *machine;
    const Network *net;
    const Pass *pass;
    int64_t count;       /* active inputs, here called tokens */
    int64_t *source;     /* [count] each token's index among the pass's inputs */
    int64_t *row_start;  /* [rows + 1] each row's first token */
    int32_t *seen;       /* [count][slot_room] visible slots */
    int64_t *seen_count; /* [count] */
    float *x;            /* [count][padded width] the residual stream */
    float *wide;         /* [count][widest] a product's output */
    float *mixed;        /* [count][out.inputs] attention's output */
    float *scratch;      /* [threads][scratch_room] */
    Activations a;
    int64_t slot_room, scratch_room;
    /* What the tasks of the current job work on. */
    int64_t layer;
    const float *norm;
    const Matrix *next;
} Work;

static float *scratch_of(const Work *w, int64_t member) {
    return w->scratch + member * w->scratch_room;
}

static void quantise_row(Work *w, const float *x, int64_t token) {
    int64_t n = w->next->inputs;
    w->machine->routines->quantise(x, w->next, w->a.values + token * n,
                                   w->a.groups + token * group_count(n));
}

static void prepare_normed(void *argument, int64_t token, int64_t member) {
    Work *w = argument;
    int64_t n = w->next->inputs;
    float *normed = scratch_of(w, member);
    w->machine->routines->rms_norm(w->x + token * n, w->norm, n, w->net->width,
                                   (float)w->net->norm_eps, normed);
    quantise_row(w, normed, token);
}

static void prepare_mixed(void *argument, int64_t token, int64_t member) {
    (void)member;
    Work *w = argument;
    quantise_row(w, w->mixed + token * w->next->inputs, token);
}

static void prepare_gated(void *argument, int64_t token, int64_t member) {
    Work *w = argument;
    int64_t n = w->next->inputs; /* the gate and the up half are each padded to this */
    float *gate = w->wide + token * 2 * n, *gated = scratch_of(w, member);
    w->machine->routines->swiglu(gate, gate + n, n, gated);
    quantise_row(w, gated, token);
}

static void prepare_gelu(void *argument, int64_t token, int64_t member) {
    (void)member;
    Work *w = argument;
    float *x = w->wide + token * w->next->inputs;
    for (int64_t i = 0; i < w->next->inputs; i++) x[i] *= 0.5f * (1 + erff(x[i] * 0.70710678f));
    quantise_row(w, x, token);
}

/* Make each token's quantised input with `prepare`, then multiply by `matrix`. */
static void project(Team *team, Work *w, Task prepare, const Matrix *matrix, float *out,
                    int accumulate) {
    w->next = matrix;
    w->a.rows = w->count;
    team_share(team, w->count, w->count * matrix->inputs * ELEMENT_COST, prepare, w);
    team_multiply(team, w->machine, matrix, &w->a, out, accumulate);
}

static void rotate(const float *x, const float *rotation, int64_t size, float scale, float *out) {
    for (int64_t i = 0; i < size; i += 2) {
        out[i] = (x[i] * rotation[i] - x[i + 1] * rotation[i + 1]) * scale;
        out[i + 1] = (x[i + 1] * rotation[i] + x[i] * rotation[i + 1]) * scale;
    }
}

/* One row's one KV head: cache its new keys and values, then answer its queries. */
static void attend_head(void *argument, int64_t task, int64_t member) {
    Work *w = argument;
    const Network *net = w->net;
    const Pass *pass = w->pass;
    const Routines *routines = w->machine->routines;
    const Layer *layer = &net->layers[w->layer];
    int64_t row = task / net->kv_heads, kv_head = task % net->kv_heads;
    int64_t size = net->head_size, padded = round_up(size, LANES);
    int64_t sharing = net->heads / net->kv_heads, block = pass->slot_count * padded;
    int64_t first_head = (row * net->layer_count + w->layer) * 2 * net->kv_heads;
    uint16_t *keys = pass->cache + (first_head + kv_head) * block;
    uint16_t *values = keys + net->kv_heads * block;
    float *head = scratch_of(w, member), *answer = head + padded, *scores = answer + padded;
    memset(head, 0, padded * sizeof(float));

    for (int64_t token = w->row_start[row]; token < w->row_start[row + 1]; token++) {
        const float *key = w->wide + token * layer->qkv.outputs + (net->heads + kv_head) * size;
        int64_t slot = pass->slots[w->source[token]];
        rotate(key, pass->rotations + w->source[token] * size, size, 1, head);
        routines->to_half(head, padded, keys + slot * padded);
        memcpy(head, key + net->kv_heads * size, size * sizeof(float));
        routines->to_half(head, padded, values + slot * padded);
    }
    for (int64_t token = w->row_start[row]; token < w->row_start[row + 1]; token++) {
        const int32_t *seen = w->seen + token * w->slot_room;
        Context context = {keys, values, seen, w->seen_count[token], padded};
        for (int64_t h = kv_head * sharing; h < (kv_head + 1) * sharing; h++) {
            rotate(w->wide + token * layer->qkv.outputs + h * size,
                   pass->rotations + w->source[token] * size, size, 1 / sqrtf((float)size), head);
            routines->attend(head, &context, scores, answer);
            memcpy(w->mixed + token * layer->out.inputs + h * size, answer, size * sizeof(float));
        }
    }
}

/* List the active inputs and what each sees. Returns the slots seen in all. */
static int64_t gather(Work *w) {
    const Pass *pass = w->pass;
    int64_t width = w->net->width, token = 0, total = 0;
    for (int64_t input = 0; input < pass->rows * pass->inputs; input++) {
        if (input % pass->inputs == 0) w->row_start[input / pass->inputs] = token;
        if (!pass->active[input]) continue;
        float *x = w->x + token * round_up(width, PANEL);
        memcpy(x, pass->x + input * width, width * sizeof(float));
        const uint8_t *visible = pass->visible + input * pass->slot_count;
        int32_t *seen = w->seen + token * w->slot_room;
        int64_t n = 0;
        for (int32_t slot = 0; slot < pass->slot_count; slot++)
            if (visible[slot]) seen[n++] = slot;
        for (int64_t i = n; i % LANES; i++) seen[i] = seen[0];
        total += w->seen_count[token] = n;
        w->source[token++] = input;
    }
    w->row_start[pass->rows] = token;
    return total;
}

static void score_wanted(Team *team, Work *w) {
    const Network *net = w->net;
    int64_t padded = round_up(net->width, PANEL), kept = 0;
    for (int64_t token = 0; token < w->count; token++) {
        if (!w->pass->wanted[w->source[token]]) continue;
        memmove(w->x + kept * padded, w->x + token * padded, padded * sizeof(float));
        w->source[kept++] = w->source[token];
    }
    w->count = kept;
    w->norm = net->norm;
    if (net->head_hidden.values) project(team, w, prepare_normed, &net->head_hidden, w->wide, 0);
    Task prepare = net->head_hidden.values ? prepare_gelu : prepare_normed;
    project(team, w, prepare, &net->head, w->wide, 0);
    size_t bytes = net->vocab_size * sizeof(float);
    for (int64_t input = 0, token = 0; input < w->pass->rows * w->pass->inputs; input++) {
        float *logits = w->pass->logits + input * net->vocab_size;
        if (token < kept && w->source[token] == input)
            memcpy(logits, w->wide + token++ * net->head.outputs, bytes);
        else
            memset(logits, 0, bytes);
    }
}

static void lead(Team *team, void *argument) {
    Work *w = argument;
    const Network *net = w->net;
    int64_t attention_cost = gather(w) * net->heads * net->head_size * 8;
    for (w->layer = 0; w->layer < net->layer_count; w->layer++) {
        const Layer *layer = &net->layers[w->layer];
        w->norm = layer->attention_norm;
        project(team, w, prepare_normed, &layer->qkv, w->wide, 0);
        team_share(team, w->pass->rows * net->kv_heads, attention_cost, attend_head, w);
        project(team, w, prepare_mixed, &layer->out, w->x, 1);
        w->norm = layer->ffn_norm;
        project(team, w, prepare_normed, &layer->gate_up, w->wide, 0);
        project(team, w, prepare_gated, &layer->down, w->x, 1);
    }
    score_wanted(team, w);
}

static int64_t widest_side(const Network *net) {
    const Layer *layer = net->layers;
    const Matrix *all[] = {&layer->qkv, &layer->gate_up, &net->head_hidden, &net->head};
    int64_t widest = round_up(net->width, PANEL);
    for (int i = 0; i < 4; i++) widest = all[i]->outputs > widest ? all[i]->outputs : widest;
    return widest;
}

/* Point the work's buffers into `memory`, and return the bytes that they take. */
static size_t lay_out(Work *w, uintptr_t memory) {
    int64_t widest = widest_side(w->net), n = w->count;
    size_t used = 0;
    w->slot_room = round_up(w->pass->slot_count, LANES);
    w->scratch_room = round_up(widest + w->slot_room + 2 * LANES, 32);
#define TAKE(buffer, length) \
    (buffer = (void *)(memory + used), used += round_up((length) * sizeof *buffer, 128))
    TAKE(w->x, n * round_up(w->net->width, PANEL));
    TAKE(w->mixed, n * w->net->layers->out.inputs);
    TAKE(w->wide, n * widest);
    TAKE(w->scratch, w->machine->threads * w->scratch_room);
    TAKE(w->a.values, n * widest);
    TAKE(w->a.groups, n * group_count(widest));
    TAKE(w->seen, n * w->slot_room);
    TAKE(w->seen_count, n);
    TAKE(w->source, n);
    TAKE(w->row_start, w->pass->rows + 1);
    return used;
}

/* Returns 0; 1 if memory ran out; 2 if an active input's slot is outside the cache. */
int vargen_forward(const Machine *machine, const Network *net, const Pass *pass) {
    Work work = {.machine = machine, .net = net, .pass = pass};
    for (int64_t input = 0; input < pass->rows * pass->inputs; input++) {
        if (!pass->active[input]) continue;
        if (pass->slots[input] < 0 || pass->slots[input] >= pass->slot_count) return 2;
        work.count++;
    }
    char *memory = aligned_alloc(128, lay_out(&work, 0));
    if (!memory) return 1;
    lay_out(&work, (uintptr_t)memory);
    memset(memory, 0, (char *)work.wide - memory); /* the padding of `x` and `mixed` is read */
    team_run(machine, lead, &work);
    free(memory);
    return 0;
}
