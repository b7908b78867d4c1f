#include "cpu/panel.h"

#include "attention/dropout.h"
#include "base/memory.h"
#include "base/status.h"

/* Along a slanted edge, a panel wastes half its width in keys for each row. That matters if rows
 * see few keys, as the middle one tells. */
static bool has_short_slants(const mha_pass *pass) {
    const mha_problem *p = pass->problem;
    const int64_t few = 500;
    if (p->left < MHA_UNLIMITED || p->right < MHA_UNLIMITED)
        return mha_min(p->keys - p->queries / 2, p->left + p->right) < few || p->q_starts.given;
    if (!pass->mask.trims || !pass->mask.query)
        return false;
    const mha_mask_row *middle = &pass->mask.rows[p->queries / 2];
    return middle->end - middle->begin < mha_min(few, p->keys * 3 / 4);
}

mha_status mha_pass_init(mha_pass *pass, const mha_problem *problem, bool inspects) {
    pass->problem = problem;
    MHA_TRY(mha_kernels_for(problem->dtype, &pass->products));
    pass->kernels = pass->products->unpaired;
    if (problem->k.dtype != problem->dtype)
        pass->products = pass->kernels; /* pairing would round the keys */
    pass->hides_pairs =
        problem->mask.given || problem->left < MHA_UNLIMITED || problem->right < MHA_UNLIMITED;
    /* Few rows would not repay the check, and inspection counts faint keys as visible. */
    const bool skips_faint = !inspects && problem->queries * problem->group > MHA_SPLIT_ROWS;
    MHA_TRY(mha_index_mask(&pass->mask, problem, pass->kernels, skips_faint));
    pass->panel_rows =
        has_short_slants(pass) ? mha_min(pass->kernels->panel, 32) : pass->kernels->panel;
    /* A tile's keys and values should be few enough to fetch ahead. */
    pass->tile_keys = problem->dim + problem->value_dim > 128 ? 128 : 256;
    /* Data that fits in L2 is likely there. For small heads, fetching costs so large a share that
     * it pays only beyond L3. */
    const double elements =
        (double)problem->batch.count * (double)(problem->dim + problem->value_dim) *
        (double)(problem->heads * problem->queries + problem->kv_heads * problem->keys);
    const bool small_heads = mha_max(problem->queries * problem->group, problem->keys) <= 64;
    pass->prefetches =
        elements * (double)mha_element_size(problem->dtype) > (small_heads ? 16e6 : 256e3);
    return MHA_OK;
}

void mha_panel_init(mha_panel *panel, const mha_head *head, int64_t first, int64_t rows) {
    const int32_t group = (int32_t)head->pass->problem->group;
    const int32_t first_head = (int32_t)head->kv_head * group;
    int32_t query = (int32_t)(group == 1 ? first : first / group);
    int32_t member = (int32_t)(first - (int64_t)query * group);
    panel->rows = rows;
    panel->consecutive = group == 1;
    for (int32_t row = 0; group == 1 && row < rows; row++) {
        panel->head[row] = first_head;
        panel->query[row] = query + row;
    }
    for (int64_t row = 0; group > 1 && row < rows; row++) {
        panel->head[row] = first_head + member;
        panel->query[row] = query;
        if (++member == group) {
            member = 0;
            query++;
        }
    }
    mha_panel_describe(panel, head);
}

/* On 32 bits, so that loops over lanes become vector code. */

MHA_INLINE int32_t smaller(int32_t a, int32_t b) {
    return a < b ? a : b;
}

MHA_INLINE int32_t larger(int32_t a, int32_t b) {
    return a > b ? a : b;
}

static void apply_mask_rows(mha_panel *panel, const mha_head *head) {
    const mha_mask_index mask = head->pass->mask;
    const mha_sequence s = head->sequence;
    const int64_t lanes = panel->lanes;
    /* As under a padding mask, all the lanes may share one row of it. */
    const bool shared = mask.query == 0 && (mask.head == 0 || panel->consecutive);
    int32_t begin[MHA_MAX_LANES], end[MHA_MAX_LANES];
    bool all_ranges = true;
    bool has_holes = false;
    for (int64_t lane = 0; lane < (shared ? 1 : lanes); lane++) {
        const mha_mask_row *row = mha_mask_row_at(&mask, &s, panel->head[lane], panel->query[lane]);
        const mha_range keys = mha_mask_row_keys(row, &s);
        all_ranges &= row->is_range;
        has_holes |= row->has_holes;
        begin[lane] = (int32_t)keys.begin;
        end[lane] = (int32_t)keys.end;
    }
    for (int64_t lane = 0; lane < lanes; lane++) {
        panel->begin[lane] = larger(panel->begin[lane], begin[shared ? 0 : lane]);
        panel->end[lane] = smaller(panel->end[lane], end[shared ? 0 : lane]);
    }
    panel->reads_mask = !all_ranges;
    panel->has_holes = has_holes;
}

