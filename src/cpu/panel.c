#include "cpu/panel.h"

#include "attention/dropout.h"
#include "base/status.h"
#include "cpu/threads.h"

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

/* Whether whole panels would be too few for the threads. */
static bool lacks_panels(const mha_problem *p) {
    const int64_t chunk = mha_chunk_keys(p, p->queries, p->keys);
    const double panels = (double)p->batch.count * (double)p->kv_heads *
                          (double)mha_ceil_div(p->queries * p->group, MHA_MAX_LANES) *
                          (double)(chunk ? mha_ceil_div(p->keys, chunk) : 1);
    return panels < mha_team_for(p->threads, 0).threads;
}

/* Data that fits in L2 is likely there. For small heads, fetching costs so large a share that it
 * pays only beyond L3. */
bool mha_repays_fetching(const mha_problem *p, int copies) {
    const double elements = (double)copies * (double)p->batch.count *
                            (double)(p->dim + p->value_dim) *
                            (double)(p->heads * p->queries + p->kv_heads * p->keys);
    const bool small_heads = mha_max(p->queries * p->group, p->keys) <= 64;
    return elements * (double)mha_element_size(p->dtype) > (small_heads ? 8e6 : 256e3);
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
    const bool may_estimate = !inspects && problem->queries * problem->group > MHA_MAX_LANES &&
                              !mha_chunk_keys(problem, problem->queries, problem->keys);
    MHA_TRY(mha_index_mask(&pass->mask, problem, pass->kernels, may_estimate));
    /* The sums of statistics start where a panel's keys do, so threads must not decide there. */
    const bool narrows = has_short_slants(pass) || (!inspects && lacks_panels(problem));
    pass->panel_rows = narrows ? mha_min(pass->kernels->panel, 32) : pass->kernels->panel;
    /* A tile's keys and values should be few enough to fetch ahead. */
    const int64_t width = problem->dim + problem->value_dim;
    if (pass->products->paired)
        pass->tile_keys = width <= 128 ? 256 : 128;
    else
        pass->tile_keys = width <= 384 ? 128 : 64;
    pass->prefetches = mha_repays_fetching(problem, 1);
    return MHA_OK;
}

mha_range mha_keys_in_use(const mha_pass *pass, const mha_sequence *s) {
    const mha_problem *p = pass->problem;
    const mha_mask_index *mask = &pass->mask;
    if (s->queries == 0)
        return (mha_range){0, 0};
    const mha_range keys = {mha_visible_keys(p, s, 0).begin,
                            mha_visible_keys(p, s, s->queries - 1).end};
    if (!mask->trims)
        return keys;
    mha_range shown = {0, 0};
    for (int64_t head = 0; head < (mask->head ? p->heads : 1); head++)
        for (int64_t query = 0; query < (mask->query ? s->queries : 1); query++)
            shown =
                mha_range_hull(shown, mha_mask_row_keys(mha_mask_row_at(mask, s, head, query), s));
    return mha_range_overlap(keys, shown);
}

mha_range mha_keys_of_row(const mha_head *head, int64_t row) {
    const mha_pass *pass = head->pass;
    const mha_sequence *s = &head->sequence;
    const int64_t group = pass->problem->group, query = group == 1 ? row : row / group;
    const mha_range keys = mha_visible_keys(pass->problem, s, query);
    if (!pass->mask.trims)
        return keys;
    const int64_t query_head = (head->kv_head - query) * group + row;
    return mha_range_overlap(
        keys, mha_mask_row_keys(mha_mask_row_at(&pass->mask, s, query_head, query), s));
}

