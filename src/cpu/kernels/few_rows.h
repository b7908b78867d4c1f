/* Products for a few rows, as in decoding. Vectors run along the head dimension, and keys, values
 * or weights are converted as they stream by. A group of them stays in L1 while each of the few
 * rows visits it, so every byte comes from memory once.
 *
 * Memory sets the pace here, and a core reads several long streams about twice as fast as one. So
 * the rows are cut into STREAMS parts, and a group takes its next rows from each. */
#ifndef MHA_KERNELS_FEW_ROWS_H
#define MHA_KERNELS_FEW_ROWS_H

#include "cpu/kernels/multiply.h"

#define STREAMS (LANES > 8 ? 4 : 8)
#define GROUP_ROWS (LANES > 8 ? LANES : 8) /* and accumulators: whole vectors of results */
#define STREAM_ROWS (GROUP_ROWS / STREAMS) /* neighbours in a group: whole cells */

/* Paired kernels read only bf16. */
#if PAIRED
#define WITH_STREAM_FORMAT(format, function, ...)                                                  \
    (FORMAT_CASE(MHA_BF16, format, function, __VA_ARGS__) : function(__VA_ARGS__, SCATTERED))
#else
#define WITH_STREAM_FORMAT WITH_KEY_FORMAT
#endif

typedef struct group {
    const mha_rows *rows;
    int64_t ahead;
    int64_t count; /* of rows that exist; the others repeat the last ones */
    int64_t index[GROUP_ROWS];
    char *start[GROUP_ROWS];
} group;

/* Streams of an odd number of steps start in different sets of the cache. */
MHA_INLINE int64_t stream_length(int64_t count) {
    const int64_t steps = mha_ceil_div(count, GROUP_ROWS);
    return (steps < 16 ? steps : steps | 1) * STREAM_ROWS;
}

/* Takes the rows at `position` of the streams. */
MHA_INLINE void gather(group *g, int64_t position, int64_t length) {
    const mha_rows *rows = g->rows;
    if (position > 0 && !rows->list && g->index[GROUP_ROWS - 1] + STREAM_ROWS < rows->count) {
        for (int j = 0; j < GROUP_ROWS; j++) {
            g->index[j] += STREAM_ROWS;
            g->start[j] += STREAM_ROWS * rows->stride;
        }
        return;
    }
    const int64_t last = rows->count - 1;
    g->count = 0;
    UNROLLED
    for (int j = 0; j < GROUP_ROWS; j++) {
        const int64_t first = j / STREAM_ROWS * length + position;
        g->count += first + j % STREAM_ROWS <= last;
        g->index[j] = mha_min(mha_min(first, last & -STREAM_ROWS) + j % STREAM_ROWS, last);
        g->start[j] = mha_row_start(rows, g->index[j]);
    }
}

MHA_INLINE row_ref group_row(const group *g, int64_t row, int format) {
    return (row_ref){g->start[row], row_scale(g->rows, g->index[row], format)};
}

/* How far ahead in its stream to fetch each row, or 0 to leave it to the CPU. That does well on
 * long rows, and on dense ones that are read in order with little arithmetic. */
MHA_INLINE int64_t fetch_distance(const mha_rows *rows, int64_t a_rows) {
    const int64_t bytes = rows->columns * rows->step;
    const bool helps = STREAM_ROWS > 1 || rows->stride > bytes + 64 || a_rows > 1;
    const int64_t count = mha_round_up(mha_ceil_div(1024, mha_max(bytes, 64)), STREAM_ROWS);
    return helps && bytes <= 1024 ? count * rows->stride : 0;
}

MHA_INLINE bool starts_line(const group *g, int64_t column, int format) {
    return format != SCATTERED && g->ahead &&
           column * mha_element_size((mha_dtype)format) % 64 == 0;
}

/* Some rows of a, and where their results go. */
typedef struct dotting {
    real *c;
    const real *a;
    int64_t c_stride, a_stride;
    real scale;
} dotting;

MHA_INLINE void dots_step(vec sums[GROUP_ROWS], const dotting *d, int a_rows, const group *g,
                          int first, int width, int64_t column, bool whole, int format) {
    UNROLLED
    for (int j = 0; j < width; j++) {
        const vec x = load_cells(g->rows, group_row(g, first + j, format), column, whole, format);
        UNROLLED
        for (int i = 0; i < a_rows; i++)
            sums[i * width + j] = multiply_add(
                vec_load(d->a + i * d->a_stride + column / CELL_ELEMENTS), x, sums[i * width + j]);
    }
}

/* `a_rows` rows of a with the `width` rows of the group from `first` on. */
MHA_INLINE void dots_block(const dotting *d, int a_rows, const group *g, int first, int width,
                           bool fetches, int format) {
    const int64_t columns = g->rows->columns;
    vec sums[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i++)
        sums[i] = vec_zero();
    int64_t column = 0;
    for (; column + VECTOR_ELEMENTS <= columns; column += VECTOR_ELEMENTS) {
        if (fetches && starts_line(g, column, format)) {
            UNROLLED
            for (int j = 0; j < width; j++)
                fetch_past(g->start[first + j], column, g->ahead, format);
        }
        dots_step(sums, d, a_rows, g, first, width, column, true, format);
    }
    if (column < columns)
        dots_step(sums, d, a_rows, g, first, width, column, false, format);
    real results[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i += LANES)
        vec_store(results + i, vec_sum_each(sums + i) * d->scale);
    UNROLLED
    for (int i = 0; i < a_rows * width; i += STREAM_ROWS)
        memcpy(d->c + i / width * d->c_stride + g->index[first + i % width], results + i,
               STREAM_ROWS * sizeof(real));
}

