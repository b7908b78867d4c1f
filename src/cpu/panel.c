#include "cpu/panel.h"

#include "attention/dropout.h"
#include "base/memory.h"
#include "base/status.h"

mha_status mha_pass_init(mha_pass *pass, const mha_problem *problem) {
    pass->problem = problem;
    MHA_TRY(mha_kernels_for(problem->dtype, &pass->products));
    pass->kernels = pass->products->unpaired;
    if (problem->k.dtype != problem->dtype)
        pass->products = pass->kernels; /* pairing would round the keys */
    pass->hides_pairs =
        problem->mask.given || problem->left < MHA_UNLIMITED || problem->right < MHA_UNLIMITED;
    MHA_TRY(mha_index_mask(&pass->mask, problem, pass->kernels));
    /* Along a slanted edge, a panel wastes half its width in keys for each row. */
    const bool slants = problem->left < MHA_UNLIMITED || problem->right < MHA_UNLIMITED ||
                        (pass->mask.trims && pass->mask.query);
    pass->panel_rows =
        slants && problem->keys <= 4096 ? mha_min(pass->kernels->panel, 32) : pass->kernels->panel;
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
    bool all_ranges = true;
    bool has_holes = false;
    for (int64_t lane = 0; lane < lanes; lane++) {
        const mha_mask_row *row = mha_mask_row_at(&mask, &s, panel->head[lane], panel->query[lane]);
        const mha_range keys = mha_mask_row_keys(row, &s);
        all_ranges &= row->is_range;
        has_holes |= row->has_holes;
        panel->begin[lane] = larger(panel->begin[lane], (int32_t)keys.begin);
        panel->end[lane] = smaller(panel->end[lane], (int32_t)keys.end);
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
    panel->seen = panel->clear = (mha_range){0, s.valid_keys};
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

MHA_INLINE mha_rows rows_from(char **start, const mha_panel *panel, const mha_head *head,
                              const mha_view *view, int64_t first_column, int64_t columns) {
    char *const origin = mha_query_row(head->pass->problem, view, &head->sequence, 0, 0) +
                         first_column * view->column;
    const int64_t head_stride = view->head;
    mha_rows rows =
        mha_view_rows(view, origin + panel->head[0] * head_stride + panel->query[0] * view->row,
                      panel->rows, columns);
    if (panel->consecutive)
        return rows;
    for (int64_t row = 0; row < rows.count; row++)
        start[row] = origin + panel->head[row] * head_stride + panel->query[row] * rows.stride;
    rows.list = start;
    return rows;
}

mha_rows mha_panel_rows(char **start, const mha_panel *panel, const mha_head *head,
                        const mha_view *view, int64_t columns) {
    return rows_from(start, panel, head, view, 0, columns);
}

mha_rows mha_panel_key_columns(char **start, const mha_panel *panel, const mha_head *head,
                               const mha_view *view, mha_range keys) {
    return rows_from(start, panel, head, view, head->sequence.first_key + keys.begin,
                     mha_range_length(keys));
}

MHA_INLINE mha_rows find_keys(char **start, const mha_head *head, const mha_view *view,
                              int64_t columns, mha_range keys) {
    const mha_problem *p = head->pass->problem;
    const int64_t count = mha_range_length(keys);
    mha_rows rows = mha_view_rows(view, view->data, count, columns);
    for (int64_t done = 0; done < count;) {
        const int64_t key = keys.begin + done;
        const int64_t end =
            p->block_table.given ? mha_min(done + p->page_size - key % p->page_size, count) : count;
        rows.first = mha_key_row(p, view, &head->sequence, head->kv_head, key);
        if (done == 0 && end == count)
            break;
        rows.list = start;
        for (int64_t i = 0; done < end; i++)
            start[done++] = rows.first + i * rows.stride;
    }
    return rows;
}

mha_rows mha_key_rows(mha_key_addresses *room, const mha_head *head, const mha_view *view,
                      int64_t columns, mha_range keys) {
    const mha_problem *p = head->pass->problem;
    if (view->dtype != MHA_I8)
        return find_keys(room->start, head, view, columns, keys);
    mha_rows rows =
        find_keys(room->start, head, view == &p->k ? &p->k_scales : &p->v_scales, 1, keys);
    for (int64_t i = 0; i < rows.count; i++) {
        float scale;
        memcpy(&scale, mha_row_start(&rows, i), sizeof scale);
        room->scales[i] = scale;
    }
    rows = find_keys(room->start, head, view, columns, keys);
    rows.scales = room->scales;
    return rows;
}

int64_t mha_key_buffer_bytes(const mha_pass *pass, int64_t columns) {
    return pass->tile_keys * mha_padded_stride(pass->kernels, columns) * pass->kernels->real_size;
}

mha_operand mha_key_operand(const mha_pass *pass, const mha_rows *rows, bool across_rows,
                            bool reused, void *buffer) {
    const mha_kernels *products = pass->products;
    const int64_t cell = products->real_size;
    const bool in_place = mha_rows_are_cells(products, rows) && !(products->paired && across_rows);
    /* Rows that lie a large power of two apart fall into few sets of the CPU's cache. */
    const bool scattered = rows->stride % (across_rows ? 512 : 1024) == 0;
    mha_operand operand = {rows->first, rows->stride, cell};
    if (!in_place || (reused && scattered)) {
        const int64_t stride = mha_padded_stride(
            products, across_rows ? rows->columns : mha_cells(products, rows->columns));
        (across_rows ? products->pack_stacked : products->pack_rows)(buffer, stride, rows);
        operand = (mha_operand){buffer, stride * cell, cell};
    }
    return across_rows ? (mha_operand){operand.cells, cell, operand.row} : operand;
}

void mha_pack_queries(void *cells, const mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    char *start[MHA_MAX_LANES];
    const mha_rows rows = mha_panel_rows(start, panel, head, &p->q, p->dim);
    head->pass->products->pack_panel(cells, panel->lanes, &rows);
}

void mha_score_panel(const mha_tile *tile, const mha_head *head, mha_operand keys,
                     const void *queries, mha_rows prefetch[MHA_PREFETCHES]) {
    const mha_problem *p = head->pass->problem;
    const mha_kernels *products = head->pass->products;
    char *start[MHA_MAX_LANES];
    if (tile->panel->reads_mask && p->mask.row && p->queries * p->keys > 128 * 128) {
        prefetch[1] = mha_panel_key_columns(start, tile->panel, head, &p->mask, tile->keys);
    }
    products->multiply(&(mha_product){.c = tile->scores,
                                      .c_stride = tile->stride,
                                      .a = keys,
                                      .b = queries,
                                      .b_stride = tile->panel->lanes,
                                      .rows = mha_range_length(tile->keys),
                                      .lanes = tile->panel->lanes,
                                      .depth = mha_cells(products, p->dim),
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
    if (tile->panel->reads_mask) {
        char *start[MHA_MAX_LANES];
        const mha_rows mask = mha_panel_key_columns(start, tile->panel, head, &p->mask, tile->keys);
        if (tile->by_row)
            kernels->pack_rows(room, tile->stride, &mask);
        else
            kernels->pack_panel(room, tile->stride, &mask);
    }
    kernels->apply_rules(tile, p, tile->panel->reads_mask ? room : NULL, slopes);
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
