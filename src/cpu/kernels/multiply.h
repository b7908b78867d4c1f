/* The one matrix product behind attention, its gradients and the projections: its division into
 * blocks. */
#ifndef MHA_KERNELS_MULTIPLY_H
#define MHA_KERNELS_MULTIPLY_H

#include "cpu/kernels/block.h"
#ifdef vec_broadcast_quad
#include "cpu/kernels/quads.h"
#endif

/* A narrow block needs more rows than others to hide the latency of the multiply-add. */
#define ROWS_FOR(vectors)                                                                          \
    ((vectors) == 1 ? (PAIRED ? 12 : 8) : (vectors) < PANEL_VECTORS ? 8 : MICRO_ROWS)

/* The cells that the spans of these rows cover. */
MHA_INLINE mha_range spanned_cells(const mha_product *p, int64_t row, int rows) {
    const mha_spans *spans = p->spans;
    mha_range hull = {INT32_MAX, 0};
    UNROLLED
    for (int i = 0; i < rows; i++) {
        hull.begin = mha_min(hull.begin, spans->begin[row + i]);
        hull.end = mha_max(hull.end, spans->end[row + i]);
    }
    const mha_range cells = {
        mha_max(hull.begin - spans->origin, 0) >> PAIRED,
        mha_min(mha_max(hull.end - spans->origin + PAIRED, 0) >> PAIRED, p->depth)};
    return mha_range_is_empty(cells) ? (mha_range){0, 0} : cells;
}

MHA_INLINE void multiply_run(const mha_product *p, int64_t row, int64_t lane, int64_t done,
                             int rows, int vectors, mha_guard guard, line_queue *queue) {
    const mha_range cells =
        p->spans ? spanned_cells(p, row, rows) : mha_range_from(done, MHA_RUN_CELLS, p->depth);
    walk w = {p->a.cells + row * p->a.row + cells.begin * p->a.step,
              (const real *)p->b + lane + cells.begin * p->b_stride,
              p->a.row,
              p->a.step,
              p->b_stride,
              nullptr};
    vec sums[MOST_BLOCK_ROWS][PANEL_VECTORS];
    sum_steps(sums, &w, mha_range_length(cells), rows, vectors, (block_kind){guard, false}, queue);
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
    [[gnu::nonnull]] static void blocks_##rows##_by_##vectors(                                     \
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
static block_function *const blocks[PANEL_VECTORS][MOST_BLOCK_ROWS + 1] = {EACH_BLOCK(LIST_BLOCK)};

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

[[gnu::noinline]] static void multiply_guarded(const mha_product *p) {
    for (int64_t lane = 0; lane < p->lanes; lane += LANES) {
        multiply_blocks(p, 0, p->rows & -4, lane, 4, 1, p->guard, nullptr);
        multiply_blocks(p, p->rows & -4, p->rows, lane, 1, 1, p->guard, nullptr);
    }
}

/* About how many runs of a block the product takes. */
MHA_INLINE int64_t count_runs(const mha_product *p) {
    const int64_t across = mha_ceil_div(p->lanes, (int64_t)PANEL_VECTORS * LANES);
    const int64_t deep = p->quad_lanes ? 1 : mha_ceil_div(p->depth, MHA_RUN_CELLS);
    const int64_t down =
        p->lanes >= (int64_t)PANEL_VECTORS * LANES ? p->rows / MICRO_ROWS : p->rows / ROWS_FOR(1);
    return mha_max(across * deep * down, 1);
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
        queue.quota = mha_max(1 + (queue.end - lines) / count_runs(p), LEAST_QUOTA);
#ifdef vec_broadcast_quad
    if (p->quad_lanes) {
        multiply_quads(p, &queue);
        return;
    }
#endif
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
    constexpr int SUMS = MICRO_ROWS * PANEL_VECTORS;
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
