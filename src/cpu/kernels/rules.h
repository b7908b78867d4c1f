/* What the options do to a tile: the rules that turn dot products into scores, and dropout. */
#ifndef MHA_KERNELS_RULES_H
#define MHA_KERNELS_RULES_H

#include "cpu/kernels/strip.h"

MHA_INLINE void apply_softcap(real *scores, const strip s, double softcap, real *slopes) {
    const vec cap = vec_splat((real)softcap);
    const vec inverse_cap = vec_splat((real)(1 / softcap));
    for (int64_t i = 0, at = s.offset; i < s.count; i++, at += s.step) {
        const vec capped = mha_softcap(vec_load(scores + at), cap, inverse_cap);
        vec_store(scores + at, capped);
        /* A NaN here may yet be hidden; if not, the weight that it multiplies is NaN too. */
        const vec slope = mha_softcap_slope(capped, inverse_cap);
        if (slopes)
            vec_store(slopes + at, vec_keep(slope > 0, slope));
    }
}

MHA_INLINE void apply_alibi(real *scores, const strip s, const mha_panel *panel) {
    const vec slope = strip_doubles(&s, panel->slope);
    u32vec distance = (u32vec)strip_ints(&s, panel->position) - (u32vec)s.keys;
    for (int64_t i = 0, at = s.offset; i < s.count;
         i++, at += s.step, distance -= (uint32_t)s.key_step)
        vec_store(scores + at, mha_alibi(vec_load(scores + at), slope,
                                         __builtin_convertvector((i32vec)distance, vec)));
}

/* It is the same for every lane, so it can take the tile in the order of memory. */
MHA_INLINE void apply_bias(const mha_tile *tile, const real *bias, int64_t bias_stride) {
    const int64_t keys = mha_range_length(tile->keys), stride = tile->stride;
    const int64_t lines = tile->by_row ? tile->panel->rows : keys;
    const int64_t width = tile->by_row ? keys : tile->panel->lanes;
    real *scores = tile->scores;
    for (int64_t line = 0; line < lines; line++, scores += stride, bias += bias_stride)
        for (int64_t at = 0; at < width; at += LANES)
            vec_store(scores + at, mha_add_bias(vec_load(scores + at), vec_load(bias + at)));
}

/* Hides what lies outside each row's range, in the vectors [from, to) of a strip. */
MHA_INLINE void apply_ranges(real *scores, const strip s, const mha_tile *tile, int64_t from,
                             int64_t to) {
    const i32vec begin = strip_ints(&s, tile->panel->begin);
    const i32vec end = strip_ints(&s, tile->panel->end);
    const int32_t tile_end = (int32_t)tile->keys.end;
    i32vec keys = s.keys + (int32_t)from * s.key_step;
    for (int64_t i = from; i < to; i++, keys += s.key_step) {
        real *at = scores + s.offset + i * s.step;
        const ivec visible = as_mask((keys >= begin) & (keys < end) & (keys < tile_end));
        vec_store(at, vec_select(visible, vec_load(at), MHA_HIDDEN));
    }
}

/* Backward also wants the `slopes` of the softcap. */
static void apply_rules(const mha_tile *tile, const mha_problem *problem, const void *bias,
                        int64_t bias_stride, void *slopes) {
    real *scores = tile->scores;
    const mha_range clear = mha_range_overlap(tile->panel->clear, tile->keys);
    int64_t clear_from = 0;
    int64_t clear_to = 0;
    if (!mha_range_is_empty(clear)) {
        clear_from = clear.begin - tile->keys.begin;
        clear_to = clear.end - tile->keys.begin;
    }
    if (tile->by_row) {
        clear_from = mha_ceil_div(clear_from, LANES);
        clear_to = mha_max(clear_to / LANES, clear_from);
    }
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        if (problem->softcap > 0)
            apply_softcap(scores, s, problem->softcap, slopes);
        if (problem->alibi.given)
            apply_alibi(scores, s, tile->panel);
    }
    if (bias)
        apply_bias(tile, bias, bias_stride);
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        apply_ranges(scores, s, tile, 0, clear_from);
        apply_ranges(scores, s, tile, clear_to, s.count);
    }
}

/* Zeroes the dropped weights, leaving the marks of hidden pairs, and scales the others. */
static void drop(const mha_tile *tile, double rate, double gain) {
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        const strip_dropout dropout = strip_dropout_of(&s, tile->panel, rate);
        real *at = (real *)tile->scores + s.offset;
        i32vec keys = s.keys;
        for (int64_t i = 0; i < s.count; i++, at += s.step, keys += s.key_step)
            vec_store(at, vec_load(at) *
                              vec_keep(dropout_keeps(&dropout, keys), vec_splat((real)gain)));
    }
}

#endif
