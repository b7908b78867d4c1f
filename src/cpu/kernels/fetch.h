/* Cache lines that wait to be fetched. A product's main loop takes one a round: fetched in a burst,
 * they would stall the core as long as if nothing had been fetched. */
#ifndef MHA_KERNELS_FETCH_H
#define MHA_KERNELS_FETCH_H

#include "cpu/kernels/vector.h"

constexpr int MOST_LINES = 1536;
constexpr int LEAST_QUOTA = 4; /* a block that fetches anything runs two loops */
constexpr int QUEUED_ROWS = 8; /* at a time */

typedef struct line_queue {
    const char **next, **end;
    int64_t quota; /* for each block of the product */
} line_queue;

/* Lists the lines of some rows from `to` on, as far as `limit`. Returns where they end. */
MHA_INLINE const char **list_lines(const char **to, const char **limit, const mha_rows *rows) {
    const int64_t bytes = rows->count > 0 && rows->step <= 8 ? rows->columns * rows->step : 0;
    if (bytes <= 0)
        return to;
    if (!rows->list && rows->stride == bytes) {
        const int64_t count = mha_min(mha_ceil_div(rows->count * bytes, 64), limit - to);
        const char *first = rows->first;
        for (int64_t i = 0; i < count; i++)
            to[i] = mha_guess(first, 64 * i);
        return to + count;
    }
    /* A row that does not start on a line may reach into one more. */
    const int64_t reach = bytes + (((intptr_t)mha_row_start(rows, 0) | rows->stride) & 63);
    for (int64_t row = 0; row < rows->count; row += QUEUED_ROWS) {
        const int64_t count = mha_min(rows->count - row, QUEUED_ROWS);
        const char *starts[QUEUED_ROWS];
        UNROLLED
        for (int i = 0; i < QUEUED_ROWS; i++)
            starts[i] = rows->list ? rows->list[row + mha_min(i, count - 1)]
                                   : mha_guess(rows->first, (row + i) * rows->stride);
        for (int64_t offset = 0; offset < reach && to + QUEUED_ROWS <= limit;
             offset += 64, to += count) {
            UNROLLED
            for (int i = 0; i < QUEUED_ROWS; i++)
                to[i] = mha_guess(starts[i], offset);
        }
    }
    return to;
}

#endif
