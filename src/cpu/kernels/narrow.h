/* The product for a single vector of lanes. There multiply() loads a cell of a for each
 * multiply-add, and the loads set the pace. This broadcasts two neighbouring cells at once, and so
 * sums the even and the odd ones apart, which gives other bits. */
#ifndef MHA_KERNELS_NARROW_H
#define MHA_KERNELS_NARROW_H

#include "cpu/kernels/multiply.h"

MHA_INLINE void narrow_run(const mha_product *p, int64_t row, int64_t done, int rows) {
    vec sums[NARROW_ROWS][PANEL_VECTORS];
    UNROLLED
    for (int i = 0; i < rows; i++)
        sums[i][0] = sums[i][1] = vec_zero();
    const int64_t a_row = p->a.row;
    const int64_t b_stride = p->b_stride;
    const char *a = p->a.cells + row * a_row + done * REAL_BYTES;
    const real *b = (const real *)p->b + done * b_stride;
    int64_t left = mha_min(p->depth - done, MHA_RUN_CELLS);
    for (; left >= 2; left -= 2, a += 2 * sizeof(real), b += 2 * b_stride) {
        const vec low = vec_interleave_low(vec_load(b), vec_load(b + b_stride));
        const vec high = vec_interleave_high(vec_load(b), vec_load(b + b_stride));
        UNROLLED
        for (int i = 0; i < rows; i++) {
            const vec cells = vec_broadcast_two(a + i * a_row);
            sums[i][0] = multiply_add(cells, low, sums[i][0]);
            sums[i][1] = multiply_add(cells, high, sums[i][1]);
        }
    }
    UNROLLED
    for (int i = 0; i < rows; i++)
        sums[i][0] = vec_evens(sums[i][0], sums[i][1], 0) + vec_odds(sums[i][0], sums[i][1], 0);
    if (left)
        multiply_step(sums, a, a_row, b, rows, 1, MHA_UNGUARDED);
    finish_run(p, sums, row, 0, done, rows, 1);
}

/* The rows of a are dense. It fetches nothing ahead, and guards nothing. */
static void multiply_narrow(const mha_product *p) {
    int64_t row = 0;
    for (; row + 8 <= p->rows; row += 8)
        for (int64_t done = 0; done < p->depth; done += MHA_RUN_CELLS)
            narrow_run(p, row, done, 8);
    for (; row < p->rows; row++)
        for (int64_t done = 0; done < p->depth; done += MHA_RUN_CELLS)
            narrow_run(p, row, done, 1);
}

#endif
