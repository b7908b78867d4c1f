/* One block of a product. It keeps its part of c in registers, loads b as vectors and broadcasts a,
 * so a needs no packing. Each element is summed in order of depth, in runs from zero: its bits do
 * not depend on the block that it falls in. */
#ifndef MHA_KERNELS_BLOCK_H
#define MHA_KERNELS_BLOCK_H

#include "cpu/kernels/convert.h"
#include "cpu/kernels/elementary.h"
#include "cpu/kernels/fetch.h"

#if PAIRED
#define multiply_add vec_dot_pairs
typedef int16_t element_bits __attribute__((vector_size(VECTOR_BYTES)));
constexpr int HIDDEN_BITS = INT16_MIN;
#else
#define multiply_add vec_fma
typedef ivec element_bits;
#define HIDDEN_BITS SIGN_BIT
#endif

constexpr int MOST_BLOCK_ROWS = 12;

/* `value`, with zeros where `weights` is marked as hidden. */
MHA_INLINE vec unless_hidden(vec weights, vec value) {
    return vec_keep((ivec)((element_bits)weights != HIDDEN_BITS), value);
}

/* Where a block has come to in a and b, and the distances in them. */
typedef struct walk {
    const char *a;
    const real *b;
    int64_t a_row, a_step, b_stride;
    const char *ahead; /* with quads: what to fetch next */
} walk;

typedef struct block_kind {
    mha_guard guard;
    bool quads; /* see quads.h */
} block_kind;

MHA_INLINE vec broadcast_cells(const char *from, bool quads) {
#ifdef vec_broadcast_quad
    if (quads)
        return vec_broadcast_quad(from);
#endif
    (void)quads;
    return vec_broadcast(from);
}

MHA_INLINE void multiply_step(vec sums[][PANEL_VECTORS], walk *w, int rows, int vectors,
                              block_kind kind) {
    const mha_guard guard = kind.guard;
    vec columns[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < vectors; j++)
        columns[j] = vec_load(w->b + j * LANES);
    UNROLLED
    for (int i = 0; i < rows; i++) {
        const vec cell = broadcast_cells(w->a + i * w->a_row, kind.quads);
        const vec marks =
            guard == MHA_GUARD_ZEROS_OF_A ? (vec)((element_bits)cell | HIDDEN_BITS) : cell;
        const bool guards_a = guard == MHA_GUARD_A || guard == MHA_GUARD_ZEROS_OF_A;
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] =
                multiply_add(guard == MHA_GUARD_B ? unless_hidden(columns[j], cell) : cell,
                             guards_a ? unless_hidden(marks, columns[j]) : columns[j], sums[i][j]);
    }
    if (kind.quads && rows > 4) {
        __builtin_prefetch(w->ahead);
        __builtin_prefetch(mha_guess(w->ahead, 64));
        w->ahead = mha_guess(w->ahead, (int64_t)rows * 4 * REAL_BYTES);
    }
    w->a += w->a_step;
    w->b += w->b_stride;
}

/* Sums from zero, and meanwhile fetches the block's share of the queue, if there is one. */
MHA_INLINE void sum_steps(vec sums[][PANEL_VECTORS], walk *w, int64_t steps, int rows, int vectors,
                          block_kind kind, line_queue *queue) {
    UNROLLED
    for (int i = 0; i < rows; i++) {
        UNROLLED
        for (int j = 0; j < vectors; j++)
            sums[i][j] = vec_zero();
    }
    if (queue && queue->next < queue->end) {
        const char **line = queue->next;
        const char **end = queue->next = line + mha_min(queue->quota, queue->end - line);
        for (; end - line > steps; line++)
            __builtin_prefetch(*line, 0, 1);
        steps -= end - line;
        for (; line < end; line++) {
            __builtin_prefetch(*line, 0, 1);
            multiply_step(sums, w, rows, vectors, kind);
        }
    }
    for (; steps > 0; steps--)
        multiply_step(sums, w, rows, vectors, kind);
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
    if (p->bias) {
        const real *bias = (const real *)p->bias + row * p->bias_stride + lane;
        UNROLLED
        for (int i = 0; i < rows; i++, bias += p->bias_stride) {
            UNROLLED
            for (int64_t j = 0; j < vectors; j++)
                sums[i][j] = mha_add_bias(sums[i][j], vec_load(bias + j * LANES));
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

#endif
