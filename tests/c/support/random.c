#include "random.h"

static uint64_t state;

void random_seed(uint64_t seed) {
    state = seed;
}

/* SplitMix64. */
uint64_t random_bits() {
    uint64_t x = state += UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

int64_t random_between(int64_t low, int64_t high) {
    return low + (int64_t)(random_bits() % (uint64_t)(high - low + 1));
}

double random_uniform(double low, double high) {
    return low + (high - low) * 0x1p-53 * (double)(random_bits() >> 11);
}

bool one_in(int64_t n) {
    return random_between(1, n) == 1;
}
