#include "cpu/sweep.h"

#include "base/memory.h"
#include "cpu/lookahead.h"
#include "cpu/scores.h"

mha_sweep_layout mha_sweep_layout_for(const mha_pass *pass, int64_t panels) {
    const mha_problem *p = pass->problem;
    const mha_kernels *kernels = pass->kernels;
    const int64_t row_bytes = mha_max(pass->panel_rows, MHA_FEW_ROWS) * kernels->real_size;
    const int64_t tile_bytes =
        mha_max(pass->tile_keys * pass->panel_rows, (int64_t)MHA_FEW_ROWS * MHA_MAX_TILE_KEYS) *
        kernels->real_size;
    mha_sweep_layout at = {};
    at.queries = mha_reserve(&at.panel_bytes, mha_whole_vectors(kernels, p->dim), row_bytes);
    at.outputs = mha_reserve(&at.panel_bytes, mha_whole_vectors(kernels, p->value_dim), row_bytes);
    at.top = mha_reserve(&at.panel_bytes, 1, row_bytes);
    at.next_top = mha_reserve(&at.panel_bytes, 1, row_bytes);
    at.sum = mha_reserve(&at.panel_bytes, 1, row_bytes);
    at.rescale = mha_reserve(&at.panel_bytes, 1, row_bytes);
    at.scores = mha_reserve(&at.bytes, 1, tile_bytes);
    at.per_panel = mha_reserve(&at.bytes, panels, at.panel_bytes);
    at.panels = mha_reserve(&at.bytes, panels, sizeof(mha_panel));
    at.spare = mha_reserve(&at.bytes, 1, tile_bytes);
    at.keys = mha_reserve(
        &at.bytes, 1, mha_max(mha_key_buffer_bytes(pass, p->dim), mha_stream_buffer_bytes(pass)));
    at.values = mha_reserve(&at.bytes, 1, mha_key_buffer_bytes(pass, p->value_dim));
    return at;
}

void mha_sweep_make_panels(mha_sweep *sweep) {
    const int64_t width = sweep->by_row ? MHA_FEW_ROWS : sweep->own.head.pass->panel_rows;
    const mha_range rows = sweep->own.rows;
    sweep->panel_count = 0;
    for (int64_t row = rows.begin; row < rows.end; row += width) {
        const int64_t begin = mha_max(row, 0);
        mha_panel_init(mha_sweep_panel(sweep, sweep->panel_count++), &sweep->own.head, begin,
                       mha_min(row + width, rows.end) - begin);
    }
}

static void reset_softmax(const mha_sweep *sweep, int64_t index) {
    const mha_kernels kernels = {.real = sweep->own.head.pass->kernels->real};
    const mha_softmax_state state = mha_sweep_state(sweep, index);
    const int64_t lanes = mha_sweep_panel(sweep, index)->lanes;
    for (int64_t lane = 0; lane < lanes; lane++) {
        mha_set_real(&kernels, state.top, lane, -INFINITY);
        mha_set_real(&kernels, state.next_top, lane, -INFINITY);
        mha_set_real(&kernels, state.sum, lane, 0);
    }
}

static void clear_outputs(const mha_sweep *sweep, int64_t index) {
    const mha_pass *pass = sweep->own.head.pass;
    const mha_panel *panel = mha_sweep_panel(sweep, index);
    const int64_t count = (sweep->row_outputs ? panel->rows : panel->lanes) *
                          mha_whole_vectors(pass->kernels, pass->problem->value_dim);
    memset(mha_sweep_part(sweep, index, sweep->layout->outputs), 0,
           (size_t)(count * pass->kernels->real_size));
}

/* From dot products to the weights of this tile, up to a factor for each row. Returns them as the
 * product with the values reads them. */
