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

/* The tile's part of the mask as [key][lane], if that lies ready. */
MHA_INLINE const char *ready_bias(const mha_tile *tile, const mha_head *head) {
    const mha_panel *panel = tile->panel;
    const mha_mask_index *index = &head->pass->mask;
    if (!panel->reads_mask || !index->transposed || !panel->consecutive || tile->by_row)
        return nullptr;
    return mha_transposed_mask_at(index, head->pass->kernels, &head->sequence, panel->head[0],
                                  panel->query[0], tile->keys.begin);
}

void mha_score_panel(mha_tile *tile, const mha_head *head, const mha_operand *keys, int64_t skipped,
                     const void *queries, void *next_top, const mha_rows prefetch[MHA_PREFETCHES]) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *products = head->pass->products;
    char *start[MHA_MAX_LANES];
    mha_rows with_mask[MHA_PREFETCHES];
    if (tile->panel->reads_mask && p->mask.row && !head->pass->mask.transposed &&
        p->queries * p->keys > 128 * 128) {
        with_mask[0] = prefetch[0];
        with_mask[1] = mha_panel_key_columns(start, tile->panel, head, &p->mask, tile->keys);
        prefetch = with_mask;
    }
    const mha_range clear = mha_range_overlap(tile->panel->clear, tile->keys);
    /* The product can finish the scores unless another rule comes first. */
    const bool finishes =
        !(p->softcap > 0) && !p->alibi.given && mha_cells(products, p->dim) <= MHA_RUN_CELLS;
    const char *bias = finishes ? ready_bias(tile, head) : nullptr;
    const bool finds_tops =
        next_top && finishes && (bias || !tile->panel->reads_mask) && !mha_range_is_empty(clear);
    tile->has_bias = bias != nullptr;
    if (finds_tops)
        tile->topped = (mha_range){clear.begin - tile->keys.begin, clear.end - tile->keys.begin};
    products->multiply(
        &(mha_product){.c = tile->scores,
                       .tops = finds_tops ? next_top : nullptr,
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
                       .bias = bias,
                       .bias_stride = head->pass->mask.key_stride,
                       .prefetch = prefetch});
}

void mha_pack_few_queries(void *cells, const mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *products = head->pass->products;
    char *start[MHA_FEW_ROWS];
    const mha_rows rows = mha_panel_rows(start, panel, head, &p->q, p->dim);
    products->pack_rows(cells, mha_whole_vectors(products, p->dim), &rows);
}

void mha_score_few(const mha_tile *tile, const mha_head *head, const mha_rows *keys, int64_t ahead,
                   const void *queries) {
    const mha_kernels *products = head->pass->products;
    products->few_dots(tile->scores, tile->stride, queries,
                       mha_whole_vectors(products, keys->columns), tile->panel->rows,
                       head->pass->problem->scale, keys, ahead);
}

void mha_apply_rules(const mha_tile *tile, const mha_head *head, void *room, void *slopes) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *kernels = head->pass->kernels;
    if (mha_range_length(tile->topped) == mha_range_length(tile->keys))
        return;
    const mha_panel *panel = tile->panel;
    const char *bias = tile->has_bias ? nullptr : ready_bias(tile, head);
    int64_t stride = head->pass->mask.key_stride;
    if (panel->reads_mask && !tile->has_bias && !bias) {
        bias = room;
        stride = tile->stride;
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
