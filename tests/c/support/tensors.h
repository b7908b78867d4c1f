/* Tensors that live until the current case ends.
 *
 * Each lies flush against an inaccessible page, so a stray access crashes. Every byte starts as
 * 0xff, which is NaN in each float dtype: reading a gap between elements spoils the result, and
 * writing to one fails the case. */
#ifndef MHA_TESTS_TENSORS_H
#define MHA_TESTS_TENSORS_H

#include <tensor.h>

#define SHAPE REF_INDEX

mha_tensor *dense(mha_dtype dtype, ref_index shape);

/* In a random layout: dense, or transposed, padded, reversed, unaligned or any mix of these. */
mha_tensor *strided(mha_dtype dtype, ref_index shape);

/* Zeros, in memory that costs nothing until it is written. Axes past `strides` are dense. */
mha_tensor *sparse(mha_dtype dtype, ref_index shape, ref_index strides);

/* An f64 tensor shaped like `like`, for the reference to write; null for null. */
mha_tensor *expected_like(const mha_tensor *like);

/* A tensor of the same dtype and shape, unwritten; null for null. */
mha_tensor *blank_like(const mha_tensor *like);

/* These return their first argument. */
mha_tensor *filled(mha_tensor *tensor, double value);
mha_tensor *uniform(mha_tensor *tensor, double low, double high);
mha_tensor *noise(mha_tensor *tensor, double deviation);
mha_tensor *integers(mha_tensor *tensor, int64_t low, int64_t high);
mha_tensor *copied(mha_tensor *tensor, const mha_tensor *source); /* converts and broadcasts */

mha_tensor *list_of(mha_dtype dtype, int64_t count, const double *values);
#define LIST(dtype, ...)                                                                           \
    list_of(dtype, sizeof((double[]){__VA_ARGS__}) / sizeof(double), (double[]){__VA_ARGS__})

/* Views. A negative axis counts from the end. */
mha_tensor *view(const mha_tensor *tensor);
mha_tensor *slice(const mha_tensor *tensor, int axis, int64_t start, int64_t length);
mha_tensor *expanded(const mha_tensor *tensor, ref_index shape); /* with strides of zero */

/* Makes a write to any tensor made so far a crash. */
void protect_tensors();

/* Zeroed memory with the same lifetime. */
void *scratch(size_t bytes);

/* Adds the dtype, shape and strides to the description of the case; nothing for null. */
void describe_tensor(const char *name, const mha_tensor *tensor);

mha_dtype accumulator_of(mha_dtype dtype);
mha_dtype random_float_dtype();
mha_dtype random_index_dtype();

/* Whether every element still holds the bytes that it started with. */
bool is_unwritten(const mha_tensor *tensor);

/* For the runner. */
void check_gaps_unwritten();
void release_tensors();

#endif
