/* Tokens and weights as matrices. */
#ifndef MHA_CPU_MATRIX_H
#define MHA_CPU_MATRIX_H

#include "cpu/kernels.h"

/* A view with `length` rows in each batch entry, taken as one matrix, or as its transpose. */
typedef struct mha_matrix {
    mha_view view;
    const mha_batch *batch; /* null for none */
    int64_t length, columns;
    bool transposed;
    const int64_t *chosen; /* null, or the only stored rows that count, in rising order */
    int64_t chosen_count;
} mha_matrix;

/* Leaves out the batch if its entries follow each other as the rows do. */
mha_matrix mha_token_matrix(const mha_view *view, const mha_batch *batch, int64_t length,
                            int64_t columns);

MHA_INLINE mha_matrix mha_transpose(mha_matrix matrix) {
    matrix.transposed = !matrix.transposed;
    return matrix;
}

MHA_INLINE int64_t mha_stored_rows(const mha_matrix *m) {
    if (m->chosen)
        return m->chosen_count;
    return m->batch ? m->batch->count * m->length : m->length;
}

MHA_INLINE int64_t mha_height(const mha_matrix *m) {
    return m->transposed ? m->columns : mha_stored_rows(m);
}

MHA_INLINE int64_t mha_width(const mha_matrix *m) {
    return m->transposed ? mha_stored_rows(m) : m->columns;
}

/* Describes a matrix that lies column by column as the transpose of one that lies row by row. */
mha_matrix mha_along_memory(mha_matrix m);

/* The stored rows behind a block. If they span batch entries, their addresses go in `start`. */
mha_rows mha_matrix_block(char **start, const mha_matrix *matrix, mha_range rows,
                          mha_range columns);

/* Writes the sum of the rows of `matrix` to a view with one column axis. */
void mha_sum_rows(const mha_view *sum, const mha_matrix *matrix, const mha_kernels *kernels,
                  int threads);

#endif
