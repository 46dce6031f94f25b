/* Runs small random cores on every instruction set and prints digests of each one's results: at
 * 8 bits, at 4 bits with sampling, and of the probabilities. It needs no Python, so it can be
 * cross-compiled and run under an emulator. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "step.h"

enum { WIDTH = 144, FFN = 64, VOCAB = 48, ROWS = 2, SLOTS = 41, NOISE = 77 };

static uint64_t state, digest, probs_digest;

static int next(int below) {
    state = state * 6364136223846793005u + 1;
    return (state >> 33) % below;
}

static void note(const void *data, size_t bytes) {
    for (size_t i = 0; i < bytes; i++) digest = digest * 1000003 + ((const uint8_t *)data)[i];
}

static float *floats(int64_t n, float size) {
    float *x = malloc(n * sizeof(float));
    for (int64_t i = 0; i < n; i++) x[i] = size * (next(2001) - 1000) / 1000;
    return x;
}

static Matrix matrix(const Machine *machine, int64_t inputs, int64_t outputs, int packed) {
    inputs = round_up(inputs, PANEL), outputs = round_up(outputs, PANEL);
    uint8_t *values = malloc(inputs * outputs);
    for (int64_t i = 0; i < inputs * outputs; i++) values[i] = 1 + next(255);
    float *scales = floats(outputs * group_count(inputs), 0.005f);
    if (packed)
        vargen_pack(machine, floats(inputs * outputs, 0.3f), outputs / PANEL, inputs, values, scales);
    return (Matrix){values, scales, floats(inputs, 1), NULL, inputs, outputs, packed};
}

static Norm layer_norm_of(int64_t n) {
    float *weight = floats(n, 1);
    return (Norm){weight, floats(n, 1)};
}

static Network network(const Machine *m, int head, int heads, int modulated, int packed) {
    Layer *layer = calloc(1, sizeof *layer);
    Network net = {.layers = layer, .layer_count = 1, .width = WIDTH, .heads = heads, .kv_heads = 1,
                   .head_size = head, .outputs = VOCAB, .norm_eps = 1e-5, .qk_eps = 1e-5};
    layer->attention_norm.weight = floats(WIDTH, 1);
    layer->ffn_norm.weight = floats(WIDTH, 1);
    net.norm.weight = floats(WIDTH, 1);
    layer->qkv = matrix(m, WIDTH, (heads + 2) * head, packed);
    layer->out = matrix(m, heads * head, WIDTH, packed);
    layer->up = matrix(m, WIDTH, modulated ? FFN : 2 * FFN, packed);
    layer->down = matrix(m, FFN, WIDTH, packed);
    net.head = matrix(m, WIDTH, VOCAB, 0);
    if (modulated) {
        net.activation = GELU;
        layer->attention_norm = layer_norm_of(WIDTH);
        layer->qk_norm = layer_norm_of((heads + 1) * head);
        layer->modulation = matrix(m, WIDTH, 6 * WIDTH, 0);
        net.head_modulation = matrix(m, WIDTH, 2 * WIDTH, 0);
    }
    return net;
}

/* Fill the cache in passes of growing width, where each input misses a few of the latest slots. */
static void run(const Machine *machine, int head, int heads, int modulated, int packed) {
    Network net = network(machine, head, heads, modulated, packed);
    uint16_t *cache = malloc(ROWS * 2 * SLOTS * round_up(head, LANES) * sizeof *cache);
    static const int widths[] = {1, 2, 19, 3, 7, 9};
    for (int turn = 0, first = 0; turn < 6; first += widths[turn++]) {
        int inputs = widths[turn], count = ROWS * inputs;
        int64_t slots[count], tokens[count];
        uint8_t visible[count][SLOTS], all[count];
        float logits[count * VOCAB];
        for (int i = 0; i < count; i++) {
            slots[i] = first + i % inputs, all[i] = 1;
            for (int j = 0; j < SLOTS; j++)
                visible[i][j] = j == slots[i] || (j < slots[i] && (j < first || next(5)));
        }
        float *x = floats(count * WIDTH, 1), *rotations = floats(count * head, 1);
        Pass pass = {&net, x, rotations, slots, visible[0], all, all, cache, logits, ROWS, inputs, SLOTS};
        if (modulated) pass.conditions = floats(ROWS * WIDTH, 1), pass.conditions_per_row = 1;
        if (vargen_forward(machine, &pass)) exit(1);
        for (int i = 0; i < count * VOCAB; i++)
            if (logits[i] - logits[i] != 0) exit(2);
        note(logits, sizeof logits);
        if (!packed) continue;
        float probs[inputs * VOCAB];
        Sampler sampler = {&(float){2},  &(int64_t){SLOTS}, &(int64_t){20}, &(float){30},
                           &(float){0.8}, &(uint8_t){0},     (int64_t[]){-1, -1}, 1, VOCAB, 1};
        Sample sample = {sampler, logits, slots, NULL, &state, slots, tokens,
                         NULL,    NULL,   probs, 1,    ROWS,   inputs};
        if (vargen_sample(machine, &sample)) exit(3);
        uint64_t others = digest;
        digest = probs_digest, note(probs, sizeof probs), probs_digest = digest, digest = others;
        note(tokens, inputs * sizeof *tokens);
    }
}

int main(void) {
    static const int head_sizes[] = {8, 24, 48, 64, 80, 100, 128};
    for (int rank = 0; vargen_routines(rank); rank++) {
        Machine machine = {vargen_routines(rank), NULL, 2};
        printf("%s", machine.routines->name);
        for (int packed = 0; packed < 2; packed++) {
            state = digest = probs_digest = 0;
            for (int i = 0; i < 7; i++) run(&machine, head_sizes[i], 1 + i % 3, i % 2, packed);
            float noise[NOISE];
            vargen_noise(&machine, &(uint64_t){7}, 1, NOISE, 1, noise);
            note(noise, sizeof noise);
            printf(" %016llx", (unsigned long long)digest);
        }
        printf(" %016llx\n", (unsigned long long)probs_digest);
    }
    return 0;
}
