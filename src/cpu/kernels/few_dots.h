/* The dot products of a few rows with many: scores when decoding, and projections of few tokens. */
#ifndef MHA_KERNELS_FEW_DOTS_H
#define MHA_KERNELS_FEW_DOTS_H

#include "cpu/kernels/few_rows.h"

/* Rows past the end repeat the last ones. */
typedef struct group {
    const mha_rows *rows;
    int64_t ahead;
    bool ragged; /* rows are no whole cache lines, so their ends need fetching too */
    int64_t index[GROUP_ROWS];
    char *start[GROUP_ROWS];
} group;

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
    UNROLLED
    for (int j = 0; j < GROUP_ROWS; j++) {
        const int64_t first = j / STREAM_ROWS * length + position;
        g->index[j] = mha_min(mha_min(first, last & -STREAM_ROWS) + j % STREAM_ROWS, last);
        g->start[j] = mha_row_start(rows, g->index[j]);
    }
}

MHA_INLINE row_ref group_row(const group *g, int64_t row, int format) {
    return (row_ref){g->start[row], row_scale(g->rows, g->index[row], format)};
}

/* Some rows of a, and where their results go. */
typedef struct dotting {
    real *c;
    const real *a;
    int64_t c_stride, a_stride;
    real scale;
} dotting;

MHA_INLINE int64_t row_in_turn(uint64_t turn) {
    return (int64_t)(turn % STREAMS * STREAM_ROWS + turn / STREAMS);
}

MHA_INLINE void dots_step(vec *sums, const real *a, int64_t a_stride, int a_rows, const group *g,
                          int64_t first_row, int width, int64_t column, bool whole, int format) {
    vec cells[4];
    UNROLLED
    for (int64_t i = 0; i < a_rows; i++)
        cells[i] = vec_load(a + i * a_stride + (uint64_t)column / CELL_ELEMENTS);
    UNROLLED
    for (int64_t j = 0; j < width; j++) {
        const vec x = load_cells(g->rows, group_row(g, first_row + j * STREAM_ROWS, format), column,
                                 whole, format);
        UNROLLED
        for (int64_t i = 0; i < a_rows; i++)
            sums[i * width + j] = multiply_add(cells[i], x, sums[i * width + j]);
    }
}

/* `a_rows` rows of a with the `width` rows of the group whose turn starts at `first`. */
MHA_INLINE void dots_block(vec *sums, const real *a, int64_t a_stride, int a_rows, const group *g,
                           int64_t first, int width, int64_t ahead, int format) {
    const int64_t columns = g->rows->columns;
    const int64_t first_row = row_in_turn(first);
    int64_t column = 0;
    for (; column + VECTOR_ELEMENTS <= columns; column += VECTOR_ELEMENTS) {
        if (ahead && starts_line(column, format)) {
            UNROLLED
            for (int64_t j = 0; j < width; j++)
                fetch_past(g->start[first_row + j * STREAM_ROWS], column, ahead, format);
        }
        dots_step(sums, a, a_stride, a_rows, g, first_row, width, column, true, format);
    }
    if (ahead && g->ragged) {
        UNROLLED
        for (int64_t j = 0; j < width; j++)
            fetch_past(g->start[first_row + j * STREAM_ROWS], columns - 1, ahead, format);
    }
    if (column < columns)
        dots_step(sums, a, a_stride, a_rows, g, first_row, width, column, false, format);
}

MHA_INLINE void dots_of_one(const dotting *d, const group *g, int format) {
    vec sums[GROUP_ROWS], in_order[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i++)
        sums[i] = vec_zero();
    UNROLLED
    for (int first = 0; first < GROUP_ROWS; first += STREAMS)
        dots_block(sums + first, d->a, 0, 1, g, first, STREAMS, g->ahead, format);
    UNROLLED
    for (int turn = 0; turn < GROUP_ROWS; turn++)
        in_order[row_in_turn(turn)] = sums[turn];
    real results[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i += LANES)
        vec_store(results + i, vec_sum_each(in_order + i) * d->scale);
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i += STREAM_ROWS)
        memcpy(d->c + g->index[i], results + i, STREAM_ROWS * sizeof(real));
}

