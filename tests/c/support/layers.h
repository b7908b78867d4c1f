/* Random calls of the layer. */
#ifndef MHA_TESTS_LAYERS_H
#define MHA_TESTS_LAYERS_H

#include "problem.h"

typedef struct layer_problem {
    problem core; /* sizes and options; no tensors */
    mha_layer layer;
    mha_layer_io io; /* inputs only */
} layer_problem;

/* Self-attention with random weights, biases and rotary positions, for the core's sizes. */
layer_problem layer_around(problem core);

/* The same, or cross-attention, on a random core. */
layer_problem random_layer(int features);

/* A forward call's arguments, with outputs unwritten. A training call saves its tensors. */
typedef struct layer_call {
    mha_layer_io io;
    mha_options options;
} layer_call;

layer_call blank_layer_call(const layer_problem *p, bool training);
layer_call run_layer(const layer_problem *p, bool training);

/* Each input that has a gradient, in that gradient's place. */
mha_layer_gradients layer_inputs(const layer_problem *p);

/* A random gradient of y, and every computed one unwritten. */
mha_layer_gradients blank_layer_gradients(const layer_problem *p);

constexpr int LAYER_GRADIENTS = 13;
extern const char *const layer_gradient_names[LAYER_GRADIENTS];

/* Where the nth computed gradient is kept. */
const mha_tensor **layer_gradient(mha_layer_gradients *gradients, int n);

mha_layer_gradients layer_gradients_like(mha_layer_gradients g,
                                         mha_tensor *(*make)(const mha_tensor *));

#endif
