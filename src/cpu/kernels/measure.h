/* Final weights, and what the head statistics sum over them. Tiles here lie as [key][lane]. */
#ifndef MHA_KERNELS_MEASURE_H
#define MHA_KERNELS_MEASURE_H

#include "cpu/kernels/strip.h"

MHA_INLINE void add_to_sums(mha_measures *measures, const strip *s, mha_measure which, vec sum) {
    doubles total;
    memcpy(&total, &measures->sums[which][s->row], sizeof total);
    total += __builtin_convertvector(sum, doubles);
    memcpy(&measures->sums[which][s->row], &total, sizeof total);
}

/* Sums weights over some of the keys, and counts the visible ones among those. */
typedef struct tally {
    vec weight;
    ivec keys;
} tally;

MHA_INLINE void tally_add(tally *to, ivec chosen, vec weight) {
    to->weight += vec_keep(chosen, weight);
    to->keys -= chosen & ((ivec)weight != SIGN_BIT);
}

MHA_INLINE void tally_store(mha_measures *measures, const strip *s, const tally *from,
                            mha_measure weight, mha_measure keys) {
    add_to_sums(measures, s, weight, from->weight);
    add_to_sums(measures, s, keys, __builtin_convertvector(from->keys, vec));
}

MHA_INLINE void measure_positions(const mha_tile *tile, const strip s, mha_measures *measures) {
    const real *weights = (const real *)tile->scores + s.offset;
    const ivec all = ~(ivec){};
    tally every = {};
    tally sink = {};
    vec distance = vec_zero();
    u32vec back = (u32vec)strip_ints(&s, tile->panel->position) - (u32vec)s.keys;
    for (int64_t i = 0; i < s.count; i++, back -= 1) {
        const vec weight = vec_load(weights + i * s.step);
        tally_add(&every, all, weight);
        distance += weight * vec_abs(__builtin_convertvector((i32vec)back, vec));
        if (measures->is_sink[i])
            tally_add(&sink, all, weight);
    }
    tally_store(measures, &s, &every, MHA_SUM_WEIGHT, MHA_SUM_VISIBLE);
    tally_store(measures, &s, &sink, MHA_SUM_SINK, MHA_SUM_SINK_KEYS);
    add_to_sums(measures, &s, MHA_SUM_DISTANCE, distance);
}

/* A key is a duplicate if it is an earlier copy of the row's token; the key after one induces. */
MHA_INLINE void measure_tokens(const mha_tile *tile, const strip s, mha_measures *measures) {
    const real *weights = (const real *)tile->scores + s.offset;
    const i32vec token = strip_ints(&s, measures->token);
    const i32vec position = strip_ints(&s, tile->panel->position);
    tally duplicate = {};
    tally induction = {};
    i32vec keys = s.keys;
    ivec follows_copy =
        as_mask((token == measures->key_token[0]) & (keys <= position) & (keys > 0));
    for (int64_t i = 0; i < s.count; i++, keys += 1) {
        const vec weight = vec_load(weights + i * s.step);
        const ivec is_copy = as_mask((token == measures->key_token[i + 1]) & (keys < position));
        tally_add(&duplicate, is_copy, weight);
        tally_add(&induction, follows_copy, weight);
        follows_copy = is_copy;
    }
    tally_store(measures, &s, &duplicate, MHA_SUM_DUPLICATE, MHA_SUM_DUPLICATE_KEYS);
    tally_store(measures, &s, &induction, MHA_SUM_INDUCTION, MHA_SUM_INDUCTION_KEYS);
}

/* Does `count` keys of a strip together, so that their exponentials overlap. */
MHA_INLINE vec normalize_keys(real *at, int64_t step, int count, vec shift, vec factor,
                              vec weighted_score) {
    vec terms[MOST_EXPONENTIALS];
    UNROLLED
    for (int64_t i = 0; i < count; i++)
        terms[i] = vec_load(at + i * step) - shift;
    exp_each(TERMS(exp_terms), terms, count);
    UNROLLED
    for (int64_t i = 0; i < count; i++) {
        const vec score = vec_load(at + i * step), weight = terms[i] * factor;
        /* The floor keeps 0 * -inf out; the weight is 0 long before it. */
        weighted_score += weight * vec_max(vec_splat(-EXPONENT_BIAS), score - shift);
        vec_store(at + i * step, mark_hidden(score, weight));
    }
    return weighted_score;
}

/* Scores become weights, with hidden pairs marked. `measures` may be null. */
static void normalize(const mha_tile *tile, const void *top, const void *inverse,
                      mha_measures *measures) {
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        const vec shift = mha_softmax_shift(strip_reals(&s, top));
        const vec factor = strip_reals(&s, inverse);
        real *at = (real *)tile->scores + s.offset;
        vec weighted_score = vec_zero();
        int64_t left = s.count;
        for (; left >= 4; left -= 4, at += 4 * s.step)
            weighted_score = normalize_keys(at, s.step, 4, shift, factor, weighted_score);
        for (; left > 0; left--, at += s.step)
            weighted_score = normalize_keys(at, s.step, 1, shift, factor, weighted_score);
        if (!measures)
            continue;
        add_to_sums(measures, &s, MHA_SUM_WEIGHTED_SCORE, weighted_score);
        measure_positions(tile, s, measures);
        if (measures->has_tokens)
            measure_tokens(tile, s, measures);
    }
}

/* Updates each lane's `count` strongest keys and their weights, both as [place][lane]. Places
 * that are still free hold a weight of -1. */
static void strongest(const mha_tile *tile, int64_t count, int32_t *keys, void *weights) {
    const int64_t lanes = tile->panel->lanes;
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        real *ranked = (real *)weights + s.row;
        for (int64_t i = 0; i < s.count; i++) {
            vec weight = vec_load((const real *)tile->scores + s.offset + i * s.step);
            weight = vec_select((ivec)weight == SIGN_BIT, vec_splat(-1), weight);
            if (!vec_any(weight > vec_load(ranked + (count - 1) * lanes)))
                continue;
            /* Once a lane's newcomer has its place, the entries below move down one. */
            i32vec key = s.keys + (int32_t)i;
            ivec moves = {};
            for (int64_t place = 0; place < count; place++) {
                int32_t *key_at = keys + place * lanes + s.row;
                const vec held = vec_load(ranked + place * lanes);
                moves |= weight > held;
                const i32vec swap =
                    (i32vec_load(key_at) ^ key) & __builtin_convertvector(moves, i32vec);
                const i32vec placed = i32vec_load(key_at) ^ swap;
                memcpy(key_at, &placed, sizeof placed);
                key ^= swap;
                vec_store(ranked + place * lanes, vec_select(moves, weight, held));
                weight = vec_select(moves, held, weight);
            }
        }
    }
}

#endif