int64_t mha_panel_origin(const mha_head *head) {
    const int64_t rows = mha_head_rows(head), width = head->pass->panel_rows;
    if (rows <= width || rows % width == 0 || !head->pass->hides_pairs ||
        2 * mha_range_length(mha_keys_of_row(head, 0)) >=
            mha_range_length(mha_keys_of_row(head, rows - 1)))
        return 0;
    return rows - mha_round_up(rows, width);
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

/* On 32 bits, so that loops over rows become vector code. */

MHA_INLINE int32_t smaller(int32_t a, int32_t b) {
    return a < b ? a : b;
}

MHA_INLINE int32_t larger(int32_t a, int32_t b) {
    return a > b ? a : b;
}

static void apply_mask_rows(mha_panel *panel, const mha_head *head) {
    const mha_mask_index mask = head->pass->mask;
    const mha_sequence s = head->sequence;
    const int64_t rows = panel->rows;
    /* As under a padding mask, all the rows may share one of its summaries. */
    const bool shared = mask.query == 0 && (mask.head == 0 || panel->consecutive);
    int32_t begin[MHA_MAX_LANES], end[MHA_MAX_LANES];
    bool all_ranges = true;
    bool has_holes = false;
    for (int64_t row = 0; row < (shared ? 1 : rows); row++) {
        const mha_mask_row *summary =
            mha_mask_row_at(&mask, &s, panel->head[row], panel->query[row]);
        const mha_range keys = mha_mask_row_keys(summary, &s);
        all_ranges &= summary->is_range;
        has_holes |= summary->has_holes;
        begin[row] = (int32_t)keys.begin;
        end[row] = (int32_t)keys.end;
    }
    for (int64_t row = 0; row < rows; row++) {
        panel->begin[row] = larger(panel->begin[row], begin[shared ? 0 : row]);
        panel->end[row] = smaller(panel->end[row], end[shared ? 0 : row]);
    }
    panel->reads_mask = !all_ranges;
    panel->has_holes = has_holes;
}

static void describe_ranges(mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const mha_sequence s = head->sequence;
    const int64_t rows = panel->rows;
    const bool by_position = p->left < MHA_UNLIMITED || p->right < MHA_UNLIMITED;
    for (int64_t row = 0; row < rows; row++) {
        const mha_range keys =
            by_position ? mha_visible_keys(p, &s, panel->query[row]) : (mha_range){0, s.valid_keys};
        panel->begin[row] = (int32_t)keys.begin;
        panel->end[row] = (int32_t)keys.end;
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
    for (int64_t row = 0; row < rows; row++) {
        const int32_t begin = panel->begin[row], end = panel->end[row];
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
    for (int64_t row = 0; view->given && row < panel->rows; row++)
        values[row] = mha_load_number(
            mha_query_row(head->pass->problem, view, &head->sequence, panel->head[row], 0),
            view->dtype);
}

MHA_INLINE void repeat_last_row(void *entries, size_t size, const mha_panel *panel) {
    char *const spare = (char *)entries + (size_t)panel->rows * size;
    char last[sizeof(double)];
    memcpy(last, spare - size, size);
    for (size_t lane = 0; lane < MHA_SPARE_LANES; lane++)
        memcpy(spare + lane * size, last, size);
}
#define REPEAT_LAST_ROW(field) repeat_last_row(panel->field, sizeof *panel->field, panel)

static void fill_spare_lanes(mha_panel *panel, const mha_problem *p) {
    REPEAT_LAST_ROW(head);
    REPEAT_LAST_ROW(query);
    REPEAT_LAST_ROW(position);
    REPEAT_LAST_ROW(begin);
    REPEAT_LAST_ROW(end);
    if (p->alibi.given)
        REPEAT_LAST_ROW(slope);
    if (p->gates.given)
        REPEAT_LAST_ROW(gate);
    if (p->dropout > 0) {
        REPEAT_LAST_ROW(dropout_start);
        REPEAT_LAST_ROW(dropout_salt);
    }
}

void mha_panel_describe(mha_panel *panel, const mha_head *head) {
    const mha_problem *p = head->pass->problem;
    const int64_t rows = panel->rows;
    const int32_t q_offset = (int32_t)head->sequence.q_offset;
    panel->lanes = mha_whole_vectors(head->pass->kernels, rows);
    for (int64_t row = 0; row < rows; row++)
        panel->position[row] = panel->query[row] + q_offset;
    describe_ranges(panel, head);
    /* The bits of few rows depend on where their keys start, so a sample must not decide that. */
    if (mha_has_few_rows(head->pass, &head->sequence))
        panel->has_holes = panel->reads_mask;
    read_per_head(panel->slope, panel, head, &p->alibi);
    read_per_head(panel->gate, panel, head, &p->gates);
    for (int64_t row = 0; p->dropout > 0 && row < rows; row++) {
        const mha_dropout_row draws =
            mha_dropout_row_at(p->seed, head->sequence.index, panel->head[row], panel->query[row]);
        panel->dropout_start[row] = draws.start;
        panel->dropout_salt[row] = draws.salt;
    }
    if (rows < panel->lanes)
        fill_spare_lanes(panel, p);
}

/* Skips the holes in a mask that is no range. */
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
