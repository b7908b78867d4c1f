/* The one matrix product behind attention, its gradients and the projections. It keeps a block of
 * c in registers, loads b as vectors and broadcasts a, so a needs no packing. Each element is
 * summed in order of depth, in runs from zero: its bits do not depend on the block that it falls
 * in. */
#ifndef MHA_KERNELS_MULTIPLY_H
#define MHA_KERNELS_MULTIPLY_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/fetch.h"

#if PAIRED
#define multiply_add vec_dot_pairs
typedef int16_t element_bits __attribute__((vector_size(VECTOR_BYTES)));
#define HIDDEN_BITS INT16_MIN
#else
#define multiply_add vec_fma
typedef ivec element_bits;
#define HIDDEN_BITS SIGN_BIT
#endif

/* A narrow block needs more rows than others to hide the latency of the multiply-add. */
#define NARROW_ROWS 12
#define ROWS_FOR(vectors)                                                                          \
    ((vectors) == 1 ? (PAIRED ? 12 : 8) : (vectors) < PANEL_VECTORS ? 8 : MICRO_ROWS)

/* `value`, with zeros where `weights` is marked as hidden. */
MHA_INLINE vec unless_hidden(vec weights, vec value) {
    return vec_keep((ivec)((element_bits)weights != HIDDEN_BITS), value);
}

MHA_INLINE void multiply_step(vec sums[][PANEL_VECTORS], const char *a, int64_t a_row,
                              const real *b, int rows, int vectors, mha_guard guard) {
    vec columns[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        columns[j] = vec_load(b + j * LANES);
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const vec cell = vec_broadcast(a + i * a_row);
        const vec marks =
            guard == MHA_GUARD_ZEROS_OF_A ? (vec)((element_bits)cell | HIDDEN_BITS) : cell;
        const bool guards_a = guard == MHA_GUARD_A || guard == MHA_GUARD_ZEROS_OF_A;
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] =
                multiply_add(guard == MHA_GUARD_B ? unless_hidden(columns[j], cell) : cell,
                             guards_a ? unless_hidden(marks, columns[j]) : columns[j], sums[i][j]);
    }
}

MHA_INLINE void update_block(const mha_product *p, vec sums[][PANEL_VECTORS], int64_t row,
                             int64_t lane, int rows, int vectors, mha_update update) {
    const int64_t stride = p->c_stride;
    real *c = (real *)p->c + row * stride + lane;
    const real *rescale = p->rescale;
    vec factors[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        factors[j] =
            update == MHA_RESCALE_LANES ? vec_load(rescale + lane + j * LANES) : vec_zero();
    UNROLLED
    for (int i = 0; i < rows; i++, c += stride) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            real *to = c + j * LANES;
            const vec factor =
                update == MHA_RESCALE_ROWS ? vec_splat(rescale[row + i]) : factors[j];
            vec_store(to, update == MHA_SET   ? sums[i][j]
                          : update == MHA_ADD ? sums[i][j] + vec_load(to)
                                              : vec_fma(vec_load(to), factor, sums[i][j]));
        }
    }
}

