/* The dot products of a few rows with many: scores when decoding, and projections of few tokens. */
#ifndef MHA_KERNELS_FEW_DOTS_H
#define MHA_KERNELS_FEW_DOTS_H

#include "cpu/kernels/few_rows.h"

constexpr int FEW_TO_STREAM = 32; /* so few rows are read in plain order */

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
    bool fetches_ends, in_streams;
    int64_t turns;  /* that are worth taking */
    int64_t groups; /* this one, and others like it further down the streams */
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
    const int64_t last = (d->rows->count - 1) & -STREAM_ROWS;
    UNROLLED
    for (int turn = 0; turn < GROUP_ROWS; turn++)
        list_turn(d, turn, mha_min(turn % STREAMS * length + position, last) + turn / STREAMS);
}

/* `a_rows` rows of a with `width` rows of the group. */
typedef struct dots_shape {
    int a_rows, width;
} dots_shape;

/* What the inner loops read. As a copy, it is not loaded again after each store. */
typedef struct dots_walk {
    mha_rows rows;
    const real *a;
    int64_t a_stride, ahead;
    int64_t moved, moved_bytes; /* down the streams, from the listed group */
} dots_walk;

typedef struct dots_block {
    row_ref each[STREAMS];
    vec sums[MOST_ROWS_A_PASS][STREAMS]; /* whose lanes still have to be added up */
} dots_block;

MHA_INLINE void fetch_block(const dots_block *b, dots_shape shape, int64_t column, int64_t ahead,
                            int format) {
    UNROLLED
    for (int j = 0; j < shape.width; j++)
        fetch_past(opaque(b->each[j].start), column, ahead, format);
}

MHA_INLINE void dots_step(dots_block *b, dots_shape shape, const dots_walk *w, int64_t column,
                          bool whole, int format) {
    if (w->ahead && starts_line(column, format))
        fetch_block(b, shape, column, w->ahead, format);
    const real *a = w->a + (uint64_t)column / CELL_ELEMENTS;
    vec cells[MOST_ROWS_A_PASS], x[STREAMS];
    /* The shorter side of the block stays in registers while the longer one passes by. */
    UNROLLED
    for (int n = 0; n < shape.a_rows * shape.width; n++) {
        const bool holds_a = shape.a_rows < shape.width;
        const int64_t i = holds_a ? n % shape.a_rows : n / shape.width;
        const int64_t j = holds_a ? n / shape.a_rows : n % shape.width;
        if (j == 0)
            cells[i] = vec_load(a + i * w->a_stride);
        if (i == 0)
            x[j] = load_cells(&w->rows, b->each[j], column, whole, format);
        b->sums[i][j] = multiply_add(cells[i], x[j], b->sums[i][j]);
    }
}

MHA_INLINE void dot_block(dots_block *b, dots_shape shape, const dotting *d, const dots_walk *w,
                          int64_t turn, int format) {
    UNROLLED
    for (int j = 0; j < shape.width; j++)
        b->each[j] = (row_ref){opaque(d->start[turn + j] + w->moved_bytes),
                               row_scale(&w->rows, d->index[turn + j] + w->moved, format)};
    int64_t column = 0;
    for (; column + VECTOR_ELEMENTS <= w->rows.columns; column += VECTOR_ELEMENTS)
        dots_step(b, shape, w, column, true, format);
    if (column < w->rows.columns)
        dots_step(b, shape, w, column, false, format);
    if (d->fetches_ends)
        fetch_block(b, shape, w->rows.columns - 1, w->ahead, format);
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
MHA_INLINE void fold_block(vec parts[][4], const dotting *d, const dots_walk *w, int turn,
                           dots_shape shape, int format) {
    const int merged = shape.width < LANES ? shape.width : LANES;
    dots_block b = {};
    if (turn < d->turns)
        dot_block(&b, shape, d, w, turn, format);
    UNROLLED
    for (int i = 0; i < shape.a_rows; i++) {
        vec_fold(b.sums[i], shape.width, 1);
        UNROLLED
        for (int j = 0; j < shape.width / merged; j++)
            parts[i][turn / merged + j] = b.sums[i][j];
    }
}

MHA_INLINE void dots_groups(const dotting *d, int a_rows, int format) {
    /* Three rows by four would need every one of 16 registers, and GCC then spills a sum. */
    const int width = a_rows == 1 ? STREAMS : a_rows == 2 || PANEL_VECTORS > 2 ? 4 : 2;
    const int merged = width < LANES ? width : LANES;
    const dots_shape shape = {a_rows, width};
    dots_walk w = {*d->rows, d->a, d->a_stride, d->ahead, 0, 0};
    for (; w.moved < d->groups * STREAM_ROWS; w.moved += STREAM_ROWS) {
        vec parts[MOST_ROWS_A_PASS][4];
        w.moved_bytes = w.moved * w.rows.stride;
        if (a_rows == 1) { /* its parts can stay in registers */
            UNROLLED
            for (int turn = 0; turn < GROUP_ROWS; turn += width)
                fold_block(parts, d, &w, turn, shape, format);
        } else {
            for (int turn = 0; turn < GROUP_ROWS; turn += width)
                fold_block(parts, d, &w, turn, shape, format);
        }
        for (int64_t i = 0; i < a_rows; i++) {
            vec_fold(parts[i], GROUP_ROWS / merged, merged);
            place_dots(d->c + i * d->c_stride + w.moved, d, parts[i]);
        }
    }
}

/* Functions of their own, for the reason given in multiply.h. */
#define DEFINE_DOTS(a_rows)                                                                        \
    [[gnu::nonnull]] static void dots_of_##a_rows(const dotting *d) {                              \
        WITH_STREAM_FORMAT(d->format, dots_groups, d, a_rows);                                     \
    }
DEFINE_DOTS(1)
DEFINE_DOTS(2)
DEFINE_DOTS(3)
DEFINE_DOTS(4)
DEFINE_DOTS(5)
DEFINE_DOTS(6)
static void (*const dots_of[MOST_ROWS_A_PASS + 1])(const dotting *) = {
    nullptr, dots_of_1, dots_of_2, dots_of_3, dots_of_4, dots_of_5, dots_of_6};

/* How many of the `left` rows of a to take next. The last two passes share them evenly. */
MHA_INLINE int64_t even_share(int64_t left) {
    const int64_t most = MOST_ROWS_A_PASS;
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
                     double scale, const mha_rows *rows, int64_t ahead) {
    dotting d;
    d.c_stride = c_stride;
    d.a_stride = a_stride;
    d.scale = (real)scale;
    d.rows = rows;
    d.format = format_of(rows);
    d.fetches_ends = ends_need_fetching(rows);
    d.in_streams = rows->count > FEW_TO_STREAM;
    d.turns = GROUP_ROWS;
    if (!ahead && fetching_helps(rows, a_rows))
        ahead = fetch_distance(rows, a_rows);
    const int64_t length = stream_length(rows->count);
    for (int64_t position = 0; position < length; position += d.groups * STREAM_ROWS) {
        /* Groups repeat until the last stream ends, but a second pass needs them to stay in L1. */
        const bool repeats = d.in_streams && !rows->list && a_rows <= MOST_ROWS_A_PASS;
        const int64_t in_last_stream = rows->count - (STREAMS - 1) * length - position;
        d.groups = repeats ? mha_max(in_last_stream / STREAM_ROWS, 1) : 1;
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
