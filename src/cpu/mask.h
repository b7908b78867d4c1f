/* Reduces each row of an array mask to a range of keys, once for all the heads that share it. A
 * causal, padding, window or document mask says no more than that, so it costs what a flag does. */
#ifndef MHA_CPU_MASK_H
#define MHA_CPU_MASK_H

#include "cpu/mask_row.h"

typedef struct mha_mask_index {
    mha_mask_row *rows;
    int64_t sequence, head, query; /* strides in `rows`: 0 where the mask broadcasts */
    bool trims;                    /* some row hides its first or last key */
    bool adds;                     /* some row is no range */
    bool has_holes;                /* some row has holes */

    double faintness; /* if finite, ranges leave out faint keys, all at least this far below 0 */

    /* Null, or a small mask that many heads read, as reals that lie as [matrix][key][query]. */
    char *transposed;
    char *transposed_room;
    int64_t queries, key_stride, matrix_stride;
} mha_mask_index;

/* Reads only the mask. With `may_estimate`, ranges may leave out faint keys or hold hidden ones,
 * and mha_confirm_mask() must follow before the index is used. */
mha_status mha_index_mask(mha_mask_index *index, const mha_problem *problem,
                          const mha_kernels *kernels, bool may_estimate);

/* Skipping faint keys changes no bit if scores are too small to lift them, and no NaN lies in their
 * way. If q, k, v and `gradients`, if given, do not promise that, this brings those keys back. */
void mha_confirm_mask(mha_mask_index *index, const mha_problem *problem, const mha_kernels *kernels,
                      const mha_gradient_views *gradients);

MHA_INLINE const mha_mask_row *mha_mask_row_at(const mha_mask_index *index, const mha_sequence *s,
                                               int64_t head, int64_t query) {
    return index->rows + s->index * index->sequence + head * index->head +
           (s->first_query + query) * index->query;
}

MHA_INLINE const char *mha_transposed_mask_at(const mha_mask_index *index,
                                              const mha_kernels *kernels, const mha_sequence *s,
                                              int64_t head, int64_t query, int64_t key) {
    const int64_t matrix = (s->index * index->sequence + head * index->head) / index->queries;
    return mha_reals_at(kernels, index->transposed,
                        matrix * index->matrix_stride + key * index->key_stride + query);
}

/* A row's range among the keys of its own sequence. */
MHA_INLINE mha_range mha_mask_row_keys(const mha_mask_row *row, const mha_sequence *s) {
    return (mha_range){row->begin - s->first_key, row->end - s->first_key};
}

#endif