MHA_INLINE void raise_to_block(const mha_product *p, vec sums[][PANEL_VECTORS], int64_t row,
                               int64_t lane, int rows, int vectors) {
    real *tops = (real *)p->tops + lane;
    vec top[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        top[j] = vec_load(tops + j * LANES);
    const bool all = row >= p->topped.begin && row + rows <= p->topped.end;
    UNROLLED
    for (int i = 0; i < rows; i++) {
        if (!all && (row + i < p->topped.begin || row + i >= p->topped.end))
            continue;
        UNROLLED
        for (int j = 0; j < vectors; j++)
            top[j] = vec_max(top[j], sums[i][j]);
    }
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        vec_store(tops + j * LANES, top[j]);
}

/* Brings the sums of the run from `done` on into c. */
MHA_INLINE void finish_run(const mha_product *p, vec sums[][PANEL_VECTORS], int64_t row,
                           int64_t lane, int64_t done, int rows, int vectors) {
    if (p->scale) {
        const vec scale = vec_splat((real)*p->scale);
        UNROLLED
        for (int i = 0; i < rows; i++) {
            UNROLLED
            for (int j = 0; j < vectors; j++)
                sums[i][j] *= scale;
        }
    }
    if (p->tops)
        raise_to_block(p, sums, row, lane, rows, vectors);
    if (done > 0 || p->update == MHA_ADD)
        update_block(p, sums, row, lane, rows, vectors, MHA_ADD);
    else if (p->update == MHA_SET)
        update_block(p, sums, row, lane, rows, vectors, MHA_SET);
    else if (p->update == MHA_RESCALE_ROWS)
        update_block(p, sums, row, lane, rows, vectors, MHA_RESCALE_ROWS);
    else
        update_block(p, sums, row, lane, rows, vectors, MHA_RESCALE_LANES);
}

/* The cells of a tile's keys, a single run, that any of these rows sees. */
MHA_INLINE mha_range seen_cells(const mha_tile *tile, int64_t row, int rows) {
    int32_t begin = INT32_MAX, end = 0;
    UNROLLED
    for (int i = 0; i < rows; i++) {
        begin = tile->panel->begin[row + i] < begin ? tile->panel->begin[row + i] : begin;
        end = tile->panel->end[row + i] > end ? tile->panel->end[row + i] : end;
    }
    const mha_range keys = mha_range_overlap((mha_range){begin, end}, tile->keys);
    if (mha_range_is_empty(keys))
        return (mha_range){0, 0};
    return (mha_range){(keys.begin - tile->keys.begin) >> PAIRED,
                       (keys.end - tile->keys.begin + PAIRED) >> PAIRED};
}

MHA_INLINE void multiply_run(const mha_product *p, int64_t row, int64_t lane, int64_t done,
                             int rows, int vectors, mha_guard guard, line_queue *queue) {
    vec sums[NARROW_ROWS][PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] = vec_zero();
    }
    const int64_t a_row = p->a.row;
    const int64_t a_step = p->a.step;
    const int64_t b_stride = p->b_stride;
    const mha_range cells = p->weights ? seen_cells(p->weights, row, rows)
                                       : mha_range_from(done, MHA_RUN_CELLS, p->depth);
    const char *a = p->a.cells + row * a_row + cells.begin * a_step;
    const real *b = (const real *)p->b + lane + cells.begin * b_stride;
    int64_t steps = mha_range_length(cells);
    if (queue && queue->next < queue->end) {
        const char **line = queue->next;
        const char **end = queue->next = line + mha_min(queue->quota, queue->end - line);
        for (; end - line > steps; line++)
            __builtin_prefetch(*line, 0, 1);
        steps -= end - line;
        for (; line < end; line++, a += a_step, b += b_stride) {
            __builtin_prefetch(*line, 0, 1);
            multiply_step(sums, a, a_row, b, rows, vectors, guard);
        }
    }
    // U
    for (; steps > 0; steps--, a += a_step, b += b_stride)
        multiply_step(sums, a, a_row, b, rows, vectors, guard);
    finish_run(p, sums, row, lane, done, rows, vectors);
}

/* The blocks from `row` up to `end`. */
MHA_INLINE void multiply_blocks(const mha_product *p, int64_t row, int64_t end, int64_t lane,
                                int rows, int vectors, mha_guard guard, line_queue *queue) {
    for (int64_t done = 0; row < end;) {
        multiply_run(p, row, lane, done, rows, vectors, guard, queue);
        done += MHA_RUN_CELLS;
        if (done >= p->depth) {
            done = 0;
            row += rows;
        }
    }
}

/* Each shape of block is a function of its own. Inlined side by side, they make GCC spill sums. */
typedef void block_function(const mha_product *p, int64_t row, int64_t end, int64_t lane,
                            line_queue *queue);

#define DEFINE_BLOCK(rows, vectors)                                                                \
    static __attribute__((nonnull)) void blocks_##rows##_by_##vectors(                             \
        const mha_product *p, int64_t row, int64_t end, int64_t lane, line_queue *queue) {         \
        multiply_blocks(p, row, end, lane, rows, vectors, MHA_UNGUARDED, queue);                   \
    }
#define LIST_BLOCK(rows, vectors) [(vectors) - 1][rows] = blocks_##rows##_by_##vectors,
#define UP_TO_4(X, vectors) X(1, vectors) X(2, vectors) X(3, vectors) X(4, vectors)
#define UP_TO_6(X, vectors) UP_TO_4(X, vectors) X(5, vectors) X(6, vectors)
#define UP_TO_8(X, vectors) UP_TO_6(X, vectors) X(7, vectors) X(8, vectors)
#if PANEL_VECTORS == 4
#define EACH_BLOCK(X) UP_TO_8(X, 1) X(12, 1) UP_TO_8(X, 2) UP_TO_8(X, 3) UP_TO_6(X, 4)
#elif MICRO_ROWS == 6
#define EACH_BLOCK(X) UP_TO_8(X, 1) UP_TO_6(X, 2)
#else
#define EACH_BLOCK(X) UP_TO_8(X, 1) UP_TO_4(X, 2)
#endif

