/* Products for a few rows, as in decoding. Vectors run along the head dimension, and keys, values
 * or weights are converted as they stream by. A group of them stays in L1 while each of the few
 * rows visits it, so every byte comes from memory once.
 *
 * Memory sets the pace here, and a core reads several long streams about twice as fast as one. So
 * the rows are cut into STREAMS parts, and a group takes its next row from each. */
#ifndef MHA_KERNELS_FEW_ROWS_H
#define MHA_KERNELS_FEW_ROWS_H

#include "cpu/kernels/multiply.h"

#define STREAMS 8
#define FEW_SUMS (LANES > 8 ? LANES : 8) /* accumulators: whole vectors of results */

typedef struct group {
    const mha_rows *rows;
    int64_t count, ahead;
    int64_t index[FEW_SUMS];
    row_ref at[FEW_SUMS];
} group;

/* Streams of an odd number of steps start in different sets of the cache. */
MHA_INLINE int64_t stream_length(int64_t count, int64_t rows_a_step) {
    const int64_t steps = mha_ceil_div(count, STREAMS * rows_a_step);
    return (steps < 16 ? steps : steps | 1) * rows_a_step;
}

/* Takes `size` rows at `position` of the streams. Those past the end repeat the last row. */
MHA_INLINE void gather(group *g, const mha_rows *rows, int64_t position, int64_t length, int size,
                       int format) {
    g->rows = rows;
    UNROLLED
    for (int j = 0; j < size; j++) {
        g->index[j] = mha_min(j % STREAMS * length + j / STREAMS + position, rows->count - 1);
        g->at[j] = row_at(rows, g->index[j], format);
    }
}

/* How far ahead in its stream to fetch each row, or 0 to leave it to the CPU. That does well on
 * dense rows, unless wide elements and much arithmetic keep both memory and core busy. */
MHA_INLINE int64_t fetch_distance(const mha_rows *rows, int64_t a_rows) {
    const int64_t bytes = rows->columns * rows->step;
    const bool helps = rows->stride > bytes + 64 || (a_rows > 1 && rows->step >= 4);
    return helps && bytes <= 1024 ? mha_ceil_div(1024, mha_max(bytes, 64)) * rows->stride : 0;
}

MHA_INLINE bool starts_line(const group *g, int64_t column, int format) {
    return format != SCATTERED && g->ahead &&
           column * mha_element_size((mha_dtype)format) % 64 == 0;
}

MHA_INLINE void fetch_ahead(const group *g, int64_t row, int64_t column, int format) {
    const uintptr_t offset = (uintptr_t)(g->ahead + column * mha_element_size((mha_dtype)format));
    /* NOLINTNEXTLINE(performance-no-int-to-ptr): it may lie past the end of the tensor */
    __builtin_prefetch((const void *)((uintptr_t)g->at[row].start + offset), 0, 1);
}

MHA_INLINE void dots_step(vec sums[FEW_SUMS], const real *a, int64_t a_stride, int a_rows,
                          const group *g, int first, int64_t column, bool whole, int format) {
    const int width = FEW_SUMS / a_rows;
    if (starts_line(g, column, format)) {
        UNROLLED
        for (int j = 0; j < width; j++)
            fetch_ahead(g, first + j, column, format);
    }
    UNROLLED
    for (int j = 0; j < width; j++) {
        const vec x = load_row(g->rows, g->at[first + j], column, whole, format);
        UNROLLED
        for (int i = 0; i < a_rows; i++)
            sums[i * width + j] =
                vec_fma(vec_load(a + i * a_stride + column), x, sums[i * width + j]);
    }
}

