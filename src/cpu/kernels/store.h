/* From the kernels' buffers back to the caller's rows. */
#ifndef MHA_KERNELS_STORE_H
#define MHA_KERNELS_STORE_H

#include "cpu/kernels/copy.h"

/* One column of a panel, finished. Past the last column, it repeats that one. */
MHA_INLINE vec finished_column(const mha_rows *rows, const real *reals, int64_t stride,
                               int64_t column, vec scales, const real *bias, bool whole,
                               ivec *flags) {
    const int64_t present = whole ? column : mha_min(column, rows->columns - 1);
    const vec value = vec_load(reals + present * stride) * scales;
    *flags = flag_non_finite(*flags, value);
    return bias ? value + bias[present] : value;
}

/* Paired kernels round first, and so have half as much to transpose. */
MHA_INLINE ivec store_block(const mha_rows *rows, const lane_rows *lanes, const real *reals,
                            int64_t stride, int64_t column, vec scales, const real *bias,
                            bool whole, int format) {
    ivec flags = {};
    vec block[LANES];
    UNROLLED
    for (int64_t i = 0; i < LANES; i++) {
        const int64_t first = column + i * CELL_ELEMENTS;
        block[i] = finished_column(rows, reals, stride, first, scales, bias, whole, &flags);
#if PAIRED
        block[i] = vec_pair_lanes(
            block[i], finished_column(rows, reals, stride, first + 1, scales, bias, whole, &flags));
#endif
    }
    vec_transpose(block);
    row_ref row = {};
    UNROLLED
    for (int i = 0; i < LANES; i++) {
        row = next_lane(lanes, rows, i, row);
        if (!lanes->regular && i >= lanes->count)
            continue;
        store_cells(rows, row, column, block[i], whole, format);
        fetch_past(row.start, column, 16 * rows->stride, format);
    }
    return flags;
}

MHA_INLINE ivec store_lanes(const mha_rows *rows, const real *reals, int64_t stride,
                            const real *bias, int64_t first, bool regular, int format) {
    const int64_t end = whole_blocks_end(rows->columns);
    const vec scales = rows->scales ? vec_from_doubles(rows->scales + first) : vec_splat(1);
    lane_rows lanes;
    find_lanes(&lanes, rows, first, regular, format);
    ivec flags = {};
    int64_t column = 0;
    for (; column + VECTOR_ELEMENTS <= end; column += VECTOR_ELEMENTS)
        flags |= store_block(rows, &lanes, reals + first, stride,
                             mha_min(column, rows->columns - VECTOR_ELEMENTS), scales, bias, true,
                             format);
    if (column < rows->columns)
        flags |=
            store_block(rows, &lanes, reals + first, stride, column, scales, bias, false, format);
    return flags;
}

/* `rows.scales`, if given, fills whole vectors. */
MHA_INLINE bool store_panel_as(const mha_rows rows, const real *reals, int64_t stride,
                               const real *bias, int format) {
    ivec flags = {};
    int64_t first = 0;
    for (; are_regular(&rows, first, format); first += LANES)
        flags |= store_lanes(&rows, reals, stride, bias, first, true, format);
    for (; first < rows.count; first += LANES)
        flags |= store_lanes(&rows, reals, stride, bias, first, false, format);
    return !vec_any(flags);
}

MHA_INLINE vec finished_vector(const real *reals, vec scale, const real *bias, int64_t column,
                               ivec *flags) {
    vec value = vec_load(reals + column) * scale;
    if (bias)
        value += vec_load(bias + column);
    *flags = flag_non_finite(*flags, value);
    return value;
}

/* The vector of cells at `column`. Reals, and the bias, fill whole vectors. */
MHA_INLINE vec finished_cells(const real *reals, vec scale, const real *bias, int64_t column,
                              bool has_second, ivec *flags) {
    const vec first = finished_vector(reals, scale, bias, column, flags);
#if PAIRED
    return vec_pair_neighbours(
        first, has_second ? finished_vector(reals, scale, bias, column + LANES, flags) : first);
#else
    (void)has_second;
    return first;
#endif
}

MHA_INLINE bool store_rows_as(const mha_rows rows, const real *reals, int64_t stride,
                              const real *bias, int format) {
    ivec flags = {};
    const int64_t whole_end = rows.columns & -VECTOR_ELEMENTS;
    for (int64_t row = 0; row < rows.count; row++, reals += stride) {
        const row_ref to = row_at(&rows, row, format);
        const vec scale = vec_splat(rows.scales ? (real)rows.scales[row] : 1);
        for (int64_t column = 0; column < whole_end; column += VECTOR_ELEMENTS)
            store_cells(&rows, to, column, finished_cells(reals, scale, bias, column, true, &flags),
                        true, format);
        if (whole_end < rows.columns)
            store_cells(&rows, to, whole_end,
                        finished_cells(reals, scale, bias, whole_end,
                                       whole_end + LANES < rows.columns, &flags),
                        false, format);
    }
    return !vec_any(flags);
}

MHA_INLINE bool store_rows_in(const mha_rows *rows, const real *reals, int64_t stride,
                              const real *bias, int format) {
    return bias ? store_rows_as(*rows, reals, stride, bias, format)
                : store_rows_as(*rows, reals, stride, nullptr, format);
}

#if PAIRED

static bool store_rows(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    if (format_of(rows) != MHA_BF16)
        return UNPAIRED_KERNELS.store_rows(rows, reals, stride, bias);
    return store_rows_in(rows, reals, stride, bias, MHA_BF16);
}

static bool store_panel(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    if (format_of(rows) != MHA_BF16 || rows->columns <= LANES)
        return UNPAIRED_KERNELS.store_panel(rows, reals, stride, bias);
    return store_panel_as(*rows, reals, stride, bias, MHA_BF16);
}

#else

static bool store_panel(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    return WITH_FLOAT_FORMAT(format_of(rows), store_panel_as, *rows, reals, stride, bias);
}

static bool store_rows(const mha_rows *rows, const void *reals, int64_t stride, const void *bias) {
    return WITH_FLOAT_FORMAT(format_of(rows), store_rows_in, rows, reals, stride, bias);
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

MHA_INLINE vec add_products(vec sum, vec a, vec b) {
    return vec_fma(a, vec_keep(a != 0, b), sum);
}

MHA_INLINE void dot_rows_as(double *dots, const mha_rows a, const mha_rows b, int format) {
    const int64_t whole_end = a.columns & -LANES;
    for (int64_t row = 0; row < a.count; row++) {
        const row_ref x = row_at(&a, row, format), y = row_at(&b, row, format);
        vec sum = vec_zero();
        for (int64_t column = 0; column < whole_end; column += LANES)
            sum = add_products(sum, load_row(&a, x, column, true, format),
                               load_row(&b, y, column, true, format));
        if (whole_end < a.columns)
            sum = add_products(sum, load_row(&a, x, whole_end, false, format),
                               load_row(&b, y, whole_end, false, format));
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
