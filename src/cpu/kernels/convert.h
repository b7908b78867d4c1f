/* Moving one vector between reals and a row of any dtype and step. */
#ifndef MHA_KERNELS_CONVERT_H
#define MHA_KERNELS_CONVERT_H

#include <float.h>
#include <math.h>

#include "cpu/kernels/vector.h"

/* A format is the dtype of rows that are dense and that vector instructions convert, or else
 * SCATTERED. Loops take it as a constant, so that each format gets a loop of its own. */
constexpr int SCATTERED = -1;

MHA_INLINE int format_of(const mha_rows *rows) {
    const bool converts = REAL_BYTES == 4 ? rows->dtype != MHA_F64 : rows->dtype == MHA_F64;
    const bool dense = rows->step == mha_element_size(rows->dtype) || rows->columns == 1;
    return converts && dense ? (int)rows->dtype : SCATTERED;
}

/* Evaluate function(..., format) with the format as a constant. */
#define FORMAT_CASE(dtype, format, function, ...) (format) == (dtype) ? function(__VA_ARGS__, dtype)
#if REAL_BYTES == 8
#define WITH_FLOAT_FORMAT(format, function, ...)                                                   \
    (FORMAT_CASE(MHA_F64, format, function, __VA_ARGS__) : function(__VA_ARGS__, SCATTERED))
#define WITH_KEY_FORMAT WITH_FLOAT_FORMAT
#define WITH_ANY_FORMAT WITH_FLOAT_FORMAT
#else
/* clang-format off */
#define WITH_FLOAT_FORMAT(format, function, ...)                                                   \
    (FORMAT_CASE(MHA_F32, format, function, __VA_ARGS__) :                                         \
     FORMAT_CASE(MHA_BF16, format, function, __VA_ARGS__) :                                        \
     FORMAT_CASE(MHA_F16, format, function, __VA_ARGS__) : function(__VA_ARGS__, SCATTERED))
#define WITH_KEY_FORMAT(format, function, ...)                                                     \
    (FORMAT_CASE(MHA_I8, format, function, __VA_ARGS__) :                                          \
     WITH_FLOAT_FORMAT(format, function, __VA_ARGS__))
#define WITH_ANY_FORMAT(format, function, ...)                                                     \
    (FORMAT_CASE(MHA_BOOL, format, function, __VA_ARGS__) :                                        \
     WITH_KEY_FORMAT(format, function, __VA_ARGS__))
/* clang-format on */
#endif

MHA_INLINE vec load_dense(const char *from, int format) {
#if REAL_BYTES == 4
    if (format == MHA_BF16)
        return load_bf16(from);
    if (format == MHA_F16)
        return load_f16(from);
    if (format == MHA_I8)
        return __builtin_convertvector(load_i8(from), vec);
    if (format == MHA_BOOL)
        return vec_keep(load_i8(from) == 0, vec_splat(-INFINITY));
#endif
    (void)format;
    return vec_load(from);
}

MHA_INLINE void store_dense(char *to, vec value, int format) {
#if REAL_BYTES == 4
    if (format == MHA_BF16) {
        const uvec bits = (uvec)value;
        const uvec nan = (uvec)(value != value); /* NOLINT(misc-redundant-expression) */
        store_u16(to, ((bits + 0x7fff + (bits >> 16 & 1)) | nan) >> 16);
        return;
    }
    if (format == MHA_F16) {
        store_f16(to, value);
        return;
    }
#endif
    (void)format;
    vec_store(to, value);
}

/* The same address, which the compiler must compute here. Otherwise it keeps a register, or a
 * place on the stack, for every offset that a loop adds to it. */
MHA_INLINE char *opaque(char *address) {
    __asm__("" : "+r"(address));
    return address;
}

/* One of the rows, with what every access to it needs. */
typedef struct row_ref {
    char *start;
    real scale;
} row_ref;

MHA_INLINE real row_scale(const mha_rows *rows, int64_t row, int format) {
    const bool scaled = format == MHA_I8 || (format == SCATTERED && rows->dtype == MHA_I8);
    return scaled ? (real)rows->scales[row] : 1;
}

MHA_INLINE row_ref row_at(const mha_rows *rows, int64_t row, int format) {
    return (row_ref){mha_row_start(rows, row), row_scale(rows, row, format)};
}

/* A finite number stays finite: a mask of -DBL_MAX is a bias, and hides nothing. */
MHA_INLINE real narrow(double value) {
    const double most = REAL_BYTES == 4 ? FLT_MAX : DBL_MAX;
    return (real)(isinf(value) || !(fabs(value) > most) ? value : copysign(most, value));
}

MHA_INLINE void gather_elements(real *values, const char *from, int64_t step, int64_t count,
                                mha_dtype dtype) {
    for (int64_t i = 0; i < count; i++) {
        const double value = mha_load_number(from + i * step, dtype);
        values[i] = dtype == MHA_F64 ? narrow(value) : (real)value;
    }
}

