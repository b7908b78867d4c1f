/* The backward tile loop. It computes each tile's scores again, exactly as forward did, and then
 *
 *     dV += (g W)^T dOut,   dK += scale dS^T Q,   dQ += scale dS K,   dMask += dS
 *
 * with g W and dS from kernels/gradient.h. */
#ifndef MHA_CPU_BACKWARD_SWEEP_H
#define MHA_CPU_BACKWARD_SWEEP_H

#include "cpu/backward_layout.h"

typedef struct mha_backward_task {
    const mha_backward_setup *setup;
    mha_portion own;
    const mha_portion *next; /* what the worker will most likely do next, or null */
    char *memory;
    bool owns_rows; /* it covers all keys, and writes the gradients of q and sinks */
    bool owns_keys; /* it covers all rows, and writes those of k, v and the mask */
} mha_backward_task;

/* Returns whether all that it wrote was finite. */
bool mha_backward_sweep(const mha_backward_task *task);

#endif
