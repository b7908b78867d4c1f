/* From scores to weights, a tile at a time. */
#ifndef MHA_KERNELS_SOFTMAX_H
#define MHA_KERNELS_SOFTMAX_H

#include "cpu/kernels/strip.h"

MHA_INLINE vec top_score(const real *scores, const strip *s, vec top) {
    vec tops[4] = {top, top, top, top};
    int64_t i = 0;
    for (; i + 4 <= s->count; i += 4) {
        UNROLLED
        for (int j = 0; j < 4; j++)
            tops[j] = vec_max(tops[j], vec_load(scores + (i + j) * s->step));
    }
    for (; i < s->count; i++)
        tops[0] = vec_max(tops[0], vec_load(scores + i * s->step));
    top = vec_max(vec_max(tops[0], tops[1]), vec_max(tops[2], tops[3]));
    return s->by_row ? vec_splat(vec_max_lane(top)) : top;
}

/* Turns `count` vectors, from number `first` on, into exp(score - shift), and adds them to the sum
 * in order. */
MHA_INLINE vec exponentiate(real *scores, real *cells, int64_t step, int64_t first, int count,
                            vec shift, vec sum, bool careful) {
    vec terms[4] = {0};
    UNROLLED
    for (int i = 0; i < count; i++) {
        const vec score = vec_load(scores + (first + i) * step);
        const vec term = vec_exp_for_cells(score - shift);
        terms[i] = careful ? mark_hidden(score, term) : term;
        sum += term;
    }
#if PAIRED
    if (cells) {
        UNROLLED
        for (int i = 0; i < count; i += 2)
            vec_store(cells + (first / 2 + i / 2) * step, vec_pair_lanes(terms[i], terms[i + 1]));
        return sum;
    }
#endif
    (void)cells;
    UNROLLED
    for (int i = 0; i < count; i++)
        vec_store(scores + (first + i) * step, terms[i]);
    return sum;
}

/* One step of the online softmax: scores become exp(score - top), for the top so far. */
static void softmax_step(const mha_tile *tile, const mha_softmax_state *state, void *stacked) {
    const bool careful = tile->careful;
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        real *scores = (real *)tile->scores + s.offset;
        real *cells = stacked ? (real *)stacked + s.offset : NULL;
        const vec old_top = strip_reals(&s, state->top);
        const vec top = top_score(scores, &s, old_top);
        const vec shift = mha_softmax_shift(top);
        const vec rescale = mha_softmax_rescale(old_top, top);
        vec sum = vec_zero();
        int64_t i = 0;
        for (; !careful && i + 4 <= s.count; i += 4)
            sum = exponentiate(scores, cells, s.step, i, 4, shift, sum, false);
        for (; i + 2 <= s.count; i += 2)
            sum = exponentiate(scores, cells, s.step, i, 2, shift, sum, careful);
        if (i < s.count)
            sum = exponentiate(scores, cells, s.step, i, 1, shift, sum, careful);
        if (s.by_row)
            sum = vec_splat(vec_sum_lanes(sum));
        strip_set_reals(&s, state->top, top);
        strip_set_reals(&s, state->rescale, rescale);
        strip_set_reals(&s, state->sum, vec_fma(strip_reals(&s, state->sum), rescale, sum));
    }
}

#if !PAIRED
/* gain / sum, or 0 for a row that sees nothing. In doubles, for the bits of mha_finish_rows(). */
static void invert_sums(double *factors, const void *sums, int64_t lanes, double gain) {
    for (int64_t lane = 0; lane < lanes; lane += LANES) {
        const vec sum = vec_load((const real *)sums + lane);
        const doubles divisor =
            __builtin_convertvector(vec_select(sum == 0, vec_splat(INFINITY), sum), doubles);
        const doubles result = gain * (1 / divisor);
        memcpy(factors + lane, &result, sizeof result);
    }
}
#endif

#endif
