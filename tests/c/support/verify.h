/* Runs a problem in the library and in the reference, and compares all that they compute. */
#ifndef MHA_TESTS_VERIFY_H
#define MHA_TESTS_VERIFY_H

#include "problem.h"

/* A forward call's outputs. `options` are the problem's with the further outputs set. */
typedef struct forward {
    const mha_tensor *out;
    mha_options options;
} forward;

enum { WITH_LSE = 1, WITH_NORMALIZER = 2, WITH_WEIGHTS = 4, WITH_ALL = 7, WIDE_OUT = 8 };

/* Unwritten outputs; the same after the library's call; and those of the reference. */
forward blank_forward(const problem *p, int outputs);
forward run_forward(const problem *p, int outputs);
forward reference_forward(const problem *p, int outputs, const mha_tensor *keep);

void check_forward(const problem *p, const forward *got, const forward *expected);
void check_same_forward(const forward *got, const forward *expected);

/* Random given gradients for the outputs that `f` has, and every computed one unwritten. */
mha_gradients blank_gradients(const problem *p, const forward *f);

/* The same given gradients, with new tensors from `make` for the computed ones. */
mha_gradients gradients_like(mha_gradients g, mha_tensor *(*make)(const mha_tensor *));

void run_backward(const problem *p, const forward *f, const mha_gradients *g);
void check_backward(const problem *p, const mha_gradients *got);
void check_same_gradients(const mha_gradients *got, const mha_gradients *expected);

/* Each returns what the library computed, once it has matched the reference. */
forward verify_forward(const problem *p, int outputs);
mha_gradients verify_backward(const problem *p, int outputs);

#endif
