/* One attention call after validation, as every back end sees it. */
#ifndef MHA_ATTENTION_PROBLEM_H
#define MHA_ATTENTION_PROBLEM_H

#include "base/view.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A window side that hides nothing. */
constexpr int64_t MHA_UNLIMITED = INT64_C(1) << 40;

typedef struct mha_problem {
    mha_batch batch;                /* one entry for each sequence, packed or not */
    int64_t heads, kv_heads, group; /* group = heads / kv_heads */
    int64_t queries, keys;          /* the length axes: totals when packed */
    int64_t dim, value_dim;         /* value_dim is 0 without v */
    mha_dtype dtype;                /* of q */

    mha_view q, k, v, out, mask;
    mha_view lse, normalizer, weights; /* lse has no column axis */

    /* Which keys a query sees: see range.h. `causal` is right = 0. */
    int64_t left, right;
    bool has_q_offset;
    int64_t q_offset;
    mha_view q_offsets, kv_lens;  /* batch axes only */
    mha_view q_starts, kv_starts; /* lists */

    double scale, softcap;
    mha_view alibi, sinks, gates; /* batch and head axes */
    double dropout;
    uint64_t seed;

    /* With a block table, batch[0] of k, v and their scales steps over pages. */
    mha_view block_table;
    int64_t pages, page_size;
    mha_view k_scales, v_scales; /* no column axis */

    int32_t threads;
} mha_problem;

/* Checks shapes, dtypes and option values. It reads no tensor data, which may be on a device. */
mha_status mha_problem_init(mha_problem *problem, const mha_tensor *q, const mha_tensor *k,
                            const mha_tensor *v, const mha_tensor *out, const mha_options *options);

/* Checks the contents of lengths, offsets, starts and block table, in host memory. */
mha_status mha_problem_check_indices(const mha_problem *problem);
mha_status mha_problem_check_offsets(const mha_problem *problem); /* the offsets alone */

/* The batch axes of tensors with a query axis, and of those with a key axis: none when packed. */
MHA_INLINE const mha_batch *mha_query_batch(const mha_problem *problem) {
    return problem->q_starts.given ? nullptr : &problem->batch;
}

MHA_INLINE const mha_batch *mha_key_batch(const mha_problem *problem) {
    return problem->kv_starts.given ? nullptr : &problem->batch;
}

/* mha_gradients after validation. */
typedef struct mha_gradient_views {
    mha_view out, lse, weights;
    mha_view q, k, v, mask, sinks;
} mha_gradient_views;

/* Checks that `problem` can be differentiated, and `gradients` against it. Reads no data. */
mha_status mha_gradients_init(mha_gradient_views *views, const mha_problem *problem,
                              const mha_gradients *gradients);

#ifdef __cplusplus
}
#endif

#endif
