/* Plain C on 16-byte vectors, which the compiler maps to whatever the target has. */
#ifndef MHA_SIMD_PORTABLE_H
#define MHA_SIMD_PORTABLE_H

#define VECTOR_BYTES 16
#define PANEL_VECTORS 2
#define MICRO_ROWS 4

#include "cpu/kernels/simd/short_copy.h"

MHA_INLINE vec vec_fma(vec a, vec b, vec c) {
    return a * b + c;
}

MHA_INLINE vec vec_max(vec a, vec b) {
    const ivec greater = a > b;
    return (vec)(((ivec)a & greater) | ((ivec)b & ~greater));
}

MHA_INLINE bool vec_any(ivec mask) {
    uint64_t halves[2];
    memcpy(halves, &mask, sizeof halves);
    return (halves[0] | halves[1]) != 0;
}

#if REAL_BYTES == 8

#define vec_evens(a, b, stage) ((vec){(a)[0], (b)[0]})
#define vec_odds(a, b, stage) ((vec){(a)[1], (b)[1]})

#else

#define vec_evens(a, b, stage) ((vec){(a)[0], (a)[2], (b)[0], (b)[2]})
#define vec_odds(a, b, stage) ((vec){(a)[1], (a)[3], (b)[1], (b)[3]})

MHA_INLINE vec load_bf16(const char *from) {
    uint16_t x[LANES];
    memcpy(x, from, sizeof x);
    return (vec)((uvec){x[0], x[1], x[2], x[3]} << 16);
}

MHA_INLINE void store_u16(char *to, uvec x) {
    const uint16_t narrow[LANES] = {(uint16_t)x[0], (uint16_t)x[1], (uint16_t)x[2], (uint16_t)x[3]};
    memcpy(to, narrow, sizeof narrow);
}

MHA_INLINE ivec load_i8(const char *from) {
    const signed char *x = (const signed char *)from;
    return (ivec){x[0], x[1], x[2], x[3]};
}

MHA_INLINE vec load_f16(const char *from) {
    vec wide = {};
    for (int64_t lane = 0; lane < LANES; lane++)
        wide[lane] = (real)mha_load_number(from + 2 * lane, MHA_F16);
    return wide;
}

MHA_INLINE void store_f16(char *to, vec wide) {
    for (int64_t lane = 0; lane < LANES; lane++)
        mha_store_number(to + 2 * lane, MHA_F16, wide[lane]);
}

#endif
#endif
