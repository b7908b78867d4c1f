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

#ifdef load_first_words
/* A vector that was stored in pieces would take a dozen cycles to load. */
MHA_INLINE vec load_short(const char *from, int64_t bytes) {
    typedef int32_t words32 __attribute__((vector_size(VECTOR_BYTES)));
    const words32 numbers = {0, 1, 2, 3, 4, 5, 6, 7};
    const int32_t count = (int32_t)(bytes >> 2);
    const words32 first = (words32)load_first_words(from, numbers < count);
    if (bytes % 4 == 0)
        return (vec)first;
    uint16_t pair = 0;
    if (bytes & 2)
        memcpy(&pair, from + (bytes & -4), sizeof pair);
    const int32_t last = pair | (bytes & 1 ? (uint8_t)from[bytes - 1] << 8 * (bytes & 2) : 0);
    return (vec)(first | ((numbers == count) & last));
}
#else
MHA_INLINE vec load_short(const char *from, int64_t bytes) {
    vec padded = {};
    copy_short((char *)&padded, from, bytes);
    return padded;
}
#endif

MHA_INLINE void store_short(char *to, vec value, int64_t bytes) {
    copy_short(to, (const char *)&value, bytes);
}

#endif
