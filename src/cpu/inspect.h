/* Weights and head statistics. The forward sweep keeps the scores of a few panels, which is memory
 * linear in the keys; once a panel's softmax is complete, they become its weights. */
#ifndef MHA_CPU_INSPECT_H
#define MHA_CPU_INSPECT_H

#include "attention/inspection.h"
#include "cpu/statistics.h"
#include "cpu/sweep.h"
#include "cpu/threads.h"

typedef struct mha_inspect {
    const mha_pass *pass;
    mha_inspection request;
    bool finishes; /* it also writes what mha_forward_run() would, with the same bits */
    mha_sweep_layout layout;
    mha_team team;
    int64_t units, task_rows, parts; /* KV heads or chosen heads in a sequence; tasks for each */
    char *workers;
    int64_t worker_bytes, kept, kept_bytes, top_keys, top_weights; /* sizes and offsets in one */
    char *statistics; /* rows for each KV head or each worker, or null */
} mha_inspect;

/* `job->request` is already set. */
mha_status mha_inspect_prepare(mha_inspect *job, const mha_pass *pass);
void mha_inspect_run(mha_inspect *job);

#endif
