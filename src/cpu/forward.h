/* Divides a forward call into tasks. */
#ifndef MHA_CPU_FORWARD_H
#define MHA_CPU_FORWARD_H

#include <stdatomic.h>

#include "cpu/sweep.h"
#include "cpu/threads.h"

typedef struct mha_row_blocks {
    int64_t count, rows;
} mha_row_blocks;

typedef struct mha_forward {
    const mha_pass *pass;
    mha_sweep_layout layout;
    mha_team team;
    int64_t tasks;
    mha_row_blocks unsplit, split; /* of a KV head whose keys are whole, or in chunks */
    int64_t parts;                 /* tasks for each KV head: its blocks in each of its chunks */
    int64_t units_in_turn;
    bool keys_are_far;
    char *workers;

    /* The results of chunks, which wait for their merge. */
    atomic_int *chunks_done; /* for each block of each KV head of each sequence */
    mha_range *chunks;       /* for each sequence */
    int64_t *first_partial;  /* for each sequence; they lie as [kv_head][chunk][row] from there */
    mha_softmax *partial_softmaxes;
    char *partial_outputs;
    int64_t partial_stride;
    int64_t merge_factors; /* the offset, in a worker's memory, of a real for each chunk */
} mha_forward;

mha_status mha_forward_prepare(mha_forward *job, const mha_pass *pass);

/* Writes `out`, `lse` and `normalizer`. */
void mha_forward_run(mha_forward *job);

/* An estimate of a sequence's multiply-adds, for choosing a team. */
double mha_sequence_work(const mha_problem *problem, const mha_sequence *sequence);

/* The rows that a task should take, in whole panels of `width`, if the longest of `units` KV heads
 * has `rows`: many, so that they share each tile of keys, yet leaving each worker several tasks. */
int64_t mha_rows_a_task(int64_t rows, int64_t width, int64_t most, int64_t units, int workers);

#endif
