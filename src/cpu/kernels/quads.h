/* The product for at most one vector of lanes. There an ordinary block loads a cell of a for each
 * multiply-add, and the loads set the pace. Here a vector holds 4 cells of each of 4 lanes, and a
 * is broadcast 4 cells at a time. The four parts of a sum are added last, which gives other bits.
 */
#ifndef MHA_KERNELS_QUADS_H
#define MHA_KERNELS_QUADS_H

#include "cpu/kernels/block.h"

constexpr int QUAD_BYTES = 4 * REAL_BYTES;
constexpr int QUAD_RUN_CELLS = 4 * MHA_RUN_CELLS;

/* One vector would again wait on loads. */
MHA_INLINE int64_t quad_vectors(int64_t rows) {
    return mha_max(mha_ceil_div(rows, 4), 2);
}

MHA_INLINE void pack_quads_as(real *cells, const mha_rows rows, int format) {
    const int64_t vectors = quad_vectors(rows.count);
    for (int64_t vector = 0; vector < vectors; vector++) {
        row_ref four[4];
        UNROLLED
        for (int i = 0; i < 4; i++)
            four[i] = row_at(&rows, mha_min(4 * vector + i, rows.count - 1), format);
        real *to = cells + vector * LANES;
        for (int64_t column = 0; column < rows.columns; column += VECTOR_ELEMENTS) {
            vec block[4];
            UNROLLED
            for (int i = 0; i < 4; i++)
                block[i] = load_cells(&rows, four[i], column,
                                      column + VECTOR_ELEMENTS <= rows.columns, format);
            vec_transpose_four(block, 2);
            UNROLLED
            for (int64_t i = 0; i < 4; i++, to += vectors * LANES)
                if (column + i * 4 * CELL_ELEMENTS < rows.columns)
                    vec_store(to, block[i]);
        }
    }
}

static void pack_quads(void *cells, const mha_rows *rows) {
    WITH_FLOAT_FORMAT(format_of(rows), pack_quads_as, cells, *rows);
}

/* The last step of a sum whose depth is no multiple of 4. */
MHA_INLINE void short_step(vec sums[][PANEL_VECTORS], const walk *w, int64_t cells, int rows,
                           int vectors) {
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const vec quad =
            vec_permute(load_short(w->a + i * w->a_row, cells * REAL_BYTES), lane_numbers() & 3);
        UNROLLED
        for (int64_t j = 0; j < vectors; j++)
            sums[i][j] = multiply_add(quad, vec_load(w->b + j * LANES), sums[i][j]);
    }
}

/* Adds up each quad. Lane 4 i + j of the result is from quad i of vector j. */
MHA_INLINE vec fold_quads(const vec *sums, int vectors) {
    const vec low = vec_evens(sums[0], sums[1], 0) + vec_odds(sums[0], sums[1], 0);
    const vec last = sums[vectors - 1];
    const vec high = vectors > 2 ? vec_evens(sums[2], last, 0) + vec_odds(sums[2], last, 0) : low;
    return vec_evens(low, high, 1) + vec_odds(low, high, 1);
}

MHA_INLINE void quad_run(const mha_product *p, int64_t row, int64_t done, int rows, int vectors,
                         line_queue *queue) {
    const int64_t cells = mha_min(p->depth - done, QUAD_RUN_CELLS);
    const int64_t b_stride = (int64_t)vectors * LANES;
    /* Rows come slowly when read side by side, so the next block's are fetched as one stream. The
     * CPU does better by itself on rows of 1 to 3 KB, whose matrices most often lie in L3. */
    const int64_t bytes = p->a.row;
    const bool fetches =
        bytes <= (p->depth + LANES) * REAL_BYTES && (bytes <= 1024 || bytes > 3072);
    const int64_t next = row * bytes + mha_max(rows * bytes, 4096) + done * REAL_BYTES * rows;
    const char *ahead = fetches ? mha_guess(p->a.cells, next) : p->b;
    walk w = {p->a.cells + row * p->a.row + done * REAL_BYTES,
              (const real *)p->b + done / 4 * b_stride,
              p->a.row,
              QUAD_BYTES,
              b_stride,
              ahead};
    vec sums[MOST_BLOCK_ROWS][PANEL_VECTORS];
    sum_steps(sums, &w, cells / 4, rows, vectors, (block_kind){MHA_UNGUARDED, true}, queue);
    if (cells % 4)
        short_step(sums, &w, cells % 4, rows, vectors);
    const i32vec last = (i32vec){} + (int32_t)(p->quad_lanes - 1);
    const i32vec lanes = last + ((lane_numbers() - last) & (lane_numbers() < last));
    UNROLLED
    for (int i = 0; i < rows; i++)
        sums[i][0] = vec_permute(fold_quads(sums[i], vectors), (lanes & 3) << 2 | lanes >> 2);
    finish_run(p, sums, row, 0, done, rows, 1);
}

/* Takes as many blocks as there are from `row` on, and returns where they end. */
#define DEFINE_QUADS(height, vectors)                                                              \
    [[gnu::noinline, gnu::nonnull]] static int64_t quads_##height##_by_##vectors(                  \
        const mha_product *p, int64_t row, line_queue *queue) {                                    \
        for (; row + (height) <= p->rows && ((height) != 6 || p->rows - row != 8);                 \
             row += (height))                                                                      \
            for (int64_t done = 0; done < p->depth; done += QUAD_RUN_CELLS)                        \
                quad_run(p, row, done, height, vectors, queue);                                    \
        return row;                                                                                \
    }
#define DEFINE_ALL_QUADS(most, vectors)                                                            \
    DEFINE_QUADS(most, vectors)                                                                    \
    DEFINE_QUADS(4, vectors)                                                                       \
    DEFINE_QUADS(1, vectors)                                                                       \
    MHA_INLINE void quads_by_##vectors(const mha_product *p, line_queue *queue) {                  \
        int64_t row = quads_##most##_by_##vectors(p, 0, queue);                                    \
        if (row < p->rows)                                                                         \
            row = quads_4_by_##vectors(p, row, queue);                                             \
        if (row < p->rows)                                                                         \
            quads_1_by_##vectors(p, row, queue);                                                   \
    }
DEFINE_ALL_QUADS(8, 2)
DEFINE_ALL_QUADS(8, 3)
DEFINE_ALL_QUADS(6, 4)

MHA_INLINE void multiply_quads(const mha_product *p, line_queue *queue) {
    const int64_t vectors = quad_vectors(p->quad_lanes);
    if (vectors == 2)
        quads_by_2(p, queue);
    else if (vectors == 3)
        quads_by_3(p, queue);
    else
        quads_by_4(p, queue);
}

#endif
