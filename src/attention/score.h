/* How a scaled dot product becomes a score, and how partial softmaxes merge: a template that is
 * written once for scalars and SIMD vectors alike. Define these, then include it once:
 *
 *     MHA_SCORE_TYPE             the type of a score: a float, a double or a vector of them
 *     MHA_SCORE_SPLAT(x)         the scalar x as that type
 *     MHA_SCORE_SELECT(c, a, b)  a where the comparison c holds, else b
 *     MHA_SCORE_EXP(x)           for x <= 0; exactly 0 at -inf and 1 at 0
 *     MHA_SCORE_TANH(x)
 *
 * A score goes through softcap, then ALiBi, then bias. */
#ifndef MHA_ATTENTION_SCORE_H
#define MHA_ATTENTION_SCORE_H

#include <math.h>

#include "base/inline.h"

typedef MHA_SCORE_TYPE mha_score;
#define MHA_HIDDEN MHA_SCORE_SPLAT(-INFINITY)

MHA_INLINE mha_score mha_softcap(mha_score score, mha_score cap, mha_score inverse_cap) {
    return cap * MHA_SCORE_TANH(score * inverse_cap);
}

/* The derivative of mha_softcap(), from its result. */
MHA_INLINE mha_score mha_softcap_slope(mha_score capped, mha_score inverse_cap) {
    const mha_score ratio = capped * inverse_cap;
    return MHA_SCORE_SPLAT(1) - ratio * ratio;
}

/* `distance` is the query's position less the key, of either sign. */
MHA_INLINE mha_score mha_alibi(mha_score score, mha_score slope, mha_score distance) {
    return score - slope * MHA_SCORE_SELECT(distance < MHA_SCORE_SPLAT(0), -distance, distance);
}

/* A bias of -inf hides even a NaN or an infinite score. */
MHA_INLINE mha_score mha_add_bias(mha_score score, mha_score bias) {
    return MHA_SCORE_SELECT(bias == MHA_HIDDEN, bias, score + bias);
}

/* A softmax over some keys: their top score, and the sum of exp(score - top). Over no keys it is
 * {-inf, 0}, and a sink is {logit, 1}. */
typedef struct mha_softmax {
    mha_score top, sum;
} mha_softmax;

/* What to subtract from the scores: the top one, unless that would give -inf - -inf. */
MHA_INLINE mha_score mha_softmax_shift(mha_score top) {
    return MHA_SCORE_SELECT(top == MHA_HIDDEN, MHA_SCORE_SPLAT(0), top);
}

/* The factor that turns a term exp(score - top) into exp(score - new_top). */
MHA_INLINE mha_score mha_softmax_rescale(mha_score top, mha_score new_top) {
    return MHA_SCORE_EXP(top - mha_softmax_shift(new_top));
}

MHA_INLINE mha_softmax mha_softmax_merge(mha_softmax a, mha_softmax b) {
    const mha_score top = MHA_SCORE_SELECT(a.top > b.top, a.top, b.top);
    const mha_softmax both = {top, a.sum * mha_softmax_rescale(a.top, top) +
                                       b.sum * mha_softmax_rescale(b.top, top)};
    return both;
}

/* 1 / sum, or 0 for a query that sees nothing. */
MHA_INLINE mha_score mha_softmax_inverse(mha_score sum) {
    return MHA_SCORE_SELECT(sum == MHA_SCORE_SPLAT(0), sum, MHA_SCORE_SPLAT(1) / sum);
}

#endif
