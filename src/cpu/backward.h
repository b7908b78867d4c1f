/* Divides a backward call into tasks.
 *
 * The gradient of q sums over keys, and those of k and v sum over queries. One task can take a
 * whole KV head and do both, with five products a tile. If heads are too few to occupy the cores,
 * some tasks take rows and others take keys, with seven products in all. Either way each sum runs
 * over the same tiles in the same order, so the bits are the same, and no two tasks share a sum. */
#ifndef MHA_CPU_BACKWARD_H
#define MHA_CPU_BACKWARD_H

#include <stdatomic.h>

#include "cpu/backward_sweep.h"
#include "cpu/threads.h"

typedef struct mha_backward {
    mha_pass pass;
    mha_backward_setup setup;
    const mha_gradients *tensors;
    mha_team team;
    char *workers;

    /* KV heads that add to the same gradient of the mask form one unit, and go in order. */
    int64_t units, unit_sequences, unit_heads;
    bool split;
    int64_t key_parts, task_keys; /* if split: the key tasks of a unit */
    int64_t row_parts;            /* and the row tasks of a KV head */
    atomic_bool all_finite;
} mha_backward;

mha_status mha_backward_prepare(mha_backward *job, const mha_problem *problem,
                                const mha_gradients *gradients);
void mha_backward_run(mha_backward *job);

#endif
