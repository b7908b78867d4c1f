#include "cpu/statistics.h"

#include <math.h>

static const char *entry_of(const mha_view *view, const mha_head *head, int64_t key) {
    return mha_view_entry(view, &head->pass->problem->batch, head->sequence.index) +
           key * view->column;
}

static bool is_key(const mha_head *head, int64_t position) {
    return position >= 0 && position < head->sequence.valid_keys;
}

static int32_t token_at(const mha_inspection *request, const mha_head *head, int64_t position) {
    if (!is_key(head, position))
        return 0;
    return (int32_t)mha_load_index(entry_of(&request->tokens, head, position),
                                   request->tokens.dtype);
}

void mha_measures_start(mha_measures *measures, const mha_inspection *request, const mha_head *head,
                        const mha_panel *panel) {
    for (int which = 0; which < MHA_SUMS; which++)
        memset(measures->sums[which], 0, (size_t)panel->lanes * sizeof(double));
    measures->has_tokens = request->tokens.given;
    for (int64_t lane = 0; measures->has_tokens && lane < panel->lanes; lane++)
        measures->token[lane] = token_at(request, head, panel->position[lane]);
}

void mha_measures_next_tile(mha_measures *measures, const mha_inspection *request,
                            const mha_head *head, mha_range keys) {
    const int64_t count = mha_range_length(keys);
    const mha_view *sinks = &request->sink_keys;
    if (sinks->given) {
        const char *first = entry_of(sinks, head, keys.begin);
        for (int64_t i = 0; i < count; i++)
            measures->is_sink[i] = first[i * sinks->column] != 0;
    } else {
        memset(measures->is_sink, 0, (size_t)count);
        measures->is_sink[0] = keys.begin == 0;
    }
    if (!measures->has_tokens)
        return;
    const mha_view *tokens = &request->tokens;
    const char *first = entry_of(tokens, head, keys.begin);
    measures->key_token[0] = token_at(request, head, keys.begin - 1);
    for (int64_t i = 0; i < count; i++)
        measures->key_token[i + 1] =
            (int32_t)mha_load_index(first + i * tokens->column, tokens->dtype);
}

static double real_log(const mha_head *head, double x) {
    return head->pass->kernels->real == MHA_F64 ? log(x) : logf((float)x);
}

static void record(mha_row_statistics *row, mha_statistic which, bool applies, double value) {
    row->applies[which] = applies;
    row->values[which] = applies ? value : 0;
}

static void record_weight(mha_row_statistics *row, mha_statistic which, double weight) {
    record(row, which, weight != 0 || !signbit(weight), weight);
}

void mha_measures_finish(mha_row_statistics *rows, const mha_measures *measures,
                         const mha_head *head, const mha_panel *panel, const void *weights,
                         const void *inverse) {
    const mha_problem *p = head->pass->problem;
    double visible = 1, most_entropy = 0;
    for (int64_t row = 0; row < panel->rows; row++) {
        mha_row_statistics *r =
            rows + (panel->head[row] - head->kv_head * p->group) * p->queries + panel->query[row];
        double sum[MHA_SUMS];
        for (int which = 0; which < MHA_SUMS; which++)
            sum[which] = measures->sums[which][row];
        const int64_t position = panel->position[row];
        const bool has_token = is_key(head, position);
        if (sum[MHA_SUM_VISIBLE] != visible) {
            visible = sum[MHA_SUM_VISIBLE];
            most_entropy = real_log(head, visible);
        }
        const double sinks = sum[MHA_SUM_SINK_KEYS];
        /* log A = (score - top) + log(inverse) */
        const double entropy =
            -sum[MHA_SUM_WEIGHTED_SCORE] -
            sum[MHA_SUM_WEIGHT] * real_log(head, mha_get_real(head->pass->kernels, inverse, row));

        record_weight(r, MHA_STAT_PREVIOUS,
                      mha_kept_weight(head, panel, weights, row, position - 1));
        record_weight(r, MHA_STAT_NEXT, mha_kept_weight(head, panel, weights, row, position + 1));
        record(r, MHA_STAT_DUPLICATE, has_token && sum[MHA_SUM_DUPLICATE_KEYS] > 0,
               sum[MHA_SUM_DUPLICATE]);
        record(r, MHA_STAT_INDUCTION, has_token && sum[MHA_SUM_INDUCTION_KEYS] > 0,
               sum[MHA_SUM_INDUCTION]);
        record(r, MHA_STAT_UNIFORMITY, visible > 1, entropy / most_entropy);
        record(r, MHA_STAT_SINK, sinks > 0 && visible > sinks, sum[MHA_SUM_SINK]);
        record(r, MHA_STAT_SINK_CHANCE, sinks > 0 && visible > sinks, sinks / visible);
        record(r, MHA_STAT_DISTANCE, visible > 0, sum[MHA_SUM_DISTANCE]);
    }
}

static void store_per_head(const mha_view *view, const mha_problem *p, int64_t sequence,
                           int64_t head, int which, double value) {
    if (view->given)
        mha_store_number(mha_view_entry(view, &p->batch, sequence) + head * view->head +
                             which * view->column,
                         view->dtype, value);
}

void mha_average_statistics(const mha_inspection *request, const mha_problem *p,
                            const mha_row_statistics *rows, int64_t unit) {
    const mha_view *counted = &request->counted;
    const int64_t sequence = unit / p->heads;
    const char *flags = counted->given ? mha_view_entry(counted, &p->batch, sequence) : NULL;
    double totals[MHA_STAT_COUNT] = {0};
    int32_t counts[MHA_STAT_COUNT] = {0};
    for (int64_t query = 0; query < p->queries; query++) {
        const mha_row_statistics *row = rows + query;
        if (flags && !flags[query * counted->row])
            continue;
        for (int which = 0; which < MHA_STAT_COUNT; which++) {
            totals[which] += row->values[which];
            counts[which] += row->applies[which];
        }
    }
    for (int which = 0; which < MHA_STAT_COUNT; which++) {
        store_per_head(&request->means, p, sequence, unit % p->heads, which,
                       counts[which] > 0 ? totals[which] / counts[which] : NAN);
        store_per_head(&request->counts, p, sequence, unit % p->heads, which, counts[which]);
    }
}
