/* What the tasks of one forward pass share. */
#ifndef VARGEN_WORK_H
#define VARGEN_WORK_H

#include "kernel.h"

enum { QUERIES = 4 }; /* that attend together */

typedef struct {
    const Machine *machine;
    const Network *net;
    const Pass *pass;
    int64_t count;       /* active inputs, here called tokens */
    int64_t *source;     /* [count] each token's index among the pass's inputs */
    int64_t *row_start;  /* [rows + 1] each row's first token */
    int32_t *seen;       /* [count][slot_room] visible slots */
    int64_t *seen_count; /* [count] */
    int64_t *shared;     /* [count] how many of the first slots the token before sees too */
    float *x;            /* [count][padded width] the residual stream */
    float *wide;         /* [count][widest] a product's output */
    float *mixed;        /* [count][out.inputs] attention's output */
    float *scratch;      /* [threads][scratch_room] */
    float *modulation;   /* [condition_count][modulation_size] for the current layer */
    int64_t *condition;  /* [count] each token's row of `modulation` */
    int64_t *condition_source; /* [condition_count] each one's index among the pass's conditions */
    int64_t condition_count, modulation_size;
    Activations a;
    int64_t slot_room, scratch_room;
    /* What the tasks of the current job work on. */
    int64_t layer, block, activation; /* `block` is 0 for attention and 1 for feed-forward */
    const Norm *norm, *post_norm;
    const Matrix *next;
} Work;

static inline float *scratch_of(const Work *w, int64_t thread) {
    return w->scratch + thread * w->scratch_room;
}

/* The task of one row's one KV head: cache its new keys and values, then answer its queries. */
void attend_head(void *work, int64_t task, int64_t thread);

#endif
