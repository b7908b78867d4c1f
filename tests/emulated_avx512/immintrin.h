/* Stands in for <immintrin.h> under MHA_EMULATE_AVX512, so that the AVX-512 kernels can be tested
 * on a CPU without it. SIMDe gives most instructions; those that its 0.7.4 lacks are here. */
#ifndef MHA_EMULATED_IMMINTRIN_H
#include_next <immintrin.h>
#define MHA_EMULATED_IMMINTRIN_H

#include <math.h>
#include <string.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/broadcast.h>
#include <simde/x86/avx512/cast.h>
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/permutex2var.h>
#include <simde/x86/avx512/permutexvar.h>
#include <simde/x86/avx512/shuffle.h>
#include <simde/x86/avx512/test.h>
#include <simde/x86/avx512/unpackhi.h>
#include <simde/x86/avx512/unpacklo.h>

#include "base/dtype.h"

#define EMULATED [[gnu::noinline, maybe_unused]] static

EMULATED __m512i emulated_load_bytes(uint64_t mask, const void *from) {
    char bytes[64] = {};
    __m512i result;
    for (int i = 0; i < 64; i++)
        if (mask >> i & 1)
            bytes[i] = ((const char *)from)[i];
    memcpy(&result, bytes, sizeof result);
    return result;
}

EMULATED void emulated_store_bytes(void *to, uint64_t mask, __m512i value) {
    for (int i = 0; i < 64; i++)
        if (mask >> i & 1)
            ((char *)to)[i] = ((const char *)&value)[i];
}

/* Defines a conversion of 16 lanes, each `x` to `expression`. */
#define EMULATE_CONVERSION(name, to_vector, to_lane, from_vector, from_lane, expression)           \
    EMULATED to_vector name(from_vector source) {                                                  \
        from_lane from[16];                                                                        \
        to_lane to[16];                                                                            \
        to_vector result;                                                                          \
        memcpy(from, &source, sizeof from);                                                        \
        for (int i = 0; i < 16; i++) {                                                             \
            const from_lane x = from[i];                                                           \
            to[i] = (to_lane)(expression);                                                         \
        }                                                                                          \
        memcpy(&result, to, sizeof to);                                                            \
        return result;                                                                             \
    }

static inline uint16_t emulated_bf16(float value) {
    uint16_t bits;
    mha_store_number((char *)&bits, MHA_BF16, value);
    return bits & 0x7f80 ? bits : bits & 0x8000; /* the instruction flushes subnormals */
}

EMULATE_CONVERSION(emulated_widen_u16, __m512i, uint32_t, __m256i, uint16_t, x)
EMULATE_CONVERSION(emulated_widen_i8, __m512i, int32_t, __m128i, int8_t, x)
EMULATE_CONVERSION(emulated_widen_f16, __m512, float, __m256i, uint16_t, _cvtsh_ss(x))
EMULATE_CONVERSION(emulated_narrow_u16, __m256i, uint16_t, __m512i, uint32_t, x)
EMULATE_CONVERSION(emulated_narrow_f16, __m256i, uint16_t, __m512, float, _cvtss_sh(x, 0))
EMULATE_CONVERSION(emulated_narrow_bf16, __m256i, uint16_t, __m512, float, emulated_bf16(x))

/* The second operand fills the low half. */
EMULATED __m512i emulated_narrow_two(__m512 high, __m512 low) {
    const __m256i halves[2] = {emulated_narrow_bf16(low), emulated_narrow_bf16(high)};
    __m512i result;
    memcpy(&result, halves, sizeof result);
    return result;
}

/* As the instruction has it, even NaN becomes 0 at a power of -inf. */
static inline double emulated_scale(double x, double power) {
    return power == -INFINITY ? 0 : x * exp2(power);
}

/* Defines an operation on each lane `x` of one vector and `y` of another. */
#define EMULATE_LANES(name, vector, lane, expression)                                              \
    EMULATED vector name(vector a, vector b) {                                                     \
        for (size_t i = 0; i < sizeof a / sizeof(lane); i++) {                                     \
            const double x = a[i], y = b[i];                                                       \
            (void)y;                                                                               \
            a[i] = (lane)(expression);                                                             \
        }                                                                                          \
        return a;                                                                                  \
    }

EMULATE_LANES(emulated_round_ps, __m512, float, nearbyint(x))
EMULATE_LANES(emulated_round_pd, __m512d, double, nearbyint(x))
EMULATE_LANES(emulated_scale_ps, __m512, float, emulated_scale(x, y))
EMULATE_LANES(emulated_scale_pd, __m512d, double, emulated_scale(x, y))

#undef _mm512_roundscale_ps
#undef _mm512_roundscale_pd
#define _mm512_roundscale_ps(x, rounding) emulated_round_ps(x, x)
#define _mm512_roundscale_pd(x, rounding) emulated_round_pd(x, x)
#define _mm512_scalef_ps emulated_scale_ps
#define _mm512_scalef_pd emulated_scale_pd
#undef _mm512_cvtps_ph
#define _mm512_maskz_loadu_epi8 emulated_load_bytes
#define _mm512_mask_storeu_epi8 emulated_store_bytes
#define _mm512_cvtepu16_epi32 emulated_widen_u16
#define _mm512_cvtepi8_epi32 emulated_widen_i8
#define _mm512_cvtph_ps emulated_widen_f16
#define _mm512_cvtepi32_epi16 emulated_narrow_u16
#define _mm512_cvtps_ph(value, rounding) emulated_narrow_f16(value)
#define _mm512_cvtne2ps_pbh emulated_narrow_two

#endif
