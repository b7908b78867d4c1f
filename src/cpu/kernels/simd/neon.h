/* AArch64 NEON: 32 registers, 24 of them accumulators. */
#ifndef MHA_SIMD_NEON_H
#define MHA_SIMD_NEON_H

#include <arm_neon.h>

#define VECTOR_BYTES 16
#define PANEL_VECTORS 4
#define MICRO_ROWS 6

#include "cpu/kernels/simd/short_copy.h"

MHA_INLINE bool vec_any(ivec mask) {
    return vmaxvq_u32((uint32x4_t)mask) != 0;
}

#if REAL_BYTES == 8

#define vec_fma(a, b, c) ((vec)vfmaq_f64(c, a, b))
#define vec_max vmaxq_f64
#define vec_evens(a, b, stage) vuzp1q_f64(a, b)
#define vec_odds(a, b, stage) vuzp2q_f64(a, b)

#else

#define vec_fma(a, b, c) ((vec)vfmaq_f32(c, a, b))
#define vec_max vmaxq_f32
#define vec_evens(a, b, stage) vuzp1q_f32(a, b)
#define vec_odds(a, b, stage) vuzp2q_f32(a, b)

/* Memory moves as bytes, which need no alignment. */

MHA_INLINE vec load_bf16(const char *from) {
    return (vec)vshll_n_u16(vreinterpret_u16_u8(vld1_u8((const uint8_t *)from)), 16);
}

MHA_INLINE void store_u16(char *to, uvec x) {
    vst1_u8((uint8_t *)to, vreinterpret_u8_u16(vmovn_u32(x)));
}

MHA_INLINE ivec load_i8(const char *from) {
    uint32_t bytes;
    memcpy(&bytes, from, sizeof bytes);
    return vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(bytes))));
}

MHA_INLINE vec load_f16(const char *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8((const uint8_t *)from)));
}

MHA_INLINE void store_f16(char *to, vec wide) {
    vst1_u8((uint8_t *)to, vreinterpret_u8_f16(vcvt_f16_f32(wide)));
}

#endif
#endif
