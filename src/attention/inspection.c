#include "attention/inspection.h"

#include "base/status.h"

#define NONE MHA_NO_AXIS

/* Checks every entry of a view over (batch, rows, columns). */
static mha_status check_entries(const mha_view *view, const mha_batch *batch, int64_t rows,
                                int64_t columns, const char *name, int64_t low, int64_t high) {
    for (int64_t index = 0; view->given && index < batch->count; index++) {
        for (int64_t row = 0; row < rows; row++) {
            mha_view list = *view;
            list.data = mha_view_entry(view, batch, index) + row * view->row;
            MHA_TRY(mha_check_indices(&list, columns, name, low, high));
        }
    }
    return MHA_OK;
}

static mha_status bind_means(mha_inspection *r, const mha_problem *p, const mha_statistics *s) {
    const mha_extents per_key = {NONE, NONE, p->keys};
    const mha_extents per_head = {p->heads, NONE, MHA_STAT_COUNT};
    MHA_TRY(mha_view_bind(&r->tokens, s->tokens, "tokens", &p->batch, per_key, MHA_INDICES,
                          MHA_SHARED_INPUT));
    MHA_TRY(check_entries(&r->tokens, &p->batch, 1, p->keys, "tokens", INT32_MIN, INT32_MAX));
    MHA_TRY(mha_view_bind(&r->sink_keys, s->sink_keys, "sink_keys", &p->batch, per_key,
                          MHA_ONLY(MHA_BOOL), MHA_SHARED_INPUT));
    MHA_TRY(mha_view_bind(&r->counted, s->counted, "counted", &p->batch,
                          (mha_extents){NONE, p->queries, NONE}, MHA_ONLY(MHA_BOOL),
                          MHA_SHARED_INPUT));
    MHA_TRY(mha_view_bind(&r->means, s->means, "means", &p->batch, per_head, MHA_ONLY(MHA_F64),
                          MHA_OUTPUT));
    return mha_view_bind(&r->counts, s->counts, "counts", &p->batch, per_head, MHA_ONLY(MHA_F64),
                         MHA_OUTPUT);
}

static mha_status bind_keys(mha_inspection *r, const mha_problem *p, const mha_statistics *s) {
    const mha_dtypes accumulator = MHA_ONLY(mha_accumulator(p->dtype));
    MHA_REQUIRE(!s->pair_keys == !s->pair_weights, "give both pair_keys and pair_weights");
    MHA_REQUIRE(!s->top_keys == !s->top_weights, "give both top_keys and top_weights");
    if (s->pair_keys) {
        MHA_TRY(mha_tensor_check(s->pair_keys, "pair_keys", 2, MHA_INDICES));
        r->pairs = mha_tensor_extent(s->pair_keys, 0);
    }
    if (s->top_keys) {
        MHA_TRY(mha_tensor_check(s->top_keys, "top_keys", 2, MHA_ONLY(MHA_I32)));
        r->tops = mha_tensor_extent(s->top_keys, 0);
    }
    MHA_TRY(mha_view_bind(&r->pair_keys, s->pair_keys, "pair_keys", &p->batch,
                          (mha_extents){NONE, p->queries, r->pairs}, MHA_INDICES,
                          MHA_SHARED_INPUT));
    MHA_TRY(mha_view_bind(&r->pair_weights, s->pair_weights, "pair_weights", &p->batch,
                          (mha_extents){p->heads, p->queries, r->pairs}, accumulator, MHA_OUTPUT));
    MHA_TRY(check_entries(&r->pair_keys, &p->batch, p->queries, r->pairs, "a row of pair_keys",
                          INT64_MIN, p->keys - 1));
    const mha_extents tops = {p->heads, p->queries, r->tops};
    MHA_TRY(mha_view_bind(&r->top_keys, s->top_keys, "top_keys", &p->batch, tops, MHA_ONLY(MHA_I32),
                          MHA_OUTPUT));
    return mha_view_bind(&r->top_weights, s->top_weights, "top_weights", &p->batch, tops,
                         accumulator, MHA_OUTPUT);
}

mha_status mha_inspection_init(mha_inspection *request, const mha_problem *problem,
                               const mha_statistics *statistics) {
    *request = (mha_inspection){.weights = problem->weights};
    if (!statistics)
        return MHA_OK;
    MHA_CHECK_RESERVED(statistics, "statistics");
    if (problem->q_starts.given)
        return MHA_FAIL(MHA_UNSUPPORTED, "statistics do not support packed batches (q_starts)");
    MHA_TRY(bind_means(request, problem, statistics));
    return bind_keys(request, problem, statistics);
}

static mha_status bind_choice(mha_view *list, int64_t *count, const mha_tensor *tensor,
                              const char *name, int64_t all) {
    *count = all;
    if (!tensor)
        return MHA_OK;
    MHA_TRY(mha_tensor_check(tensor, name, 1, MHA_INDICES));
    *count = mha_tensor_extent(tensor, 0);
    MHA_TRY(mha_view_bind(list, tensor, name, nullptr, (mha_extents){NONE, NONE, *count},
                          MHA_INDICES, MHA_EXACT_INPUT));
    return mha_check_indices(list, *count, name, 0, all - 1);
}

mha_status mha_inspection_choose(mha_inspection *request, const mha_problem *problem,
                                 const mha_tensor *heads, const mha_tensor *queries,
                                 const mha_tensor *weights) {
    mha_inspection *r = request;
    *r = (mha_inspection){.chooses = true};
    if (problem->q_starts.given)
        return MHA_FAIL(MHA_UNSUPPORTED, "chosen weights do not support packed batches (q_starts)");
    MHA_REQUIRE(weights, "weights is missing");
    MHA_TRY(bind_choice(&r->heads, &r->head_count, heads, "heads", problem->heads));
    MHA_TRY(bind_choice(&r->queries, &r->query_count, queries, "queries", problem->queries));
    return mha_view_bind(&r->weights, weights, "weights", &problem->batch,
                         (mha_extents){r->head_count, r->query_count, problem->keys}, MHA_FLOATS,
                         MHA_OUTPUT);
}
