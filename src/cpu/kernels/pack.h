/* The three ways to pack rows. Those that lie transposed are read as their transpose, which is
 * dense. */
#ifndef MHA_KERNELS_PACK_H
#define MHA_KERNELS_PACK_H

#include "cpu/kernels/copy.h"

MHA_INLINE mha_rows transpose_of(const mha_rows *rows) {
    return (mha_rows){rows->first,  rows->columns, rows->count, rows->step,
                      rows->stride, rows->dtype,   nullptr,     nullptr};
}

/* The cells of one column, or of a pair, for the rows from `first` on. */
MHA_INLINE vec load_down(const mha_rows *columns, int64_t column, int64_t first, bool whole,
                         int format) {
    if (!whole && column >= columns->count)
        return vec_zero();
    const bool has_second = PAIRED && (whole || column + 1 < columns->count);
    const row_ref upper = {columns->first + column * columns->stride, 1};
    const row_ref lower = {upper.start + (has_second ? columns->stride : 0), 1};
    return load_stacked_cells(columns, upper, has_second ? &lower : nullptr, first,
                              whole || first + LANES <= columns->columns, format);
}

MHA_INLINE void turn_block(real *cells, int64_t stride, const mha_rows *columns, int64_t column,
                           int64_t first, bool whole, int format) {
    vec block[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        block[i] = load_down(columns, column + i * CELL_ELEMENTS, first, whole, format);
    vec_transpose(block);
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        if (whole || first + i < columns->columns)
            vec_store(cells + (first + i) * stride + column / CELL_ELEMENTS, block[i]);
}

MHA_INLINE void pack_columns_as(real *cells, int64_t stride, const mha_rows columns, int format) {
    for (int64_t column = 0; column < columns.count; column += VECTOR_ELEMENTS) {
        int64_t first = 0;
        for (; column + VECTOR_ELEMENTS <= columns.count && first + LANES <= columns.columns;
             first += LANES)
            turn_block(cells, stride, &columns, column, first, true, format);
        for (; first < columns.columns; first += LANES)
            turn_block(cells, stride, &columns, column, first, false, format);
    }
}

[[gnu::noinline]] static void pack_columns(void *cells, int64_t stride, const mha_rows columns) {
    WITH_FLOAT_FORMAT(format_of(&columns), pack_columns_as, cells, stride, columns);
}

static void pack_rows(void *cells, int64_t stride, const mha_rows *rows) {
    if (mha_lie_transposed(rows))
        pack_columns(cells, stride, transpose_of(rows));
    else
        copy_rows(cells, stride, rows);
}

static void pack_stacked(void *cells, int64_t stride, const mha_rows *rows) {
    if (!mha_lie_transposed(rows)) {
        copy_stacked(cells, stride, rows);
        return;
    }
    const mha_rows columns = transpose_of(rows);
    copy_panel(cells, stride, &columns);
}

static void repeat_last_lane(real *cells, int64_t stride, int64_t lines, int64_t lanes) {
    const ivec present = as_mask(lane_numbers() < (int32_t)(lanes % LANES));
    for (int64_t line = 0; lanes % LANES && line < lines; line++, cells += stride) {
        real *last = cells + (lanes & -LANES);
        vec_store(last, vec_select(present, vec_load(last), vec_broadcast(cells + lanes - 1)));
    }
}

static void pack_panel(void *cells, int64_t stride, const mha_rows *rows) {
    if (!mha_lie_transposed(rows)) {
        copy_panel(cells, stride, rows);
        return;
    }
    const mha_rows columns = transpose_of(rows);
    copy_stacked(cells, stride, &columns);
    repeat_last_lane(cells, stride, mha_ceil_div(rows->columns, CELL_ELEMENTS), rows->count);
}

#endif