static const void *weigh_tile(const mha_sweep *sweep, int64_t index, const mha_tile *tile) {
    const mha_pass *pass = sweep->own.head.pass;
    const mha_softmax_state state = mha_sweep_state(sweep, index);
    char *spare = sweep->memory + sweep->layout->spare;
    mha_apply_rules(tile, &sweep->own.head, spare, nullptr);
    if (sweep->kept) {
        const int64_t key_bytes = tile->stride * pass->kernels->real_size;
        memcpy(sweep->kept + index * sweep->kept_bytes + tile->keys.begin * key_bytes, tile->scores,
               (size_t)(mha_range_length(tile->keys) * key_bytes));
    }
    const bool drops = pass->problem->dropout > 0;
    char *stacked = pass->products->paired && !drops && !tile->by_row ? spare : nullptr;
    pass->products->softmax_step(tile, &state, stacked);
    if (stacked)
        return stacked;
    if (drops)
        pass->kernels->drop(tile, pass->problem->dropout, 1);
    return mha_stack_tile(pass, tile, tile->scores, spare);
}

static void rescale_few_outputs(const mha_sweep *sweep, char *outputs, int64_t stride) {
    const mha_kernels *kernels = sweep->own.head.pass->kernels;
    const int64_t rows = mha_sweep_panel(sweep, 0)->rows;
    double rescale[MHA_FEW_ROWS];
    for (int64_t row = 0; row < rows; row++)
        rescale[row] = mha_get_real(kernels, mha_sweep_state(sweep, 0).rescale, row);
    mha_rows earlier = mha_buffer_rows(kernels, outputs, stride, rows, stride);
    earlier.scales = rescale;
    kernels->store_rows(&earlier, outputs, stride, nullptr);
}

static void sweep_few_rows(const mha_sweep *sweep) {
    const mha_head *head = &sweep->own.head;
    const mha_problem *p = head->pass->problem;
    const mha_kernels *kernels = head->pass->kernels;
    const mha_panel *panel = mha_sweep_panel(sweep, 0);
    const mha_range seen = mha_range_overlap(sweep->own.keys, panel->seen);
    const int64_t stride = mha_whole_vectors(kernels, p->value_dim);
    char *queries = mha_sweep_part(sweep, 0, sweep->layout->queries);
    char *outputs = mha_sweep_part(sweep, 0, sweep->layout->outputs);
    mha_pack_few_queries(queries, panel, head);
    reset_softmax(sweep, 0);
    clear_outputs(sweep, 0);

    bool has_outputs = false;
    for (int64_t key = seen.begin; key < seen.end;) {
        const mha_range span = mha_tile_around(key, sweep->own.keys.begin, MHA_MAX_TILE_KEYS, seen);
        key = span.end;
        const mha_tile tile = {.panel = panel,
                               .scores = sweep->memory + sweep->layout->scores,
                               .stride = MHA_MAX_TILE_KEYS,
                               .keys = mha_panel_keys(panel, head, span),
                               .by_row = true,
                               .careful = sweep->careful};
        if (mha_range_is_empty(tile.keys))
            continue;
        mha_key_addresses room;
        const mha_hops ahead =
            sweep->next ? mha_find_hops(&sweep->own, sweep->next, tile.keys) : (mha_hops){0, 0};
        mha_rows keys = mha_key_rows(&room, head, &p->k, p->dim, tile.keys);
        mha_key_streams(&keys, head->pass, sweep->memory + sweep->layout->keys);
        mha_score_few(&tile, head, &keys, ahead.to_values, queries);
        const void *weights = weigh_tile(sweep, 0, &tile);
        if (!sweep->with_values)
            continue;

        if (has_outputs)
            rescale_few_outputs(sweep, outputs, stride);
        has_outputs = true;
        mha_rows values = mha_key_rows(&room, head, &p->v, p->value_dim, tile.keys);
        mha_key_streams(&values, head->pass, sweep->memory + sweep->layout->keys);
        head->pass->products->few_sums(outputs, stride, weights, tile.stride, panel->rows, &values,
                                       ahead.to_next_keys, (mha_origin){p->value_dim, p->v.dtype},
                                       sweep->careful);
    }
}

/* A tile's keys and values. They are made ready by the first panel that sees any of them. */
typedef struct key_tile {
    mha_range span;
    bool ready;
    mha_operand keys, values;
} key_tile;

/* What the two products of a visit fetch, and room for its addresses. */
typedef struct fetches {
    mha_rows while_scoring[MHA_PREFETCHES], while_summing[MHA_PREFETCHES];
    mha_key_addresses keys, values;
    char *queries[MHA_MAX_LANES], *outputs[MHA_MAX_LANES];
} fetches;

