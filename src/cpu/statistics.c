#include "cpu/statistics.h"

#include <math.h>

static const char *entry_of(const mha_view *view, const mha_head *head, int64_t key) {
    return mha_view_entry(view, &head->pass->problem->batch, head->sequence.index) +
           key * view->column;
}

static bool is_key(const mha_head *head, int64_t position) {
    return position >= 0 && position < head->sequence.valid_keys;
}

static int32_t token_at(const mha_view *tokens, const char *first, int64_t position) {
    return (int32_t)mha_load_index(first + position * tokens->column, tokens->dtype);
}

void mha_measures_start(mha_measures *measures, const mha_inspection *request, const mha_head *head,
                        const mha_panel *panel) {
    const mha_view *tokens = &request->tokens;
    for (int which = 0; which < MHA_SUMS; which++)
        memset(measures->sums[which], 0, (size_t)panel->lanes * sizeof(double));
    measures->has_tokens = tokens->given;
    const char *first = tokens->given ? entry_of(tokens, head, 0) : nullptr;
    for (int64_t lane = 0; lane < panel->lanes; lane++) {
        const bool has_token = first && is_key(head, panel->position[lane]);
        measures->has_token[lane] = -has_token;
        measures->token[lane] = has_token ? token_at(tokens, first, panel->position[lane]) : 0;
    }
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
    measures->key_token[0] = keys.begin > 0 ? token_at(tokens, first, -1) : 0;
    for (int64_t i = 0; i < count; i++)
        measures->key_token[i + 1] = token_at(tokens, first, i);
}

void mha_measures_finish(void *rows, mha_measures *measures, const mha_head *head,
                         const mha_panel *panel, const void *weights, const void *inverse) {
    const mha_kernels *kernels = head->pass->kernels;
    for (int64_t lane = 0; lane < panel->lanes; lane++) {
        measures->previous[lane] =
            mha_kept_weight(head, panel, weights, lane, panel->position[lane] - 1);
        measures->next[lane] =
            mha_kept_weight(head, panel, weights, lane, panel->position[lane] + 1);
    }
    alignas(MHA_CACHE_LINE) char reals[sizeof(double[MHA_STAT_COUNT][MHA_MAX_LANES])];
    kernels->define_statistics(reals, measures, inverse, panel->lanes);
    const int64_t first =
        (panel->query[0] - head->kv_head) * head->pass->problem->group + panel->head[0];
    const mha_rows own =
        mha_buffer_rows(kernels, mha_reals_at(kernels, rows, first * MHA_STAT_COUNT),
                        MHA_STAT_COUNT, panel->rows, MHA_STAT_COUNT);
    kernels->store_panel(&own, reals, MHA_MAX_LANES, nullptr);
}

static void store_per_head(const mha_view *view, const mha_problem *p, int64_t sequence,
                           int64_t head, int which, double value) {
    if (view->given)
        mha_store_number(mha_view_entry(view, &p->batch, sequence) + head * view->head +
                             which * view->column,
                         view->dtype, value);
}

void mha_average_statistics(const mha_inspection *request, const mha_pass *pass, const void *rows,
                            int64_t unit) {
    const mha_problem *p = pass->problem;
    const mha_kernels *kernels = pass->kernels;
    const mha_view *counted = &request->counted;
    const int64_t sequence = unit / p->heads;
    const char *flags = counted->given ? mha_view_entry(counted, &p->batch, sequence) : nullptr;
    const mha_rows own =
        mha_buffer_rows(kernels, mha_reals_at(kernels, rows, unit % p->group * MHA_STAT_COUNT),
                        p->group * MHA_STAT_COUNT, p->queries, MHA_STAT_COUNT);
    mha_statistic_totals totals;
    kernels->add_statistics(&totals, &own, flags, counted->row);
    for (int which = 0; which < MHA_STAT_COUNT; which++) {
        const double count = totals.counts[which];
        store_per_head(&request->means, p, sequence, unit % p->heads, which,
                       count > 0 ? totals.sums[which] / count : NAN);
        store_per_head(&request->counts, p, sequence, unit % p->heads, which, count);
    }
}
