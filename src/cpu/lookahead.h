/* What the products of a sweep fetch while they run: the next tile's keys and values, the next
 * task's rows, and the lines that results will go to. A panel's visit to a tile takes a share that
 * fits its work: a short product would ask for a whole tile faster than memory can give it. */
#ifndef MHA_CPU_LOOKAHEAD_H
#define MHA_CPU_LOOKAHEAD_H

#include "cpu/keys.h"

/* All the work, in pairs of a key and a lane, and what is left before and after the visit at hand.
 */
typedef struct mha_progress {
    int64_t work, before, after;
} mha_progress;

/* The visit's share of some rows. They come late, so that they stay in the cache, and in few
 * visits, as a product that fetches anything is a little slower. */
MHA_INLINE mha_range mha_share_of(mha_range rows, const mha_progress *left) {
    const int64_t pairs_a_row = 64, count = mha_range_length(rows);
    const int64_t work = mha_min(left->work, pairs_a_row * count);
    if (left->after >= work)
        return (mha_range){0, 0};
    if (left->before >= work && left->after == 0)
        return rows;
    const double rate = (double)count / (double)work;
    return (mha_range){left->before >= work ? rows.begin
                                            : rows.end - (int64_t)(rate * (double)left->before),
                       rows.end - (int64_t)(rate * (double)left->after)};
}

/* Rows or keys to fetch, and whose they are. */
typedef struct mha_wanted {
    const mha_head *head;
    mha_range range;
} mha_wanted;

typedef struct mha_lookahead {
    const mha_panel *panels;
    int64_t panel_count;
    const mha_portion *next; /* or null */
    mha_range seen, span;    /* the keys of the sweep, and of the tile at hand */
    mha_progress in_sweep, in_tile;
    mha_wanted own_rows, next_rows, next_keys;
} mha_lookahead;

/* For `panels` that hold the rows of `own`, and will pass over the keys `seen`. `next` is what the
 * worker will most likely do then; it may be null or have no rows. */
void mha_look_at_sweep(mha_lookahead *ahead, const mha_portion *own, const mha_portion *next,
                       const mha_panel *panels, int64_t panel_count, mha_range seen);
void mha_look_at_tile(mha_lookahead *ahead, mha_range span);
void mha_look_at_visit(mha_lookahead *ahead, const mha_panel *panel);

/* The visit's share of the next tile, in k or v. */
MHA_INLINE mha_rows mha_keys_to_fetch(mha_key_addresses *room, const mha_lookahead *ahead,
                                      const mha_view *view, int64_t columns) {
    return mha_key_rows(room, ahead->next_keys.head, view, columns,
                        mha_share_of(ahead->next_keys.range, &ahead->in_tile));
}

/* Its share of `own_rows` or `next_rows`, in a view like q: with groups, as many as `start` holds.
 */
MHA_INLINE mha_rows mha_rows_to_fetch(char *start[MHA_MAX_LANES], const mha_lookahead *ahead,
                                      const mha_wanted *wanted, const mha_view *view,
                                      int64_t columns) {
    const mha_range share = mha_share_of(wanted->range, &ahead->in_sweep);
    mha_rows rows = mha_view_rows(view, nullptr, mha_range_length(share), columns);
    if (rows.count <= 0)
        return rows;
    const mha_head *head = wanted->head;
    const mha_problem *p = head->pass->problem;
    const int64_t query = p->group == 1 ? share.begin : share.begin / p->group;
    rows.first = mha_query_row(p, view, &head->sequence, head->kv_head * p->group, query);
    if (p->group == 1)
        return rows;
    rows.count = mha_min(rows.count, MHA_MAX_LANES);
    rows.list = start;
    for (int64_t row = 0, step = 0, member = share.begin % p->group; row < rows.count; row++) {
        start[row] = rows.first + step * view->row + member * view->head;
        if (++member == p->group) {
            member = 0;
            step++;
        }
    }
    return rows;
}

/* The few-row kernels fetch along their streams. If those are short, as in a short context or in
 * small pages, they end before that pays. */
MHA_INLINE bool mha_has_short_streams(const mha_problem *p, int64_t keys) {
    const int64_t bytes = p->dim * mha_element_size(p->k.dtype);
    return mha_size_product(keys, bytes) <= 32 << 10 ||
           (p->block_table.given && mha_size_product(p->page_size, bytes) <= 8 << 10);
}

/* Then keys fetch their values, and values the keys of the next task. These are the bytes from each
 * row to that one, or 0 if that varies. */
typedef struct mha_hops {
    int64_t to_values, to_next_keys;
} mha_hops;

mha_hops mha_find_hops(const mha_portion *own, const mha_portion *next, mha_range tile);

#endif
