/* Reading one row of an array mask. */
#ifndef MHA_CPU_MASK_ROW_H
#define MHA_CPU_MASK_ROW_H

#include "cpu/kernels.h"

typedef struct mha_mask_row {
    int32_t begin, end; /* from the first key that it shows to the last */
    bool is_range;      /* it shows every key between them, and adds nothing */
    bool has_holes;     /* it hides keys between them, as far as a sample tells */
} mha_mask_row;

/* `number` tells neighbouring rows apart. */
mha_mask_row mha_summarize_row(const mha_view *mask, const mha_kernels *kernels, const char *row,
                               int64_t keys, int64_t number);

/* A key is faint if its bias is finite, as finfo.min is, and at least this far below 0. In any
 * precision, exp() is exactly 0 that far below the top score. */
constexpr double MHA_FAINT = 1000.0;

/* If the row is a range of some keys between equally faint ones, sets `summary` as if those were
 * hidden, and returns how far below 0 they lie. Otherwise returns 0. */
double mha_faint_range(mha_mask_row *summary, const mha_view *mask, const mha_kernels *kernels,
                       const char *row, int64_t keys);

/* Cuts the keys that this row of the mask hides from both ends of `keys`. */
mha_range mha_trim_hidden(const mha_view *mask, const mha_kernels *kernels, const char *row,
                          mha_range keys);

#endif
