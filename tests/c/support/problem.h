/* Random attention calls: sizes on the kernels' edges, and any mix of layouts and options. */
#ifndef MHA_TESTS_PROBLEM_H
#define MHA_TESTS_PROBLEM_H

#include "tensors.h"

/* What a problem may have, besides what every call allows. */
enum {
    MAY_PACK = 1,
    MAY_PAGE = 2, /* and hold i8 keys and values */
    MAY_DROP = 4,
    MAY_BE_LARGE = 8, /* for tests that do not wait for the reference */
    SAME_LENGTHS = 16,
    NARROW = 32, /* small enough to be a layer */
};

typedef struct problem {
    mha_dtype dtype;
    ref_index batch;     /* of q */
    ref_index sequences; /* the same, or their number if packed */
    int64_t heads, kv_heads, queries, keys, dim, value_dim;
    mha_tensor *q, *k, *v;
    mha_options options; /* inputs only */
} problem;

/* Sizes and options, without q, k and v. */
problem random_options(int features);
problem random_problem(int features);

/* A dense problem of unit noise with no options. */
problem plain_problem(mha_dtype dtype, int64_t batch, int64_t heads, int64_t kv_heads,
                      int64_t queries, int64_t keys, int64_t dim);

/* (..., heads, queries), and the same with one more axis. */
ref_index row_shape(const problem *p);
mha_tensor *per_query(const problem *p, mha_dtype dtype, int64_t width);

/* The shape with some axes set to 1, and some leading ones dropped. */
ref_index broadcastable(ref_index shape, int fixed_axes);

/* Puts NaN and Inf in every key and value that no query sees. */
void poison_hidden(const problem *p);

/* The weights that dropout keeps, for the reference; null without dropout. */
const mha_tensor *kept_weights(const problem *p);

/* A bool or float mask of a kind that users pass, broadcastable to `shape`. */
mha_tensor *random_mask(ref_index shape);

#endif
