/* Seeded random choices, the same on every platform.
 *
 * C leaves the order of a call's arguments open, so draw at most once in an argument list. */
#ifndef MHA_TESTS_RANDOM_H
#define MHA_TESTS_RANDOM_H

#include <stdint.h>

void random_seed(uint64_t seed);
uint64_t random_bits();
int64_t random_between(int64_t low, int64_t high); /* both included */
double random_uniform(double low, double high);
bool one_in(int64_t n);

#define PICK(...)                                                                                  \
    ((const int64_t[]){                                                                            \
        __VA_ARGS__}[random_bits() % (sizeof((int64_t[]){__VA_ARGS__}) / sizeof(int64_t))])

#endif
