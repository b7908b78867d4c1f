/* The one matrix product behind attention, its gradients and the projections. It keeps a block of
 * c in registers, loads b as vectors and broadcasts a, so a needs no packing. Each element is
 * summed in order of depth, in runs from zero: its bits do not depend on the block that it falls
 * in. */
#ifndef MHA_KERNELS_MULTIPLY_H
#define MHA_KERNELS_MULTIPLY_H

#include "cpu/kernels/convert.h"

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
#define NARROW_ROWS (PAIRED ? 12 : 8)
#define ROWS_FOR(vectors)                                                                          \
    ((vectors) == 1 ? NARROW_ROWS : (vectors) < PANEL_VECTORS ? 8 : MICRO_ROWS)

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
    vec factors[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        factors[j] = update == MHA_RESCALE ? vec_load((const real *)p->rescale + lane + j * LANES)
                                           : vec_zero();
    UNROLLED
    for (int i = 0; i < rows; i++, c += stride) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            real *to = c + j * LANES;
            vec_store(to, update == MHA_SET ? sums[i][j]

                          : update == MHA_ADD ? sums[i][j] + vec_load(to)
                                              : vec_fma(vec_load(to), factors[j], sums[i][j]));
        }
    }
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
    if (done > 0 || p->update == MHA_ADD)
        update_block(p, sums, row, lane, rows, vectors, MHA_ADD);
    else if (p->update == MHA_SET)
        update_block(p, sums, row, lane, rows, vectors, MHA_SET);
    else
        update_block(p, sums, row, lane, rows, vectors, MHA_RESCALE);
}

/* Cache lines that wait to be fetched. The main loop takes one a round: fetched in a burst, they
 * would stall the core as long as if nothing had been fetched. */
#define MOST_LINES 128
typedef struct line_queue {
    int64_t count;
    const char *lines[MOST_LINES];
} line_queue;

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
    const char *a = p->a.cells + row * a_row + done * a_step;
    const real *b = (const real *)p->b + lane + done * b_stride;
    int64_t left = mha_min(p->depth - done, MHA_RUN_CELLS);
    if (queue && queue->count) {
        const char *const *line = queue->lines;
        const char *const *end = line + queue->count;
        for (; end - line > left / 2; line++)
            __builtin_prefetch(*line, 0, 1);
        for (; line < end; line++, left -= 2) {
            __builtin_prefetch(*line, 0, 1);
            UNROLLED
            for (int i = 0; i < 2; i++, a += a_step, b += b_stride)
                multiply_step(sums, a, a_row, b, rows, vectors, guard);
        }
        queue->count = 0;
    }
    for (; rows * vectors >= 8 && left >= 2; left -= 2) {
        UNROLLED
        for (int i = 0; i < 2; i++, a += a_step, b += b_stride)
            multiply_step(sums, a, a_row, b, rows, vectors, guard);
    }
    for (; left > 0; left--, a += a_step, b += b_stride)
        multiply_step(sums, a, a_row, b, rows, vectors, guard);

    finish_run(p, sums, row, lane, done, rows, vectors);
}

MHA_INLINE void multiply_block(const mha_product *p, int64_t row, int64_t lane, int rows,
                               int vectors, mha_guard guard, line_queue *queue) {
    int64_t done = 0;
    do {
        multiply_run(p, row, lane, done, rows, vectors, guard, queue);
        done += MHA_RUN_CELLS;
    } while (done < p->depth);
}

/* Queues up to `count` runs from `first` on, and returns where it stopped. */
MHA_INLINE int64_t queue_runs(line_queue *queue, const mha_rows *runs, int64_t first,
                              int64_t count) {
    const int64_t end = mha_min(first + count, runs->count);
    const int64_t bytes = runs->step <= 8 ? runs->columns * runs->step : 0;
    int64_t queued = queue->count;
    for (int64_t run = first; run < end; run++) {
        const char *start = mha_row_start(runs, run);
        for (int64_t offset = 0; offset < bytes && queued < MOST_LINES; offset += 64)
            queue->lines[queued++] = start + offset;
    }
    queue->count = queued;
    return end;
}

/* All the rows of `vectors` columns, in full blocks and then in smaller ones. */
MHA_INLINE void multiply_columns(const mha_product *p, int64_t lane, int vectors) {
    const int most = ROWS_FOR(vectors);
    line_queue queue;
    queue.count = 0;
    int64_t fetched[MHA_PREFETCHES] = {0};
    int64_t quota[MHA_PREFETCHES];
    UNROLLED
    for (int i = 0; i < MHA_PREFETCHES; i++) {
        const int64_t runs = lane == 0 && p->prefetch ? p->prefetch[i].count : 0;
        quota[i] = runs ? mha_ceil_div(runs * most, p->rows) : 0;
    }
    for (int64_t row = 0; row < p->rows;) {
        UNROLLED
        for (int i = 0; i < MHA_PREFETCHES; i++)
            if (quota[i])
                fetched[i] = queue_runs(&queue, &p->prefetch[i], fetched[i], quota[i]);
        const int64_t left = p->rows - row;
        /* 4 + 4 is quicker than 6 + 2, as small blocks wait on their own sums. */
        if (left >= most && (most != 6 || (left != 8 && left != 9))) {
            multiply_block(p, row, lane, most, vectors, MHA_UNGUARDED, &queue);
            row += most;
        } else if (most > 8 && left >= 8) {
            multiply_block(p, row, lane, 8, vectors, MHA_UNGUARDED, &queue);
            row += 8;
        } else if (most > 5 && left == 5) {
            multiply_block(p, row, lane, 5, vectors, MHA_UNGUARDED, NULL);
            row += 5;
        } else if (left >= 4) {
            multiply_block(p, row, lane, 4, vectors, MHA_UNGUARDED, &queue);
            row += 4;
        } else if (left == 3) {
            multiply_block(p, row, lane, 3, vectors, MHA_UNGUARDED, NULL);
            row += 3;
        } else {
            multiply_block(p, row, lane, 1, vectors, MHA_UNGUARDED, NULL);
            row += 1;
        }
    }
}

static __attribute__((noinline)) void multiply_guarded(const mha_product *p) {
    for (int64_t lane = 0; lane < p->lanes; lane += LANES) {
        int64_t row = 0;
        for (; row + 4 <= p->rows; row += 4)
            multiply_block(p, row, lane, 4, 1, p->guard, NULL);
        for (; row < p->rows; row++)
            multiply_block(p, row, lane, 1, 1, p->guard, NULL);
    }
}

/* `depth` is at least 1. */
static void multiply(const mha_product *p) {
    if (p->guard != MHA_UNGUARDED) {
        multiply_guarded(p);
        return;
    }
    for (int64_t lane = 0; lane < p->lanes; lane += (int64_t)PANEL_VECTORS * LANES) {
        const int64_t vectors = (p->lanes - lane) / LANES;
        if (vectors >= PANEL_VECTORS)
            multiply_columns(p, lane, PANEL_VECTORS);
#if PANEL_VECTORS > 2
        else if (vectors == 3)
            multiply_columns(p, lane, 3);
        else if (vectors == 2)
            multiply_columns(p, lane, 2);
#endif
        else
            multiply_columns(p, lane, 1);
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
