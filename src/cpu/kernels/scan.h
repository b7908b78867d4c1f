/* Searches: for the largest magnitude, and for runs in a row of a mask. There the pattern repeats
 * one element, and the row is whole elements, so a step of 8 bytes from either end stays in phase.
 */
#ifndef MHA_KERNELS_SCAN_H
#define MHA_KERNELS_SCAN_H

#include "cpu/kernels/convert.h"

MHA_INLINE double largest_magnitude_as(const mha_rows rows, int format) {
    vec largest = vec_zero();
    ivec flags = {};
    for (int64_t row = 0; row < rows.count; row++) {
        for (int64_t column = 0; column < rows.columns; column += LANES) {
            const vec value = load_row_checked(&rows, row_at(&rows, row, format), column, format);
            largest = vec_max(largest, vec_abs(value));
            flags = flag_non_finite(flags, value);
        }
    }
    return vec_any(flags) ? INFINITY : vec_max_lane(largest);
}

static double largest_magnitude(const mha_rows *rows) {
    return WITH_FLOAT_FORMAT(format_of(rows), largest_magnitude_as, *rows);
}

typedef uint64_t words __attribute__((vector_size(VECTOR_BYTES)));

MHA_INLINE bool vectors_match(const char *bytes, int count, uint64_t pattern) {
    words differences = {};
    UNROLLED
    for (int64_t i = 0; i < count; i++)
        differences |= (words)vec_load(bytes + i * VECTOR_BYTES) ^ pattern;
    return !vec_any((ivec)differences);
}

/* Counts from the start if `direction` is 1, and from the end if it is -1. */
MHA_INLINE int64_t matching_run(const char *bytes, int64_t count, uint64_t pattern, int direction) {
    const int64_t sizes[] = {INT64_C(4) * VECTOR_BYTES, VECTOR_BYTES, 8};
    int64_t run = 0;
    UNROLLED
    for (int i = 0; i < 3; i++) {
        for (; run + sizes[i] <= count; run += sizes[i]) {
            const char *next = direction > 0 ? bytes + run : bytes + count - run - sizes[i];
            for (int64_t line = 0; i == 0 && line < sizes[i]; line += 64)
                __builtin_prefetch(mha_guess(next, direction * 4096 + line));
            if (sizes[i] == 8 ? memcmp(next, &pattern, 8) != 0
                              : !vectors_match(next, (int)(sizes[i] / VECTOR_BYTES), pattern))
                break;
        }
    }
    for (; run < count; run++) {
        const int64_t at = direction > 0 ? run : count - 1 - run;
        if (bytes[at] != ((const char *)&pattern)[at & 7])
            break;
    }
    return run;
}

static int64_t leading_run(const char *bytes, int64_t count, uint64_t pattern) {
    return matching_run(bytes, count, pattern, 1);
}

static int64_t trailing_run(const char *bytes, int64_t count, uint64_t pattern) {
    return matching_run(bytes, count, pattern, -1);
}

#endif