MHA_INLINE void dots_group(real *c, int64_t c_stride, const real *a, int64_t a_stride, int a_rows,
                           const group *g, int format) {
    const int width = FEW_SUMS / a_rows;
    const int64_t columns = g->rows->columns;
    for (int first = 0; first < FEW_SUMS; first += width) {
        vec sums[FEW_SUMS];
        UNROLLED
        for (int i = 0; i < FEW_SUMS; i++)
            sums[i] = vec_zero();
        int64_t column = 0;
        for (; column + LANES <= columns; column += LANES)
            dots_step(sums, a, a_stride, a_rows, g, first, column, true, format);
        if (column < columns)
            dots_step(sums, a, a_stride, a_rows, g, first, column, false, format);
        real dots[FEW_SUMS];
        UNROLLED
        for (int i = 0; i < FEW_SUMS; i += LANES)
            vec_store(dots + i, vec_sum_each(sums + i));
        UNROLLED
        for (int i = 0; i < FEW_SUMS; i++)
            c[i / width * c_stride + g->index[first + i % width]] = dots[i];
    }
}

MHA_INLINE void few_dots_as(real *c, int64_t c_stride, const real *a, int64_t a_stride,
                            int64_t a_rows, const mha_rows rows, int format) {
    const int64_t length = stream_length(rows.count, FEW_SUMS / STREAMS);
    const int64_t ahead = fetch_distance(&rows, a_rows);
    for (int64_t position = 0; position < length; position += FEW_SUMS / STREAMS) {
        group g;
        g.ahead = ahead;
        gather(&g, &rows, position, length, FEW_SUMS, format);
        int64_t i = 0;
        for (; i + 4 <= a_rows; i += 4)
            dots_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 4, &g, format);
        for (; i + 2 <= a_rows; i += 2)
            dots_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 2, &g, format);
        if (i < a_rows)
            dots_group(c + i * c_stride, c_stride, a + i * a_stride, a_stride, 1, &g, format);
    }
}

/* Rows of a are padded with zeros to whole vectors. */
static void few_dots(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows) {
    WITH_KEY_FORMAT(format_of(rows), few_dots_as, c, c_stride, a, a_stride, a_rows, *rows);
}

/* `vectors` vectors from `column` on; only a single one may be cut short or guarded. */
MHA_INLINE void sums_columns(real *c, int64_t c_stride, const real *a, int64_t a_stride, int a_rows,
                             const group *g, int64_t column, int vectors, bool guarded,
                             int format) {
    const bool whole = vectors > 1 || column + LANES <= g->rows->columns;
    vec sums[8];
    UNROLLED
    for (int i = 0; i < a_rows * vectors; i++)
        sums[i] = vec_zero();
    for (int64_t row = 0; row < g->count; row++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            if (j % 2 == 0 && starts_line(g, column + j * LANES, format))
                fetch_ahead(g, row, column + j * LANES, format);
            const vec x = load_row(g->rows, g->at[row], column + j * LANES, whole, format);
            UNROLLED
            for (int64_t i = 0; i < a_rows; i++) {
                const vec weight = vec_splat(a[i * a_stride + g->index[row]]);
                sums[i * vectors + j] =
                    vec_fma(weight, guarded ? unless_hidden(weight, x) : x, sums[i * vectors + j]);
            }
        }
    }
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
    const int wide = a_rows == 4 ? 2 : 4;
    const int64_t fast_end = guarded || format == SCATTERED ? 0 : g->rows->columns;
    int64_t column = 0;
    for (; column + (int64_t)wide * LANES <= fast_end; column += (int64_t)wide * LANES)
        sums_columns(c, c_stride, a, a_stride, a_rows, g, column, wide, false, format);
    for (; column < g->rows->columns; column += LANES)
        sums_columns(c, c_stride, a, a_stride, a_rows, g, column, 1, guarded, format);
}

MHA_INLINE void few_sums_as(real *c, int64_t c_stride, const real *a, int64_t a_stride,
                            int64_t a_rows, const mha_rows rows, bool guarded, int format) {
    const int64_t length = stream_length(rows.count, 1);
    const int64_t full_streams = rows.count / mha_max(length, 1);
    const int64_t ahead = fetch_distance(&rows, a_rows);
    for (int64_t position = 0; position < length; position++) {
        group g;
        g.ahead = ahead;
        gather(&g, &rows, position, length, STREAMS, format);
        g.count = mha_min(full_streams + (full_streams * length + position < rows.count), STREAMS);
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
    WITH_KEY_FORMAT(format_of(rows), few_sums_as, c, c_stride, a, a_stride, a_rows, *rows, guarded);
}

#endif
