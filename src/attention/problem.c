#include "attention/problem.h"

#include <float.h>
#include <math.h>

#include "attention/range.h"
#include "base/status.h"

#define NONE MHA_NO_AXIS

static mha_status read_sizes(mha_problem *p, const mha_tensor *q, const mha_tensor *k,
                             const mha_tensor *v, bool paged) {
    MHA_TRY(mha_tensor_check(q, "q", 2, MHA_FLOATS));
    const mha_dtypes narrow =
        MHA_ONLY(MHA_I8) | (paged ? MHA_ONLY(MHA_BF16) | MHA_ONLY(MHA_F16) : 0);
    MHA_TRY(mha_tensor_check(k, "k", 2, MHA_ONLY(q->dtype) | narrow));
    if (v)
        MHA_TRY(mha_tensor_check(v, "v", 2, MHA_ONLY(k->dtype)));
    MHA_TRY(mha_batch_of(&p->batch, q, "q", 3));
    p->dtype = q->dtype;
    p->heads = mha_tensor_extent(q, 2);
    p->queries = mha_tensor_extent(q, 1);
    p->dim = mha_tensor_extent(q, 0);
    p->kv_heads = mha_tensor_extent(k, 2);
    p->keys = mha_tensor_extent(k, 1);
    p->value_dim = v ? mha_tensor_extent(v, 0) : 0;
    MHA_REQUIRE(p->dim > 0, "q has dim 0, but needs at least 1");
    MHA_REQUIRE(mha_tensor_extent(k, 0) == p->dim, "k has dim %" PRId64 ", but q has dim %" PRId64,
                mha_tensor_extent(k, 0), p->dim);
    MHA_REQUIRE(p->kv_heads > 0 ? p->heads % p->kv_heads == 0 : p->heads == 0,
                "q has %" PRId64 " heads, which is no multiple of the %" PRId64 " heads of k",
                p->heads, p->kv_heads);
    p->group = p->kv_heads ? p->heads / p->kv_heads : 0;
    return MHA_OK;
}

static mha_status bind_packing(mha_problem *p, const mha_options *o) {
    MHA_REQUIRE(o->q_starts || !o->kv_starts, "kv_starts needs q_starts");
    MHA_REQUIRE(!o->kv_starts || !o->block_table, "give kv_starts or block_table, not both");
    int64_t entries = 0;
    if (o->q_starts) {
        MHA_TRY(mha_tensor_check(o->q_starts, "q_starts", 1, MHA_INDICES));
        entries = mha_tensor_extent(o->q_starts, 0);
        MHA_REQUIRE(entries > 0, "q_starts is empty, but must begin with 0");
        MHA_REQUIRE(o->kv_starts || o->block_table, "q_starts needs kv_starts or block_table");
        MHA_REQUIRE(p->batch.count == 1,
                    "q has a batch of %" PRId64 ", but with q_starts all sequences lie along its "
                    "length axis",
                    p->batch.count);
        p->batch = (mha_batch){.rank = 1, .count = entries - 1, .shape = {entries - 1}};
    }
    const mha_extents list = {NONE, NONE, entries};
    MHA_TRY(mha_view_bind(&p->q_starts, o->q_starts, "q_starts", nullptr, list, MHA_INDICES,
                          MHA_EXACT_INPUT));
    return mha_view_bind(&p->kv_starts, o->kv_starts, "kv_starts", nullptr, list, MHA_INDICES,
                         MHA_EXACT_INPUT);
}

/* Paged keys have no length axis: the tensors that have one give it, or else the table. */
static mha_status bind_block_table(mha_problem *p, const mha_tensor *k, const mha_options *o) {
    int64_t width = 0;
    p->pages = p->page_size = 0;
    if (o->block_table) {
        MHA_TRY(mha_tensor_check(o->block_table, "block_table", 1, MHA_INDICES));
        MHA_REQUIRE(o->kv_lens, "block_table needs kv_lens");
        MHA_REQUIRE(k->rank == 4 && p->keys > 0,
                    "with block_table, k must be (pages, kv_heads, page_size, dim), and page_size "
                    "at least 1");
        width = mha_tensor_extent(o->block_table, 0);
        p->pages = k->shape[0];
        p->page_size = p->keys;
        p->keys = mha_min(mha_min(width, MHA_MAX_EXTENT) * mha_min(p->page_size, MHA_MAX_EXTENT),
                          MHA_MAX_EXTENT);
        const mha_statistics *s = o->statistics;
        const mha_tensor *const keyed[] = {o->mask, o->weights, s ? s->tokens : nullptr,
                                           s ? s->sink_keys : nullptr};
        for (int i = 0; i < 4; i++) {
            const bool has_axis = keyed[i] && keyed[i]->rank <= MHA_MAX_RANK;
            const int64_t extent = has_axis ? mha_tensor_extent(keyed[i], 0) : p->keys;
            if (i > 0 || extent != 1) /* a mask may broadcast */
                p->keys = mha_clamp(extent, 0, p->keys);
        }
    }
    return mha_view_bind(&p->block_table, o->block_table, "block_table", &p->batch,
                         (mha_extents){NONE, NONE, width}, MHA_INDICES, MHA_SHARED_INPUT);
}

