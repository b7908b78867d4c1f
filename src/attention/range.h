/* Where each sequence lies, and which keys each of its queries can see. */
#ifndef MHA_ATTENTION_RANGE_H
#define MHA_ATTENTION_RANGE_H

#include "attention/problem.h"

/* Queries and keys are numbered from the start of their sequence. */
typedef struct mha_sequence {
    int64_t index;
    int64_t first_query, queries; /* its rows of q; first_query is 0 unless packed */
    int64_t first_key, keys;      /* its rows of k and v */
    int64_t valid_keys;           /* keys, less those that kv_lens cuts off */
    int64_t q_offset;             /* the key position of query 0 */
} mha_sequence;

/* Keys [begin, end). It is empty if begin >= end. */
typedef struct mha_range {
    int64_t begin, end;
} mha_range;

MHA_INLINE int64_t mha_sequence_entry(const mha_problem *p, const mha_view *view, int64_t index) {
    return mha_load_index(mha_view_entry(view, &p->batch, index), view->dtype);
}

/* Clamps what it reads, for back ends that cannot check the indices before they run. */
MHA_INLINE mha_sequence mha_sequence_at(const mha_problem *p, int64_t index) {
    mha_sequence s = {index, 0, p->queries, 0, p->keys, 0, 0};
    if (p->q_starts.given) {
        s.first_query = mha_clamp(mha_list_at(&p->q_starts, index), 0, p->queries);
        s.queries = mha_clamp(mha_list_at(&p->q_starts, index + 1), s.first_query, p->queries) -
                    s.first_query;
    }
    if (p->kv_starts.given) {
        s.first_key = mha_clamp(mha_list_at(&p->kv_starts, index), 0, p->keys);
        s.keys =
            mha_clamp(mha_list_at(&p->kv_starts, index + 1), s.first_key, p->keys) - s.first_key;
    }
    s.valid_keys =
        p->kv_lens.given ? mha_clamp(mha_sequence_entry(p, &p->kv_lens, index), 0, s.keys) : s.keys;
    if (p->q_offsets.given)
        s.q_offset =
            mha_clamp(mha_sequence_entry(p, &p->q_offsets, index), -MHA_MAX_EXTENT, MHA_MAX_EXTENT);
    else
        s.q_offset = p->has_q_offset ? p->q_offset : s.valid_keys - s.queries;
    return s;
}

/* The keys that causal, window and kv_lens leave to a query. Both ends rise with the query. */
MHA_INLINE mha_range mha_visible_keys(const mha_problem *p, const mha_sequence *s, int64_t query) {
    const int64_t position = query + s->q_offset;
    const mha_range keys = {mha_clamp(position - p->left, 0, s->valid_keys),
                            mha_clamp(position + p->right + 1, 0, s->valid_keys)};
    return keys;
}

MHA_INLINE bool mha_range_is_empty(mha_range range) {
    return range.begin >= range.end;
}

MHA_INLINE int64_t mha_range_length(mha_range range) {
    return range.end - range.begin;
}

/* The next piece of up to `size`, when a loop has come to `begin` on its way to `end`. */
MHA_INLINE mha_range mha_range_from(int64_t begin, int64_t size, int64_t end) {
    const mha_range piece = {begin, mha_min(begin + size, end)};
    return piece;
}

MHA_INLINE mha_range mha_range_overlap(mha_range a, mha_range b) {
    const mha_range both = {mha_max(a.begin, b.begin), mha_min(a.end, b.end)};
    return both;
}

/* The smallest range that holds both. */
MHA_INLINE mha_range mha_range_hull(mha_range a, mha_range b) {
    const mha_range hull = {mha_min(a.begin, b.begin), mha_max(a.end, b.end)};
    return mha_range_is_empty(a) ? b : mha_range_is_empty(b) ? a : hull;
}

/* The page that holds the keys from slot * page_size on. */
MHA_INLINE int64_t mha_page_at(const mha_problem *p, int64_t sequence, int64_t slot) {
    const mha_view *table = &p->block_table;
    return mha_load_index(mha_view_entry(table, &p->batch, sequence) + slot * table->column,
                          table->dtype);
}

/* A query's row in q, out, lse, mask or any view like them. */
MHA_INLINE char *mha_query_row(const mha_problem *p, const mha_view *view, const mha_sequence *s,
                               int64_t head, int64_t query) {
    return mha_view_entry(view, &p->batch, s->index) + head * view->head +
           (s->first_query + query) * view->row;
}

/* A key's row in k, v, their scales or their gradients. */
MHA_INLINE char *mha_key_row(const mha_problem *p, const mha_view *view, const mha_sequence *s,
                             int64_t kv_head, int64_t key) {
    if (p->block_table.given)
        return view->data + mha_page_at(p, s->index, key / p->page_size) * view->batch[0] +
               kv_head * view->head + key % p->page_size * view->row;
    return mha_view_entry(view, &p->batch, s->index) + kv_head * view->head +
           (s->first_key + key) * view->row;
}

#endif
