/* exp and tanh on vectors, and through them the score rules of src/attention/. */
#ifndef MHA_KERNELS_ELEMENTARY_H
#define MHA_KERNELS_ELEMENTARY_H

#include "cpu/kernels/vector.h"

/* Polynomials q, lowest term first, with 2^f = 1 + f q(f) for |f| <= 1/2. */
#if REAL_BYTES == 8
#define EXPONENT_BIAS 1023
#define FRACTION_BITS 52
/* Taylor's: log(2)^k / k!. */
static const real exp_terms[] = {
    0.6931471805599453,     0.2402265069591007,    0.055504108664821576,   0.009618129107628477,
    0.0013333558146428441,  0.0001540353039338161, 1.5252733804059838e-05, 1.3215486790144305e-06,
    1.0178086009239696e-07, 7.054911620801121e-09, 4.44553827187081e-10,   2.5678435993488196e-11,
    1.3691488853904124e-12};
#define tanh_terms exp_terms
#else
#define EXPONENT_BIAS 127
#define FRACTION_BITS 23
/* Minimax fits: within 1e-7 of 2^f, and within 2e-8 of q itself, as tanh needs near 0. */
static const real exp_terms[] = {0.693146978F, 0.240222421F, 0.0555073374F, 0.00967151281F,
                                 0.00132647272F};
static const real tanh_terms[] = {0.693147188F,   0.240226498F,   0.0555035743F,
                                  0.00961823749F, 0.00133907356F, 0.000154035127F};
#endif

#define TERMS(terms) terms, (int)(sizeof(terms) / sizeof(real))

MHA_INLINE vec polynomial(const real *terms, int count, vec x) {
    vec sum = vec_splat(terms[count - 1]);
    UNROLLED
    for (int i = count - 2; i >= 0; i--)
        sum = vec_fma(sum, x, vec_splat(terms[i]));
    return sum;
}

/* exp(x) = power * 2^fraction, for x <= 0. Where exp(x) is subnormal, power is exactly 0. */
MHA_INLINE vec split_exp(vec x, vec *fraction) {
    /* Adding this rounds to an integer, and leaves it in the low bits as a biased exponent. */
    const real rounder = (real)(INT64_C(3) << (FRACTION_BITS - 1)) + EXPONENT_BIAS;
    const vec log2_e = vec_splat((real)1.4426950408889634);
    x = vec_max(vec_splat((real)(-EXPONENT_BIAS * 0.6931471805599453)), x);
    const vec rounded = vec_fma(x, log2_e, vec_splat(rounder));
    *fraction = vec_fma(x, log2_e, rounder - rounded);
    return (vec)((uvec)rounded << FRACTION_BITS);
}

MHA_INLINE vec exp_from(const real *terms, int count, vec x) {
    vec fraction;
    const vec power = split_exp(x, &fraction);
    return vec_fma(polynomial(terms, count, fraction), fraction * power, power);
}

MHA_INLINE vec vec_exp(vec x) {
    return exp_from(TERMS(exp_terms), x);
}

/* For a result that becomes a cell. A bf16 is rounded by up to 4e-3, so there 1e-4 will do. */
MHA_INLINE vec vec_exp_for_cells(vec x) {
    static const real short_terms[] = {0.69328293F, 0.24221096F, 0.05500893F};
    return PAIRED ? exp_from(TERMS(short_terms), x) : vec_exp(x);
}

/* From m = exp(-2|x|) - 1, which keeps its relative precision near 0. */
MHA_INLINE vec vec_tanh(vec x) {
    vec fraction;
    const vec power = split_exp(vec_abs(x) * -2, &fraction);
    const vec m = vec_fma(polynomial(TERMS(tanh_terms), fraction) * fraction, power, power - 1);
    return vec_select(SIGN_BIT, x, m / (m + 2));
}

#define MHA_SCORE_TYPE vec
#define MHA_SCORE_SPLAT vec_splat
#define MHA_SCORE_SELECT vec_select
#define MHA_SCORE_EXP vec_exp
#define MHA_SCORE_TANH vec_tanh
#include "attention/score.h"

#endif
