/* The three element types, alone and in the pairs that fragments hold. */
#pragma once

#include <cmath>

#include "base/dtype.h"
#include "cuda/device.cuh"

namespace mha::cuda {

using bf16 = __nv_bfloat16;
using f16 = __half;

/* Pair is two neighbours in memory. The masks cover every element of a 32-bit word. */
template <class T> struct Element;

template <> struct Element<float> {
    using Pair = float2;
    static constexpr uint32_t exponents = 0x7f800000, signs = 0x80000000;
    static MHA_DEVICE float2 widen(Pair pair) {
        return pair;
    }
};

template <> struct Element<bf16> {
    using Pair = uint32_t;
    static constexpr uint32_t exponents = 0x7f807f80, signs = 0x80008000;
    static MHA_DEVICE float2 widen(Pair pair) {
        return {__bfloat162float(__ushort_as_bfloat16(pair & 0xffff)),
                __bfloat162float(__ushort_as_bfloat16(pair >> 16))};
    }
    static MHA_DEVICE Pair narrow(float low, float high) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(low, high);
        return pair.x | static_cast<Pair>(pair.y) << 16;
    }
};

template <> struct Element<f16> {
    using Pair = uint32_t;
    static constexpr uint32_t exponents = 0x7c007c00, signs = 0x80008000;
    static MHA_DEVICE float2 widen(Pair pair) {
        return {__half2float(__ushort_as_half(pair & 0xffff)),
                __half2float(__ushort_as_half(pair >> 16))};
    }
    static MHA_DEVICE Pair narrow(float low, float high) {
        const __half2_raw pair = __floats2half2_rn(low, high);
        return pair.x | static_cast<Pair>(pair.y) << 16;
    }
};

/* The sign bit of each element of `word` that is NaN or infinite: a full exponent carries. */
template <class T> MHA_DEVICE uint32_t non_finite_signs(uint32_t word) {
    constexpr uint32_t exponents = Element<T>::exponents;
    return ((word & exponents) + (exponents & ~(exponents << 1))) & Element<T>::signs;
}

template <class T> MHA_DEVICE uint32_t zero_non_finite(uint32_t word) {
    const uint32_t signs = non_finite_signs<T>(word);
    return word & ~(signs | (signs - (signs >> (8 * sizeof(T) - 1))));
}

MHA_DEVICE float widen_half(uint32_t bits, mha_dtype dtype) {
    return dtype == MHA_BF16 ? Element<bf16>::widen(bits).x : Element<f16>::widen(bits).x;
}

MHA_DEVICE uint32_t narrow_halves(float low, float high, mha_dtype dtype) {
    return dtype == MHA_BF16 ? Element<bf16>::narrow(low, high) : Element<f16>::narrow(low, high);
}

/* As mha_load_number(): a bool reads as the bias that it stands for. */
MHA_DEVICE float load_number(const char *from, mha_dtype dtype) {
    if (dtype == MHA_BOOL)
        return global_load<uint8_t>(from) ? 0.0F : -INFINITY;
    if (dtype == MHA_F32)
        return global_load<float>(from);
    return widen_half(global_load<uint16_t>(from), dtype);
}

MHA_DEVICE void store_number(char *to, mha_dtype dtype, float value) {
    if (dtype == MHA_F32)
        global_store(to, value);
    else
        global_store(to, static_cast<uint16_t>(narrow_halves(value, 0, dtype)));
}

MHA_DEVICE int lane_index() {
    return static_cast<int>(thread_index() % 32);
}

MHA_DEVICE int warp_index() {
    return static_cast<int>(thread_index() / 32);
}

/* Sums over each run of LANES lanes. They all get the same bits. */
template <int LANES> MHA_DEVICE float lane_sum(float value) {
    MHA_UNROLLED
    for (int distance = 1; distance < LANES; distance *= 2)
        value += warp_read(value, lane_index() ^ distance);
    return value;
}

} // namespace mha::cuda
