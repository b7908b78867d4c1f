/* The dot products of a few rows with many: scores when decoding, and projections of few tokens. */
#ifndef MHA_KERNELS_FEW_DOTS_H
#define MHA_KERNELS_FEW_DOTS_H

#include "cpu/kernels/few_rows.h"

#define MOST_DOTTED_ROWS 6 /* of a, at once */
#define FEW_TO_STREAM 32   /* so few rows are read in plain order */

/* Some rows of a, where their results go, and the group at hand, in the order of reading. Its rows
 * past the end repeat the last ones. */
typedef struct dotting {
    real *c;
    const real *a;
    int64_t c_stride, a_stride;
    real scale;
    const mha_rows *rows;
    int format;
    int64_t ahead;
    bool in_streams;
    int64_t turns; /* that are worth taking */
    int64_t index[GROUP_ROWS];
    char *start[GROUP_ROWS];
} dotting;

MHA_INLINE void list_turn(dotting *d, int turn, int64_t row) {
    d->index[turn] = mha_min(row, d->rows->count - 1);
    d->start[turn] = mha_row_start(d->rows, d->index[turn]);
}

MHA_INLINE void gather_in_order(dotting *d, int64_t first) {
    d->turns = mha_min(d->rows->count - first, GROUP_ROWS);
    for (int turn = 0; turn < d->turns; turn += STREAMS) {
        UNROLLED
        for (int i = 0; i < STREAMS; i++)
            list_turn(d, turn + i, first + turn + i);
    }
}

/* Takes the rows at `position` of the streams. */
MHA_INLINE void gather_streams(dotting *d, int64_t position, int64_t length) {
    const mha_rows *rows = d->rows;
    if (position > 0 && !rows->list && d->index[GROUP_ROWS - 1] + STREAM_ROWS < rows->count) {
        const int64_t bytes = STREAM_ROWS * rows->stride;
        for (int turn = 0; turn < GROUP_ROWS; turn++) {
            d->index[turn] += STREAM_ROWS;
            d->start[turn] += bytes;
        }
        return;
    }
    const int64_t last = (rows->count - 1) & -STREAM_ROWS;
    UNROLLED
    for (int turn = 0; turn < GROUP_ROWS; turn++)
        list_turn(d, turn, mha_min(turn % STREAMS * length + position, last) + turn / STREAMS);
}

/* `a_rows` rows of a with `width` rows of the group. */
typedef struct dots_shape {
    int a_rows, width;
} dots_shape;

typedef struct dots_block {
    row_ref each[STREAMS];
    vec sums[MOST_DOTTED_ROWS][STREAMS]; /* whose lanes still have to be added up */
} dots_block;

MHA_INLINE void fetch_block(const dots_block *b, dots_shape shape, int64_t column, int64_t ahead,
                            int format) {
    UNROLLED
    for (int j = 0; j < shape.width; j++)
        fetch_past(opaque(b->each[j].start), column, ahead, format);
}

MHA_INLINE void dots_step(dots_block *b, dots_shape shape, const dotting *d, int64_t column,
                          bool whole, bool is_first, int format) {
    if (d->ahead && starts_line(column, format))
        fetch_block(b, shape, column, d->ahead, format);
    if (d->ahead && !whole) /* a row that is no whole lines may end in one more */
        fetch_block(b, shape, d->rows->columns - 1, d->ahead, format);
    const real *a = d->a + (uint64_t)column / CELL_ELEMENTS;
    vec cells[MOST_DOTTED_ROWS], x[STREAMS];
    /* The shorter side of the block stays in registers while the longer one passes by. */
    UNROLLED
    for (int n = 0; n < shape.a_rows * shape.width; n++) {
        const bool holds_a = shape.a_rows < shape.width;
        const int64_t i = holds_a ? n % shape.a_rows : n / shape.width;
        const int64_t j = holds_a ? n / shape.a_rows : n % shape.width;
        if (j == 0)
            cells[i] = vec_load(a + i * d->a_stride);
        if (i == 0)
            x[j] = load_cells(d->rows, b->each[j], column, whole, format);
        b->sums[i][j] = !is_first ? multiply_add(cells[i], x[j], b->sums[i][j])
                        : PAIRED  ? multiply_add(cells[i], x[j], vec_zero())
                                  : cells[i] * x[j];
    }
}

MHA_INLINE void dot_block(dots_block *b, dots_shape shape, const dotting *d, int64_t turn,
                          int format) {
    const int64_t columns = d->rows->columns;
    UNROLLED
    for (int j = 0; j < shape.width; j++)
        b->each[j] = (row_ref){d->start[turn + j], row_scale(d->rows, d->index[turn + j], format)};
    dots_step(b, shape, d, 0, columns >= VECTOR_ELEMENTS, true, format);
    int64_t column = VECTOR_ELEMENTS;
    for (; column + VECTOR_ELEMENTS <= columns; column += VECTOR_ELEMENTS)
        dots_step(b, shape, d, column, true, false, format);
    if (column < columns)
        dots_step(b, shape, d, column, false, false, format);
}

