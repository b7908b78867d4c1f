/* The softmax rules on doubles, for the work that is done once for each row. */
#ifndef MHA_CPU_SCALAR_SOFTMAX_H
#define MHA_CPU_SCALAR_SOFTMAX_H

#define MHA_SCORE_TYPE double
#define MHA_SCORE_SPLAT(x) ((double)(x))
#define MHA_SCORE_SELECT(condition, a, b) ((condition) ? (a) : (b))
#define MHA_SCORE_EXP(x) ((x) == 0 ? 1 : exp(x))
#define MHA_SCORE_TANH tanh
#include "attention/score.h"

#endif
