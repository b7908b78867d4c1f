/* Products for a few rows, as in decoding. Vectors run along the head dimension, and keys, values
 * or weights are converted as they stream by. Blocks are small enough to stay in L1 while each of
 * the few rows visits them, so every byte comes from memory once. */
#ifndef MHA_KERNELS_FEW_ROWS_H
#define MHA_KERNELS_FEW_ROWS_H

#include "cpu/kernels/multiply.h"

#define FEW_SUMS (LANES > 8 ? LANES : 8) /* accumulators: whole vectors of results */
#define STREAM_ROWS 16

/* Fetches the row that comes STREAM_ROWS later, or its cache line at `column`. */
MHA_INLINE void prefetch_ahead(const mha_rows *rows, int64_t row, int64_t column, int format) {
    if (format != SCATTERED)
        __builtin_prefetch(rows->start[mha_min(row + STREAM_ROWS, rows->count + rows->ahead - 1)] +
                           column * mha_element_size((mha_dtype)format));
}

MHA_INLINE void dots_step(vec sums[FEW_SUMS], const real *a, int64_t a_stride, int a_rows,
                          const mha_rows *rows, int64_t first, int64_t column, bool whole,
                          int format) {
    const int width = FEW_SUMS / a_rows;
    UNROLLED
    for (int j = 0; j < width; j++) {
        const vec x = load_row(rows, mha_min(first + j, rows->count - 1), column, whole, format);
        UNROLLED
        for (int i = 0; i < a_rows; i++)
            sums[i * width + j] =
                vec_fma(vec_load(a + i * a_stride + column), x, sums[i * width + j]);
    }
}

/* `a_rows` rows of a, against the streamed rows [begin, end). */
MHA_INLINE void dots_block(real *c, int64_t c_stride, const real *a, int64_t a_stride, int a_rows,
                           const mha_rows *rows, int64_t begin, int64_t end, bool fetch,
                           int format) {
    const int64_t width = FEW_SUMS / a_rows;
    const int64_t line = format == SCATTERED ? 64 : 64 / mha_element_size((mha_dtype)format);
    for (int64_t first = begin; first < end; first += width) {
        vec sums[FEW_SUMS];
        UNROLLED
        for (int i = 0; i < FEW_SUMS; i++)
            sums[i] = vec_zero();
        int64_t column = 0;
        for (; column + LANES <= rows->columns; column += LANES) {
            if (fetch && (column & (line - 1)) == 0) {
                UNROLLED
                for (int j = 0; j < width; j++)
                    prefetch_ahead(rows, first + j, column, format);
            }
            dots_step(sums, a, a_stride, a_rows, rows, first, column, true, format);
        }
        if (column < rows->columns)
            dots_step(sums, a, a_stride, a_rows, rows, first, column, false, format);
        real dots[FEW_SUMS];
        UNROLLED
        for (int i = 0; i < FEW_SUMS; i += LANES)
            vec_store(dots + i, vec_sum_each(sums + i));
        UNROLLED
        for (int i = 0; i < a_rows; i++)
            memcpy(c + i * c_stride + first, dots + i * width, (size_t)width * sizeof(real));
    }
}

MHA_INLINE void few_dots_as(real *c, int64_t c_stride, const real *a, int64_t a_stride,
                            int64_t a_rows, const mha_rows rows, int format) {
    for (int64_t begin = 0; begin < rows.count; begin += STREAM_ROWS) {
        const int64_t end = mha_min(begin + STREAM_ROWS, rows.count);
        for (int64_t i = 0; i < a_rows;) {
            real *to = c + i * c_stride;
            const real *from = a + i * a_stride;
            if (a_rows - i >= 4) {
                dots_block(to, c_stride, from, a_stride, 4, &rows, begin, end, i == 0, format);
                i += 4;
            } else if (a_rows - i >= 2) {
                dots_block(to, c_stride, from, a_stride, 2, &rows, begin, end, i == 0, format);
                i += 2;
            } else {
                dots_block(to, c_stride, from, a_stride, 1, &rows, begin, end, i == 0, format);
                i += 1;
            }
        }
    }
}

