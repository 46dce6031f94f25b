/* Noise and sampling for a whole step, shared among threads. The arithmetic is in `draw.h`. */
#include <math.h>
#include <stdlib.h>

#include "step.h"
#include "thread_pool.h"

enum { BLOCK = 512, NOISE_COST = 128, SAMPLE_COST = 384 }; /* for each code, in multiply-adds */

static Machine sized_for(const Machine *machine, int64_t count, int64_t cost) {
    return pool_for(machine, count > 1 ? count * cost : 0);
}

typedef struct {
    const Routines *routines;
    const uint64_t *starts;
    int64_t length;
    int gumbel;
    float *out;
} Streams;

static void fill_stream(void *argument, int64_t stream, int64_t thread) {
    (void)thread;
    const Streams *s = argument;
    for (int64_t first = 0; first < s->length; first += BLOCK) {
        float block[BLOCK];
        int64_t n = least(BLOCK, s->length - first);
        uint64_t state = s->starts[stream] + first * GOLDEN;
        s->routines->noise(state, round_up(n, LANES), s->gumbel, block);
        memcpy(s->out + stream * s->length + first, block, n * sizeof(float));
    }
}

void vargen_noise(const Machine *machine, const uint64_t *starts, int64_t streams, int64_t length,
                  int64_t gumbel, float *out) {
    Machine sized = sized_for(machine, streams, length * NOISE_COST);
    Streams request = {machine->routines, starts, length, gumbel != 0, out};
    pool_map(&sized, streams, fill_stream, &request);
}

typedef struct {
    Row row;
    const void *arguments;
    const Routines *routines;
    float *scratch;
    int64_t room;
} Rows;

static void run_row(void *argument, int64_t index, int64_t thread) {
    const Rows *r = argument;
    r->row(r->arguments, r->routines, index, r->scratch + thread * r->room);
}

int each_row(const Machine *machine, Row row, const void *arguments, int64_t count,
             const uint8_t *wanted, int64_t vocab, int64_t code_cost) {
    int64_t costly = 0, room = 3 * round_up(vocab, 32);
    for (int64_t i = 0; i < count; i++) costly += !wanted || wanted[i];
    Machine sized = sized_for(machine, costly, vocab * code_cost);
    float *scratch = aligned_alloc(128, sized.threads * room * sizeof(float));
    if (!scratch) return NO_MEMORY;
    pool_map(&sized, count, run_row, &(Rows){row, arguments, machine->routines, scratch, room});
    free(scratch);
    return DONE;
}

static void sample_row(const void *arguments, const Routines *routines, int64_t at, float *scratch) {
    const Sample *a = arguments;
    const Sampler *s = &a->sampler;
    if (a->wanted && !a->wanted[at]) return;
    int64_t lane = at / a->inputs, position = a->predicted[at], vocab = s->vocab;
    Draw d = draw_for(s, lane, a->raw + (lane * a->branches * a->inputs + at % a->inputs) * vocab);
    if (a->branches > 1 && position <= s->guided_until[lane])
        d.unconditional = d.conditional + a->inputs * vocab;
    d.guidance_scale = guidance_at(s, lane, position);
    if ((d.picks = a->tokens != NULL)) d.stream = shared_stream(a->keys, lane, a->noise_positions[at]);
    if (a->guided) d.guided = a->guided + at * vocab;
    if (a->logits) d.logits = a->logits + at * vocab;
    if (a->probs) d.probs = a->probs + at * vocab;
    int64_t known = forced(s, lane, position);
    int64_t code = known < 0 ? routines->draw(&d, scratch) : known / s->unit % vocab;
    if (code == NOT_FINITE) __atomic_store_n(s->non_finite + lane, 1, __ATOMIC_RELAXED);
    if (code == NOT_FINITE || known >= 0) { /* a failed image goes on with code 0 */
        code = code == NOT_FINITE ? 0 : code;
        one_hot(d.guided, vocab, code, 0, -INFINITY);
        one_hot(d.logits, vocab, code, 0, -INFINITY);
        one_hot(d.probs, vocab, code, 1, 0);
    }
    if (a->tokens) a->tokens[at] = code;
}

int vargen_sample(const Machine *machine, const Sample *a) {
    return each_row(machine, sample_row, a, a->lanes * a->inputs, a->wanted, a->sampler.vocab,
                    SAMPLE_COST);
}
