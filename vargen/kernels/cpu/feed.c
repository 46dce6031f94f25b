/* From a decoder's tokens and drafts to the inputs of a forward pass. */
#include "step.h"

typedef struct {
    const int64_t *base, *by; /* [lanes][1] and [inputs], or [lanes][inputs] and [1] */
    int64_t *out;
    int64_t lanes, base_count, by_count;
} Offset;

int vargen_offset(const Machine *machine, const Offset *a) {
    (void)machine;
    int64_t *out = a->out;
    for (int64_t i = 0; i < a->lanes * a->base_count; i++)
        for (int64_t j = 0; j < a->by_count; j++) *out++ = a->base[i] + a->by[j];
    return DONE;
}

typedef struct {
    Sampler sampler;
    const int64_t *committed, *count;     /* [lanes][length + 1] and [lanes] */
    const int64_t *parent, *depth, *rank; /* [nodes] */
    const int64_t *candidates;            /* [lanes][nodes][siblings] */
    const uint8_t *offered;               /* like them; NULL for a chain */
    int64_t *tokens, *positions, *slots;
    uint8_t *active;
    int64_t lanes, nodes, siblings;
} LayOut;

int vargen_lay_out(const Machine *machine, const LayOut *a) {
    (void)machine;
    int64_t length = a->sampler.length;
    for (int64_t at = 0; at < a->lanes * a->nodes; at++) {
        int64_t lane = at / a->nodes, node = at % a->nodes, root = a->count[lane] - 1;
        if (root < 0 || root > length) return BAD_SLOT;
        int64_t position = a->positions[at] = root + a->depth[node];
        a->slots[at] = root + node;
        a->active[at] = position < length - 1;
        a->tokens[at] = a->committed[lane * (length + 1) + root];
        if (!node) continue;
        int64_t parent = at - node + a->parent[node], draft = parent * a->siblings + a->rank[node];
        int64_t known = forced(&a->sampler, lane, position);
        a->tokens[at] = known < 0 ? a->candidates[draft] : known;
        if (a->offered)
            a->active[at] &= a->active[parent] && (known < 0 ? a->offered[draft] : !a->rank[node]);
    }
    return DONE;
}

void add_embedding(const Embedder *e, int64_t token, int64_t position, float *x) {
    int64_t width = e->width;
    if (e->end_of_line && position % e->stride >= e->columns) {
        add(x, e->end_of_line, width);
    } else if (e->bfloat16) {
        for (int64_t i = 0; i < width; i++) {
            union { uint32_t bits; float value; } wide;
            wide.bits = (uint32_t)((const uint16_t *)e->codes)[token * width + i] << 16;
            x[i] += wide.value;
        }
    } else {
        add(x, (const float *)e->codes + token * width, width);
    }
    if (e->learned_positions) add(x, e->learned_positions + position * width, width);
}

typedef struct {
    Embedder embedder;
    struct { /* a `Feed` */
        const int64_t *tokens, *positions, *slots;
        const uint8_t *active, *wanted;
        const uint8_t *visible;   /* [lanes][inputs][image_slots] */
        const uint8_t *written;   /* [lanes][image_slots] */
        const uint8_t *ancestors; /* [trees][inputs][inputs] */
    } feed;
    struct { /* by sequence, which is one branch of one lane */
        const uint8_t *visible, *in_use;
        const int64_t *image_rotation;
        const float *vectors, *conditions;
        const float *rotations, *condition_offsets; /* by row of the rotation table */
    } prompts;
    float *x, *rotations, *conditions; /* the fields of a `Pass` */
    int64_t *slots;
    uint8_t *visible, *active, *wanted;
    int64_t lanes, branches, inputs, trees, length, prefix_length, image_slots, head_size;
} Embed;

static int64_t slot_of(const Embed *a, int64_t at) {
    return a->feed.slots ? a->feed.slots[at] : clamp(a->feed.positions[at], 0, a->length - 1);
}

/* The image slots that an input sees. */
static void show_slots(const Embed *a, int64_t at, uint8_t *visible) {
    int64_t n = a->image_slots, lane = at / a->inputs, first = slot_of(a, at);
    if (a->feed.visible) {
        memcpy(visible, a->feed.visible + at * n, n);
        return;
    }
    memset(visible, 0, n);
    visible[first] = 1;
    for (int64_t j = 0; a->feed.ancestors && j < a->inputs; j++) {
        if (!a->feed.ancestors[at % (a->trees * a->inputs) * a->inputs + j]) continue;
        int64_t slot = clamp(slot_of(a, lane * a->inputs + j), 0, n - 1);
        visible[slot] = 1, first = least(first, slot);
    }
    if (a->feed.written)
        memcpy(visible, a->feed.written + lane * n, first);
    else
        memset(visible, 1, first);
}

int vargen_embed(const Machine *machine, const Embed *a) {
    (void)machine;
    int64_t width = a->embedder.width, turn = a->head_size, prefix = a->prefix_length;
    for (int64_t input = 0; input < a->lanes * a->branches * a->inputs; input++) {
        int64_t sequence = input / a->inputs;
        int64_t at = sequence / a->branches * a->inputs + input % a->inputs;
        a->active[input] = a->feed.active[at] && a->prompts.in_use[sequence];
        a->wanted[input] = a->active[input] && (!a->feed.wanted || a->feed.wanted[at]);
        if (!a->active[input]) continue;
        int64_t token = a->feed.tokens[at], slot = slot_of(a, at);
        if (token < 0 || token >= a->embedder.code_count) return BAD_CODE;
        if (slot < 0 || slot >= a->image_slots) return BAD_SLOT;
        int64_t position = clamp(a->feed.positions[at], 0, a->length - 1);
        int64_t row = a->prompts.image_rotation[sequence] + position;
        float *x = memset(a->x + input * width, 0, width * sizeof(float));
        add_embedding(&a->embedder, token, position, x);
        if (a->prompts.vectors)
            add(x, a->prompts.vectors + (sequence * a->length + position) * width, width);
        memcpy(a->rotations + input * turn, a->prompts.rotations + row * turn, turn * sizeof(float));
        for (int64_t i = 0; a->conditions && i < width; i++)
            a->conditions[input * width + i] = a->prompts.conditions[sequence * width + i] +
                                               a->prompts.condition_offsets[row * width + i];
        a->slots[input] = prefix + slot;
        uint8_t *visible = a->visible + input * (prefix + a->image_slots);
        if (prefix) memcpy(visible, a->prompts.visible + sequence * prefix, prefix);
        show_slots(a, at, visible + prefix);
    }
    return DONE;
}
