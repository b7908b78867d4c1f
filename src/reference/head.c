#include "head.h"

#include <math.h>
#include <stdlib.h>

static int64_t get_integer(const mha_tensor *tensor, ref_index index) {
    return (int64_t)ref_get(tensor, index);
}

ref_index ref_batch_shape(const mha_tensor *q, const mha_options *options) {
    return options->q_starts ? REF_INDEX(ref_extent(options->q_starts, -1) - 1) : ref_shape(q, 3);
}

ref_sequence ref_locate(const mha_tensor *q, const mha_tensor *k, const mha_options *options,
                        ref_index batch) {
    ref_sequence s = {.batch = batch, .queries = ref_extent(q, -2), .keys = ref_extent(k, -2)};
    if (options->q_starts) {
        s.first_query = get_integer(options->q_starts, batch);
        s.queries = get_integer(options->q_starts, REF_INDEX(batch.at[0] + 1)) - s.first_query;
    }
    if (options->kv_starts) {
        s.first_key = get_integer(options->kv_starts, batch);
        s.keys = get_integer(options->kv_starts, REF_INDEX(batch.at[0] + 1)) - s.first_key;
    }
    if (options->kv_lens)
        s.keys = get_integer(options->kv_lens, batch);
    s.offset = options->q_offset    ? *options->q_offset
               : options->q_offsets ? get_integer(options->q_offsets, batch)
                                    : s.keys - s.queries;
    return s;
}

ref_index ref_query_index(const ref_sequence *s, int64_t h, int64_t i) {
    return REF_AT(s->batch, h, s->first_query + i);
}

ref_index ref_pair_index(const ref_sequence *s, int64_t h, int64_t i, int64_t j) {
    return REF_AT(s->batch, h, s->first_query + i, s->first_key + j);
}

ref_index ref_key_row(const mha_tensor *k, const mha_options *options, const ref_sequence *s,
                      int64_t kv_head, int64_t j) {
    if (!options->block_table)
        return REF_AT(s->batch, kv_head, s->first_key + j);
    const int64_t page_size = ref_extent(k, -2);
    const int64_t page = get_integer(options->block_table, REF_AT(s->batch, j / page_size));
    return REF_INDEX(page, kv_head, j % page_size);
}

bool ref_sees(const mha_options *options, const ref_sequence *s, int64_t h, int64_t i, int64_t j) {
    const int64_t position = i + s->offset;
    const mha_window *window = options->window;
    if (options->causal && j > position)
        return false;
    if (window && window->left >= 0 && position - j > window->left)
        return false;
    if (window && window->right >= 0 && j - position > window->right)
        return false;
    if (!options->mask)
        return true;
    const double entry = ref_get(options->mask, ref_pair_index(s, h, i, j));
    return options->mask->dtype == MHA_BOOL ? entry != 0 : entry != -INFINITY;
}

double ref_dot(const double *a, const double *b, int64_t n) {
    double sum = 0;
    for (int64_t c = 0; c < n; c++)
        sum += a[c] * b[c];
    return sum;
}

/* The head's keys or values as a dense (keys, dim) matrix. */
static double *gather(const ref_head *head, const mha_tensor *source, const mha_tensor *scales,
                      const mha_options *options) {
    const int64_t dim = ref_extent(source, -1);
    double *matrix = ref_allocate(head->s.keys * dim, sizeof(double));
    for (int64_t j = 0; j < head->s.keys; j++) {
        const ref_index row = ref_key_row(source, options, &head->s, head->kv_head, j);
        const double scale = scales ? ref_get(scales, row) : 1;
        for (int64_t c = 0; c < dim; c++)
            matrix[j * dim + c] = scale * ref_get(source, REF_AT(row, c));
    }
    return matrix;
}

static void score_row(const ref_head *head, const mha_options *options, const mha_tensor *keep,
                      int64_t i) {
    const ref_sequence *s = &head->s;
    const ref_row *row = &head->rows[i];
    const double slope = options->alibi ? ref_get(options->alibi, REF_AT(s->batch, head->h)) : 0;
    const bool biased = options->mask && options->mask->dtype != MHA_BOOL;
    for (int64_t j = 0; j < s->keys; j++) {
        ref_pair *pair = &row->pairs[j];
        pair->visible = ref_sees(options, s, head->h, i, j);
        if (!pair->visible)
            continue;
        pair->logit = head->scale * ref_dot(row->q, &head->k[j * head->dim], head->dim);
        if (options->softcap > 0)
            pair->logit = options->softcap * tanh(pair->logit / options->softcap);
        pair->score = pair->logit - slope * fabs((double)(i + s->offset - j));
        if (biased)
            pair->score += ref_get(options->mask, ref_pair_index(s, head->h, i, j));
        if (!keep || ref_get(keep, ref_pair_index(s, head->h, i, j)) != 0)
            pair->kept = 1 / (1 - options->dropout);
    }
}

static void softmax(ref_row *row, int64_t keys, double sink) {
    row->top = sink;
    for (int64_t j = 0; j < keys; j++)
        if (row->pairs[j].visible)
            row->top = fmax(row->top, row->pairs[j].score);

    const double sink_share = sink == -INFINITY ? 0 : exp(sink - row->top);
    row->sum = sink_share;
    for (int64_t j = 0; j < keys; j++)
        if (row->pairs[j].visible)
            row->sum += row->pairs[j].weight = exp(row->pairs[j].score - row->top);

    row->sink_weight = sink_share == 0 ? 0 : sink_share / row->sum;
    for (int64_t j = 0; j < keys; j++)
        if (row->pairs[j].visible)
            row->pairs[j].weight /= row->sum;
}

ref_head ref_head_map(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                      const mha_options *options, const mha_tensor *keep, ref_index batch,
                      int64_t h) {
    ref_head head = {
        .s = ref_locate(q, k, options, batch),
        .h = h,
        .kv_head = h / (ref_extent(q, -3) / ref_extent(k, -3)),
        .dim = ref_extent(q, -1),
        .value_dim = v ? ref_extent(v, -1) : 0,
        .scale = options->scale ? *options->scale : 1 / sqrt((double)ref_extent(q, -1)),
        .gate = options->gates ? ref_get(options->gates, REF_AT(batch, h)) : 1,
    };
    const double sink = options->sinks ? ref_get(options->sinks, REF_AT(batch, h)) : -INFINITY;
    head.k = gather(&head, k, options->k_scales, options);
    head.v = v ? gather(&head, v, options->v_scales, options) : nullptr;
    head.rows = ref_allocate(head.s.queries, sizeof(ref_row));
    for (int64_t i = 0; i < head.s.queries; i++) {
        ref_row *row = &head.rows[i];
        row->q = ref_allocate(head.dim, sizeof(double));
        row->pairs = ref_allocate(head.s.keys, sizeof(ref_pair));
        for (int64_t c = 0; c < head.dim; c++)
            row->q[c] = ref_get(q, REF_AT(ref_query_index(&head.s, h, i), c));
        score_row(&head, options, keep, i);
        softmax(row, head.s.keys, sink);
    }
    return head;
}

void ref_head_free(ref_head *head) {
    for (int64_t i = 0; i < head->s.queries; i++) {
        free(head->rows[i].q);
        free(head->rows[i].pairs);
    }
    free(head->rows);
    free(head->k);
    free(head->v);
}
