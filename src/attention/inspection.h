/* Requests to look inside attention, after validation: head statistics, and chosen weights. */
#ifndef MHA_ATTENTION_INSPECTION_H
#define MHA_ATTENTION_INSPECTION_H

#include "attention/problem.h"

typedef struct mha_inspection {
    /* Weights: of all rows, or of the heads and queries that the lists choose. */
    mha_view weights;
    bool chooses;
    mha_view heads, queries;
    int64_t head_count, query_count;

    /* As in mha_statistics. */
    mha_view tokens, sink_keys, counted, means, counts;
    mha_view pair_keys, pair_weights, top_keys, top_weights;
    int64_t pairs, tops; /* for each query */
} mha_inspection;

/* For `options->weights` and `statistics`, which may be null. Reads indices in host memory. */
mha_status mha_inspection_init(mha_inspection *request, const mha_problem *problem,
                               const mha_statistics *statistics);

/* For mha_attention_weights(). */
mha_status mha_inspection_choose(mha_inspection *request, const mha_problem *problem,
                                 const mha_tensor *heads, const mha_tensor *queries,
                                 const mha_tensor *weights);

#endif
