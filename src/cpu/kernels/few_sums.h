/* A few weighted sums of many rows: the outputs when decoding. */
#ifndef MHA_KERNELS_FEW_SUMS_H
#define MHA_KERNELS_FEW_SUMS_H

#include "cpu/kernels/few_rows.h"

constexpr int MOST_STEPS = 16; /* rows of each stream in a group */
constexpr int MOST_SUMS = PANEL_VECTORS > 2 ? 16 : 8;

/* Some rows of a, where their sums go, and the group at hand, in the order of reading. */
typedef struct summing {
    real *c;
    const real *a;
    int64_t c_stride, a_stride;
    const mha_rows *rows;
    int format;
    bool guarded, fetches_ends;
    int64_t ahead;
    int64_t cells; /* whole ones; the group's last row may come after them, alone */
    bool has_odd_row;
    int64_t moved; /* rows down the streams, from those listed */
    int64_t index[STREAMS * MOST_STEPS / CELL_ELEMENTS + 1];
    char *start[CELL_ELEMENTS][STREAMS * MOST_STEPS / CELL_ELEMENTS + 1];
} summing;

MHA_INLINE void list_cell(summing *s, const mha_rows *rows, int64_t place, int64_t row,
                          int elements) {
    s->index[place] = (int64_t)((uint64_t)row / CELL_ELEMENTS);
    for (int i = 0; i < elements; i++)
        s->start[i][place] = mha_row_start(rows, row + i);
}

/* Takes the rows at these positions of the streams. Most often the list before has only to move. */
MHA_INLINE void list_group(summing *s, mha_range positions, int64_t length) {
    const mha_rows rows = *s->rows;
    const int64_t whole = rows.count & -CELL_ELEMENTS;
    const bool has_odd_row = whole < rows.count && positions.end == length;
    const bool is_full = (STREAMS - 1) * length + positions.end <= whole &&
                         STREAMS * mha_range_length(positions) == s->cells * CELL_ELEMENTS;
    if (is_full && !has_odd_row && !rows.list) {
        s->moved = positions.begin;
        return;
    }
    int64_t cells = 0;
    for (int64_t at = positions.begin; at < positions.end; at += CELL_ELEMENTS)
        for (int64_t row = at; row < whole; row += length)
            list_cell(s, &rows, cells++, row, CELL_ELEMENTS);
    s->moved = 0;
    s->cells = cells;
    s->has_odd_row = has_odd_row;
    if (has_odd_row)
        list_cell(s, &rows, cells, whole, 1);
}

/* A row from `column` on. Whole vectors then lie at constant offsets from one register. */
MHA_INLINE row_ref row_from(const summing *s, int64_t place, int element, int64_t column,
                            int format) {
    const int64_t step = format == SCATTERED ? s->rows->step : mha_element_size((mha_dtype)format);
    char *start = opaque(s->start[element][place] + (s->moved * s->rows->stride + column * step));
    return (row_ref){
        start, row_scale(s->rows, s->index[place] * CELL_ELEMENTS + s->moved + element, format)};
}

/* Some vectors of columns. The last may be cut short by the end of the row. */
typedef struct column_block {
    int64_t first;
    int vectors;
    bool cut, guarded;
} column_block;

MHA_INLINE void fetch_cell(row_ref upper, row_ref lower, int64_t column, int64_t ahead,
                           int format) {
    fetch_past(upper.start, column, ahead, format);
    if (PAIRED)
        fetch_past(lower.start, column, ahead, format);
}

/* Adds the terms of one cell of a: a row, or two. `rest` is the rows from the block's first column
 * on. */
MHA_INLINE void sums_step(vec sums[MOST_SUMS], const summing *s, const mha_rows *rest, int a_rows,
                          int64_t place, bool has_lower, column_block block, int format) {
    const row_ref upper = row_from(s, place, 0, block.first, format);
    const row_ref lower =
        PAIRED && has_lower ? row_from(s, place, CELL_ELEMENTS - 1, block.first, format) : upper;
    const real *cells = s->a + s->index[place];
    vec weights[MOST_ROWS_A_PASS];
    UNROLLED
    for (int64_t i = 0; i < a_rows; i++)
        weights[i] = vec_broadcast(cells + i * s->a_stride);
    if (s->fetches_ends && rest->columns <= (int64_t)block.vectors * LANES)
        fetch_cell(upper, lower, rest->columns - 1, s->ahead, format);
    vec x[CELL_ELEMENTS];
    UNROLLED
    for (int64_t j = 0; j < block.vectors; j++) {
        const bool whole = !block.cut || j + 1 < block.vectors;
        if (starts_line(j * LANES, format))
            fetch_cell(upper, lower, j * LANES, s->ahead, format);
        if ((j | 1) >= block.vectors - block.cut || !has_lower)
            x[j % CELL_ELEMENTS] = load_stacked_cells(rest, upper, has_lower ? &lower : nullptr,
                                                      j * LANES, whole, format);
        else if (j % CELL_ELEMENTS == 0)
            load_stacked_vectors(x, rest, upper, lower, j * LANES, format);
        const vec terms = x[j % CELL_ELEMENTS];
        UNROLLED
        for (int64_t i = 0; i < a_rows; i++)
            sums[i * block.vectors + j] =
                multiply_add(weights[i], block.guarded ? unless_hidden(weights[i], terms) : terms,
                             sums[i * block.vectors + j]);
    }
}

