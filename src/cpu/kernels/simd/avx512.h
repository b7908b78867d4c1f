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

/* The early stages stay inside the 128-bit quarters, where shuffles are cheap. */
#define even_quarters(a, b) ((vec)_mm512_shuffle_i32x4((__m512i)(a), (__m512i)(b), 0x88))
#define odd_quarters(a, b) ((vec)_mm512_shuffle_i32x4((__m512i)(a), (__m512i)(b), 0xdd))

#if REAL_BYTES == 8

#define vec_fma(a, b, c) ((vec)_mm512_fmadd_pd(a, b, c))
#define vec_max _mm512_max_pd
#define vec_round(x) ((vec)_mm512_roundscale_pd(x, _MM_FROUND_NO_EXC))
#define vec_scale_by_power(x, power) ((vec)_mm512_scalef_pd(x, power))

MHA_INLINE vec vec_evens(vec a, vec b, int stage) {
    return stage < 1 ? (vec)_mm512_unpacklo_pd(a, b) : even_quarters(a, b);
}

MHA_INLINE vec vec_odds(vec a, vec b, int stage) {
    return stage < 1 ? (vec)_mm512_unpackhi_pd(a, b) : odd_quarters(a, b);
}

#else

#define vec_fma(a, b, c) ((vec)_mm512_fmadd_ps(a, b, c))
#define vec_max _mm512_max_ps
#define vec_round(x) ((vec)_mm512_roundscale_ps(x, _MM_FROUND_NO_EXC))
#define vec_scale_by_power(x, power) ((vec)_mm512_scalef_ps(x, power))

MHA_INLINE vec vec_evens(vec a, vec b, int stage) {
    return stage < 2 ? (vec)_mm512_shuffle_ps(a, b, 0x88) : even_quarters(a, b);
}

MHA_INLINE vec vec_odds(vec a, vec b, int stage) {
    return stage < 2 ? (vec)_mm512_shuffle_ps(a, b, 0xdd) : odd_quarters(a, b);
}

#define vec_permute(x, lanes) ((vec)_mm512_permutexvar_ps((__m512i)(lanes), x))
#define vec_broadcast_quad(from) ((vec)_mm512_broadcast_f32x4(_mm_loadu_ps((const void *)(from))))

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

#define LANE_NUMBERS ((ivec){0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15})

/* Rounds to bf16: cells (a0, b0), (a1, b1), ... */
MHA_INLINE vec vec_pair_lanes(vec a, vec b) {
    const ivec words = LANE_NUMBERS | (LANE_NUMBERS + LANES) << 16;
    return (vec)_mm512_permutexvar_epi16((__m512i)words, (__m512i)vec_pair_neighbours(a, b));
}

/* The same cells from half of each of two vectors of bf16. */
MHA_INLINE vec vec_pair_halves(vec a, vec b, int half) {
    const ivec first = LANE_NUMBERS + half * LANES;
    return (vec)_mm512_permutex2var_epi16((__m512i)a, (__m512i)(first | (first + 2 * LANES) << 16),
                                          (__m512i)b);
}

MHA_INLINE vec load_half(const char *from) {
    return (vec)_mm512_castsi256_si512(_mm256_loadu_si256((const void *)from));
}

#endif
#endif
