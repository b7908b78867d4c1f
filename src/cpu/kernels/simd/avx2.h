/* AVX2 with FMA and F16C: 16 registers, 12 of them accumulators. */
#ifndef MHA_SIMD_AVX2_H
#define MHA_SIMD_AVX2_H

#include <immintrin.h>

#define VECTOR_BYTES 32
#define PANEL_VECTORS 2
#define MICRO_ROWS 6
#define load_first_words(from, mask) _mm256_maskload_epi32((const void *)(from), (__m256i)(mask))

#include "cpu/kernels/simd/short_copy.h"

MHA_INLINE bool vec_any(ivec mask) {
    return !_mm256_testz_si256((__m256i)mask, (__m256i)mask);
}

/* The early stages stay inside the 128-bit halves, where shuffles are cheap. */
#if REAL_BYTES == 8

#define vec_fma(a, b, c) ((vec)_mm256_fmadd_pd(a, b, c))
#define vec_max _mm256_max_pd

MHA_INLINE vec vec_evens(vec a, vec b, int stage) {
    return stage < 1 ? _mm256_unpacklo_pd(a, b) : _mm256_permute2f128_pd(a, b, 0x20);
}

MHA_INLINE vec vec_odds(vec a, vec b, int stage) {
    return stage < 1 ? _mm256_unpackhi_pd(a, b) : _mm256_permute2f128_pd(a, b, 0x31);
}

#else

#define vec_fma(a, b, c) ((vec)_mm256_fmadd_ps(a, b, c))
#define vec_max _mm256_max_ps

MHA_INLINE vec vec_evens(vec a, vec b, int stage) {
    return stage < 2 ? _mm256_shuffle_ps(a, b, 0x88) : _mm256_permute2f128_ps(a, b, 0x20);
}

MHA_INLINE vec vec_odds(vec a, vec b, int stage) {
    return stage < 2 ? _mm256_shuffle_ps(a, b, 0xdd) : _mm256_permute2f128_ps(a, b, 0x31);
}

/* The broadcast is free with the load, so this is one operation; widening and shifting are two. */
MHA_INLINE vec load_bf16(const char *from) {
    const uvec bytes = (uvec){0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
    return (vec)_mm256_shuffle_epi8(
        _mm256_broadcastsi128_si256(_mm_loadu_si128((const void *)from)), (__m256i)bytes);
}

MHA_INLINE void store_u16(char *to, uvec x) {
    const __m128i low = _mm256_castsi256_si128((__m256i)x);
    _mm_storeu_si128((void *)to, _mm_packus_epi32(low, _mm256_extracti128_si256((__m256i)x, 1)));
}

MHA_INLINE ivec load_i8(const char *from) {
    int64_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return (ivec)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(bytes));
}

MHA_INLINE vec load_f16(const char *from) {
    return _mm256_cvtph_ps(_mm_loadu_si128((const void *)from));
}

MHA_INLINE void store_f16(char *to, vec wide) {
    _mm_storeu_si128((void *)to, _mm256_cvtps_ph(wide, _MM_FROUND_TO_NEAREST_INT));
}

#endif
#endif
