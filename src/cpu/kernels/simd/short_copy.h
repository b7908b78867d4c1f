/* load_short and store_short for an ISA without masked byte moves. */
#ifndef MHA_SIMD_SHORT_COPY_H
#define MHA_SIMD_SHORT_COPY_H

#include "cpu/kernels/simd/types.h"

MHA_INLINE void copy_short(char *to, const char *from, int64_t bytes) {
    UNROLLED
    for (int64_t piece = VECTOR_BYTES / 2; piece > 0; piece /= 2) {
        if (bytes & piece) {
            memcpy(to, from, (size_t)piece);
            to += piece;
            from += piece;
        }
    }
}

MHA_INLINE vec load_short(const char *from, int64_t bytes) {
    vec padded = {0};
    copy_short((char *)&padded, from, bytes);
    return padded;
}

MHA_INLINE void store_short(char *to, vec value, int64_t bytes) {
    copy_short(to, (const char *)&value, bytes);
}

#endif