static mha_status bind_keys(mha_problem *p, const mha_tensor *k, const mha_tensor *v,
                            const mha_options *o) {
    const bool paged = p->block_table.given;
    const mha_batch pool = {.rank = 1, .count = p->pages, .shape = {p->pages}};
    const mha_batch *batch = paged ? &pool : mha_key_batch(p);
    const mha_role role = paged ? MHA_EXACT_INPUT : MHA_SHARED_INPUT;
    mha_extents extents = {p->kv_heads, paged ? p->page_size : p->keys, p->dim};
    MHA_TRY(mha_view_bind(&p->k, k, "k", batch, extents, MHA_ONLY(k->dtype), role));
    extents.columns = p->value_dim;
    MHA_TRY(mha_view_bind(&p->v, v, "v", batch, extents, MHA_ONLY(k->dtype), role));

    if (k->dtype == MHA_I8)
        MHA_REQUIRE(o->k_scales && (o->v_scales || !v), "i8 k and v need k_scales and v_scales");
    else
        MHA_REQUIRE(!o->k_scales && !o->v_scales, "k_scales and v_scales are for i8, but k is %s",
                    mha_dtype_name(k->dtype));
    extents.columns = NONE;
    MHA_TRY(mha_view_bind(&p->k_scales, o->k_scales, "k_scales", batch, extents, MHA_ONLY(MHA_F32),
                          MHA_BROADCAST_INPUT));
    return mha_view_bind(&p->v_scales, o->v_scales, "v_scales", batch, extents, MHA_ONLY(MHA_F32),
                         MHA_BROADCAST_INPUT);
}

static int64_t window_side(int64_t side) {
    return side < 0 ? MHA_UNLIMITED : mha_min(side, MHA_UNLIMITED);
}

static mha_status check_offset(const char *name, int64_t offset) {
    MHA_REQUIRE(offset >= -MHA_MAX_EXTENT && offset <= MHA_MAX_EXTENT,
                "%s is %" PRId64 ", but must be within %" PRId64 " of 0", name, offset,
                MHA_MAX_EXTENT);
    return MHA_OK;
}

static mha_status bind_visibility(mha_problem *p, const mha_options *o) {
    if (o->mask) {
        const mha_dtype dtype = o->mask->dtype;
        MHA_REQUIRE(dtype != MHA_I8 && dtype != MHA_I32 && dtype != MHA_I64,
                    "mask has the integer dtype %s, which is ambiguous: convert it to bool (true "
                    "attends) or to a float dtype (added to the scores)",
                    mha_dtype_name(dtype));
    }
    MHA_TRY(mha_view_bind(&p->mask, o->mask, "mask", mha_query_batch(p),
                          (mha_extents){p->heads, p->queries, p->keys},
                          MHA_FLOATS | MHA_ONLY(MHA_BOOL), MHA_BROADCAST_INPUT));
    p->left = o->window ? window_side(o->window->left) : MHA_UNLIMITED;
    p->right = o->window ? window_side(o->window->right) : MHA_UNLIMITED;
    if (o->causal)
        p->right = 0;

    MHA_REQUIRE(!o->q_offset || !o->q_offsets, "give q_offset or q_offsets, not both");
    p->has_q_offset = o->q_offset != nullptr;
    p->q_offset = o->q_offset ? *o->q_offset : 0;
    MHA_TRY(check_offset("q_offset", p->q_offset));
    const mha_extents one_each = {NONE, NONE, NONE};
    MHA_TRY(mha_view_bind(&p->q_offsets, o->q_offsets, "q_offsets", &p->batch, one_each,
                          MHA_INDICES, MHA_BROADCAST_INPUT));
    return mha_view_bind(&p->kv_lens, o->kv_lens, "kv_lens", &p->batch, one_each, MHA_INDICES,
                         MHA_BROADCAST_INPUT);
}

