/* MHA_INLINE marks the small functions that C, C++ and CUDA device code all share. */
#ifndef MHA_BASE_INLINE_H
#define MHA_BASE_INLINE_H

#include <stdint.h>

#ifdef __CUDACC__
#define MHA_INLINE static __host__ __device__ __forceinline__
#else
#define MHA_INLINE [[gnu::always_inline, maybe_unused]] static inline
#endif

MHA_INLINE int64_t mha_min(int64_t a, int64_t b) {
    return a < b ? a : b;
}

MHA_INLINE int64_t mha_max(int64_t a, int64_t b) {
    return a > b ? a : b;
}

MHA_INLINE int64_t mha_clamp(int64_t value, int64_t low, int64_t high) {
    return mha_min(mha_max(value, low), high);
}

MHA_INLINE int64_t mha_ceil_div(int64_t value, int64_t divisor) {
    return (value + divisor - 1) / divisor;
}

MHA_INLINE int64_t mha_round_up(int64_t value, int64_t multiple) {
    return mha_ceil_div(value, multiple) * multiple;
}

#endif