/* Up to four rows of a with a quarter of the group. The results lie as [row of a][turn]. */
#define QUARTER (GROUP_ROWS / 4)
MHA_INLINE void dots_quarter(real *results, const dotting *d, int64_t row, int a_rows,
                             const group *g, int64_t first, int format) {
    vec sums[GROUP_ROWS];
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i++)
        sums[i] = vec_zero();
    dots_block(sums, d->a + row * d->a_stride, d->a_stride, a_rows, g, first, QUARTER,
               row ? 0 : g->ahead, format);
    UNROLLED
    for (int i = 0; i < GROUP_ROWS; i += LANES)
        vec_store(results + i, vec_sum_each(sums + i) * d->scale);
}

/* Takes the results of all four quarters to their places in c. */
MHA_INLINE void place_dots(real *c, int64_t c_stride, int64_t a_rows, const group *g,
                           real results[4][GROUP_ROWS]) {
#if STREAM_ROWS == 4
    /* Then a stream's results lie together. */
    vec quarters[4];
    UNROLLED
    for (int i = 0; i < 4; i++)
        quarters[i] = vec_load(results[i]);
    vec_transpose_four(quarters, 0);
    UNROLLED
    for (int i = 0; i < 4; i++)
        vec_store(results[i], quarters[i]);
#endif
    for (int64_t i = 0; i < a_rows; i++, c += c_stride) {
        UNROLLED
        for (int64_t stream = 0; stream < STREAMS; stream++)
            memcpy(c + g->index[stream * STREAM_ROWS],
                   &results[stream * STREAM_ROWS / QUARTER]
                           [i * QUARTER + stream * STREAM_ROWS % QUARTER],
                   STREAM_ROWS * sizeof(real));
    }
}

/* A quarter stays in L1 while all the rows of a visit it. */
MHA_INLINE void dots_of_several(const dotting *d, int64_t a_rows, const group *g, int format) {
    real results[MHA_MOST_FEW_ROWS / 4][4][GROUP_ROWS];
    for (int64_t quarter = 0; quarter < 4; quarter++) {
        int64_t row = 0;
        for (; row + 4 <= a_rows; row += 4)
            dots_quarter(results[row >> 2][quarter], d, row, 4, g, quarter * QUARTER, format);
        if (a_rows - row == 3)
            dots_quarter(results[row >> 2][quarter], d, row, 3, g, quarter * QUARTER, format);
        else if (a_rows - row == 2)
            dots_quarter(results[row >> 2][quarter], d, row, 2, g, quarter * QUARTER, format);
        else if (a_rows - row == 1)
            dots_quarter(results[row >> 2][quarter], d, row, 1, g, quarter * QUARTER, format);
    }
    for (int64_t row = 0; row < a_rows; row += 4)
        place_dots(d->c + row * d->c_stride, d->c_stride, mha_min(a_rows - row, 4), g,
                   results[row >> 2]);
}

/* The CPU does well by itself on long or dense rows that it reads with little arithmetic. */
MHA_INLINE bool fetching_helps(const mha_rows *rows, int64_t a_rows) {
    const int64_t bytes = rows->columns * rows->step;
    if (bytes > 1024)
        return bytes > 2048 && a_rows > 1;
    return STREAM_ROWS > 1 || rows->stride > bytes + 64 || a_rows > 1;
}

MHA_INLINE void few_dots_as(const dotting d, int64_t a_rows, const mha_rows rows, int format) {
    const int64_t length = stream_length(rows.count);
    group g;
    g.rows = &rows;
    g.ragged = rows.columns * rows.step % 64 != 0;
    g.ahead = fetching_helps(&rows, a_rows) ? fetch_distance(&rows) : 0;
    for (int64_t position = 0; position < length; position += STREAM_ROWS) {
        gather(&g, position, length);
        if (a_rows == 1)
            dots_of_one(&d, &g, format);
        else
            dots_of_several(&d, a_rows, &g, format);
    }
}

/* Rows of a are padded with zeros to whole vectors. Rows of c are whole vectors too. */
static void few_dots(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     double scale, const mha_rows *rows) {
    const dotting d = {c, a, c_stride, a_stride, (real)scale};
    WITH_STREAM_FORMAT(format_of(rows), few_dots_as, d, a_rows, *rows);
}

#endif
