#include "cpu/mask_row.h"

#include <math.h>

constexpr int SAMPLE_STEP = 256;
constexpr int SAMPLE_PERIOD = 16; /* rows */

/* Elements are compared as bits, so one scan serves every dtype. */

static uint64_t hidden_pattern(mha_dtype dtype) {
    switch (dtype) {
    case MHA_F64:
        return UINT64_C(0xfff0000000000000);
    case MHA_F32:
        return UINT64_C(0xff800000ff800000);
    case MHA_BF16:
        return UINT64_C(0xff80ff80ff80ff80);
    case MHA_F16:
        return UINT64_C(0xfc00fc00fc00fc00);
    default:
        return 0;
    }
}

/* An element, repeated to fill 8 bytes. */
MHA_INLINE uint64_t pattern_of(const char *element, mha_dtype dtype) {
    uint16_t half;
    uint32_t single;
    uint64_t wide;
    switch (mha_element_size(dtype)) {
    case 1:
        return (uint8_t)*element * UINT64_C(0x0101010101010101);
    case 2:
        memcpy(&half, element, sizeof half);
        return half * UINT64_C(0x0001000100010001);
    case 4:
        memcpy(&single, element, sizeof single);
        return single * UINT64_C(0x0000000100000001);
    default:
        memcpy(&wide, element, sizeof wide);
        return wide;
    }
}

MHA_INLINE int64_t strided_run(const char *element, int64_t step, int64_t count, uint64_t pattern,
                               size_t size) {
    int64_t run = 0;
    while (run < count && memcmp(element + run * step, &pattern, size) == 0)
        run++;
    return run;
}

static int64_t long_run(const mha_view *mask, const mha_kernels *kernels, const char *row,
                        mha_range keys, uint64_t pattern, bool from_end) {
    const int64_t size = mha_element_size(mask->dtype);
    const int64_t count = mha_range_length(keys);
    if (mask->column == size)
        return (from_end ? kernels->trailing_run : kernels->leading_run)(row + keys.begin * size,
                                                                         count * size, pattern) >>
               __builtin_ctzll((uint64_t)size);
    const char *first = row + (from_end ? keys.end - 1 : keys.begin) * mask->column;
    const int64_t step = from_end ? -mask->column : mask->column;
    const int64_t distinct = step ? count : 1;
    const int64_t run = size == 1   ? strided_run(first, step, distinct, pattern, 1)
                        : size == 2 ? strided_run(first, step, distinct, pattern, 2)
                        : size == 4 ? strided_run(first, step, distinct, pattern, 4)
                                    : strided_run(first, step, distinct, pattern, 8);
    return step ? run : run * count;
}

/* How many keys at the start of `keys`, or at their end, hold the pattern. Most often none do. */
MHA_INLINE int64_t run_length(const mha_view *mask, const mha_kernels *kernels, const char *row,
                              mha_range keys, uint64_t pattern, bool from_end) {
    if (mha_range_is_empty(keys) ||
        pattern_of(row + (from_end ? keys.end - 1 : keys.begin) * mask->column, mask->dtype) !=
            pattern)
        return 0;
    return mha_range_length(keys) == 1 ? 1 : long_run(mask, kernels, row, keys, pattern, from_end);
}

mha_range mha_trim_hidden(const mha_view *mask, const mha_kernels *kernels, const char *row,
                          mha_range keys) {
    const uint64_t hidden = hidden_pattern(mask->dtype);
    keys.begin += run_length(mask, kernels, row, keys, hidden, false);
    keys.end -= run_length(mask, kernels, row, keys, hidden, true);
    return keys;
}

/* Each look waits on memory, so it fetches the same key in a later row, which will look there too.
 */
MHA_INLINE bool look_for_hidden(const mha_view *mask, const char *row, int64_t key) {
    const char *element = row + key * mask->column;
    __builtin_prefetch(mha_guess(element, SAMPLE_PERIOD * mask->row));
    return mha_load_number(element, mask->dtype) == -INFINITY;
}

/* Looks at the ends, and at one key in SAMPLE_STEP. Neighbouring rows look at different ones, so
 * that together the rows of a panel find a hole as wide as a tile. */
static bool finds_hidden(const mha_view *mask, const char *row, mha_range keys, int64_t number) {
    bool found = look_for_hidden(mask, row, keys.begin) || look_for_hidden(mask, row, keys.end - 1);
    for (int64_t key = keys.begin + number * 5 % SAMPLE_PERIOD * (SAMPLE_STEP / SAMPLE_PERIOD);
         !found && key < keys.end; key += SAMPLE_STEP)
        found = look_for_hidden(mask, row, key);
    return found;
}

/* How many keys at the start of `keys` add nothing. Users write that as 0.0 or as -0.0. */
static int64_t neutral_run(const mha_view *mask, const mha_kernels *kernels, const char *row,
                           mha_range keys) {
    if (mha_range_is_empty(keys))
        return 0;
    const char *first = row + keys.begin * mask->column;
    if (mha_load_number(first, mask->dtype) != 0)
        return 0;
    return run_length(mask, kernels, row, keys, pattern_of(first, mask->dtype), false);
}

/* The row as a run of the `outside` pattern, a range that adds nothing, and another such run. It
 * reads such a row once, forwards, and leaves most others after a few elements. */
static mha_mask_row as_range(const mha_view *mask, const mha_kernels *kernels, const char *row,
                             int64_t keys, uint64_t outside) {
    const int64_t begin = run_length(mask, kernels, row, (mha_range){0, keys}, outside, false);
    const int64_t end = begin + neutral_run(mask, kernels, row, (mha_range){begin, keys});
    const bool is_range =
        end + run_length(mask, kernels, row, (mha_range){end, keys}, outside, false) == keys;
    return (mha_mask_row){(int32_t)begin, (int32_t)end, is_range, false};
}

MHA_INLINE bool is_bias(const mha_view *mask, const char *row, int64_t key) {
    const double value = mha_load_number(row + key * mask->column, mask->dtype);
    return value != 0 && value != -INFINITY;
}

mha_mask_row mha_summarize_row(const mha_view *mask, const mha_kernels *kernels, const char *row,
                               int64_t keys, int64_t number) {
    if (keys > 0 && is_bias(mask, row, 0) && is_bias(mask, row, keys - 1))
        return (mha_mask_row){0, (int32_t)keys, false,
                              finds_hidden(mask, row, (mha_range){0, keys}, number)};
    const uint64_t hidden = hidden_pattern(mask->dtype);
    const mha_mask_row start = as_range(mask, kernels, row, keys, hidden);
    if (start.is_range)
        return start;
    const int64_t end =
        keys - run_length(mask, kernels, row, (mha_range){start.end, keys}, hidden, true);
    return (mha_mask_row){start.begin, (int32_t)end, false,
                          finds_hidden(mask, row, (mha_range){start.end, end}, number)};
}

double mha_faint_range(mha_mask_row *summary, const mha_view *mask, const mha_kernels *kernels,
                       const char *row, int64_t keys) {
    const char *edge =
        mha_load_number(row, mask->dtype) == 0 ? row + (keys - 1) * mask->column : row;
    const double bias = mha_load_number(edge, mask->dtype);
    if (!(bias <= -MHA_FAINT && isfinite(bias)))
        return 0;
    const mha_mask_row range = as_range(mask, kernels, row, keys, pattern_of(edge, mask->dtype));
    if (!range.is_range || range.begin == range.end)
        return 0;
    *summary = range;
    return -bias;
}
