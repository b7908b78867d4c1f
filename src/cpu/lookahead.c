#include "cpu/lookahead.h"

static int64_t pairs_met(const mha_panel *panel, mha_range keys) {
    return mha_max(mha_range_length(mha_range_overlap(panel->seen, keys)), 0) * panel->lanes;
}

static mha_progress start_work(const mha_lookahead *ahead, mha_range keys) {
    int64_t work = 0;
    for (int64_t index = 0; index < ahead->panel_count; index++)
        work += pairs_met(&ahead->panels[index], keys);
    return (mha_progress){work, work, work};
}

static void advance(mha_progress *left, int64_t work) {
    left->before = left->after;
    left->after -= work;
}

static mha_wanted rows_of(const mha_portion *portion) {
    return (mha_wanted){&portion->head, {mha_max(portion->rows.begin, 0), portion->rows.end}};
}

/* As far as its first and last rows tell. */
static mha_wanted first_tile_of(const mha_portion *portion) {
    const mha_head *head = &portion->head;
    const mha_range rows = rows_of(portion).range;
    mha_range keys = portion->keys;
    if (head->pass->hides_pairs)
        keys = mha_range_overlap(keys, mha_range_hull(mha_keys_of_row(head, rows.begin),
                                                      mha_keys_of_row(head, rows.end - 1)));
    return (mha_wanted){
        head, mha_tile_around(keys.begin, portion->keys.begin, head->pass->tile_keys, keys)};
}

void mha_look_at_sweep(mha_lookahead *ahead, const mha_portion *own, const mha_portion *next,
                       const mha_panel *panels, int64_t panel_count, mha_range seen) {
    ahead->panels = panels;
    ahead->panel_count = panel_count;
    ahead->next = next && !mha_range_is_empty(rows_of(next).range) ? next : nullptr;
    ahead->seen = seen;
    ahead->in_sweep = start_work(ahead, seen);
    ahead->own_rows = rows_of(own);
    ahead->next_rows = ahead->next ? rows_of(next) : (mha_wanted){};
}

void mha_look_at_tile(mha_lookahead *ahead, mha_range span) {
    const mha_head *head = ahead->own_rows.head;
    ahead->span = span;
    ahead->in_tile = start_work(ahead, span);
    ahead->next_keys =
        ahead->next && span.end >= ahead->seen.end
            ? first_tile_of(ahead->next)
            : (mha_wanted){head, mha_range_from(span.end, head->pass->tile_keys, ahead->seen.end)};
}

void mha_look_at_visit(mha_lookahead *ahead, const mha_panel *panel) {
    const int64_t work = pairs_met(panel, ahead->span);
    advance(&ahead->in_sweep, work);
    advance(&ahead->in_tile, work);
}

static intptr_t address_of(const mha_head *head, const mha_view *view, int64_t key) {
    return (intptr_t)mha_key_row(head->pass->problem, view, &head->sequence, head->kv_head, key);
}

mha_hops mha_find_hops(const mha_portion *own, const mha_portion *next, mha_range tile) {
    const mha_problem *p = own->head.pass->problem;
    const int64_t size = mha_element_size(p->k.dtype);
    const bool alike =
        p->v.given && p->k.row == p->v.row && p->k.column == size && p->v.column == size;
    if (!alike || !mha_has_short_streams(p, mha_range_length(tile)))
        return (mha_hops){0, 0};
    const intptr_t values = address_of(&own->head, &p->v, tile.begin);
    const int64_t key = tile.begin - own->keys.begin + next->keys.begin;
    const bool in_step =
        !p->block_table.given || tile.begin / p->page_size == (tile.end - 1) / p->page_size ||
        (next->head.sequence.index == own->head.sequence.index && key == tile.begin);
    return (mha_hops){values - address_of(&own->head, &p->k, tile.begin),
                      in_step && key < next->keys.end ? address_of(&next->head, &p->k, key) - values
                                                      : 0};
}
