/* What the products for a few rows share, as in decoding. Vectors run along the head dimension, and
 * keys, values or weights are converted as they stream by. A group of them stays in L1 while each
 * of the few rows visits it, so every byte comes from memory once.
 *
 * Memory sets the pace here, and some cores read several long streams twice as fast as one. So
 * the rows are cut into STREAMS parts, and a group takes its next rows from each. The streams take
 * turns, a row each, so that every one goes straight ahead. */
#ifndef MHA_KERNELS_FEW_ROWS_H
#define MHA_KERNELS_FEW_ROWS_H

#include "cpu/kernels/block.h"

constexpr int MOST_ROWS_A_PASS = 6; /* of the few */
#define STREAMS (LANES > 8 ? 4 : 8)
#define GROUP_ROWS (LANES > 8 ? LANES : 8) /* whole vectors of results */
#define STREAM_ROWS (GROUP_ROWS / STREAMS) /* neighbours in a group: whole cells */

/* Paired kernels read only bf16. */
#if PAIRED
#define WITH_STREAM_FORMAT(format, function, ...)                                                  \
    (FORMAT_CASE(MHA_BF16, format, function, __VA_ARGS__) : function(__VA_ARGS__, SCATTERED))
#else
#define WITH_STREAM_FORMAT WITH_KEY_FORMAT
#endif

/* Eight streams should start in different sets of the cache, as an odd number of steps ensures. */
MHA_INLINE int64_t stream_length(int64_t count) {
    const int64_t steps = mha_ceil_div(count, GROUP_ROWS);
    return (steps >= 16 && STREAMS > 4 ? steps | 1 : steps) * STREAM_ROWS;
}

/* How far ahead in its stream to fetch each row: a kilobyte or so, or two for several rows of bf16.
 */
MHA_INLINE int64_t fetch_distance(const mha_rows *rows, int64_t a_rows) {
    const int64_t bytes = rows->columns * rows->step;
    const int64_t count = mha_ceil_div(PAIRED && a_rows > 2 ? 2048 : 1024, mha_max(bytes, 64));
    return bytes <= 1024 ? mha_round_up(count, STREAM_ROWS) * rows->stride : 1024;
}

/* A row that lies apart from the next may end in a line in which none of its vectors starts. */
MHA_INLINE bool ends_need_fetching(const mha_rows *rows) {
    const int64_t bytes = rows->columns * rows->step;
    return rows->stride != bytes && ((intptr_t)rows->first | rows->stride | bytes) & 63;
}

MHA_INLINE bool starts_line(int64_t column, int format) {
    if (format == SCATTERED)
        return false;
    const int64_t size = mha_element_size((mha_dtype)format);
    return column * size % 64 == 0;
}

#endif