/* Rows of a are padded with zeros to whole vectors, and those of c have room up to a multiple of
 * STREAM_ROWS. */
static void few_dots(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows) {
    WITH_KEY_FORMAT(format_of(rows), few_dots_as, c, c_stride, a, a_stride, a_rows, *rows);
}

typedef struct sums_block {
    real *c;
    const real *a;
    int64_t c_stride, a_stride;
    int64_t begin, end; /* the streamed rows */
    bool fetch, guarded;
} sums_block;

/* `vectors` vectors from `column` on; only a single one may be cut short or guarded. */
MHA_INLINE void sums_columns(const sums_block *block, int a_rows, const mha_rows *rows,
                             int64_t column, int vectors, int format) {
    const bool whole = vectors > 1 || column + LANES <= rows->columns;
    const int64_t line = format == SCATTERED ? 64 : 64 / mha_element_size((mha_dtype)format);
    vec sums[FEW_SUMS];
    UNROLLED
    for (int i = 0; i < a_rows * vectors; i++)
        sums[i] = vec_zero();
    for (int64_t row = block->begin; row < block->end; row++) {
        UNROLLED
        for (int64_t j = 0; j < vectors; j++) {
            if (block->fetch && j * LANES % line == 0)
                prefetch_ahead(rows, row, column + j * LANES, format);
            const vec x = load_row(rows, row, column + j * LANES, whole, format);
            UNROLLED
            for (int64_t i = 0; i < a_rows; i++) {
                const vec weight = vec_splat(block->a[i * block->a_stride + row]);
                sums[i * vectors + j] =
                    vec_fma(weight, vectors == 1 && block->guarded ? unless_hidden(weight, x) : x,
                            sums[i * vectors + j]);
            }
        }
    }
    UNROLLED
    for (int i = 0; i < a_rows * vectors; i++) {
        real *to =
            block->c + i / vectors * block->c_stride + column + (int64_t)(i % vectors) * LANES;
        vec_store(to, vec_load(to) + sums[i]);
    }
}

MHA_INLINE void sums_rows(const sums_block *block, int a_rows, const mha_rows *rows, int format) {
    const int wide = 8 / a_rows;
    const int64_t fast_end = block->guarded || format == SCATTERED ? 0 : rows->columns;
    int64_t column = 0;
    for (; column + (int64_t)wide * LANES <= fast_end; column += (int64_t)wide * LANES)
        sums_columns(block, a_rows, rows, column, wide, format);
    for (; a_rows == 1 && column + INT64_C(4) * LANES <= fast_end; column += INT64_C(4) * LANES)
        sums_columns(block, a_rows, rows, column, 4, format);
    for (; column < rows->columns; column += LANES)
        sums_columns(block, a_rows, rows, column, 1, format);
}

MHA_INLINE void few_sums_as(real *c, int64_t c_stride, const real *a, int64_t a_stride,
                            int64_t a_rows, const mha_rows rows, bool guarded, int format) {
    for (int64_t begin = 0; begin < rows.count; begin += STREAM_ROWS) {
        for (int64_t i = 0; i < a_rows;) {
            const sums_block block = {c + i * c_stride,
                                      a + i * a_stride,
                                      c_stride,
                                      a_stride,
                                      begin,
                                      mha_min(begin + STREAM_ROWS, rows.count),
                                      i == 0,
                                      guarded};
            if (a_rows - i >= 4) {
                sums_rows(&block, 4, &rows, format);
                i += 4;
            } else if (a_rows - i >= 2) {
                sums_rows(&block, 2, &rows, format);
                i += 2;
            } else {
                sums_rows(&block, 1, &rows, format);
                i += 1;
            }
        }
    }
}

static void few_sums(void *c, int64_t c_stride, const void *a, int64_t a_stride, int64_t a_rows,
                     const mha_rows *rows, bool guarded) {
    WITH_KEY_FORMAT(format_of(rows), few_sums_as, c, c_stride, a, a_stride, a_rows, *rows, guarded);
}

#endif
