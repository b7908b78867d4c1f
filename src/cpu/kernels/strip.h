/* A strip is a run of vectors in a tile, in each of which a lane belongs to the same row: LANES
 * rows of a panel, a key at a time, or one row, LANES keys at a time. Element-wise kernels are
 * written over strips, and so serve both layouts. */
#ifndef MHA_KERNELS_STRIP_H
#define MHA_KERNELS_STRIP_H

#include "attention/dropout.h"
#include "cpu/kernels/elementary.h"

typedef struct strip {
    int64_t row;          /* the first of its rows in the panel */
    int64_t offset, step; /* in reals: of its first vector, and to the next */
    int64_t count;        /* of vectors */
    i32vec keys;          /* in the first vector */
    int32_t key_step;
    bool by_row;
} strip;

MHA_INLINE int64_t strip_count(const mha_tile *tile) {
    return tile->by_row ? tile->panel->rows : tile->panel->lanes / LANES;
}

MHA_INLINE strip strip_at(const mha_tile *tile, int64_t index) {
    const int64_t keys = mha_range_length(tile->keys);
    const i32vec first = (i32vec){} + (int32_t)tile->keys.begin;
    if (tile->by_row)
        return (strip){index,
                       index * tile->stride,
                       LANES,
                       mha_ceil_div(keys, LANES),
                       first + lane_numbers(),
                       LANES,
                       true};
    return (strip){index * LANES, index * LANES, tile->stride, keys, first, 1, false};
}

/* The strip's entries of an array that has one for each row. */

MHA_INLINE i32vec strip_ints(const strip *s, const void *of_rows) {
    const int32_t *entry = (const int32_t *)of_rows + s->row;
    return s->by_row ? (i32vec){} + *entry : i32vec_load(entry);
}

MHA_INLINE vec strip_reals(const strip *s, const void *of_rows) {
    const real *entry = (const real *)of_rows + s->row;
    return s->by_row ? vec_splat(*entry) : vec_load(entry);
}

MHA_INLINE vec strip_doubles(const strip *s, const double *of_rows) {
    return s->by_row ? vec_splat((real)of_rows[s->row]) : vec_from_doubles(of_rows + s->row);
}

MHA_INLINE void strip_set_reals(const strip *s, void *of_rows, vec value) {
    if (s->by_row)
        ((real *)of_rows)[s->row] = value[0];
    else
        vec_store((real *)of_rows + s->row, value);
}

typedef struct strip_dropout {
    u32vec start, salt;
    int32_t threshold;
} strip_dropout;

MHA_INLINE strip_dropout strip_dropout_of(const strip *s, const mha_panel *panel, double rate) {
    return (strip_dropout){(u32vec)strip_ints(s, panel->dropout_start),
                           (u32vec)strip_ints(s, panel->dropout_salt), mha_dropout_threshold(rate)};
}

MHA_INLINE ivec dropout_keeps(const strip_dropout *dropout, i32vec keys) {
    u32vec draw;
    MHA_DROPOUT_DRAW(draw, dropout->start, dropout->salt, (u32vec)keys);
    return as_mask((i32vec)draw > dropout->threshold);
}

/* Gives -0.0 to the hidden pairs, and to no others: see mha_guard. */
MHA_INLINE vec mark_hidden(vec score, vec value) {
    return vec_select(score == MHA_HIDDEN, (vec)SIGN_BIT, value + 0);
}

#endif
