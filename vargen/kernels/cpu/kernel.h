/* The CPU kernel's types. `binding.py` mirrors the public ones.
 *
 * Every sum runs in an order that depends on one token's own data alone, so its logits are the
 * same bits whatever the batch, window, thread count or instruction set.
 */
#ifndef VARGEN_KERNEL_H
#define VARGEN_KERNEL_H

#include <stddef.h>
#include <stdint.h>

enum {
    LANES = 8,   /* floats in a vector */
    PANEL = 16,  /* outputs that are computed together; sizes are padded to this */
    GROUP = 128, /* inputs that share a scale */
    QUAD = 4,    /* inputs that one instruction multiplies and sums */
    OFFSET = 128, /* added to each weight, as x86 multiplies unsigned bytes by signed ones */
    PACKED_OFFSET = 8, /* the same for 4-bit weights */
    BLOCK_ROWS = 8,    /* of activations that lie together */
    STRIP = 2,         /* panels in a product's unit of work */
};

static inline int64_t round_up(int64_t n, int64_t unit) { return (n + unit - 1) / unit * unit; }
static inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t group_count(int64_t n) { return (n + GROUP - 1) / GROUP; }

/* Quantised weights, each row passed through `hadamard`. `inputs` and `outputs` are padded with
 * zeros to multiples of PANEL. */
typedef struct {
    const uint8_t *values; /* [outputs / PANEL][inputs / QUAD][PANEL][QUAD] */
    const float *scales;   /* [outputs / PANEL][groups][PANEL] */
    const float *gains;    /* [inputs] a scale for each input, applied to the activations */
    const float *bias;     /* [outputs], or NULL */
    int64_t inputs, outputs;
    int64_t packed; /* 1 for 4 bits: each odd quad then lies in the high halves of the one before */
} Matrix;

static inline int64_t panel_bytes(const Matrix *w) { return w->inputs * PANEL >> w->packed; }

typedef struct {
    const uint16_t *values; /* float16 [outputs / PANEL][inputs][PANEL] */
    const float *bias;
    int64_t inputs, outputs;
} HalfMatrix;

/* Memory to prefetch. It may run past the end of the weights. */
typedef struct {
    uintptr_t address;
    int64_t bytes;
} Span;

/* One group of inputs, for some rows of activations. */
typedef struct {
    int8_t values[BLOCK_ROWS][GROUP];
    float scales[BLOCK_ROWS];
    int32_t starts[BLOCK_ROWS]; /* of a sum of products: it cancels the weights' offset */
} Block;

typedef struct {
    Block *blocks; /* [rows / BLOCK_ROWS][groups] */
    int64_t rows;
} Activations;

static inline int64_t block_count(int64_t rows, int64_t inputs) {
    return (rows + BLOCK_ROWS - 1) / BLOCK_ROWS * group_count(inputs);
}

enum { SWIGLU, GELU, GELU_TANH, SILU }; /* activations */

/* With a bias it is a LayerNorm, and with no weight it is absent. Padded like the matrices. */
typedef struct {
    const float *weight, *bias;
} Norm;

/* A matrix that the model lacks has no values. */
typedef struct {
    Norm attention_norm, attention_post_norm, ffn_norm, ffn_post_norm; /* before and after each */
    Norm qk_norm; /* [heads + kv_heads][head_size]; with no bias, see `unit_norm` */
    Matrix qkv, out;
    Matrix up; /* for SWIGLU the gate and then the up half, each padded */
    Matrix down;
    Matrix modulation; /* scale, shift and gate of attention, then of the feed-forward block */
} Layer;

typedef struct {
    const Layer *layers;
    Norm input_norm, norm;
    Matrix head_modulation, head_hidden;
    Matrix head; /* without it, a pass returns the residual stream */
    int64_t layer_count, width, heads, kv_heads, head_size, outputs, activation;
    double norm_eps, qk_eps;
} Network;

