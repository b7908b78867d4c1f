#include "cpu/matrix.h"

#include "base/memory.h"
#include "cpu/threads.h"

mha_matrix mha_token_matrix(const mha_view *view, const mha_batch *batch, int64_t length,
                            int64_t columns) {
    mha_matrix flat = {*view, nullptr, length, columns, false, nullptr, 0};
    for (int axis = batch->rank - 1; axis >= 0; axis--) {
        if (batch->shape[axis] == 1)
            continue;
        if (flat.length == 1)
            flat.view.row = view->batch[axis];
        if (view->batch[axis] != flat.length * flat.view.row)
            return (mha_matrix){*view, batch, length, columns, false, nullptr, 0};
        flat.length *= batch->shape[axis];
    }
    return flat;
}

static mha_rows consecutive_block(char **start, const mha_matrix *matrix, mha_range rows,
                                  mha_range columns) {
    const mha_view *view = &matrix->view;
    const int64_t count = mha_range_length(rows);
    mha_rows found = mha_view_rows(view, view->data, count, mha_range_length(columns));
    for (int64_t done = 0; done < count;) {
        const int64_t entry = matrix->batch ? (rows.begin + done) / matrix->length : 0;
        const int64_t row = rows.begin + done - entry * matrix->length;
        const int64_t end = mha_min(done + matrix->length - row, count);
        found.first = (matrix->batch ? mha_view_entry(view, matrix->batch, entry) : view->data) +
                      row * view->row + columns.begin * view->column;
        if (done == 0 && end == count)
            break;
        found.list = start;
        for (int64_t i = 0; done < end; i++)
            start[done++] = found.first + i * found.stride;
    }
    return found;
}

static mha_rows stored_block(char **start, const mha_matrix *matrix, mha_range rows,
                             mha_range columns) {
    const int64_t count = mha_range_length(rows);
    if (!matrix->chosen || count <= 0)
        return consecutive_block(start, matrix, rows, columns);
    const int64_t *chosen = matrix->chosen + rows.begin;
    if (chosen[count - 1] - chosen[0] == count - 1)
        return consecutive_block(start, matrix, (mha_range){chosen[0], chosen[0] + count}, columns);
    mha_rows found = mha_view_rows(&matrix->view, nullptr, count, mha_range_length(columns));
    for (int64_t done = 0, end = 0; done < count; done = end) {
        for (end = done + 1; end < count && chosen[end] == chosen[end - 1] + 1;)
            end++;
        const mha_rows run = consecutive_block(
            start + done, matrix, (mha_range){chosen[done], chosen[end - 1] + 1}, columns);
        for (int64_t i = 0; i < run.count; i++)
            start[done + i] = mha_row_start(&run, i);
    }
    found.list = start;
    return found;
}

mha_rows mha_matrix_block(char **start, const mha_matrix *matrix, mha_range rows,
                          mha_range columns) {
    return matrix->transposed ? stored_block(start, matrix, columns, rows)
                              : stored_block(start, matrix, rows, columns);
}

mha_matrix mha_along_memory(mha_matrix m) {
    const int64_t size = mha_element_size(m.view.dtype);
    if (m.batch || m.view.column == size || m.view.row != size)
        return m;
    mha_matrix flipped = {m.view, nullptr, m.columns, m.length, !m.transposed, nullptr, 0};
    flipped.view.row = m.view.column;
    flipped.view.column = m.view.row;
    return flipped;
}

constexpr int SUM_BLOCK = 128; /* rows and columns at a time */

typedef struct row_sum {
    const mha_view *sum;
    const mha_matrix *matrix;
    const mha_kernels *kernels;
} row_sum;

static void sum_columns(void *argument, int64_t index, int worker) {
    const row_sum *job = argument;
    const mha_kernels *kernels = job->kernels;
    const mha_range columns = mha_range_from(index * SUM_BLOCK, SUM_BLOCK, job->matrix->columns);
    alignas(MHA_CACHE_LINE) char ones[SUM_BLOCK * sizeof(double)];
    alignas(MHA_CACHE_LINE) char total[SUM_BLOCK * sizeof(double)] = {};
    char *start[SUM_BLOCK];
    (void)worker;
    for (int i = 0; i < SUM_BLOCK; i++)
        mha_set_real(kernels, ones, i, 1);
    for (int64_t row = 0; row < mha_stored_rows(job->matrix); row += SUM_BLOCK) {
        alignas(MHA_CACHE_LINE) char part[sizeof total] = {};
        mha_rows rows =
            stored_block(start, job->matrix,
                         mha_range_from(row, SUM_BLOCK, mha_stored_rows(job->matrix)), columns);
        kernels->few_sums(part, 0, ones, 0, 1, &rows, 0, (mha_origin){SUM_BLOCK, rows.dtype},
                          false);
        rows = mha_buffer_rows(kernels, total, 0, 1, SUM_BLOCK);
        kernels->add_rows(&rows, part, 0);
    }
    const mha_rows sum = mha_view_rows(job->sum, job->sum->data + columns.begin * job->sum->column,
                                       1, mha_range_length(columns));
    kernels->store_rows(&sum, total, 0, nullptr);
}

void mha_sum_rows(const mha_view *sum, const mha_matrix *matrix, const mha_kernels *kernels,
                  int threads) {
    const double work = 4.0 * (double)mha_stored_rows(matrix) * (double)matrix->columns;
    mha_parallel(mha_team_for(threads, work), mha_ceil_div(matrix->columns, SUM_BLOCK), sum_columns,
                 &(row_sum){sum, matrix, kernels});
}
