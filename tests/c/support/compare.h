/* Comparisons that fail the case and name the worst element. A null `got` passes. */
#ifndef MHA_TESTS_COMPARE_H
#define MHA_TESTS_COMPARE_H

#include <multihead.h>

/* The largest relative error of one rounding. */
double roundoff(mha_dtype dtype);

/* The largest finite magnitude below 1e20, so not a mask's finite "minus infinity"; 0 for null. */
double largest(const mha_tensor *tensor);

/* The relative error allowed in attention on `dtype`. Its rounding enters through the operands of
 * two products, and the accumulator's through the scores, in proportion to their size. */
double tolerance_for(mha_dtype dtype, double largest_score);

/* |got - expected| <= (tolerance + one rounding of got) * max(|expected|, magnitude), and NaN and
 * Inf in the same places. `expected` broadcasts. */
void check_close(const char *name, const mha_tensor *got, const mha_tensor *expected,
                 double tolerance, double magnitude);

void check_all_near(const char *name, const mha_tensor *got, double expected, double tolerance);
void check_same_bits(const char *name, const mha_tensor *got, const mha_tensor *expected);
bool same_bits(const mha_tensor *a, const mha_tensor *b);

#endif
