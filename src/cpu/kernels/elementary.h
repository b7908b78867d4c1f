/* exp, log and tanh on vectors, and through them the score rules of src/attention/. */
#ifndef MHA_KERNELS_ELEMENTARY_H
#define MHA_KERNELS_ELEMENTARY_H

#include "cpu/kernels/vector.h"

/* Polynomials q, lowest term first, with 2^f = 1 + f q(f) for |f| <= 1/2. */
#if REAL_BYTES == 8
constexpr int EXPONENT_BIAS = 1023;
constexpr int FRACTION_BITS = 52;
/* Taylor's: log(2)^k / k!. */
static const real exp_terms[] = {
    0.6931471805599453,     0.2402265069591007,    0.055504108664821576,   0.009618129107628477,
    0.0013333558146428441,  0.0001540353039338161, 1.5252733804059838e-05, 1.3215486790144305e-06,
    1.0178086009239696e-07, 7.054911620801121e-09, 4.44553827187081e-10,   2.5678435993488196e-11,
    1.3691488853904124e-12};
#define tanh_terms exp_terms
#else
constexpr int EXPONENT_BIAS = 127;
constexpr int FRACTION_BITS = 23;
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

constexpr real LOG2_E = (real)1.4426950408889634;

/* For x <= 0, exp(x) = scaled_up(2^fraction, power): exactly 0 where that would be subnormal. */
#ifdef vec_scale_by_power
MHA_INLINE vec split_exp(vec x, vec *fraction) {
    const vec power = vec_round(x * LOG2_E);
    *fraction = x * LOG2_E - power; /* NaN at -inf, which the scaling still turns into 0 */
    return power;
}
#define scaled_up vec_scale_by_power
#else
MHA_INLINE vec split_exp(vec x, vec *fraction) {
    /* Adding this rounds to an integer, and leaves it in the low bits as a biased exponent. */
    const real rounder = (real)(INT64_C(3) << (FRACTION_BITS - 1)) + EXPONENT_BIAS;
    x = vec_max(vec_splat((real)(-EXPONENT_BIAS * 0.6931471805599453)), x);
    const vec rounded = vec_fma(x, vec_splat(LOG2_E), vec_splat(rounder));
    *fraction = vec_fma(x, vec_splat(LOG2_E), rounder - rounded);
    return (vec)((uvec)rounded << FRACTION_BITS);
}
#define scaled_up(value, power) ((value) * (power))
#endif

/* A step at a time for all the vectors, so that each has the others to wait behind. */
constexpr int MOST_EXPONENTIALS = 8;
MHA_INLINE void exp_each(const real *terms, int count, vec *x, int vectors) {
    vec fraction[MOST_EXPONENTIALS], sum[MOST_EXPONENTIALS];
    UNROLLED
    for (int i = 0; i < vectors; i++) {
        x[i] = split_exp(x[i], &fraction[i]);
        sum[i] = vec_splat(terms[count - 1]);
    }
    UNROLLED
    for (int term = count - 2; term >= 0; term--) {
        UNROLLED
        for (int i = 0; i < vectors; i++)
            sum[i] = vec_fma(sum[i], fraction[i], vec_splat(terms[term]));
    }
    UNROLLED
    for (int i = 0; i < vectors; i++)
        x[i] = scaled_up(vec_fma(sum[i], fraction[i], vec_splat(1)), x[i]);
}

MHA_INLINE vec vec_exp(vec x) {
    exp_each(TERMS(exp_terms), &x, 1);
    return x;
}

/* For results that become cells. A bf16 is rounded by up to 4e-3, so there 1e-4 will do. */
MHA_INLINE void exp_each_for_cells(vec *x, int vectors) {
    static const real short_terms[] = {0.69328293F, 0.24221096F, 0.05500893F};
    if (PAIRED)
        exp_each(TERMS(short_terms), x, vectors);
    else
        exp_each(TERMS(exp_terms), x, vectors);
}

/* For positive, normal x = 2^power m, with m near 1: log m = 2 atanh((m - 1) / (m + 1)). */
MHA_INLINE vec vec_log(vec x) {
    const ivec power = ((ivec)x - (ivec)vec_splat((real)0.7071067811865476)) >> FRACTION_BITS;
    const vec m = (vec)((uvec)x - ((uvec)power << FRACTION_BITS));
    const vec z = (m - 1) / (m + 1);
    vec series = vec_zero();
    UNROLLED
    for (int odd = REAL_BYTES == 8 ? 21 : 9; odd > 0; odd -= 2)
        series = vec_fma(series, z * z, vec_splat((real)(2.0 / odd)));
    return vec_fma(__builtin_convertvector(power, vec), vec_splat((real)0.6931471805599453),
                   series * z);
}

/* From m = exp(-2|x|) - 1, which keeps its relative precision near 0. */
MHA_INLINE vec vec_tanh(vec x) {
    vec fraction;
    const vec power = split_exp(vec_abs(x) * -2, &fraction);
    const vec m = scaled_up(polynomial(TERMS(tanh_terms), fraction) * fraction, power) +
                  (scaled_up(vec_splat(1), power) - 1);
    return vec_select(SIGN_BIT, x, m / (m + 2));
}

#define MHA_SCORE_TYPE vec
#define MHA_SCORE_SPLAT vec_splat
#define MHA_SCORE_SELECT vec_select
#define MHA_SCORE_EXP vec_exp
#define MHA_SCORE_TANH vec_tanh
#include "attention/score.h"

#endif