EACH_BLOCK(DEFINE_BLOCK)
static block_function *const blocks[PANEL_VECTORS][NARROW_ROWS + 1] = {EACH_BLOCK(LIST_BLOCK)};

/* All the rows of `vectors` columns. */
MHA_INLINE void multiply_columns(const mha_product *p, int64_t lane, int vectors,
                                 line_queue *queue) {
    block_function *const *by_rows = blocks[vectors - 1];
    const int most = ROWS_FOR(vectors);
    /* Small blocks wait on their own sums, so the last two share their rows evenly. */
    int64_t rest = p->rows % most;
    if (rest && (rest < 4 || rest > 8) && p->rows > most && rest + most <= 16)
        rest += most;
    const int64_t whole = p->rows - rest;
    const int64_t second = rest > mha_min(most, 8) ? rest / 2 : 0;
    if (whole)
        by_rows[most](p, 0, whole, lane, queue);
    if (rest)
        by_rows[rest - second](p, whole, p->rows - second, lane, queue);
    if (second)
        by_rows[second](p, p->rows - second, p->rows, lane, queue);
}

static __attribute__((noinline)) void multiply_guarded(const mha_product *p) {
    for (int64_t lane = 0; lane < p->lanes; lane += LANES) {
        multiply_blocks(p, 0, p->rows & -4, lane, 4, 1, p->guard, NULL);
        multiply_blocks(p, p->rows & -4, p->rows, lane, 1, 1, p->guard, NULL);
    }
}

/* `depth` is at least 1. */
static void multiply(const mha_product *p) {
    if (p->guard != MHA_UNGUARDED) {
        multiply_guarded(p);
        return;
    }
    const char *lines[MOST_LINES];
    line_queue queue = {lines, lines, 0};
    for (int i = 0; p->prefetch && i < MHA_PREFETCHES; i++)
        queue.end = list_lines(queue.end, lines + MOST_LINES, &p->prefetch[i]);
    if (queue.end > lines)
        queue.quota = 1 + (queue.end - lines) * MICRO_ROWS * PANEL_VECTORS * LANES *
                              mha_min(p->depth, MHA_RUN_CELLS) / (p->rows * p->lanes * p->depth);
    int64_t vectors = 0;
    for (int64_t lane = 0; lane < p->lanes; lane += vectors * LANES) {
        /* 3 + 2 is quicker than 4 + 1, as a single vector waits on loads. */
        const int64_t left = (p->lanes - lane) / LANES;
        vectors = PANEL_VECTORS > 2 && left == 5 ? 3 : mha_min(left, PANEL_VECTORS);
        if (vectors == PANEL_VECTORS)
            multiply_columns(p, lane, PANEL_VECTORS, &queue);
#if PANEL_VECTORS > 2
        else if (vectors == 3)
            multiply_columns(p, lane, 3, &queue);
        else if (vectors == 2)
            multiply_columns(p, lane, 2, &queue);
#endif
        else
            multiply_columns(p, lane, 1, &queue);
    }
}

/* The micro-kernel's multiply-adds with nothing to load. */
static double peak_loop(int64_t rounds) {
    enum { SUMS = MICRO_ROWS * PANEL_VECTORS };
    volatile real unknown = 0;
    const vec factor = vec_splat(unknown);
    vec sums[MICRO_ROWS][PANEL_VECTORS];
    for (int i = 0; i < SUMS; i++)
        sums[i / PANEL_VECTORS][i % PANEL_VECTORS] = vec_splat(unknown);
    for (int64_t round = 0; round < rounds; round++) {
        UNROLLED
        for (int i = 0; i < MICRO_ROWS; i++) {
            UNROLLED
            for (int j = 0; j < PANEL_VECTORS; j++)
                sums[i][j] = multiply_add(sums[i][j], factor, sums[i][j]);
        }
    }
    for (int i = 0; i < SUMS; i++)
        unknown = vec_sum_lanes(sums[i / PANEL_VECTORS][i % PANEL_VECTORS]);
    const int64_t round_flops = SUMS * VECTOR_ELEMENTS * 2;
    return (double)rounds * (double)round_flops;
}

#endif
