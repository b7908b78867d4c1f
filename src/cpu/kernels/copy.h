/* From the caller's rows to the kernels' buffers, reading along the rows. Each loop copies its
 * mha_rows, so that the compiler knows that stores leave it alone. */
#ifndef MHA_KERNELS_COPY_H
#define MHA_KERNELS_COPY_H

#include "cpu/kernels/convert.h"

MHA_INLINE void copy_rows_as(real *cells, int64_t stride, const mha_rows rows, int format) {
    for (int64_t row = 0; row < rows.count; row++) {
        const row_ref from = row_at(&rows, row, format);
        real *to = cells + row * stride;
        int64_t column = 0;
        for (; column + VECTOR_ELEMENTS <= rows.columns; column += VECTOR_ELEMENTS, to += LANES)
            vec_store(to, load_cells(&rows, from, column, true, format));
        if (column < rows.columns)
            vec_store(to, load_cells(&rows, from, column, false, format));
    }
}

static void copy_rows(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_ANY_FORMAT(format_of(rows), copy_rows_as, cells, stride, *rows);
}

#if PAIRED
MHA_INLINE void stack_rows(real *cells, const mha_rows *rows, row_ref upper, const row_ref *lower,
                           int format) {
    int64_t column = 0;
    for (; lower && column + VECTOR_ELEMENTS <= rows->columns; column += VECTOR_ELEMENTS) {
        vec both[2];
        load_stacked_vectors(both, rows, upper, *lower, column, format);
        vec_store(cells + column, both[0]);
        vec_store(cells + column + LANES, both[1]);
    }
    for (; column + LANES <= rows->columns; column += LANES)
        vec_store(cells + column, load_stacked_cells(rows, upper, lower, column, true, format));
    if (column < rows->columns)
        vec_store(cells + column, load_stacked_cells(rows, upper, lower, column, false, format));
}

MHA_INLINE void copy_stacked_as(real *cells, int64_t stride, const mha_rows rows, int format) {
    int64_t row = 0;
    for (; row + 2 <= rows.count; row += 2, cells += stride) {
        const row_ref lower = row_at(&rows, row + 1, format);
        stack_rows(cells, &rows, row_at(&rows, row, format), &lower, format);
    }
    if (row < rows.count)
        stack_rows(cells, &rows, row_at(&rows, row, format), nullptr, format);
}

static void copy_stacked(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_FLOAT_FORMAT(format_of(rows), copy_stacked_as, cells, stride, *rows);
}
#else
#define copy_stacked copy_rows
#endif

/* Where whole blocks cover a row up to. If it can, the last one steps back over the one before,
 * which is quicker than cutting it short. */
MHA_INLINE int64_t whole_blocks_end(int64_t columns) {
    const bool steps_back = columns > VECTOR_ELEMENTS && columns % CELL_ELEMENTS == 0;
    return steps_back ? mha_round_up(columns, VECTOR_ELEMENTS) : columns;
}

/* LANES rows that are transposed together. Those past the last one repeat it. */
typedef struct lane_rows {
    bool regular; /* they lie a stride apart, and only the first is listed */
    int64_t count;
    row_ref each[LANES];
} lane_rows;

MHA_INLINE bool are_regular(const mha_rows *rows, int64_t first, int format) {
    return format != SCATTERED && format != MHA_I8 && !rows->list && first + LANES <= rows->count &&
           rows->columns >= VECTOR_ELEMENTS;
}

MHA_INLINE void find_lanes(lane_rows *lanes, const mha_rows *rows, int64_t first, bool regular,
                           int format) {
    lanes->regular = regular;
    lanes->count = rows->count - first;
    const int listed = regular ? 1 : LANES;
    UNROLLED
    for (int i = 0; i < listed; i++)
        lanes->each[i] = row_at(rows, mha_min(first + i, rows->count - 1), format);
}

/* The row of a lane, given that of the lane before. */
MHA_INLINE row_ref next_lane(const lane_rows *lanes, const mha_rows *rows, int lane,
                             row_ref before) {
    if (!lanes->regular || lane == 0)
        return lanes->each[lane];
    before.start = opaque(before.start + rows->stride);
    return before;
}

MHA_INLINE void pack_block(real *cells, int64_t stride, const mha_rows *rows,
                           const lane_rows *lanes, int64_t column, bool whole, int format) {
    vec block[LANES];
    row_ref row = {};
    UNROLLED
    for (int i = 0; i < LANES; i++) {
        row = next_lane(lanes, rows, i, row);
        block[i] = load_cells(rows, row, column, whole, format);
        /* The CPU finds no stream in a walk down columns. */
        fetch_past(row.start, column, 16 * rows->stride, format);
    }
    vec_transpose(block);
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        if (whole || column + i * CELL_ELEMENTS < rows->columns)
            vec_store(cells + (column / CELL_ELEMENTS + i) * stride, block[i]);
}

MHA_INLINE void pack_lanes(real *cells, int64_t stride, const mha_rows *rows, int64_t first,
                           bool regular, int format) {
    const int64_t end = whole_blocks_end(rows->columns);
    lane_rows lanes;
    find_lanes(&lanes, rows, first, regular, format);
    int64_t column = 0;
    for (; column + VECTOR_ELEMENTS <= end; column += VECTOR_ELEMENTS)
        pack_block(cells + first, stride, rows, &lanes,
                   mha_min(column, rows->columns - VECTOR_ELEMENTS), true, format);
    if (column < rows->columns)
        pack_block(cells + first, stride, rows, &lanes, column, false, format);
}

MHA_INLINE void copy_panel_as(real *cells, int64_t stride, const mha_rows rows, int format) {
    int64_t first = 0;
    for (; are_regular(&rows, first, format); first += LANES)
        pack_lanes(cells, stride, &rows, first, true, format);
    for (; first < rows.count; first += LANES)
        pack_lanes(cells, stride, &rows, first, false, format);
}

static void copy_panel(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_ANY_FORMAT(format_of(rows), copy_panel_as, cells, stride, *rows);
}

#endif
