/* AVX-512 F, BW, DQ and VL, and BF16 if PAIRED: 32 registers, 24 of them accumulators. */
#ifndef MHA_SIMD_AVX512_H
#define MHA_SIMD_AVX512_H

#include <immintrin.h>

#define VECTOR_BYTES 64
#define PANEL_VECTORS 4
#define MICRO_ROWS 6

#include "cpu/kernels/simd/types.h"

MHA_INLINE bool vec_any(ivec mask) {
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
}

MHA_INLINE vec load_short(const char *from, int64_t bytes) {
    return (vec)_mm512_maskz_loadu_epi8((UINT64_C(1) << bytes) - 1, from);
}

MHA_INLINE void store_short(char *to, vec value, int64_t bytes) {
    _mm512_mask_storeu_epi8(to, (UINT64_C(1) << bytes) - 1, (__m512i)value);
}

#define vec_evens(a, b, stage) pick_lanes(a, (__m512i)EVEN_LANES, b)
#define vec_odds(a, b, stage) pick_lanes(a, (__m512i)(EVEN_LANES + 1), b)

#if REAL_BYTES == 8

#define vec_fma(a, b, c) ((vec)_mm512_fmadd_pd(a, b, c))
#define vec_max _mm512_max_pd
#define pick_lanes _mm512_permutex2var_pd
#define EVEN_LANES ((ivec){0, 2, 4, 6, 8, 10, 12, 14})

#else

#define vec_fma(a, b, c) ((vec)_mm512_fmadd_ps(a, b, c))
#define vec_max _mm512_max_ps
#define pick_lanes _mm512_permutex2var_ps
#define EVEN_LANES ((ivec){0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30})

MHA_INLINE vec load_bf16(const char *from) {
    return (vec)((uvec)_mm512_cvtepu16_epi32(_mm256_loadu_si256((const void *)from)) << 16);
}

MHA_INLINE void store_u16(char *to, uvec x) {
    _mm256_storeu_si256((void *)to, _mm512_cvtepi32_epi16((__m512i)x));
}

MHA_INLINE ivec load_i8(const char *from) {
    return (ivec)_mm512_cvtepi8_epi32(_mm_loadu_si128((const void *)from));
}

MHA_INLINE vec load_f16(const char *from) {
    return _mm512_cvtph_ps(_mm256_loadu_si256((const void *)from));
}

MHA_INLINE void store_f16(char *to, vec wide) {
    _mm256_storeu_si256((void *)to, _mm512_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
}

#endif

#if PAIRED

MHA_INLINE vec vec_dot_pairs(vec a, vec b, vec sum) {
    return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}

/* Rounds to bf16: cells (a0, a1), (a2, a3), ... (b0, b1), ... */
MHA_INLINE vec vec_pair_neighbours(vec a, vec b) {
    return (vec)_mm512_cvtne2ps_pbh(b, a);
}

/* Rounds to bf16: cells (a0, b0), (a1, b1), ... */
MHA_INLINE vec vec_pair_lanes(vec a, vec b) {
    const ivec lane = EVEN_LANES >> 1;
    const ivec words = lane | (lane + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)words, (__m512i)vec_pair_neighbours(a, b));
}

#endif
#endif
