/* The softmax's backward step on a tile. With P the softmax, D dropout's 0 or gain, g the head's
 * gate, W = P D the returned weights, and out = g W V:
 *
 *     dP    = D (g dOut V^T + dW)
 *     dS    = P (dP - delta)
 *     delta = dOut . out + dW . W - dLse     for each row
 */
#ifndef MHA_KERNELS_GRADIENT_H
#define MHA_KERNELS_GRADIENT_H

#include "cpu/kernels/strip.h"

/* `plain` promises no gate, no dW and no care, which makes the common loop a short one. */
MHA_INLINE void strip_gradient(const mha_tile *tile, const mha_problem *problem,
                               const mha_tile_gradient *g, const strip s, bool drops, bool plain) {
    real *scores = tile->scores;
    real *gradient = g->gradient;
    const real *of_weights = plain ? NULL : g->of_weights;
    const bool careful = !plain && tile->careful;
    const vec shift = mha_softmax_shift(strip_reals(&s, g->top));
    const vec inverse = strip_reals(&s, g->inverse);
    const vec delta = strip_reals(&s, g->delta);
    const vec gate = problem->gates.given ? strip_doubles(&s, tile->panel->gate) : vec_splat(1);
    const vec gain = vec_splat((real)mha_dropout_gain(problem->dropout));
    const strip_dropout dropout =
        drops ? strip_dropout_of(&s, tile->panel, problem->dropout) : (strip_dropout){0};
    i32vec keys = s.keys;
    for (int64_t i = 0, at = s.offset; i < s.count; i++, at += s.step, keys += s.key_step) {
        const vec score = vec_load(scores + at);
        const vec softmax = vec_exp(score - shift) * inverse;
        vec weight = plain ? softmax : softmax * gate;
        vec d_softmax = plain ? vec_load(gradient + at) : vec_load(gradient + at) * gate;
        if (of_weights)
            d_softmax += vec_load(of_weights + at);
        if (drops) {
            const vec kept = vec_keep(dropout_keeps(&dropout, keys), gain);
            weight *= kept;
            d_softmax *= kept;
        }
        const vec d_score = softmax * (d_softmax - delta);
        vec_store(scores + at, careful ? mark_hidden(score, weight) : weight);
        vec_store(gradient + at, careful ? mark_hidden(score, d_score) : d_score);
    }
}

/* Scores become g W, and dOut V^T becomes dS. */
static void softmax_gradient(const mha_tile *tile, const mha_problem *problem,
                             const mha_tile_gradient *gradient) {
    const bool drops = problem->dropout > 0;
    const bool plain = !problem->gates.given && !gradient->of_weights && !tile->careful;
    for (int64_t index = 0; index < strip_count(tile); index++) {
        const strip s = strip_at(tile, index);
        if (!plain)
            strip_gradient(tile, problem, gradient, s, drops, false);
        else if (drops)
            strip_gradient(tile, problem, gradient, s, true, true);
        else
            strip_gradient(tile, problem, gradient, s, false, true);
    }
}

/* `count` is whole vectors. */
static void multiply_elements(void *reals, const void *factors, int64_t count) {
    for (int64_t i = 0; i < count; i += LANES)
        vec_store((real *)reals + i,
                  vec_load((real *)reals + i) * vec_load((const real *)factors + i));
}

#endif
