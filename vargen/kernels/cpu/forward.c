/* The transformer core of `models/transformer/core.py`, one whole pass to a call. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "api.h"
#include "linear.h"
#include "rows.h"
#include "work.h"

static void quantise_row(Work *w, const float *x, int64_t token) {
    w->machine->routines->quantise(x, w->next, &w->a, token);
}

static void normalise(const Work *w, const Norm *norm, const float *x, float *out) {
    int64_t width = w->net->width, n = round_up(width, PANEL);
    float eps = (float)w->net->norm_eps;
    if (!norm->weight) {
        memmove(out, x, n * sizeof(float));
    } else if (norm->bias) {
        layer_norm(x, norm->weight, norm->bias, width, eps, out);
        memset(out + width, 0, (n - width) * sizeof(float));
    } else {
        w->machine->routines->rms_norm(x, norm->weight, n, width, eps, out);
    }
}

/* The current block's scales, shifts and gates for a token. */
static const float *modulation_of(const Work *w, int64_t token) {
    return w->modulation + w->condition[token] * w->modulation_size + w->block * 3 * w->net->width;
}

static void prepare_normed(void *argument, int64_t token, int64_t thread) {
    Work *w = argument;
    float *normed = scratch_of(w, thread);
    normalise(w, w->norm, w->x + token * w->next->inputs, normed);
    if (w->condition_count) modulate(normed, modulation_of(w, token), w->net->width);
    quantise_row(w, normed, token);
}

static void prepare_condition(void *argument, int64_t index, int64_t thread) {
    Work *w = argument;
    int64_t width = w->net->width, n = w->next->inputs;
    float *x = scratch_of(w, thread);
    memcpy(x, w->pass->conditions + w->condition_source[index] * width, width * sizeof(float));
    memset(x + width, 0, (n - width) * sizeof(float));
    w->machine->routines->activate(x, n, SILU);
    quantise_row(w, x, index);
}

static void prepare_mixed(void *argument, int64_t token, int64_t thread) {
    (void)thread;
    Work *w = argument;
    quantise_row(w, w->mixed + token * w->next->inputs, token);
}

static void prepare_gated(void *argument, int64_t token, int64_t thread) {
    Work *w = argument;
    int64_t n = w->next->inputs; /* the gate and the up half are each padded to this */
    float *gate = w->wide + token * 2 * n, *gated = scratch_of(w, thread);
    w->machine->routines->swiglu(gate, gate + n, n, gated);
    quantise_row(w, gated, token);
}

static void prepare_activated(void *argument, int64_t token, int64_t thread) {
    (void)thread;
    Work *w = argument;
    float *x = w->wide + token * w->next->inputs;
    w->machine->routines->activate(x, w->next->inputs, w->activation);
    quantise_row(w, x, token);
}

/* The matrix that a pass reads next, if it is one of the layers' or the head. */
static const Matrix *matrix_after(const Work *w, const Matrix *matrix) {
    const Network *net = w->net;
    if (w->layer == net->layer_count) return NULL;
    const Layer *layer = &net->layers[w->layer];
    if (matrix == &layer->modulation) return &layer->qkv;
    if (matrix == &layer->qkv) return &layer->out;
    if (matrix == &layer->out) return &layer->up;
    if (matrix == &layer->up) return &layer->down;
    if (w->layer + 1 == net->layer_count) return net->head.values ? &net->head : NULL;
    return w->condition_count ? &layer[1].modulation : &layer[1].qkv;
}

/* Make `rows` quantised inputs with `prepare`, then multiply by `matrix`. */
static void project_rows(ThreadPool *pool, Work *w, int64_t rows, Task prepare,
                         const Matrix *matrix, float *out, int accumulate) {
    w->next = matrix;
    w->a.rows = rows;
    pool_share(pool, rows, rows * matrix->inputs * ELEMENT_COST, prepare, w);
    pool_multiply(pool, w->machine, matrix, matrix_after(w, matrix), &w->a, out, accumulate);
}

static void project(ThreadPool *pool, Work *w, Task prepare, const Matrix *matrix) {
    project_rows(pool, w, w->count, prepare, matrix, w->wide, 0);
}