/* All the rows of a, four at a time, with a quarter of the group, which then fits in L1. */
MHA_INLINE void dots_quarter(dotting d, int64_t a_rows, const group *g, int first, int format) {
    const int width = GROUP_ROWS / 4;
    bool fetches = true;
    for (; a_rows >= 4; a_rows -= 4, d.c += 4 * d.c_stride, d.a += 4 * d.a_stride) {
        dots_block(&d, 4, g, first, width, fetches, format);
        fetches = false;
    }
    if (a_rows == 3)
        dots_block(&d, 3, g, first, width, fetches, format);
    else if (a_rows == 2)
        dots_block(&d, 2, g, first, width, fetches, format);
    else if (a_rows == 1)
        dots_block(&d, 1, g, first, width, false, format);
}

MHA_INLINE void few_dots_as(const dotting d, int64_t a_rows, const mha_rows rows, int format) {
    const int64_t length = stream_length(rows.count);
    group g = {.rows = &rows, .ahead = fetch_distance(&rows, a_rows)};
    for (int64_t position = 0; position < length; position += STREAM_ROWS) {
        gather(&g, position, length);
        if (a_rows == 1)
            dots_block(&d, 1, &g, 0, GROUP_ROWS, true, format);
        for (int first = 0; a_rows > 1 && first < g.count; first += GROUP_ROWS / 4)
            dots_quarter(d, a_rows, &g, first, format);
    }
}

/* Rows of a are padded with zeros to whole vectors. Rows of c are whole vectors too. */
static void few_dots(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     double scale, const mha_rows *rows) {
    const dotting d = {c, a, c_stride, a_stride, (real)scale};
    WITH_STREAM_FORMAT(format_of(rows), few_dots_as, d, a_rows, *rows);
}

/* Adds the terms of one cell of a: a row of the group, or two. */
MHA_INLINE void sums_step(vec sums[GROUP_ROWS], const real *a, int64_t a_stride, int a_rows,
                          const group *g, int64_t row, bool has_lower, int64_t column, int vectors,
                          bool guarded, int format) {
    const bool whole = vectors > 1 || column + LANES <= g->rows->columns;
    const row_ref upper = group_row(g, row, format);
    const row_ref lower = group_row(g, row + CELL_ELEMENTS - 1, format);
    const real *cells = a + (uint64_t)g->index[row] / CELL_ELEMENTS;
    UNROLLED
    for (int64_t j = 0; j < vectors; j++, column += LANES) {
        for (int i = 0; i < CELL_ELEMENTS && starts_line(g, column, format); i++)
            fetch_past(g->start[row + i], column, g->ahead, format);
        const vec x =
            load_stacked_cells(g->rows, upper, has_lower ? &lower : NULL, column, whole, format);
        UNROLLED
        for (int64_t i = 0; i < a_rows; i++) {
            const vec weight = vec_broadcast(cells + i * a_stride);
            sums[i * vectors + j] =
                multiply_add(weight, guarded ? unless_hidden(weight, x) : x, sums[i * vectors + j]);
        }
    }
}

/* `vectors` vectors from `column` on; only a single one may be cut short or guarded. */
MHA_INLINE void sums_columns(real *c, int64_t c_stride, const real *a, int64_t a_stride, int a_rows,
                             const group *g, int64_t column, int vectors, bool guarded,
                             int format) {
    vec sums[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < a_rows * vectors; i++)
        sums[i] = vec_zero();
    int64_t row = 0;
    for (; row + CELL_ELEMENTS <= g->count; row += CELL_ELEMENTS)
        sums_step(sums, a, a_stride, a_rows, g, row, true, column, vectors, guarded, format);
    if (PAIRED && row < g->count)
        sums_step(sums, a, a_stride, a_rows, g, row, false, column, vectors, guarded, format);
    UNROLLED
    for (int64_t i = 0; i < a_rows; i++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            real *to = c + i * c_stride + column + j * LANES;
            vec_store(to, vec_load(to) + sums[i * vectors + j]);
        }
    }
}

MHA_INLINE void sums_group(real *c, int64_t c_stride, const real *a, int64_t a_stride, int a_rows,
                           const group *g, bool guarded, int format) {
    const int wide = GROUP_ROWS / a_rows < 4 ? 2 : 4;
    const int64_t fast_end = guarded || format == SCATTERED ? 0 : g->rows->columns;
    int64_t column = 0;
    for (; column + (int64_t)wide * LANES <= fast_end; column += (int64_t)wide * LANES)
        sums_columns(c, c_stride, a, a_stride, a_rows, g, column, wide, false, format);
    for (; column < g->rows->columns; column += LANES)
        sums_columns(c, c_stride, a, a_stride, a_rows, g, column, 1, guarded, format);
}

MHA_INLINE void few_sums_as(real *c, int64_t c_stride, const real *a, int64_t a_stride,
                            int64_t a_rows, const mha_rows rows, bool guarded, int format) {
    const int64_t length = stream_length(rows.count);
    group g = {.rows = &rows, .ahead = fetch_distance(&rows, a_rows)};
    for (int64_t position = 0; position < length; position += STREAM_ROWS) {
        gather(&g, position, length);
        int64_t i = 0;
        for (; i + 4 <= a_rows; i += 4)
            sums_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 4, &g, guarded,
                       format);
        for (; i + 2 <= a_rows; i += 2)
            sums_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 2, &g, guarded,
                       format);
        if (i < a_rows)
            sums_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 1, &g, guarded,
                       format);
    }
}

static void few_sums(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows, bool guarded) {
    WITH_STREAM_FORMAT(format_of(rows), few_sums_as, c, c_stride, a, a_stride, a_rows, *rows,
                       guarded);
}

#endif
