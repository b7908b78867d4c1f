/* Between the caller's rows and the kernels' buffers. Each loop copies its mha_rows, so that the
 * compiler knows that stores leave it alone. */
#ifndef MHA_KERNELS_PACK_H
#define MHA_KERNELS_PACK_H

#include "cpu/kernels/convert.h"

MHA_INLINE void pack_rows_as(real *cells, int64_t stride, const mha_rows rows, int format) {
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

static void pack_rows(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_ANY_FORMAT(format_of(rows), pack_rows_as, cells, stride, *rows);
}

#if PAIRED
MHA_INLINE void stack_rows(real *cells, const mha_rows *rows, row_ref upper, const row_ref *lower,
                           int format) {
    int64_t column = 0;
    for (; column + LANES <= rows->columns; column += LANES)
        vec_store(cells + column, load_stacked_cells(rows, upper, lower, column, true, format));
    if (column < rows->columns)
        vec_store(cells + column, load_stacked_cells(rows, upper, lower, column, false, format));
}

MHA_INLINE void pack_stacked_as(real *cells, int64_t stride, const mha_rows rows, int format) {
    int64_t row = 0;
    for (; row + 2 <= rows.count; row += 2, cells += stride) {
        const row_ref lower = row_at(&rows, row + 1, format);
        stack_rows(cells, &rows, row_at(&rows, row, format), &lower, format);
    }
    if (row < rows.count)
        stack_rows(cells, &rows, row_at(&rows, row, format), NULL, format);
}

static void pack_stacked(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_FLOAT_FORMAT(format_of(rows), pack_stacked_as, cells, stride, *rows);
}
#else
static void pack_stacked(void *cells, int64_t stride, const mha_rows *rows) {
    pack_rows(cells, stride, rows);
}
#endif

/* Where whole blocks cover a row up to. If it can, the last one steps back over the one before,
 * which is quicker than cutting it short. */
MHA_INLINE int64_t whole_blocks_end(int64_t columns) {
    const bool steps_back = columns > VECTOR_ELEMENTS && columns % CELL_ELEMENTS == 0;
    return steps_back ? mha_round_up(columns, VECTOR_ELEMENTS) : columns;
}

/* The LANES rows from `first` on. Those past the last one repeat it. */
MHA_INLINE void find_lanes(row_ref *lanes, const mha_rows *rows, int64_t first, int format) {
    UNROLLED
    for (int i = 0; i < LANES; i++)
        lanes[i] = row_at(rows, mha_min(first + i, rows->count - 1), format);
}

MHA_INLINE void pack_block(real *cells, int64_t stride, const mha_rows *rows, const row_ref *lanes,
                           int64_t column, bool whole, int format) {
    vec block[LANES];
    UNROLLED
    for (int i = 0; i < LANES; i++)
        block[i] = load_cells(rows, lanes[i], column, whole, format);
    vec_transpose(block);
    UNROLLED
    for (int64_t i = 0; i < LANES; i++)
        if (whole || column + i * CELL_ELEMENTS < rows->columns)
            vec_store(cells + (column / CELL_ELEMENTS + i) * stride, block[i]);
}

MHA_INLINE void pack_panel_as(real *cells, int64_t stride, const mha_rows rows, int format) {
    const int64_t end = whole_blocks_end(rows.columns);
    for (int64_t first = 0; first < rows.count; first += LANES) {
        row_ref lanes[LANES];
        find_lanes(lanes, &rows, first, format);
        int64_t column = 0;
        for (; column + VECTOR_ELEMENTS <= end; column += VECTOR_ELEMENTS)
            pack_block(cells + first, stride, &rows, lanes,
                       mha_min(column, rows.columns - VECTOR_ELEMENTS), true, format);
        if (column < rows.columns)
            pack_block(cells + first, stride, &rows, lanes, column, false, format);
    }
}

static void pack_panel(void *cells, int64_t stride, const mha_rows *rows) {
    WITH_ANY_FORMAT(format_of(rows), pack_panel_as, cells, stride, *rows);
}

#if !PAIRED

MHA_INLINE bool store_rows_as(const mha_rows rows, const real *reals, int64_t stride,
                              const real *bias, int format) {
    ivec flags = {0};
    for (int64_t row = 0; row < rows.count; row++) {
        const row_ref to = row_at(&rows, row, format);
        const real scale = rows.scales ? (real)rows.scales[row] : 1;
        for (int64_t column = 0; column < rows.columns; column += LANES) {
            vec value = vec_load(reals + row * stride + column) * scale;
            if (bias)
                value += vec_load(bias + column);
            flags = flag_non_finite(flags, value);
            store_row(&rows, to, column, value, column + LANES <= rows.columns, format);
        }
    }
    return !vec_any(flags);
}

static bool store_rows(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    return WITH_FLOAT_FORMAT(format_of(rows), store_rows_as, *rows, reals, stride, bias);
}

MHA_INLINE ivec store_block(const mha_rows *rows, const row_ref *lanes, const real *reals,
                            int64_t stride, int64_t column, vec scales, const real *bias,
                            bool whole, int format) {
    ivec flags = {0};
    vec block[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++) {
        const int64_t present = whole ? column + i : mha_min(column + i, rows->columns - 1);
        block[i] = vec_load(reals + present * stride) * scales;
        flags = flag_non_finite(flags, block[i]);
    }
    vec_transpose(block);
    /* Backwards, so that the last row's own lane overwrites those that only repeat its address. */
    UNROLLED
    for (int i = LANES - 1; i >= 0; i--)
        store_row(rows, lanes[i], column, bias ? block[i] + vec_load(bias + column) : block[i],
                  whole, format);
    return flags;
}

/* `rows.scales`, if given, fills whole vectors. */
MHA_INLINE bool store_panel_as(const mha_rows rows, const real *reals, int64_t stride,
                               const real *bias, int format) {
    ivec flags = {0};
    for (int64_t first = 0; first < rows.count; first += LANES) {
        row_ref lanes[LANES];
        find_lanes(lanes, &rows, first, format);
        const vec scales = rows.scales ? vec_from_doubles(rows.scales + first) : vec_splat(1);
        int64_t column = 0;
        for (; column + LANES <= whole_blocks_end(rows.columns); column += LANES)
            flags |= store_block(&rows, lanes, reals + first, stride,
                                 mha_min(column, rows.columns - LANES), scales, bias, true, format);
        if (column < rows.columns)
            flags |= store_block(&rows, lanes, reals + first, stride, column, scales, bias, false,
                                 format);
    }
    return !vec_any(flags);
}

static bool store_panel(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    return WITH_FLOAT_FORMAT(format_of(rows), store_panel_as, *rows, reals, stride, bias);
}

/* Adds to rows of reals, in order, as rows and even columns may be one and the same. */
static void add_rows(const mha_rows *rows, const void *reals, int64_t stride) {
    const int64_t dense = rows->step == REAL_BYTES ? rows->columns & -LANES : 0;
    for (int64_t row = 0; row < rows->count; row++) {
        const real *from = (const real *)reals + row * stride;
        char *to = mha_row_start(rows, row);
        for (int64_t column = 0; column < dense; column += LANES, to += VECTOR_BYTES)
            vec_store(to, vec_load(to) + vec_load(from + column));
        for (int64_t column = dense; column < rows->columns; column++, to += rows->step) {
            const real sum = vec_broadcast(to)[0] + from[column];
            memcpy(to, &sum, sizeof sum);
        }
    }
}

MHA_INLINE void dot_rows_as(double *dots, const mha_rows a, const mha_rows b, int format) {
    for (int64_t row = 0; row < a.count; row++) {
        vec sum = vec_zero();
        for (int64_t column = 0; column < a.columns; column += LANES) {
            const vec x = load_row_checked(&a, row_at(&a, row, format), column, format);
            sum = vec_fma(
                x, vec_keep(x != 0, load_row_checked(&b, row_at(&b, row, format), column, format)),
                sum);
        }
        dots[row] += vec_sum_lanes(sum);
    }
}

/* dots[i] += a[i] . b[i]. Where a is 0, as a hidden weight is, b may hold anything: the gradient
 * of log(weights) is infinite there. */
static void dot_rows(double *dots, const mha_rows *a, const mha_rows *b) {
    const int format = format_of(a) == format_of(b) ? format_of(a) : SCATTERED;
    WITH_FLOAT_FORMAT(format, dot_rows_as, dots, *a, *b);
}

#endif
#endif
