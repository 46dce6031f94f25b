/* The library's entry points, for Python and for C files that build on them. Each starts its own
 * threads, so none may be called from inside `pool_run`. `step.h` has more. */
#ifndef VARGEN_API_H
#define VARGEN_API_H

#include "kernel.h"

enum { DONE, NO_MEMORY, BAD_SLOT, BAD_CODE }; /* what an entry point returns */

/* The usable routines by rank, fastest first; NULL past the last. */
const Routines *vargen_routines(int64_t rank);

int vargen_forward(const Machine *machine, const Pass *pass);

/* x [rows][w->inputs] -> out [rows][w->outputs]. */
int vargen_linear(const Machine *machine, const Matrix *w, const float *x, int64_t rows,
                  float *out);

/* Apply `hadamard` to x [rows][inputs] in place. */
void vargen_hadamard(const Machine *machine, float *x, int64_t rows, int64_t inputs);

/* Round x [panels * PANEL][inputs] to the `values` and `scales` of a packed matrix. */
void vargen_pack(const Machine *machine, const float *x, int64_t panels, int64_t inputs,
                 uint8_t *values, float *scales);

/* Fill out [streams][length] with uniform or Gumbel noise. */
void vargen_noise(const Machine *machine, const uint64_t *starts, int64_t streams, int64_t length,
                  int64_t gumbel, float *out);

#endif