MHA_INLINE void sums_columns(const summing *s, int a_rows, column_block block, int format) {
    mha_rows rest = *s->rows;
    rest.columns -= block.first;
    vec sums[MOST_SUMS];
    UNROLLED
    for (int i = 0; i < a_rows * block.vectors; i++)
        sums[i] = vec_zero();
    for (int64_t place = 0; place < s->cells; place++)
        sums_step(sums, s, &rest, a_rows, place, true, block, format);
    if (PAIRED && s->has_odd_row)
        sums_step(sums, s, &rest, a_rows, s->cells, false, block, format);
    UNROLLED
    for (int64_t i = 0; i < a_rows; i++) {
        UNROLLED
        for (int64_t j = 0; j < block.vectors; j++) {
            real *to = s->c + i * s->c_stride + block.first + j * LANES;
            vec_store(to, vec_load(to) + sums[i * block.vectors + j]);
        }
    }
}

/* As many whole blocks of `vectors` as the row and the registers hold. Returns where they end. */
MHA_INLINE int64_t sums_blocks(const summing *s, int a_rows, int64_t column, int vectors,
                               bool guarded, int format) {
    const int64_t width = (int64_t)vectors * LANES;
    for (; a_rows * vectors <= MOST_SUMS && column + width <= s->rows->columns; column += width)
        sums_columns(s, a_rows, (column_block){column, vectors, false, guarded}, format);
    return column;
}

MHA_INLINE void sums_group(const summing *s, int a_rows, int format) {
    int64_t column = 0;
    if (s->guarded || format == SCATTERED) {
        column = sums_blocks(s, a_rows, column, 1, s->guarded, format);
        if (column < s->rows->columns)
            sums_columns(s, a_rows, (column_block){column, 1, true, s->guarded}, format);
        return;
    }
    column = sums_blocks(s, a_rows, column, 8, false, format);
    /* A narrow block waits on its own sums, so what is left goes in one. */
    const int most = MOST_SUMS / a_rows < 4 ? MOST_SUMS / a_rows : 4;
    column = sums_blocks(s, a_rows, column, most, false, format);
    const int64_t left = s->rows->columns - column;
    UNROLLED
    for (int vectors = 1; vectors <= most; vectors++) {
        if (vectors < most && left == (int64_t)vectors * LANES)
            sums_columns(s, a_rows, (column_block){column, vectors, false, false}, format);
        else if (mha_ceil_div(left, LANES) == vectors)
            sums_columns(s, a_rows, (column_block){column, vectors, true, false}, format);
    }
}

/* Functions of their own, for the reason given in multiply.h. */
#define DEFINE_SUMS(a_rows)                                                                        \
    [[gnu::nonnull]] static void sums_of_##a_rows(const summing *s) {                              \
        WITH_STREAM_FORMAT(s->format, sums_group, s, a_rows);                                      \
    }
DEFINE_SUMS(1)
DEFINE_SUMS(2)
DEFINE_SUMS(3)
DEFINE_SUMS(4)
DEFINE_SUMS(5)
DEFINE_SUMS(6)
static void (*const sums_of[MOST_ROWS_A_PASS + 1])(const summing *) = {
    nullptr, sums_of_1, sums_of_2, sums_of_3, sums_of_4, sums_of_5, sums_of_6};

/* How many of the `left` rows of a to take next. A pass with few sums waits on them. */
MHA_INLINE int64_t rows_a_pass(int64_t left, int64_t columns) {
    if (left <= 4 || (left <= MOST_ROWS_A_PASS && left * mha_ceil_div(columns, LANES) <= MOST_SUMS))
        return left;
    return left == 5 ? 3 : 4;
}

/* If the registers cannot hold all the sums, a group is read in strips, and must be small. */
MHA_INLINE int64_t group_steps(int64_t a_rows, int64_t width, mha_dtype dtype) {
    if (a_rows * width <= (int64_t)MOST_SUMS * LANES)
        return MOST_STEPS;
    const int64_t stream_bytes = LANES > 8 ? 2048 : 512;
    return mha_clamp(stream_bytes / (width * mha_element_size(dtype)), 2, MOST_STEPS) & -2;
}

static void few_sums(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows, int64_t ahead, mha_origin origin, bool guarded) {
    summing s;
    s.c_stride = c_stride;
    s.a_stride = a_stride;
    s.rows = rows;
    s.format = format_of(rows);
    s.guarded = guarded;
    s.fetches_ends = ends_need_fetching(rows);
    s.cells = 0;
    s.ahead = ahead ? ahead : fetch_distance(rows, a_rows);
    const int64_t length = stream_length(rows->count);
    const int64_t steps = group_steps(a_rows, origin.columns, origin.dtype);
    for (int64_t position = 0; position < length; position += steps) {
        list_group(&s, mha_range_from(position, steps, length), length);
        for (int64_t row = 0, count = 0; row < a_rows; row += count) {
            count = rows_a_pass(a_rows - row, rows->columns);
            s.c = (real *)c + row * c_stride;
            s.a = (const real *)a + row * a_stride + s.moved / CELL_ELEMENTS;
            sums_of[count](&s);
        }
    }
}

#endif