static mha_status bind_score_rules(mha_problem *p, const mha_options *o) {
    p->scale = o->scale ? *o->scale : 1.0 / sqrt((double)p->dim);
    p->softcap = o->softcap;
    p->dropout = o->dropout;
    p->seed = o->seed;
    MHA_REQUIRE(fabs(p->scale) <= FLT_MAX, "scale is %g, but must be a finite f32", p->scale);
    MHA_REQUIRE(p->softcap == 0 || (p->softcap >= 1e-30 && p->softcap <= 1e30),
                "softcap is %g, but must be 0 (none) or from 1e-30 to 1e30", p->softcap);
    MHA_REQUIRE(p->dropout >= 0 && p->dropout <= 1, "dropout is %g, but must be from 0 to 1",
                p->dropout);
    const mha_extents per_head = {p->heads, NONE, NONE};
    MHA_TRY(mha_view_bind(&p->alibi, o->alibi, "alibi", &p->batch, per_head, MHA_FLOATS,
                          MHA_BROADCAST_INPUT));
    MHA_TRY(mha_view_bind(&p->sinks, o->sinks, "sinks", &p->batch, per_head, MHA_FLOATS,
                          MHA_BROADCAST_INPUT));
    return mha_view_bind(&p->gates, o->gates, "gates", &p->batch, per_head, MHA_FLOATS,
                         MHA_BROADCAST_INPUT);
}

/* Binds a tensor that has one row for each query of each head. */
static mha_status bind_rows(mha_view *view, const mha_tensor *tensor, const char *name,
                            const mha_problem *p, int64_t columns, mha_dtypes dtypes,
                            mha_role role) {
    return mha_view_bind(view, tensor, name, mha_query_batch(p),
                         (mha_extents){p->heads, p->queries, columns}, dtypes, role);
}

static mha_status check_not_in_place(const mha_problem *p, const mha_view *output,
                                     const char *name) {
    const bool has_elements = p->batch.count && p->heads && p->queries && p->keys && p->value_dim;
    const char *data = output->data;
    MHA_REQUIRE(!output->given || !has_elements ||
                    (data != p->q.data && data != p->k.data && data != p->v.data),
                "%s shares its memory with q, k or v, but attention does not work in place", name);
    return MHA_OK;
}

static mha_status bind_outputs(mha_problem *p, const mha_tensor *out, const mha_options *o) {
    const mha_dtypes accumulator = MHA_ONLY(mha_accumulator(p->dtype));
    MHA_REQUIRE(p->v.given || !out, "v is missing");
    MHA_REQUIRE(out || !p->v.given, "out is missing");
    MHA_TRY(bind_rows(&p->out, out, "out", p, p->value_dim, MHA_ONLY(p->dtype) | accumulator,
                      MHA_OUTPUT));
    MHA_TRY(bind_rows(&p->lse, o->lse, "lse", p, NONE, accumulator, MHA_OUTPUT));
    MHA_TRY(bind_rows(&p->normalizer, o->normalizer, "normalizer", p, 2, accumulator, MHA_OUTPUT));
    MHA_TRY(bind_rows(&p->weights, o->weights, "weights", p, p->keys, MHA_FLOATS, MHA_OUTPUT));
    return check_not_in_place(p, &p->out, "out");
}

mha_status mha_problem_init(mha_problem *problem, const mha_tensor *q, const mha_tensor *k,
                            const mha_tensor *v, const mha_tensor *out,
                            const mha_options *options) {
    static const mha_options defaults;
    const mha_options *o = options ? options : &defaults;
    MHA_CHECK_RESERVED(o, "options");
    MHA_REQUIRE(o->threads >= 0 && o->threads <= MHA_MAX_THREADS,
                "threads is %d, but must be from 0 (the default) to %d", o->threads,
                MHA_MAX_THREADS);
    problem->threads = o->threads;
    MHA_TRY(read_sizes(problem, q, k, v, o->block_table != nullptr));
    MHA_TRY(bind_packing(problem, o));
    MHA_TRY(bind_rows(&problem->q, q, "q", problem, problem->dim, MHA_FLOATS, MHA_EXACT_INPUT));
    MHA_TRY(bind_block_table(problem, k, o));
    MHA_TRY(bind_keys(problem, k, v, o));
    MHA_TRY(bind_visibility(problem, o));
    MHA_TRY(bind_score_rules(problem, o));
    return bind_outputs(problem, out, o);
}

static mha_status check_starts(const mha_view *starts, const char *name, int64_t sequences,
                               int64_t length) {
    int64_t previous = 0;
    for (int64_t i = 0; starts->given && i <= sequences; i++) {
        const int64_t start = mha_list_at(starts, i);
        MHA_REQUIRE(start >= previous && start <= length && (i > 0 || start == 0) &&
                        (i < sequences || start == length),
                    "%s[%" PRId64 "] is %" PRId64 ", but the list must rise from 0 to the length, "
                    "%" PRId64,
                    name, i, start, length);
        previous = start;
    }
    return MHA_OK;
}

