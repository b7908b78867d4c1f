/* The softmax rules on doubles, for the work that is done once for each row. */
#ifndef MHA_CPU_SCALAR_SOFTMAX_H
#define MHA_CPU_SCALAR_SOFTMAX_H

#define MHA_SCORE_TYPE double
#define MHA_SCORE_SPLAT(x) ((double)(x))
#define MHA_SCORE_SELECT(condition, a, b) ((condition) ? (a) : (b))
#define MHA_SCORE_EXP(x) ((x) == 0 ? 1 : exp(x))
#define MHA_SCORE_TANH tanh
#include "attention/score.h"

#include "base/dtype.h"

/* A row of a normalizer, whose two numbers lie `step` bytes apart. */

MHA_INLINE mha_softmax mha_load_softmax(const char *row, int64_t step, mha_dtype dtype) {
    return (mha_softmax){mha_load_number(row, dtype), mha_load_number(row + step, dtype)};
}

MHA_INLINE void mha_store_softmax(char *row, int64_t step, mha_dtype dtype, mha_softmax softmax) {
    /* Among zeros of both signs, which one comes out on top depends on the path. */
    mha_store_number(row, dtype, softmax.top + 0);
    mha_store_number(row + step, dtype, softmax.sum);
}

#endif