static void project_conditions(ThreadPool *pool, Work *w, const Matrix *matrix) {
    if (!w->condition_count) return;
    w->modulation_size = matrix->outputs;
    project_rows(pool, w, w->condition_count, prepare_condition, matrix, w->modulation, 0);
}

static void add_change(void *argument, int64_t token, int64_t thread) {
    (void)thread;
    Work *w = argument;
    int64_t width = w->net->width, n = round_up(width, PANEL);
    float *x = w->x + token * n, *change = w->wide + token * n;
    if (w->post_norm->weight) normalise(w, w->post_norm, change, change);
    const float *gate = w->condition_count ? modulation_of(w, token) + 2 * width : NULL;
    for (int64_t i = 0; i < width; i++) x[i] += gate ? gate[i] * change[i] : change[i];
}

/* Add a block's last product to the residual stream: directly, if nothing comes between. */
static void close_block(ThreadPool *pool, Work *w, Task prepare, const Matrix *matrix) {
    int direct = !(matrix->bias || w->condition_count || w->post_norm->weight);
    project_rows(pool, w, w->count, prepare, matrix, direct ? w->x : w->wide, direct);
    if (!direct) pool_share(pool, w->count, w->count * matrix->outputs * 4, add_change, w);
}

/* Tokens that share a condition share its products too. */
static void note_condition(Work *w, int64_t token, int64_t input) {
    int64_t source = w->pass->conditions_per_row == 1 ? input / w->pass->inputs : input;
    if (!w->condition_count || w->condition_source[w->condition_count - 1] != source)
        w->condition_source[w->condition_count++] = source;
    w->condition[token] = w->condition_count - 1;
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
        if (w->net->input_norm.weight) normalise(w, &w->net->input_norm, x, x);
        if (pass->conditions) note_condition(w, token, input);
        const uint8_t *visible = pass->visible + input * pass->slot_count;
        int32_t *seen = w->seen + token * w->slot_room;
        int64_t n = 0;
        for (int32_t slot = 0; slot < pass->slot_count; slot++)
            if (visible[slot]) seen[n++] = slot;
        for (int64_t i = n; i % LANES; i++) seen[i] = seen[0];
        int64_t same = 0, limit = token ? least(n, w->seen_count[token - 1]) : 0;
        while (same < limit && seen[same] == seen[same - w->slot_room]) same++;
        w->shared[token] = same;
        total += w->seen_count[token] = n;
        w->source[token++] = input;
    }
    w->row_start[pass->rows] = token;
    return total;
}

static void export_hidden(Work *w) {
    int64_t width = w->net->width;
    for (int64_t token = 0; token < w->count; token++) {
        const float *state = w->x + token * round_up(width, PANEL);
        if (w->net->head.values) {
            normalise(w, w->norm, state, w->scratch);
            if (w->condition_count) modulate(w->scratch, modulation_of(w, token), width);
            state = w->scratch;
        }
        memcpy(w->pass->hidden + w->source[token] * width, state, width * sizeof(float));
    }
}

static void score_wanted(ThreadPool *pool, Work *w) {
    const Network *net = w->net;
    int64_t padded = round_up(net->width, PANEL), kept = 0;
    w->norm = &net->norm, w->block = 0, w->activation = GELU;
    if (net->head.values) project_conditions(pool, w, &net->head_modulation);
    if (w->pass->hidden) export_hidden(w);
    for (int64_t token = 0; token < w->count; token++) {
        if (!w->pass->wanted[w->source[token]]) continue;
        memmove(w->x + kept * padded, w->x + token * padded, padded * sizeof(float));
        if (w->condition_count) w->condition[kept] = w->condition[token];
        w->source[kept++] = w->source[token];
    }
    w->count = kept;
    const float *results = w->x;
    if (net->head.values) {
        if (net->head_hidden.values) project(pool, w, prepare_normed, &net->head_hidden);
        Task prepare = net->head_hidden.values ? prepare_activated : prepare_normed;
        int direct = net->head.outputs == net->outputs && (!kept || w->source[kept - 1] == kept - 1);
        project_rows(pool, w, kept, prepare, &net->head, direct ? w->pass->logits : w->wide, 0);
        if (direct) return;
        results = w->wide, padded = net->head.outputs;
    }
    for (int64_t token = 0; token < kept; token++)
        memcpy(w->pass->logits + w->source[token] * net->outputs, results + token * padded,
               net->outputs * sizeof(float));
}

