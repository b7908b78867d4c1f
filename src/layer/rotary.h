/* Rotary positions, applied in place to the projected queries and keys. */
#ifndef MHA_LAYER_ROTARY_H
#define MHA_LAYER_ROTARY_H

#include "cpu/kernels.h"
#include "layer/shape.h"

typedef struct mha_rotation {
    const mha_layer_shape *shape;
    const mha_problem *problem; /* for the sequences and their offsets */
    const mha_kernels *kernels;
    const int64_t *cached; /* each sequence's keys before this call's, or null */
    mha_view q, k;         /* either may be not given */
    bool reverse;          /* for gradients */
    int threads;
    char *memory;
    int64_t worker_bytes; /* at least mha_rotation_bytes() */
} mha_rotation;

int64_t mha_rotation_bytes(const mha_layer_shape *shape);
void mha_rotate(const mha_rotation *job);

#endif
