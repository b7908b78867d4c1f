#include "cpu/scores.h"

#include "cpu/keys.h"

/* Quads give other bits, so the sequence alone decides. */
MHA_INLINE bool uses_quads(const mha_panel *panel, const mha_head *head) {
    const mha_kernels *products = head->pass->products;
    return products->pack_quads && mha_max(mha_head_rows(head), panel->rows) <= products->vector &&
           head->pass->problem->dim >= 64;
}

void mha_pack_queries(void *cells, const mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    char *start[MHA_MAX_LANES];
    const mha_rows rows = mha_panel_rows(start, panel, head, &p->q, p->dim);
    if (uses_quads(panel, head))
        head->pass->products->pack_quads(cells, &rows);
    else
        head->pass->products->pack_panel(cells, panel->lanes, &rows);
}

/* Whether a rule does more to the panel's dot products than hide those outside its ranges. */
MHA_INLINE bool changes_scores(const mha_panel *panel, const mha_problem *p) {
    return panel->reads_mask || p->softcap > 0 || p->alibi.given;
}

void mha_score_panel(mha_tile *tile, const mha_head *head, const mha_operand *keys, int64_t skipped,
                     const void *queries, void *next_top, mha_rows prefetch[MHA_PREFETCHES]) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *products = head->pass->products;
    char *start[MHA_MAX_LANES];
    if (tile->panel->reads_mask && p->mask.row && !head->pass->mask.transposed &&
        p->queries * p->keys > 128 * 128) {
        prefetch[1] = mha_panel_key_columns(start, tile->panel, head, &p->mask, tile->keys);
    }
    const mha_range clear = mha_range_overlap(tile->panel->clear, tile->keys);
    const bool finds_tops = next_top && !changes_scores(tile->panel, p) &&
                            mha_cells(products, p->dim) <= MHA_RUN_CELLS &&
                            !mha_range_is_empty(clear);
    if (finds_tops)
        tile->topped = (mha_range){clear.begin - tile->keys.begin, clear.end - tile->keys.begin};
    products->multiply(
        &(mha_product){.c = tile->scores,
                       .tops = finds_tops ? next_top : NULL,
                       .topped = tile->topped,
                       .c_stride = tile->stride,
                       .a = mha_skip_keys(head->pass, *keys, false, skipped),
                       .b = queries,
                       .b_stride = tile->panel->lanes,
                       .rows = mha_range_length(tile->keys),
                       .lanes = tile->panel->lanes,
                       .depth = mha_cells(products, p->dim),
                       .quad_lanes = uses_quads(tile->panel, head) ? tile->panel->rows : 0,
                       .scale = &p->scale,
                       .prefetch = prefetch});
}

void mha_pack_few_queries(void *cells, const mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *products = head->pass->products;
    char *start[MHA_FEW_ROWS];
    const mha_rows rows = mha_panel_rows(start, panel, head, &p->q, p->dim);
    products->pack_rows(cells, mha_whole_vectors(products, p->dim), &rows);
}

void mha_score_few(const mha_tile *tile, const mha_head *head, const mha_rows *keys,
                   const void *queries) {
    const mha_kernels *products = head->pass->products;
    products->few_dots(tile->scores, tile->stride, queries,
                       mha_whole_vectors(products, keys->columns), tile->panel->rows,
                       head->pass->problem->scale, keys);
}

void mha_apply_rules(const mha_tile *tile, const mha_head *head, void *room, void *slopes) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *kernels = head->pass->kernels;
    const mha_mask_index *index = &head->pass->mask;
    if (mha_range_length(tile->topped) == mha_range_length(tile->keys))
        return;
    const mha_panel *panel = tile->panel;
    const char *bias = panel->reads_mask ? room : NULL;
    int64_t stride = tile->stride;
    if (bias && !tile->by_row && panel->consecutive && index->transposed) {
        bias = mha_transposed_mask_at(index, kernels, &head->sequence, panel->head[0],
                                      panel->query[0], tile->keys.begin);
        stride = index->key_stride;
    } else if (bias) {
        char *start[MHA_MAX_LANES];
        const mha_rows mask = mha_panel_key_columns(start, panel, head, &p->mask, tile->keys);
        (tile->by_row ? kernels->pack_rows : kernels->pack_panel)(room, stride, &mask);
    }
    kernels->apply_rules(tile, p, bias, stride, slopes);
}

const void *mha_stack_tile(const mha_pass *pass, const mha_tile *tile, const void *reals,
                           void *room) {
    if (!pass->products->paired)
        return reals;
    const int64_t keys = mha_range_length(tile->keys);
    if (tile->by_row) {
        const mha_rows rows =
            mha_buffer_rows(pass->kernels, reals, tile->stride, tile->panel->rows, keys);
        pass->products->pack_rows(room, tile->stride, &rows);
    } else {
        const mha_rows rows =
            mha_buffer_rows(pass->kernels, reals, tile->stride, keys, tile->panel->lanes);
        pass->products->pack_stacked(room, tile->stride, &rows);
    }
    return room;
}