static void lead(ThreadPool *pool, void *argument) {
    Work *w = argument;
    const Network *net = w->net;
    int64_t attention_cost = gather(w) * net->heads * net->head_size * 8;
    Task activate = net->activation == SWIGLU ? prepare_gated : prepare_activated;
    w->activation = net->activation;
    for (w->layer = 0; w->layer < net->layer_count; w->layer++) {
        const Layer *layer = &net->layers[w->layer];
        project_conditions(pool, w, &layer->modulation);
        w->norm = &layer->attention_norm, w->post_norm = &layer->attention_post_norm, w->block = 0;
        project(pool, w, prepare_normed, &layer->qkv);
        pool_share(pool, w->pass->rows * net->kv_heads, attention_cost, attend_head, w);
        close_block(pool, w, prepare_mixed, &layer->out);
        w->norm = &layer->ffn_norm, w->post_norm = &layer->ffn_post_norm, w->block = 1;
        project(pool, w, prepare_normed, &layer->up);
        close_block(pool, w, activate, &layer->down);
    }
    score_wanted(pool, w);
}

static int64_t widest_side(const Network *net) {
    const Layer *layer = net->layers;
    const Matrix *all[] = {&layer->qkv, &layer->up, &net->head_hidden, &net->head};
    int64_t widest = round_up(net->width, PANEL);
    for (int i = 0; i < 4; i++) widest = all[i]->outputs > widest ? all[i]->outputs : widest;
    return widest;
}

/* Point the work's buffers into `memory`, and return the bytes that they take. */
static size_t lay_out(Work *w, uintptr_t memory) {
    int64_t widest = widest_side(w->net), n = w->count;
    size_t used = 0;
    w->slot_room = round_up(w->pass->slot_count, LANES);
    int64_t query_room = 2 * round_up(w->net->head_size, PANEL) + w->slot_room;
    w->scratch_room = round_up(widest + QUERIES * query_room, 32);
#define TAKE(buffer, length) \
    (buffer = (void *)(memory + used), used += round_up((length) * sizeof *buffer, 128))
    TAKE(w->x, n * round_up(w->net->width, PANEL));
    TAKE(w->mixed, n * w->net->layers->out.inputs);
    TAKE(w->wide, n * widest);
    TAKE(w->scratch, w->machine->threads * w->scratch_room);
    TAKE(w->a.blocks, block_count(n, widest));
    int64_t conditions = least(n, w->pass->rows * w->pass->conditions_per_row);
    TAKE(w->modulation, conditions * w->net->layers->modulation.outputs);
    TAKE(w->condition_source, conditions);
    TAKE(w->condition, n);
    TAKE(w->seen, n * w->slot_room);
    TAKE(w->seen_count, n);
    TAKE(w->shared, n);
    TAKE(w->source, n);
    TAKE(w->row_start, w->pass->rows + 1);
    return used;
}

int vargen_forward(const Machine *machine, const Pass *whole) {
    const Network *net = whole->net;
    Pass pass = *whole;
    Work work = {.net = net, .pass = &pass};
    for (int64_t input = 0; input < whole->rows * whole->inputs; input++) {
        if (!pass.active[input]) continue;
        if (pass.slots[input] < 0 || pass.slots[input] >= pass.slot_count) return BAD_SLOT;
        work.count++;
        pass.rows = input / pass.inputs + 1; /* idle rows at the end would unbalance the threads */
    }
    if (!work.count) return DONE;
    /* Threads meet a fixed number of times in a layer, so a layer's size says whether they pay. */
    const Layer *layer = net->layers;
    int64_t sides = layer->qkv.outputs + layer->out.inputs + layer->up.outputs + layer->down.inputs;
    Machine sized = pool_for(machine, product_cost(work.count, net->width * sides));
    work.machine = &sized;
    char *memory = aligned_alloc(128, lay_out(&work, 0));
    if (!memory) return NO_MEMORY;
    lay_out(&work, (uintptr_t)memory);
    memset(memory, 0, (char *)work.wide - memory); /* the padding of `x` and `mixed` is read */
    pool_run(&sized, lead, &work);
    free(memory);
    return DONE;
}