static mha_status check_sequence(const mha_problem *p, int64_t index) {
    const int64_t length = mha_sequence_entry(p, &p->kv_lens, index);
    const int64_t keys = mha_sequence_at(p, index).keys;
    MHA_REQUIRE(length >= 0 && length <= keys,
                "kv_lens[%" PRId64 "] is %" PRId64 ", but must be from 0 to the %" PRId64 " keys%s",
                index, length, keys,
                p->block_table.given ? " that the block table, mask and weights cover" : "");
    for (int64_t slot = 0; p->block_table.given && slot * p->page_size < length; slot++) {
        const int64_t page = mha_page_at(p, index, slot);
        MHA_REQUIRE(page >= 0 && page < p->pages,
                    "block_table[%" PRId64 ", %" PRId64 "] is %" PRId64 ", but there are %" PRId64
                    " pages",
                    index, slot, page, p->pages);
    }
    return MHA_OK;
}

mha_status mha_problem_check_offsets(const mha_problem *problem) {
    const mha_view *offsets = &problem->q_offsets;
    for (int64_t index = 0; offsets->given && index < problem->batch.count; index++)
        MHA_TRY(check_offset("an entry of q_offsets", mha_sequence_entry(problem, offsets, index)));
    return MHA_OK;
}

mha_status mha_problem_check_indices(const mha_problem *problem) {
    const int64_t sequences = problem->batch.count;
    MHA_TRY(check_starts(&problem->q_starts, "q_starts", sequences, problem->queries));
    MHA_TRY(check_starts(&problem->kv_starts, "kv_starts", sequences, problem->keys));
    for (int64_t index = 0; problem->kv_lens.given && index < sequences; index++)
        MHA_TRY(check_sequence(problem, index));
    return mha_problem_check_offsets(problem);
}

mha_status mha_gradients_init(mha_gradient_views *views, const mha_problem *problem,
                              const mha_gradients *gradients) {
    const mha_problem *p = problem;
    const mha_gradients *g = gradients;
    MHA_REQUIRE(g, "gradients is missing");
    MHA_CHECK_RESERVED(g, "gradients");
    if (p->block_table.given || p->k.dtype == MHA_I8)
        return MHA_FAIL(MHA_UNSUPPORTED, "backward does not support %s",
                        p->block_table.given ? "block_table" : "i8 keys and values");
    MHA_REQUIRE(p->out.given, "backward needs v and the forward's out");
    MHA_REQUIRE(p->normalizer.given, "backward needs the normalizer that the forward call wrote");
    MHA_REQUIRE(g->out, "the gradient of out is missing");
    MHA_REQUIRE(!g->weights || p->weights.given,
                "the gradient of weights needs the weights that the forward call wrote");
    MHA_REQUIRE(!g->mask || (p->mask.given && p->mask.dtype != MHA_BOOL),
                "the gradient of mask needs a float mask");
    MHA_REQUIRE(!g->sinks || p->sinks.given, "the gradient of sinks needs sinks");

    MHA_TRY(bind_rows(&views->out, g->out, "the gradient of out", p, p->value_dim, MHA_FLOATS,
                      MHA_EXACT_INPUT));
    MHA_TRY(bind_rows(&views->lse, g->lse, "the gradient of lse", p, NONE, MHA_FLOATS,
                      MHA_EXACT_INPUT));
    MHA_TRY(bind_rows(&views->weights, g->weights, "the gradient of weights", p, p->keys,
                      MHA_FLOATS, MHA_EXACT_INPUT));
    MHA_TRY(bind_rows(&views->q, g->q, "the gradient of q", p, p->dim, MHA_FLOATS, MHA_OUTPUT));
    MHA_TRY(mha_view_bind(&views->k, g->k, "the gradient of k", mha_key_batch(p),
                          (mha_extents){p->kv_heads, p->keys, p->dim}, MHA_FLOATS, MHA_OUTPUT));
    MHA_TRY(mha_view_bind(&views->v, g->v, "the gradient of v", mha_key_batch(p),
                          (mha_extents){p->kv_heads, p->keys, p->value_dim}, MHA_FLOATS,
                          MHA_OUTPUT));
    const mha_dtypes accumulator = MHA_ONLY(mha_accumulator(p->dtype));
    MHA_TRY(bind_rows(&views->mask, g->mask, "the gradient of mask", p, p->keys, accumulator,
                      MHA_SUMMED_OUTPUT));
    MHA_TRY(mha_view_bind(&views->sinks, g->sinks, "the gradient of sinks", &p->batch,
                          (mha_extents){p->heads, NONE, NONE}, accumulator, MHA_SUMMED_OUTPUT));
    MHA_TRY(check_not_in_place(p, &views->q, "the gradient of q"));
    MHA_TRY(check_not_in_place(p, &views->k, "the gradient of k"));
    return check_not_in_place(p, &views->v, "the gradient of v");
}
