/* The dropout generator. Whether a weight is kept is a pure function of (seed, sequence, head,
 * query, key), so forward, backward and returned weights agree in any order of work.
 *
 * Each row draws 64 well-mixed bits once. Each weight then costs two 32-bit multiplies, which
 * SIMD lanes do several times faster than the wide multiplies of Philox. */
#ifndef MHA_ATTENTION_DROPOUT_H
#define MHA_ATTENTION_DROPOUT_H

#include "base/inline.h"

typedef struct mha_dropout_row {
    uint32_t start, salt;
} mha_dropout_row;

/* The output function of SplitMix64. */
MHA_INLINE uint64_t mha_mix64(uint64_t x) {
    x += UINT64_C(0x9e3779b97f4a7c15);
    x = (x ^ (x >> 30)) * UINT64_C(0xbf58476d1ce4e5b9);
    x = (x ^ (x >> 27)) * UINT64_C(0x94d049bb133111eb);
    return x ^ (x >> 31);
}

MHA_INLINE mha_dropout_row mha_dropout_row_at(uint64_t seed, int64_t sequence, int64_t head,
                                              int64_t query) {
    const uint64_t of_sequence = mha_mix64(mha_mix64(seed) ^ (uint64_t)sequence);
    const uint64_t bits = mha_mix64(of_sequence ^ ((uint64_t)head << 32 | (uint64_t)query));
    const mha_dropout_row row = {(uint32_t)bits, (uint32_t)(bits >> 32)};
    return row;
}

/* Sets `draw` to 31 random bits. A macro, so that it serves uint32_t and vectors of them. */
#define MHA_DROPOUT_DRAW(draw, start, salt, key)                                                   \
    do {                                                                                           \
        (draw) = (start) + (key) * 0x9e3779b9U;                                                    \
        (draw) = ((draw) ^ ((draw) >> 16)) * 0x21f0aaadU ^ (salt);                                 \
        (draw) = (((draw) ^ ((draw) >> 15)) * 0x735a2d97U) >> 1;                                   \
    } while (0)

/* A weight is kept if its draw, as an int32_t, is above this. */
MHA_INLINE int32_t mha_dropout_threshold(double rate) {
    return (int32_t)((int64_t)(rate * 2147483648.0) - 1);
}

/* What the kept weights are multiplied by. */
MHA_INLINE double mha_dropout_gain(double rate) {
    return rate < 1 ? 1 / (1 - rate) : 0;
}

MHA_INLINE bool mha_dropout_keeps(mha_dropout_row row, uint32_t key, int32_t threshold) {
    uint32_t draw;
    MHA_DROPOUT_DRAW(draw, row.start, row.salt, key);
    return (int32_t)draw > threshold;
}

#endif
