/* A forward call in two steps, so that the layer can have all that may fail behind it before it
 * writes anything. */
#ifndef MHA_CPU_ATTENTION_H
#define MHA_CPU_ATTENTION_H

#include "cpu/forward.h"
#include "cpu/inspect.h"

typedef struct mha_attention_job {
    mha_pass pass;
    bool inspects;
    mha_forward forward;
    mha_inspect inspect;
} mha_attention_job;

/* Allocates, for a problem with checked indices. It reads the mask and the lengths, but not q, k,
 * v or the block table. */
mha_status mha_attention_prepare(mha_attention_job *job, const mha_problem *problem,
                                 const mha_statistics *statistics);
void mha_attention_run(mha_attention_job *job);

#endif