/* One forward pass. Inputs that are not active cost nothing. */
typedef struct {
    const Network *net;
    const float *x;         /* [rows][inputs][width] */
    const float *rotations; /* [rows][inputs][head_size / 2][2] */
    const int64_t *slots;   /* [rows][inputs] */
    const uint8_t *visible; /* [rows][inputs][slot_count] */
    const uint8_t *active;  /* [rows][inputs] */
    const uint8_t *wanted;  /* [rows][inputs] */
    uint16_t *cache;        /* float16 [rows][layers][2][kv_heads][slot_count][padded head_size] */
    float *logits;          /* [rows][inputs][outputs]; unwritten where not wanted */
    int64_t rows, inputs, slot_count;
    const float *conditions; /* [rows][conditions_per_row][width], if the model is modulated */
    int64_t conditions_per_row; /* 1, or `inputs` */
    float *hidden; /* [rows][inputs][width] what the head reads, where active; or NULL */
} Pass;

/* One head's keys and values. */
typedef struct {
    const uint16_t *keys, *values; /* [slots][size] */
    const uint16_t *next_keys;     /* those to prefetch */
    int64_t size;
} Context;

/* `vector` and `answer` have room for the size padded to PANEL. */
typedef struct {
    const float *vector;  /* already scaled */
    const int32_t *slots; /* those that it sees, padded to a multiple of LANES with a valid one */
    int64_t count;
    int64_t shared; /* how many of the first slots are those of the query before */
    float *scores;  /* scratch for the padded count */
    float *answer;
} Query;

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15) /* the step of a noise stream's counter */
enum { NOT_FINITE = -1 };                   /* in place of a code, if a logit is not */

/* One position to sample. */
typedef struct {
    const float *conditional, *unconditional; /* [vocab]; the second is NULL without guidance */
    float guidance_scale, temperature, top_p;
    int64_t top_k, vocab;
    int picks; /* whether a code is wanted, under the noise of `stream` */
    uint64_t stream;
    float *guided, *logits, *probs; /* outputs, or NULL */
} Draw;

/* The arithmetic, compiled once for each instruction set. Lengths are multiples of LANES. */
typedef struct {
    const char *name;
    void (*hadamard)(float *x, int64_t n, int64_t inputs);
    void (*quantise)(const float *x, const Matrix *w, const Activations *a, int64_t row);
    float (*round_to_nibbles)(const float *x, int64_t n, int8_t *codes);
    void (*multiply)(const Matrix *w, const Activations *a, int64_t strip, Span next, float *out,
                     int accumulate);
    void (*rms_norm)(const float *x, const float *weight, int64_t n, int64_t width, float eps,
                     float *out);
    void (*swiglu)(const float *gate, const float *up, int64_t n, float *out);
    void (*activate)(float *x, int64_t n, int64_t activation);
    void (*to_half)(const float *x, int64_t n, uint16_t *out);
    void (*attend)(const Context *context, const Query *queries, int64_t count);
    void (*noise)(uint64_t state, int64_t n, int gumbel, float *out);
    int64_t (*draw)(const Draw *d, float *scratch); /* scratch is [3][padded vocab] */
    int64_t (*pick)(const float *probs, int64_t vocab, uint64_t stream, float *scratch);
    void (*multiply_halves)(const HalfMatrix *w, int64_t panel, const float *x, int64_t rows,
                            float *out);
} Routines;

/* The signature of GOMP_parallel. */
typedef void (*Launcher)(void (*body)(void *), void *argument, unsigned threads, unsigned flags);

typedef struct {
    const Routines *routines;
    Launcher launcher; /* NULL starts threads of our own */
    int64_t threads;
} Machine;

#if defined(__x86_64__)
#define HAVE_AVX2 1
#if (defined(__clang__) && __clang_major__ >= 13) || (!defined(__clang__) && __GNUC__ >= 11)
#define HAVE_VNNI 1
#endif
#elif defined(__aarch64__)
#define HAVE_NEON 1
#if defined(__ARM_FEATURE_DOTPROD) || (defined(__linux__) && !defined(__clang__) && __GNUC__ >= 9)
#define HAVE_NEON_DOT 1
#endif
#endif

#endif
