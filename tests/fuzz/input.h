/* Turns the fuzzer's bytes into arguments. Zero bytes, as past the end, give a valid call; others
 * add options and faults. A descriptor may be absurd, but never lies about memory that exists. */
#ifndef MHA_FUZZ_INPUT_H
#define MHA_FUZZ_INPUT_H

#include <tensor.h>

void begin_input(const uint8_t *bytes, size_t count);
void end_input(); /* frees every tensor */

/* False once a tensor was valid but too large to build. The call must then be skipped. */
bool input_fits();

/* True while every number is finite and small, so that the reference must agree closely. */
bool input_is_tame();

int64_t choose(int64_t count); /* in [0, count), for a count up to 256 */
bool sometimes();
bool rarely();

/* The value, or rarely a neighbour or an extreme. */
int64_t integer_near(int64_t value);
double real_near(double value);

/* A tensor of about this dtype and shape, in any layout. Integers are about in [low, high]. */
mha_tensor *input(mha_dtype dtype, ref_index shape);
mha_tensor *indices(ref_index shape, int64_t low, int64_t high);
mha_tensor *starts(int64_t sequences, int64_t length);

/* A digest of every tensor's memory, to show that a failed call wrote nothing. */
uint64_t digest();

#endif
