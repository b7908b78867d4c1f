/* From scores to weights, a tile at a time. */
#ifndef MHA_KERNELS_SOFTMAX_H
#define MHA_KERNELS_SOFTMAX_H

#include "cpu/kernels/strip.h"

/* Vectors in flight: enough to hide the latency of exp, and few enough for the registers. */
constexpr int BATCH = PANEL_VECTORS * 2;

/* Raises the tops of `width` neighbouring strips to their scores. */
MHA_INLINE void raise_tops(vec *tops, const real *scores, const strip *s, int64_t left, int width) {
    const int depth = BATCH / 2 / width;
    vec partial[BATCH / 2];
    UNROLLED
    for (int i = 0; i < BATCH / 2; i++)
        partial[i] = tops[i % width];
    for (; left >= depth; left -= depth, scores += depth * s->step) {
        UNROLLED
        for (int64_t i = 0; i < BATCH / 2; i++)
            partial[i] =
                vec_max(partial[i], vec_load(scores + i / width * s->step + i % width * LANES));
    }
    for (; left > 0; left--, scores += s->step) {
        UNROLLED
        for (int64_t i = 0; i < width; i++)
            partial[i] = vec_max(partial[i], vec_load(scores + i * LANES));
    }
    UNROLLED
    for (int i = 0; i < BATCH / 2; i++)
        tops[i % width] = vec_max(tops[i % width], partial[i]);
}

/* Turns `depth` vectors of each strip, from number `first` on, into exp(score - shift), and adds
 * them to the sums in order. */
MHA_INLINE void exponentiate(real *scores, real *cells, int64_t step, int64_t first, int depth,
                             int width, const vec *shifts, vec *sums, bool stacks, bool careful) {
    vec terms[BATCH] = {};
    (void)cells;
    scores += first * step;
    UNROLLED
    for (int64_t i = 0; i < depth * width; i++)
        terms[i] = vec_load(scores + i / width * step + i % width * LANES) - shifts[i % width];
    exp_each_for_cells(terms, depth * width);
    UNROLLED
    for (int64_t i = 0; i < depth * width; i++) {
        real *score = scores + i / width * step + i % width * LANES;
        sums[i % width] += terms[i];
        if (careful)
            terms[i] = mark_hidden(vec_load(score), terms[i]);
        if (!stacks)
            vec_store(score, terms[i]);
    }
#if PAIRED
    UNROLLED
    for (int64_t i = 0; i < (depth + 1) / 2 * width; i++) {
        const int64_t upper = i / width * 2 * width + i % width;
        if (stacks)
            vec_store(cells + (first / 2 + i / width) * step + i % width * LANES,
                      vec_pair_lanes(terms[upper], terms[upper + width]));
    }
#endif
}

MHA_INLINE void step_strips(const mha_tile *tile, const mha_softmax_state *state, void *stacked,
                            int64_t index, int width, bool stacks, bool careful) {
    const strip s = strip_at(tile, index);
    real *scores = (real *)tile->scores + s.offset;
    real *cells = stacks ? (real *)stacked + s.offset : nullptr;
    vec tops[PANEL_VECTORS], shifts[PANEL_VECTORS], sums[PANEL_VECTORS];
    UNROLLED
    for (int64_t j = 0; j < width; j++)
        tops[j] = strip_reals(&s, (real *)state->next_top + j * LANES);
    if (tile->topped.begin > 0)
        raise_tops(tops, scores, &s, tile->topped.begin, width);
    raise_tops(tops, scores + tile->topped.end * s.step, &s, s.count - tile->topped.end, width);
    if (s.by_row)
        tops[0] = vec_splat(vec_max_lane(tops[0]));
    UNROLLED
    for (int64_t j = 0; j < width; j++) {
        real *top = (real *)state->top + j * LANES;
        strip_set_reals(&s, (real *)state->rescale + j * LANES,
                        mha_softmax_rescale(strip_reals(&s, top), tops[j]));
        strip_set_reals(&s, top, tops[j]);
        strip_set_reals(&s, (real *)state->next_top + j * LANES, tops[j]);
        shifts[j] = mha_softmax_shift(tops[j]);
        sums[j] = vec_zero();
    }
    const int depth = careful ? 2 : BATCH / width;
    int64_t i = 0;
    for (; i + depth <= s.count; i += depth)
        exponentiate(scores, cells, s.step, i, depth, width, shifts, sums, stacks, careful);
    for (; depth > 2 && i + 2 <= s.count; i += 2)
        exponentiate(scores, cells, s.step, i, 2, width, shifts, sums, stacks, careful);
    if (i < s.count)
        exponentiate(scores, cells, s.step, i, 1, width, shifts, sums, stacks, careful);
    UNROLLED
    for (int64_t j = 0; j < width; j++) {
        real *sum = (real *)state->sum + j * LANES;
        strip_set_reals(&s, sum,
                        vec_fma(strip_reals(&s, sum),
                                strip_reals(&s, (real *)state->rescale + j * LANES),
                                s.by_row ? vec_splat(vec_sum_lanes(sums[j])) : sums[j]));
    }
}

/* One step of the online softmax: scores become exp(score - top), for the top so far. Strips go
 * side by side, so that the tile is read in order. */
static void softmax_step(const mha_tile *tile, const mha_softmax_state *state, void *stacked) {
    const int64_t count = strip_count(tile);
    int64_t index = 0;
    const bool stacks = PAIRED && stacked;
    if (!tile->by_row && !tile->careful && stacks == PAIRED) {
        for (; index + PANEL_VECTORS <= count; index += PANEL_VECTORS)
            step_strips(tile, state, stacked, index, PANEL_VECTORS, PAIRED, false);
        for (; PANEL_VECTORS > 2 && index + 2 <= count; index += 2)
            step_strips(tile, state, stacked, index, 2, PAIRED, false);
    }
    for (; index < count; index++) {
        if (tile->careful)
            step_strips(tile, state, stacked, index, 1, stacks, true);
        else
            step_strips(tile, state, stacked, index, 1, stacks, false);
    }
}

#if !PAIRED
/* Lets the sinks join, if there are any, and leaves 1 / sum in `rescale`. `factors` complete the
 * outputs, whose terms still count from the top of the keys alone. */
static void close_softmax(double *factors, const mha_softmax_state *state, const void *sinks,
                          int64_t lanes, double gain) {
    for (int64_t lane = 0; lane < lanes; lane += LANES) {
        real *top = (real *)state->top + lane, *sum = (real *)state->sum + lane;
        const mha_softmax keys = {vec_load(top), vec_load(sum)};
        mha_softmax whole = keys;
        vec share = vec_splat((real)gain);
        if (sinks) {
            whole = mha_softmax_merge(
                keys, (mha_softmax){vec_load((const real *)sinks + lane), vec_splat(1)});
            share *= mha_softmax_rescale(keys.top, whole.top);
        }
        const vec inverse = mha_softmax_inverse(whole.sum);
        /* Among zeros of both signs, which one comes out on top depends on the path. */
        vec_store(top, whole.top + 0);
        vec_store(sum, whole.sum);
        vec_store((real *)state->rescale + lane, inverse);
        const doubles wide = __builtin_convertvector(share * inverse, doubles);
        memcpy(factors + lane, &wide, sizeof wide);
    }
}
#endif

#endif