MHA_INLINE void choose_fetches(fetches *next, const mha_sweep *sweep, const mha_lookahead *ahead) {
    const mha_problem *p = sweep->own.head.pass->problem;
    (sweep->with_values ? next->while_summing : next->while_scoring)[0] =
        mha_keys_to_fetch(&next->keys, ahead, &p->k, p->dim);
    next->while_scoring[1] =
        mha_rows_to_fetch(next->queries, ahead, &ahead->next_rows, &p->q, p->dim);
    if (!sweep->with_values)
        return;
    next->while_summing[1] =
        mha_rows_to_fetch(next->outputs, ahead, &ahead->own_rows, &p->out, p->value_dim);
    /* A lone panel can fetch values just before it needs them, which is quicker. */
    next->while_scoring[0] =
        sweep->panel_count == 1
            ? mha_key_rows(&next->values, &sweep->own.head, &p->v, p->value_dim, ahead->span)
            : mha_keys_to_fetch(&next->values, ahead, &p->v, p->value_dim);
}

/* Either way round, each output has the same terms in the same order. */
MHA_INLINE void add_values(const mha_sweep *sweep, int64_t index, const mha_tile *tile,
                           const void *weights, mha_operand values, bool is_first,
                           const mha_rows *prefetch) {
    const mha_kernels *products = sweep->own.head.pass->products;
    const int64_t columns = sweep->own.head.pass->problem->value_dim;
    const int64_t cell = products->real_size;
    const bool by_row = sweep->row_outputs;
    const mha_spans spans = {tile->panel->begin, tile->panel->end, tile->keys.begin};
    const int64_t lanes = by_row ? mha_whole_vectors(products, columns) : tile->panel->lanes;
    products->multiply(
        &(mha_product){.c = mha_sweep_part(sweep, index, sweep->layout->outputs),
                       .c_stride = lanes,
                       .a = by_row ? (mha_operand){weights, cell, tile->stride * cell} : values,
                       .b = by_row ? values.cells : weights,
                       .b_stride = by_row ? mha_reals_in(products, values.step) : tile->stride,
                       .rows = by_row ? tile->panel->rows : columns,
                       .lanes = lanes,
                       .depth = mha_cells(products, mha_range_length(tile->keys)),
                       .update = is_first ? MHA_SET
                                 : by_row ? MHA_RESCALE_ROWS
                                          : MHA_RESCALE_LANES,
                       .rescale = mha_sweep_state(sweep, index).rescale,
                       .guard = !sweep->careful ? MHA_UNGUARDED
                                : by_row        ? MHA_GUARD_A
                                                : MHA_GUARD_B,
                       .spans = by_row && mha_has_edge(tile) ? &spans : nullptr,
                       .prefetch = prefetch});
}

static void attend(const mha_sweep *sweep, int64_t index, key_tile *shared, mha_range keys,
                   bool is_first, fetches *next) {
    const mha_head *head = &sweep->own.head;
    const mha_pass *pass = head->pass;
    const mha_problem *p = pass->problem;
    const mha_sweep_layout *at = sweep->layout;
    const mha_panel *panel = mha_sweep_panel(sweep, index);
    mha_tile tile = {.panel = panel,
                     .scores = sweep->memory + at->scores,
                     .stride = panel->lanes,
                     .keys = keys,
                     .careful = sweep->careful};
    const int64_t skipped = keys.begin - shared->span.begin;
    /* The widest kernels do so much with each key that its way from L2 does not matter. */
    const bool reused = sweep->panel_count >= 4 && pass->kernels->panel < MHA_MAX_LANES;
    const bool loads = !shared->ready;
    char *queries = mha_sweep_part(sweep, index, at->queries);

    mha_key_addresses room;
    if (loads) {
        const mha_rows rows = mha_key_rows(&room, head, &p->k, p->dim, shared->span);
        shared->keys = mha_key_operand(pass, &rows, false, reused, sweep->memory + at->keys);
        shared->ready = true;
    }
    if (is_first)
        mha_pack_queries(queries, panel, head);

    mha_score_panel(&tile, head, &shared->keys, skipped, queries,
                    mha_sweep_state(sweep, index).next_top, next->while_scoring);
    const void *weights = weigh_tile(sweep, index, &tile);
    if (!sweep->with_values)
        return;
    if (loads) {
        const mha_rows values = mha_key_rows(&room, head, &p->v, p->value_dim, shared->span);
        shared->values =
            sweep->row_outputs
                ? mha_key_vectors(pass, &values, sweep->panel_count >= 2,
                                  sweep->memory + at->values)
                : mha_key_operand(pass, &values, true, reused, sweep->memory + at->values);
    }
    add_values(sweep, index, &tile, weights, mha_skip_keys(pass, shared->values, true, skipped),
               is_first, next->while_summing);
}

