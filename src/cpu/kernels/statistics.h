/* The definitions of the head statistics, from what measure.h has summed over each row. */
#ifndef MHA_KERNELS_STATISTICS_H
#define MHA_KERNELS_STATISTICS_H

#include "cpu/kernels/elementary.h"

MHA_INLINE vec where_it_applies(ivec applies, vec value) {
    return vec_select(applies, value + 0, (vec)SIGN_BIT);
}

static void define_statistics(void *statistics, const mha_measures *measures, const void *inverse,
                              int64_t lanes) {
    for (int64_t lane = 0; lane < lanes; lane += LANES) {
        vec sum[MHA_SUMS], value[MHA_STAT_COUNT];
        UNROLLED
        for (int which = 0; which < MHA_SUMS; which++)
            sum[which] = vec_from_doubles(&measures->sums[which][lane]);
        const vec visible = sum[MHA_SUM_VISIBLE], sinks = sum[MHA_SUM_SINK_KEYS];
        const ivec has_token = as_mask(i32vec_load(&measures->has_token[lane]));
        const ivec has_sink_and_other = (sinks > 0) & (visible > sinks);
        /* log A = (score - top) + log(inverse) */
        const vec entropy = -sum[MHA_SUM_WEIGHTED_SCORE] -
                            sum[MHA_SUM_WEIGHT] * vec_log(vec_load((const real *)inverse + lane));

        value[MHA_STAT_PREVIOUS] = vec_from_doubles(&measures->previous[lane]);
        value[MHA_STAT_NEXT] = vec_from_doubles(&measures->next[lane]);
        value[MHA_STAT_DUPLICATE] =
            where_it_applies(has_token & (sum[MHA_SUM_DUPLICATE_KEYS] > 0), sum[MHA_SUM_DUPLICATE]);
        value[MHA_STAT_INDUCTION] =
            where_it_applies(has_token & (sum[MHA_SUM_INDUCTION_KEYS] > 0), sum[MHA_SUM_INDUCTION]);
        value[MHA_STAT_UNIFORMITY] = where_it_applies(visible > 1, entropy / vec_log(visible));
        value[MHA_STAT_SINK] = where_it_applies(has_sink_and_other, sum[MHA_SUM_SINK]);
        value[MHA_STAT_SINK_CHANCE] = where_it_applies(has_sink_and_other, sinks / visible);
        value[MHA_STAT_DISTANCE] = where_it_applies(visible > 0, sum[MHA_SUM_DISTANCE]);
        UNROLLED
        for (int64_t which = 0; which < MHA_STAT_COUNT; which++)
            vec_store((real *)statistics + which * MHA_MAX_LANES + lane, value[which]);
    }
}

static void add_statistics(mha_statistic_totals *totals, const mha_rows *rows, const char *counted,
                           int64_t counted_stride) {
    typedef real reals __attribute__((vector_size(MHA_STAT_COUNT * REAL_BYTES)));
    typedef real_int ints __attribute__((vector_size(MHA_STAT_COUNT * REAL_BYTES)));
    typedef double wide __attribute__((vector_size(MHA_STAT_COUNT * 8)));
    wide sums = {};
    ints counts = {};
    for (int64_t row = 0; row < rows->count; row++) {
        reals values;
        memcpy(&values, rows->first + row * rows->stride, sizeof values);
        if (counted && !counted[row * counted_stride])
            continue;
        sums += __builtin_convertvector(values, wide);
        counts -= (ints)values != SIGN_BIT[0];
    }
    for (int which = 0; which < MHA_STAT_COUNT; which++) {
        totals->sums[which] = sums[which];
        totals->counts[which] = (double)counts[which];
    }
}

#endif