[[gnu::noinline]] static vec load_scattered(const mha_rows *rows, row_ref row, int64_t column) {
    const int64_t step = rows->step;
    const char *from = row.start + column * step;
    const int64_t count = mha_min(rows->columns - column, LANES);
    real values[LANES] = {};
    if (rows->dtype == MHA_F32)
        gather_elements(values, from, step, count, MHA_F32);
    else if (rows->dtype == MHA_F64)
        gather_elements(values, from, step, count, MHA_F64);
    else if (rows->dtype == MHA_BF16)
        gather_elements(values, from, step, count, MHA_BF16);
    else if (rows->dtype == MHA_BOOL)
        gather_elements(values, from, step, count, MHA_BOOL);
    else
        gather_elements(values, from, step, count, rows->dtype);
    return vec_load(values) * row.scale;
}

[[gnu::noinline]] static void store_scattered(const mha_rows *rows, row_ref row, int64_t column,
                                              vec value) {
    for (int64_t i = 0; i < mha_min(rows->columns - column, LANES); i++)
        mha_store_number(row.start + (column + i) * rows->step, rows->dtype, value[i]);
}

/* The vector at `column` of a row. Unless it is `whole`, the row ends inside it: the lanes past
 * the end read as zero, or as hidden for a bool, and are not written. */
MHA_INLINE vec load_row(const mha_rows *rows, row_ref row, int64_t column, bool whole, int format) {
    if (format == SCATTERED)
        return load_scattered(rows, row, column);
    const int64_t size = mha_element_size((mha_dtype)format);
    const char *from = row.start + column * size;
    vec padded;
    if (!whole) {
        padded = load_short(from, (rows->columns - column) * size);
        from = (const char *)&padded;
    }
    const vec value = load_dense(from, format);
    return format == MHA_I8 ? value * row.scale : value;
}

MHA_INLINE void store_row(const mha_rows *rows, row_ref row, int64_t column, vec value, bool whole,
                          int format) {
    if (format == SCATTERED) {
        store_scattered(rows, row, column, value);
        return;
    }
    const int64_t size = mha_element_size((mha_dtype)format);
    char *to = row.start + column * size;
    vec padded = {};
    store_dense(whole ? to : (char *)&padded, value, format);
    if (!whole)
        store_short(to, padded, (rows->columns - column) * size);
}

/* The same at any column, even one past the end. */
MHA_INLINE vec load_row_checked(const mha_rows *rows, row_ref row, int64_t column, int format) {
    if (column >= rows->columns)
        return vec_zero();
    return load_row(rows, row, column, column + LANES <= rows->columns, format);
}

/* Fetches the line `distance` bytes past an element, which may lie outside the tensor. */
MHA_INLINE void fetch_past(const char *row, int64_t column, int64_t distance, int format) {
    if (format != SCATTERED)
        __builtin_prefetch(mha_guess(row, column * mha_element_size((mha_dtype)format) + distance));
}

constexpr int CELL_ELEMENTS = PAIRED ? 2 : 1;
constexpr int64_t VECTOR_ELEMENTS = (int64_t)LANES * CELL_ELEMENTS;

/* A vector of cells along a row. */
MHA_INLINE vec load_cells(const mha_rows *rows, row_ref row, int64_t column, bool whole,
                          int format) {
#if PAIRED
    if (format == MHA_BF16) {
        const char *from = row.start + column * 2;
        return whole ? vec_load(from) : load_short(from, (rows->columns - column) * 2);
    }
    return vec_pair_neighbours(load_row_checked(rows, row, column, format),
                               load_row_checked(rows, row, column + LANES, format));
#else
    return load_row(rows, row, column, whole, format);
#endif
}

/* The reverse. Pairs go only to dense bf16. */
MHA_INLINE void store_cells(const mha_rows *rows, row_ref row, int64_t column, vec cells,
                            bool whole, int format) {
    if (!PAIRED)
        store_row(rows, row, column, cells, whole, format);
    else if (whole)
        vec_store(row.start + column * 2, cells);
    else
        store_short(row.start + column * 2, cells, (rows->columns - column) * 2);
}

/* A vector of cells across rows. If cells are pairs, `lower` is the next row, or null for zeros. */
MHA_INLINE vec load_stacked_cells(const mha_rows *rows, row_ref upper, const row_ref *lower,
                                  int64_t column, bool whole, int format) {
#if PAIRED
    if (format == MHA_BF16 && whole && lower)
        return vec_pair_halves(load_half(upper.start + column * 2),
                               load_half(lower->start + column * 2), 0);
    return vec_pair_lanes(load_row(rows, upper, column, whole, format),
                          lower ? load_row(rows, *lower, column, whole, format) : vec_zero());
#else
    (void)lower;
    return load_row(rows, upper, column, whole, format);
#endif
}

/* The same for VECTOR_ELEMENTS whole columns: one vector, or two. */
MHA_INLINE void load_stacked_vectors(vec *cells, const mha_rows *rows, row_ref upper, row_ref lower,
                                     int64_t column, int format) {
#if PAIRED
    if (format == MHA_BF16) {
        const vec a = vec_load(upper.start + column * 2), b = vec_load(lower.start + column * 2);
        cells[0] = vec_pair_halves(a, b, 0);
        cells[1] = vec_pair_halves(a, b, 1);
        return;
    }
#endif
    UNROLLED
    for (int64_t i = 0; i < CELL_ELEMENTS; i++)
        cells[i] = load_stacked_cells(rows, upper, &lower, column + i * LANES, true, format);
}

#endif