static void describe_ranges(mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const mha_sequence s = head->sequence;
    const int64_t lanes = panel->lanes;
    const bool by_position = p->left < MHA_UNLIMITED || p->right < MHA_UNLIMITED;
    for (int64_t lane = 0; lane < lanes; lane++) {
        const mha_range keys = by_position ? mha_visible_keys(p, &s, panel->query[lane])
                                           : (mha_range){0, s.valid_keys};
        panel->begin[lane] = (int32_t)keys.begin;
        panel->end[lane] = (int32_t)keys.end;
    }
    panel->seen = (mha_range){0, s.valid_keys};
    panel->clear = (mha_range){0, s.valid_keys};
    panel->reads_mask = panel->has_holes = false;
    if (!by_position && !head->pass->mask.trims) {
        panel->reads_mask = head->pass->mask.adds;
        panel->has_holes = head->pass->mask.has_holes;
        return;
    }

    if (head->pass->mask.rows)
        apply_mask_rows(panel, head);
    int32_t seen_begin = INT32_MAX, seen_end = 0, clear_begin = 0,
            clear_end = (int32_t)s.valid_keys;
    for (int64_t lane = 0; lane < lanes; lane++) {
        const int32_t begin = panel->begin[lane], end = panel->end[lane];
        seen_begin = smaller(seen_begin, begin < end ? begin : INT32_MAX);
        seen_end = larger(seen_end, begin < end ? end : 0);
        clear_begin = larger(clear_begin, begin);
        clear_end = smaller(clear_end, end);
    }
    panel->seen = (mha_range){smaller(seen_begin, seen_end), seen_end};
    panel->clear = (mha_range){clear_begin, clear_end};
}

static void read_per_head(double *values, const mha_panel *panel, const mha_head *head,
                          const mha_view *view) {
    for (int64_t lane = 0; view->given && lane < panel->lanes; lane++)
        values[lane] = mha_load_number(
            mha_query_row(head->pass->problem, view, &head->sequence, panel->head[lane], 0),
            view->dtype);
}

void mha_panel_describe(mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const int64_t lanes = mha_whole_vectors(head->pass->kernels, panel->rows);
    const int32_t q_offset = (int32_t)head->sequence.q_offset;
    panel->lanes = lanes;
    for (int64_t lane = mha_max(panel->rows, 1); lane < lanes; lane++) {
        panel->head[lane] = panel->head[lane - 1];
        panel->query[lane] = panel->query[lane - 1];
    }
    for (int64_t lane = 0; lane < lanes; lane++)
        panel->position[lane] = panel->query[lane] + q_offset;
    describe_ranges(panel, head);
    /* The bits of few rows depend on where their keys start, so a sample must not decide that. */
    if (mha_head_rows(head) <= MHA_FEW_ROWS)
        panel->has_holes = panel->reads_mask;
    read_per_head(panel->slope, panel, head, &p->alibi);
    read_per_head(panel->gate, panel, head, &p->gates);
    for (int64_t lane = 0; p->dropout > 0 && lane < lanes; lane++) {
        const mha_dropout_row row = mha_dropout_row_at(p->seed, head->sequence.index,
                                                       panel->head[lane], panel->query[lane]);
        panel->dropout_start[lane] = row.start;
        panel->dropout_salt[lane] = row.salt;
    }
}

/* Skips the holes in a mask that is no range.  */
static mha_range keys_in_mask(const mha_panel *panel, const mha_head *head, mha_range keys) {
    const mha_problem *p = head->pass->problem;
    const mha_sequence *s = &head->sequence;
    mha_range shown = {0, 0};
    for (int64_t row = panel->rows; row-- > 0;) {
        const char *start = mha_query_row(p, &p->mask, s, panel->head[row], panel->query[row]) +
                            s->first_key * p->mask.column;
        const mha_range own =
            mha_range_overlap(keys, (mha_range){panel->begin[row], panel->end[row]});
        shown = mha_range_hull(shown, mha_trim_hidden(&p->mask, head->pass->kernels, start, own));
        if (shown.begin == keys.begin && shown.end == keys.end)
            break;
    }
    return shown;
}

mha_range mha_panel_keys(const mha_panel *panel, const mha_head *head, mha_range tile) {
    mha_range keys = mha_range_overlap(tile, panel->seen);
    if (panel->has_holes && mha_range_length(keys) > 16)
        keys = keys_in_mask(panel, head, keys);
    if (head->pass->products->paired && !mha_range_is_empty(keys))
        keys = mha_range_overlap(tile, (mha_range){keys.begin & ~1, (keys.end + 1) & ~1});
    return keys;
}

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
                       .a = {keys->cells + skipped * keys->row, keys->row, keys->step},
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