/* Takes a group's results for one row of a from the order of reading to their places. */
MHA_INLINE void place_dots(real *c, const dotting *d, const vec results[GROUP_ROWS / LANES]) {
    real in_order[GROUP_ROWS];
    UNROLLED
    for (int64_t i = 0; i < GROUP_ROWS; i += LANES) {
        vec dots = results[i / LANES] * d->scale;
        if (!d->in_streams && i < d->turns)
            vec_store(c + d->index[0] + i, dots);
#if STREAM_ROWS > 1
        dots = vec_permute(dots, ((ivec){0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15}));
#endif
        vec_store(in_order + i, dots);
    }
    if (!d->in_streams)
        return;
    UNROLLED
    for (int64_t stream = 0; stream < STREAMS; stream++)
        memcpy(c + d->index[stream], in_order + stream * STREAM_ROWS, STREAM_ROWS * sizeof(real));
}

/* Lanes are added up within a block as far as that goes, and the rest for the whole group. */
MHA_INLINE void fold_block(vec parts[][4], const dotting *d, int turn, int a_rows, int width,
                           int format) {
    const int merged = width < LANES ? width : LANES;
    dots_block b = {0};
    if (turn < d->turns)
        dot_block(&b, (dots_shape){a_rows, width}, d, turn, format);
    UNROLLED
    for (int i = 0; i < a_rows; i++) {
        vec_fold(b.sums[i], width, 1);
        UNROLLED
        for (int j = 0; j < width / merged; j++)
            parts[i][turn / merged + j] = b.sums[i][j];
    }
}

MHA_INLINE void dots_group(const dotting *d, int a_rows, int format) {
    const int width = a_rows == 1 ? STREAMS : a_rows <= 3 || PANEL_VECTORS > 2 ? 4 : 2;
    const int merged = width < LANES ? width : LANES;
    vec parts[MOST_DOTTED_ROWS][4];
    if (a_rows == 1) { /* its parts can stay in registers */
        UNROLLED
        for (int turn = 0; turn < GROUP_ROWS; turn += width)
            fold_block(parts, d, turn, a_rows, width, format);
    } else {
        for (int turn = 0; turn < GROUP_ROWS; turn += width)
            fold_block(parts, d, turn, a_rows, width, format);
    }
    for (int64_t i = 0; i < a_rows; i++) {
        vec_fold(parts[i], GROUP_ROWS / merged, merged);
        place_dots(d->c + i * d->c_stride, d, parts[i]);
    }
}

/* Functions of their own, for the reason given in multiply.h. */
#define DEFINE_DOTS(a_rows)                                                                        \
    static __attribute__((nonnull)) void dots_of_##a_rows(const dotting *d) {                      \
        WITH_STREAM_FORMAT(d->format, dots_group, d, a_rows);                                      \
    }
DEFINE_DOTS(1)
DEFINE_DOTS(2)
DEFINE_DOTS(3)
DEFINE_DOTS(4)
DEFINE_DOTS(5)
DEFINE_DOTS(6)
static void (*const dots_of[MOST_DOTTED_ROWS + 1])(const dotting *) = {
    NULL, dots_of_1, dots_of_2, dots_of_3, dots_of_4, dots_of_5, dots_of_6};

/* How many of the `left` rows of a to take next. The last two passes share them evenly. */
MHA_INLINE int64_t even_share(int64_t left) {
    const int64_t most = MOST_DOTTED_ROWS;
    return left <= most ? left : left < 2 * most ? (left + 1) / 2 : most;
}

/* The CPU does well by itself on long or dense rows that it reads with little arithmetic. */
MHA_INLINE bool fetching_helps(const mha_rows *rows, int64_t a_rows) {
    const int64_t bytes = rows->columns * rows->step;
    if (bytes > 1024)
        return bytes > 2048 && a_rows > 1;
    return STREAM_ROWS > 1 || rows->stride > bytes + 64 || a_rows > 1;
}

/* Rows of a are padded with zeros to whole vectors. Rows of c are whole vectors too. */
static void few_dots(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     double scale, const mha_rows *rows) {
    dotting d;
    d.c_stride = c_stride;
    d.a_stride = a_stride;
    d.scale = (real)scale;
    d.rows = rows;
    d.format = format_of(rows);
    d.in_streams = rows->count > FEW_TO_STREAM;
    d.turns = GROUP_ROWS;
    const int64_t ahead = fetching_helps(rows, a_rows) ? fetch_distance(rows, a_rows) : 0;
    const int64_t length = stream_length(rows->count);
    for (int64_t position = 0; position < length; position += STREAM_ROWS) {
        if (d.in_streams)
            gather_streams(&d, position, length);
        else
            gather_in_order(&d, position * STREAMS);
        for (int64_t row = 0, count = 0; row < a_rows; row += count) {
            count = even_share(a_rows - row);
            d.c = (real *)c + row * c_stride;
            d.a = (const real *)a + row * a_stride;
            d.ahead = row ? 0 : ahead;
            dots_of[count](&d);
        }
    }
}

#endif