static void sweep_panels(const mha_sweep *sweep) {
    const mha_pass *pass = sweep->own.head.pass;
    mha_range seen = {0, 0};
    for (int64_t index = 0; index < sweep->panel_count; index++) {
        const mha_panel *panel = mha_sweep_panel(sweep, index);
        seen = mha_range_hull(seen, panel->seen);
        reset_softmax(sweep, index);
    }
    seen = mha_range_overlap(mha_whole_cells(pass, seen), sweep->own.keys);

    mha_lookahead ahead;
    fetches next;
    for (int i = 0; i < MHA_PREFETCHES; i++)
        next.while_scoring[i].count = next.while_summing[i].count = 0;
    if (pass->prefetches)
        mha_look_at_sweep(&ahead, &sweep->own, sweep->next, mha_sweep_panel(sweep, 0),
                          sweep->panel_count, seen);

    uint64_t started = 0; /* a bit for each panel */
    for (int64_t key = seen.begin; key < seen.end;) {
        key_tile shared = {.span =
                               mha_tile_around(key, sweep->own.keys.begin, pass->tile_keys, seen)};
        key = shared.span.end;
        if (pass->prefetches)
            mha_look_at_tile(&ahead, shared.span);
        for (int64_t index = 0; index < sweep->panel_count; index++) {
            const mha_range keys =
                mha_panel_keys(mha_sweep_panel(sweep, index), &sweep->own.head, shared.span);
            if (mha_range_is_empty(keys))
                continue;
            if (pass->prefetches) {
                mha_look_at_visit(&ahead, mha_sweep_panel(sweep, index));
                choose_fetches(&next, sweep, &ahead);
            }
            attend(sweep, index, &shared, keys, !(started >> index & 1), &next);
            started |= UINT64_C(1) << index;
        }
    }
    for (int64_t index = 0; index < sweep->panel_count; index++)
        if (!(started >> index & 1))
            clear_outputs(sweep, index);
}

/* The product with the values can have either the rows or the columns across its lanes. Empty
 * lanes are waste, and a single vector of them is slow. Rows need no transpose at the end. */
static bool prefers_row_outputs(const mha_sweep *sweep) {
    const mha_pass *pass = sweep->own.head.pass;
    if (sweep->panel_count == 0)
        return false;
    const mha_panel *last = mha_sweep_panel(sweep, sweep->panel_count - 1);
    const int64_t before = (sweep->panel_count - 1) * pass->panel_rows;
    const int64_t least = pass->kernels->vector * 3 / 2;
    const int64_t columns = pass->problem->value_dim;
    const int64_t by_rows =
        (before + last->rows) * mha_max(mha_whole_vectors(pass->kernels, columns), least);
    const int64_t by_lanes = (before + mha_max(last->lanes, least)) * columns;
    const bool wins_ties =
        mha_range_length(last->seen) <= 128 || last->lanes < pass->kernels->panel;
    return by_rows < by_lanes + wins_ties;
}

void mha_sweep_run(mha_sweep *sweep, mha_sweep_result *take, void *context) {
    sweep->row_outputs = sweep->by_row || prefers_row_outputs(sweep);
    for (sweep->careful = false;; sweep->careful = true) {
        if (sweep->by_row)
            sweep_few_rows(sweep);
        else
            sweep_panels(sweep);
        bool finite = true;
        for (int64_t index = 0; index < sweep->panel_count; index++)
            finite &= take(sweep, index, context);
        if (finite || sweep->careful || !sweep->own.head.pass->hides_pairs)
            return;
    }
}
