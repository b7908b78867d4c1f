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

/* What a strip's rows bring to each of its vectors. */
typedef struct strip_terms {
    vec shift, inverse, delta, gate, gain;
    strip_dropout dropout;
} strip_terms;

MHA_INLINE strip_terms terms_of(const mha_tile *tile, const mha_problem *problem,
                                const mha_tile_gradient *g, const strip *s, bool drops) {
    strip_dropout dropout = {.threshold = 0};
    if (drops)
        dropout = strip_dropout_of(s, tile->panel, problem->dropout);
    return (strip_terms){mha_softmax_shift(strip_reals(s, g->top)),
                         strip_reals(s, g->inverse),
                         strip_reals(s, g->delta),
                         problem->gates.given ? strip_doubles(s, tile->panel->gate) : vec_splat(1),
                         vec_splat((real)mha_dropout_gain(problem->dropout)),
                         dropout};
}

typedef struct differentiated {
    vec weight, d_score; /* g W and dS */
} differentiated;

/* `plain` promises no gate and no dW, which makes the common loop a short one. */
MHA_INLINE differentiated differentiate(const strip_terms *t, vec score, vec d_heads, vec d_weight,
                                        i32vec keys, bool drops, bool plain) {
    const vec softmax = vec_exp(score - t->shift) * t->inverse;
    vec weight = plain ? softmax : softmax * t->gate;
    vec d_softmax = plain ? d_heads : d_heads * t->gate + d_weight;
    if (drops) {
        const vec kept = vec_keep(dropout_keeps(&t->dropout, keys), t->gain);
        weight *= kept;
        d_softmax *= kept;
    }
    return (differentiated){weight, softmax * (d_softmax - t->delta)};
}

#if PAIRED

/* `count` keys, one or two, from number `first` on, in `width` strips, one or two. A row of cells
 * takes the place of reals that were read before. */
MHA_INLINE void pair_gradients(const mha_tile *tile, const mha_tile_gradient *g, const strip *s,
                               const strip_terms *terms, int64_t first, int count, int width,
                               bool drops) {
    differentiated found[2][2] = {};
    UNROLLED
    for (int64_t i = 0; i < count; i++) {
        real *scores = (real *)tile->scores + (first + i) * s->step;
        real *gradient = (real *)g->gradient + (first + i) * s->step;
        UNROLLED
        for (int64_t j = 0; j < width; j++)
            found[i][j] = differentiate(&terms[j], vec_load(scores + s->offset + j * LANES),
                                        vec_load(gradient + s->offset + j * LANES), vec_zero(),
                                        s->keys + (int32_t)(first + i), drops, true);
        vec_store(scores + s->offset / 2,
                  vec_pair_neighbours(found[i][0].weight, found[i][1].weight));
        vec_store(gradient + s->offset / 2,
                  vec_pair_neighbours(found[i][0].d_score, found[i][1].d_score));
    }
    UNROLLED
    for (int64_t j = 0; j < width; j++)
        vec_store((real *)g->stacked + first / 2 * s->step + s->offset + j * LANES,
                  vec_pair_lanes(found[0][j].d_score, found[1][j].d_score));
}

MHA_INLINE void strips_gradient(const mha_tile *whole_tile, const mha_problem *problem,
                                const mha_tile_gradient *gradient, int64_t index, int width,
                                bool drops) {
    const mha_tile tile = *whole_tile;
    const mha_tile_gradient g = *gradient;
    const strip s = strip_at(&tile, index), last = strip_at(&tile, index + width - 1);
    const strip_terms terms[2] = {terms_of(&tile, problem, &g, &s, drops),
                                  terms_of(&tile, problem, &g, &last, drops)};
    for (int64_t i = 0; i + 2 <= s.count; i += 2)
        pair_gradients(&tile, &g, &s, terms, i, 2, width, drops);
    if (s.count % 2)
        pair_gradients(&tile, &g, &s, terms, s.count - 1, 1, width, drops);
}

static void softmax_gradient(const mha_tile *tile, const mha_problem *problem,
                             const mha_tile_gradient *gradient) {
    const bool drops = problem->dropout > 0;
    for (int64_t index = 0; index < strip_count(tile); index += 2) {
        if (index + 1 == strip_count(tile))
            strips_gradient(tile, problem, gradient, index, 1, drops);
        else if (drops)
            strips_gradient(tile, problem, gradient, index, 2, true);
        else
            strips_gradient(tile, problem, gradient, index, 2, false);
    }
}

#else

MHA_INLINE void strip_gradient(const mha_tile *tile, const mha_problem *problem,
                               const mha_tile_gradient *g, const strip s, bool drops, bool plain) {
    real *scores = tile->scores;
    real *gradient = g->gradient;
    const real *of_weights = plain ? nullptr : g->of_weights;
    const bool careful = !plain && tile->careful;
    const strip_terms terms = terms_of(tile, problem, g, &s, drops);
    i32vec keys = s.keys;
    for (int64_t i = 0, at = s.offset; i < s.count; i++, at += s.step, keys += s.key_step) {
        const vec score = vec_load(scores + at);
        const vec d_weight = of_weights ? vec_load(of_weights + at) : (vec)SIGN_BIT;
        const differentiated found =
            differentiate(&terms, score, vec_load(gradient + at), d_weight, keys, drops, plain);
        vec_store(scores + at, careful ? mark_hidden(score, found.weight) : found.weight);
        vec_store(gradient + at, careful ? mark_hidden(score, found.d_score) : found.d_score);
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
#endif
