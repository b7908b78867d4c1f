#include "base/dtype.h"

#include <math.h>

size_t mha_dtype_size(mha_dtype dtype) {
    return (size_t)mha_element_size(dtype);
}

const char *mha_dtype_name(mha_dtype dtype) {
    static const char *const names[] = {"f32", "bf16", "f16", "f64", "bool", "i8", "i32", "i64"};
    return mha_element_size(dtype) ? names[dtype] : "unknown";
}

static float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

float mha_widen_f16(uint32_t half) {
    const uint32_t sign = (half & 0x8000U) << 16;
    const uint32_t magnitude = half & 0x7fffU;
    if (magnitude < 0x400U) /* subnormal */
        return from_bits(sign | to_bits((float)magnitude * 0x1p-24F));
    const uint32_t exponent_shift = magnitude < 0x7c00U ? 127U - 15U : 255U - 31U;
    return from_bits(sign | ((magnitude << 13) + (exponent_shift << 23)));
}

/* Drops the low `count` bits, to nearest even. */
static uint32_t round_off(uint32_t bits, unsigned count) {
    return (bits + (1U << (count - 1)) - 1U + ((bits >> count) & 1U)) >> count;
}

static uint32_t narrow_f16(float value) {
    const uint32_t sign = (to_bits(value) >> 16) & 0x8000U;
    const float magnitude = fabsf(value);
    if (isnan(value))
        return sign | 0x7e00U;
    if (magnitude >= 65520.0F)
        return sign | 0x7c00U;
    if (magnitude < 0x1p-14F) /* next to 0.5, an f32 has the spacing of an f16 subnormal */
        return sign | (to_bits(magnitude + 0.5F) - to_bits(0.5F));
    return sign | round_off(to_bits(magnitude) - ((127U - 15U) << 23), 13);
}

static uint32_t narrow_bf16(float value) {
    return isnan(value) ? 0x7fc0U : round_off(to_bits(value), 16);
}

void mha_store_number(char *to, mha_dtype dtype, double value) {
    const float single = (float)value;
    if (dtype == MHA_F64) {
        memcpy(to, &value, sizeof value);
    } else if (dtype == MHA_F32) {
        memcpy(to, &single, sizeof single);
    } else {
        const uint16_t half =
            (uint16_t)(dtype == MHA_F16 ? narrow_f16(single) : narrow_bf16(single));
        memcpy(to, &half, sizeof half);
    }
}
