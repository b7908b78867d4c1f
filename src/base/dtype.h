/* Element types, and reading and writing single elements at any alignment. */
#ifndef MHA_BASE_DTYPE_H
#define MHA_BASE_DTYPE_H

#include <string.h>

#include "base/inline.h"
#include "multihead.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A set of dtypes, one bit each. */
typedef unsigned mha_dtypes;
#define MHA_ONLY(dtype) (1U << (unsigned)(dtype))
constexpr mha_dtypes MHA_FLOATS =
    MHA_ONLY(MHA_F32) | MHA_ONLY(MHA_BF16) | MHA_ONLY(MHA_F16) | MHA_ONLY(MHA_F64);
constexpr mha_dtypes MHA_INDICES = MHA_ONLY(MHA_I32) | MHA_ONLY(MHA_I64);

const char *mha_dtype_name(mha_dtype dtype);

MHA_INLINE int64_t mha_element_size(mha_dtype dtype) {
    switch (dtype) {
    case MHA_F64:
    case MHA_I64:
        return 8;
    case MHA_F32:
    case MHA_I32:
        return 4;
    case MHA_BF16:
    case MHA_F16:
        return 2;
    case MHA_BOOL:
    case MHA_I8:
        return 1;
    }
    return 0;
}

MHA_INLINE mha_dtype mha_accumulator(mha_dtype dtype) {
    return dtype == MHA_F64 ? MHA_F64 : MHA_F32;
}

MHA_INLINE int64_t mha_load_index(const char *from, mha_dtype dtype) {
    if (dtype == MHA_I32) {
        int32_t narrow;
        memcpy(&narrow, from, sizeof narrow);
        return narrow;
    }
    int64_t wide;
    memcpy(&wide, from, sizeof wide);
    return wide;
}

float mha_widen_f16(uint32_t half);

/* Reads a float or an i8, on the host. A bool reads as the bias that it stands for: 0 if true,
 * else -inf. */
static inline double mha_load_number(const char *from, mha_dtype dtype) {
    double wide;
    float single;
    uint16_t half;
    uint32_t bits;
    switch (dtype) {
    case MHA_F64:
        memcpy(&wide, from, sizeof wide);
        return wide;
    case MHA_F32:
        memcpy(&single, from, sizeof single);
        return single;
    case MHA_F16:
        memcpy(&half, from, sizeof half);
        return mha_widen_f16(half);
    case MHA_BF16:
        memcpy(&half, from, sizeof half);
        bits = (uint32_t)half << 16;
        break;
    case MHA_BOOL:
        bits = (uint32_t)(*from == 0) * 0xff800000U;
        break;
    default:
        return (signed char)*from;
    }
    memcpy(&single, &bits, sizeof single);
    return single;
}

/* Writes a float dtype, rounding to nearest even. */
void mha_store_number(char *to, mha_dtype dtype, double value);

#ifdef __cplusplus
}
#endif

#endif
