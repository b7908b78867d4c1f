/* Vector operations that every ISA builds the same way from its header in simd/. */
#ifndef MHA_KERNELS_VECTOR_H
#define MHA_KERNELS_VECTOR_H

#include "cpu/kernels/simd/types.h"

/* A lane of these matches a lane of a vec, whatever a real is. */
typedef int32_t i32vec __attribute__((vector_size(LANES * 4)));
typedef uint32_t u32vec __attribute__((vector_size(LANES * 4)));

typedef double doubles __attribute__((vector_size(LANES * 8)));

#define SIGN_BIT ((ivec)vec_splat((real) - 0.0))
constexpr int STAGES = LANES == 16 ? 4 : LANES == 8 ? 3 : LANES == 4 ? 2 : 1;

/* These move bits, which may be a cell and no number, so no arithmetic may touch them. */

/* With memcpy, GCC takes a vector for an integer, and may pass it through the stack. */
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

MHA_INLINE vec vec_load(const void *from) {
    return *(const loose_vec *)from;
}

MHA_INLINE void vec_store(void *to, vec value) {
    *(loose_vec *)to = value;
}

MHA_INLINE vec vec_splat(real x) {
#if LANES == 16
    return (vec){x, x, x, x, x, x, x, x, x, x, x, x, x, x, x, x};
#elif LANES == 8
    return (vec){x, x, x, x, x, x, x, x};
#elif LANES == 4
    return (vec){x, x, x, x};
#else
    return (vec){x, x};
#endif
}

MHA_INLINE vec vec_broadcast(const void *from) {
    real value;
    memcpy(&value, from, sizeof value);
    return vec_splat(value);
}

MHA_INLINE vec vec_zero() {
    return (vec){};
}

MHA_INLINE vec vec_select(ivec mask, vec if_set, vec otherwise) {
    return (vec)(((ivec)if_set & mask) | ((ivec)otherwise & ~mask));
}

MHA_INLINE vec vec_keep(ivec mask, vec value) {
    return (vec)((ivec)value & mask);
}

MHA_INLINE vec vec_abs(vec value) {
    return vec_keep(~SIGN_BIT, value);
}

MHA_INLINE i32vec i32vec_load(const void *from) {
    i32vec value;
    memcpy(&value, from, sizeof value);
    return value;
}

MHA_INLINE i32vec lane_numbers() {
    static const int32_t numbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return i32vec_load(numbers);
}

MHA_INLINE ivec as_mask(i32vec comparison) {
    return __builtin_convertvector(comparison, ivec);
}

MHA_INLINE vec vec_from_doubles(const double *from) {
    doubles wide;
    memcpy(&wide, from, sizeof wide);
    return __builtin_convertvector(wide, vec);
}

/* Sets bits in `flags` if any lane is NaN or infinite. */
MHA_INLINE ivec flag_non_finite(ivec flags, vec value) {
    return flags | (ivec)(value - value); /* NOLINT(misc-redundant-expression) */
}

/* Each stage sends the even lanes of two neighbouring vectors to the first half of the block and
 * their odd lanes to the second. After log2(LANES) of them, rows and columns have swapped. */
MHA_INLINE void vec_transpose(vec block[LANES]) {
    UNROLLED
    for (int stage = 0; stage < STAGES; stage++) {
        vec next[LANES];
        UNROLLED
        for (int64_t i = 0; i < LANES / 2; i++) {
            next[i] = vec_evens(block[2 * i], block[2 * i + 1], stage);
            next[i + LANES / 2] = vec_odds(block[2 * i], block[2 * i + 1], stage);
        }
        UNROLLED
        for (int i = 0; i < LANES; i++)
            block[i] = next[i];
    }
}

/* The two stages from `first` on, for four vectors of 16 lanes. Stages 0 and 1 transpose the lanes
 * within each quarter, and stages 2 and 3 the quarters. */
MHA_INLINE void vec_transpose_four(vec four[4], int first) {
    UNROLLED
    for (int stage = first; stage < first + 2; stage++) {
        const vec next[4] = {vec_evens(four[0], four[1], stage), vec_evens(four[2], four[3], stage),
                             vec_odds(four[0], four[1], stage), vec_odds(four[2], four[3], stage)};
        UNROLLED
        for (int i = 0; i < 4; i++)
            four[i] = next[i];
    }
}

/* Adds up lanes so that each stage merges two vectors into one, until a vector holds LANES sums or
 * only one is left. Each of the `count` is `merged` from so many already. In the end, lane i is the
 * sum of the i-th vector, in the same order for every i. */
MHA_INLINE void vec_fold(vec *block, int count, int merged) {
    UNROLLED
    for (int stage = 0; stage < STAGES; stage++) {
        const int left = 1 << stage < merged ? 0 : count * merged >> (stage + 1);
        UNROLLED
        for (int64_t i = 0; i < left; i++)
            block[i] = vec_evens(block[2 * i], block[2 * i + 1], stage) +
                       vec_odds(block[2 * i], block[2 * i + 1], stage);
    }
}

MHA_INLINE real vec_sum_lanes(vec x) {
    UNROLLED
    for (int stage = 0; stage < STAGES; stage++)
        x = vec_evens(x, x, stage) + vec_odds(x, x, stage);
    return x[0];
}

MHA_INLINE real vec_max_lane(vec x) {
    UNROLLED
    for (int stage = 0; stage < STAGES; stage++)
        x = vec_max(vec_evens(x, x, stage), vec_odds(x, x, stage));
    return x[0];
}

#endif
