#include "cpu/backward_sweep.h"

#include "cpu/lookahead.h"
#include "cpu/scalar_softmax.h"
#include "cpu/scores.h"

/* The sums for the gradient of k or v, from the task's first key on. Null if it is not wanted. */
typedef struct key_sums {
    char *reals;
    int64_t stride, columns;
    bool in_place;
} key_sums;

enum product { SCORES, D_WEIGHTS, D_VALUES, D_KEYS, D_QUERIES, PRODUCTS };

typedef struct sweep {
    const mha_backward_task *task;
    const mha_backward_setup *at;
    const mha_head *head;
    const mha_pass *pass;
    const mha_problem *problem;
    key_sums d_keys, d_values;
    bool wants_queries, wants_mask;
    bool pairs_early; /* the softmax's gradient comes as cells, as nothing else needs its reals */
    bool finite;

    mha_range span; /* of the tile of keys at hand */
    mha_operand keys, stacked_keys, values;
    mha_rows fetches[PRODUCTS][MHA_PREFETCHES];
} sweep;

static char *shared_part(const sweep *s, int64_t part) {
    return s->task->memory + part;
}

static char *panel_part(const sweep *s, int64_t index, int64_t part) {
    return s->task->memory + s->at->per_panel + index * s->at->panel_bytes + part;
}

static mha_panel *panel_at(const sweep *s, int64_t index) {
    return (mha_panel *)shared_part(s, s->at->panels) + index;
}

static bool has_few_rows(const sweep *s) {
    return mha_has_few_rows(s->pass, &s->head->sequence);
}

static key_sums start_key_sums(const sweep *s, const mha_view *view, int64_t columns,
                               int64_t part) {
    const mha_kernels *kernels = s->pass->kernels;
    const mha_range keys = s->task->own.keys;
    if (!s->task->owns_keys || !view->given || columns == 0 || mha_range_is_empty(keys))
        return (key_sums){};
    key_sums sums = {shared_part(s, part), mha_padded_stride(kernels, columns), columns,
                     mha_sums_in_place(kernels, view, columns)};
    if (sums.in_place) {
        sums.reals =
            mha_key_row(s->problem, view, &s->head->sequence, s->head->kv_head, keys.begin);
        sums.stride = view->row / kernels->real_size;
    }
    const int64_t count = mha_range_length(keys);
    const int64_t run = sums.stride == columns ? count : 1; /* of rows that adjoin */
    for (int64_t key = 0; key < count; key += run)
        memset(mha_reals_at(kernels, sums.reals, key * sums.stride), 0,
               (size_t)(run * mha_whole_vectors(kernels, columns) * kernels->real_size));
    return sums;
}

static void finish_key_sums(sweep *s, const mha_view *view, key_sums sums, double scale) {
    const mha_kernels *kernels = s->pass->kernels;
    const mha_range keys = s->task->own.keys;
    mha_key_addresses room;
    for (int64_t key = keys.begin; sums.reals && key < keys.end; key += MHA_MAX_TILE_KEYS) {
        mha_rows rows = mha_key_rows(&room, s->head, view, sums.columns,
                                     (mha_range){key, mha_min(key + MHA_MAX_TILE_KEYS, keys.end)});
        for (int64_t i = 0; i < rows.count; i++)
            room.scales[i] = scale;
        rows.scales = room.scales;
        s->finite &= s->pass->products->store_rows(
            &rows, mha_reals_at(kernels, sums.reals, (key - keys.begin) * sums.stride), sums.stride,
            nullptr);
    }
}

/* Reads each row's softmax, and computes its delta. */
static void start_rows(const sweep *s, int64_t index, const mha_rows *d_out) {
    const mha_problem *p = s->problem;
    const mha_kernels *kernels = s->pass->kernels;
    const mha_gradient_views *g = &s->at->gradients;
    const mha_sequence *sequence = &s->head->sequence;
    const mha_panel *panel = panel_at(s, index);
    char *start[2][MHA_MAX_LANES];
    double deltas[MHA_MAX_LANES] = {};
    const mha_rows out = mha_panel_rows(start[0], panel, s->head, &p->out, p->value_dim);
    kernels->dot_rows(deltas, &out, d_out);
    if (g->weights.given) {
        const mha_rows weights =
            mha_panel_key_columns(start[0], panel, s->head, &p->weights, panel->seen);
        const mha_rows d_weights =
            mha_panel_key_columns(start[1], panel, s->head, &g->weights, panel->seen);
        kernels->dot_rows(deltas, &weights, &d_weights);
    }
    char *tops = panel_part(s, index, s->at->top);
    char *inverses = panel_part(s, index, s->at->inverse);
    char *delta_reals = panel_part(s, index, s->at->delta);
    const mha_rows normalizer = mha_panel_rows(start[0], panel, s->head, &p->normalizer, 2);
    kernels->pack_panel(tops, mha_reals_in(kernels, inverses - tops), &normalizer);
    const mha_kernels reals = {.real = kernels->real};
    for (int64_t lane = 0; lane < panel->lanes; lane++) {
        const int64_t head = panel->head[lane];
        const int64_t query = panel->query[lane];
        const double inverse = mha_softmax_inverse(mha_get_real(&reals, inverses, lane));
        double delta = deltas[mha_clamp(panel->rows - 1, 0, lane)];
        if (g->lse.given)
            delta -=
                mha_load_number(mha_query_row(p, &g->lse, sequence, head, query), g->lse.dtype);
        mha_set_real(&reals, inverses, lane, inverse);
        mha_set_real(&reals, delta_reals, lane, delta);
        if (g->sinks.given && s->task->owns_rows) {
            const double sink =
                mha_load_number(mha_query_row(p, &p->sinks, sequence, head, 0), p->sinks.dtype);
            *mha_sink_term(s->at, p, sequence, head, query) =
                sink == -INFINITY ? 0
                                  : -mha_softmax_rescale(sink, mha_get_real(kernels, tops, lane)) *
                                        inverse * delta;
        }
    }
}

static void start_panel(const sweep *s, int64_t index) {
    const mha_problem *p = s->problem;
    const mha_kernels *products = s->pass->products;
    const mha_panel *panel = panel_at(s, index);
    char *start[MHA_MAX_LANES];
    const mha_rows d_out =
        mha_panel_rows(start, panel, s->head, &s->at->gradients.out, p->value_dim);
    start_rows(s, index, &d_out);
    products->pack_panel(panel_part(s, index, s->at->d_out), panel->lanes, &d_out);
    if (s->d_values.reals)
        products->pack_stacked(panel_part(s, index, s->at->stacked_d_out),
                               mha_padded_stride(products, p->value_dim), &d_out);
    if (has_few_rows(s))
        mha_pack_few_queries(shared_part(s, s->at->few_queries), panel, s->head);
    else
        mha_pack_queries(panel_part(s, index, s->at->queries), panel, s->head);
    if (s->d_keys.reals) {
        const mha_rows queries = mha_panel_rows(start, panel, s->head, &p->q, p->dim);
        products->pack_stacked(panel_part(s, index, s->at->stacked_queries),
                               mha_padded_stride(products, p->dim), &queries);
    }
    if (s->wants_queries)
        memset(panel_part(s, index, s->at->d_queries), 0,
               (size_t)(p->dim * panel->lanes * products->real_size));
}

static void finish_panel(sweep *s, int64_t index) {
    const mha_panel *panel = panel_at(s, index);
    char *start[MHA_MAX_LANES];
    double scales[MHA_MAX_LANES];
    for (int64_t lane = 0; lane < panel->lanes; lane++)
        scales[lane] = s->problem->scale;
    mha_rows rows = mha_panel_rows(start, panel, s->head, &s->at->gradients.q, s->problem->dim);
    rows.scales = scales;
    s->finite &= s->pass->products->store_panel(&rows, panel_part(s, index, s->at->d_queries),
                                                panel->lanes, nullptr);
}

static void load_keys(sweep *s, bool reused) {
    const mha_problem *p = s->problem;
    mha_key_addresses room;
    mha_rows rows = mha_key_rows(&room, s->head, &p->k, p->dim, s->span);
    s->stacked_keys =
        mha_key_operand(s->pass, &rows, true, reused, shared_part(s, s->at->stacked_keys));
    s->keys = s->pass->products->paired
                  ? mha_key_operand(s->pass, &rows, false, reused, shared_part(s, s->at->keys))
                  : (mha_operand){s->stacked_keys.cells, s->stacked_keys.step, s->stacked_keys.row};
    rows = mha_key_rows(&room, s->head, &p->v, p->value_dim, s->span);
    s->values = mha_key_operand(s->pass, &rows, false, reused, shared_part(s, s->at->values));
}

/* The normalizer fits only the very bits that forward had, so few rows take its few-row path. */
static void score_again(sweep *s, int64_t index, mha_tile *tile) {
    const mha_problem *p = s->problem;
    char *spare = shared_part(s, s->at->spare);
    if (has_few_rows(s)) {
        mha_key_addresses room;
        const mha_tile by_row = {.panel = tile->panel,
                                 .scores = spare,
                                 .stride = s->pass->tile_keys,
                                 .keys = tile->keys,
                                 .by_row = true};
        mha_rows rows = mha_key_rows(&room, s->head, &p->k, p->dim, tile->keys);
        mha_score_few(&by_row, s->head, &rows, 0, shared_part(s, s->at->few_queries));
        rows =
            mha_buffer_rows(s->pass->kernels, spare, by_row.stride, tile->panel->rows, rows.count);
        s->pass->kernels->pack_panel(tile->scores, tile->stride, &rows);
    } else {
        mha_score_panel(tile, s->head, &s->keys, tile->keys.begin - s->span.begin,
                        panel_part(s, index, s->at->queries), nullptr, s->fetches[SCORES]);
    }
    mha_apply_rules(tile, s->head, spare, shared_part(s, s->at->slopes));
}

/* Leaves g W in the tile, and dS beside it. */
static void differentiate_softmax(const sweep *s, int64_t index, const mha_tile *tile) {
    const mha_kernels *kernels = s->pass->kernels;
    const mha_view *d_weights = &s->at->gradients.weights;
    const int64_t keys = mha_range_length(tile->keys);
    const mha_tile_gradient gradient = {
        panel_part(s, index, s->at->top),
        panel_part(s, index, s->at->inverse),
        panel_part(s, index, s->at->delta),
        shared_part(s, s->at->d_scores),
        shared_part(s, s->at->spare),
        d_weights->given ? shared_part(s, s->at->d_weights) : nullptr};
    if (s->problem->value_dim == 0)
        memset(gradient.gradient, 0, (size_t)(keys * tile->stride * kernels->real_size));
    else
        s->pass->products->multiply(&(mha_product){
            .c = gradient.gradient,
            .c_stride = tile->stride,
            .a = mha_skip_keys(s->pass, s->values, false, tile->keys.begin - s->span.begin),
            .b = panel_part(s, index, s->at->d_out),
            .b_stride = tile->stride,
            .rows = keys,
            .lanes = tile->panel->lanes,
            .depth = mha_cells(s->pass->products, s->problem->value_dim),
            .prefetch = s->fetches[D_WEIGHTS]});
    if (d_weights->given) {
        char *start[MHA_MAX_LANES];
        const mha_rows rows =
            mha_panel_key_columns(start, tile->panel, s->head, d_weights, tile->keys);
        kernels->pack_panel(shared_part(s, s->at->d_weights), tile->stride, &rows);
    }
    (s->pairs_early ? s->pass->products : kernels)->softmax_gradient(tile, s->problem, &gradient);
}

static void add_to_mask(sweep *s, const mha_tile *tile) {
    const mha_kernels *kernels = s->pass->kernels;
    char *by_row = shared_part(s, s->at->spare);
    char *start[MHA_MAX_LANES];
    mha_rows rows = mha_buffer_rows(kernels, by_row, s->pass->tile_keys, tile->panel->rows,
                                    mha_range_length(tile->keys));
    s->finite &=
        kernels->store_panel(&rows, shared_part(s, s->at->d_scores), tile->stride, nullptr);
    rows = mha_panel_key_columns(start, tile->panel, s->head, &s->at->gradients.mask, tile->keys);
    kernels->add_rows(&rows, by_row, s->pass->tile_keys);
}

/* For each key of the tile, bounds on the rows that see it. */
static void find_rows_of_keys(int32_t *first_row, int32_t *end_row, const mha_tile *tile) {
    const mha_panel *panel = tile->panel;
    const mha_range keys = tile->keys;
    int32_t row = 0;
    for (int64_t key = keys.begin; key < keys.end; key++) {
        while (row < panel->rows && panel->end[row] <= key)
            row++;
        first_row[key - keys.begin] = row;
    }
    row = (int32_t)panel->rows;
    for (int64_t key = keys.end; key-- > keys.begin;) {
        while (row > 0 && panel->begin[row - 1] > key)
            row--;
        end_row[key - keys.begin] = row;
    }
}

/* sums[key] += the sum over the panel's rows of factors[key][row] * stacked[row]. */
static void add_to_keys(const sweep *s, const mha_tile *tile, key_sums sums, const char *factors,
                        const void *stacked, const mha_spans *spans, enum product which) {
    const mha_kernels *products = s->pass->products;
    const int64_t keys = mha_range_length(tile->keys);
    if (products->paired && !s->pairs_early) {
        const mha_rows rows =
            mha_buffer_rows(products, factors, tile->stride, keys, tile->panel->rows);
        products->pack_rows(shared_part(s, s->at->spare), tile->stride, &rows);
        factors = shared_part(s, s->at->spare);
    }
    products->multiply(&(mha_product){
        .c = mha_reals_at(products, sums.reals,
                          (tile->keys.begin - s->task->own.keys.begin) * sums.stride),
        .c_stride = sums.stride,
        .a = {factors, tile->stride * products->real_size, products->real_size},
        .b = stacked,
        .b_stride = mha_padded_stride(products, sums.columns),
        .rows = keys,
        .lanes = mha_whole_vectors(products, sums.columns),
        .depth = mha_cells(products, tile->panel->rows),
        .update = MHA_ADD,
        .spans = spans,
        .prefetch = s->fetches[which],
        .guard = tile->careful ? MHA_GUARD_A : MHA_UNGUARDED});
}

static void differentiate_tile(sweep *s, int64_t index, mha_range keys) {
    const mha_pass *pass = s->pass;
    const mha_panel *panel = panel_at(s, index);
    mha_tile tile = {.panel = panel,
                     .scores = shared_part(s, s->at->scores),
                     .stride = panel->lanes,
                     .keys = keys,
                     .careful = s->at->careful};
    char *d_scores = shared_part(s, s->at->d_scores);
    char *spare = shared_part(s, s->at->spare);
    int32_t first_row[MHA_MAX_TILE_KEYS], end_row[MHA_MAX_TILE_KEYS];
    const mha_spans rows = {first_row, end_row, 0};
    const mha_spans *spans = s->task->owns_keys && mha_has_edge(&tile) ? &rows : nullptr;
    if (spans)
        find_rows_of_keys(first_row, end_row, &tile);
    score_again(s, index, &tile);
    differentiate_softmax(s, index, &tile);
    if (s->d_values.reals)
        add_to_keys(s, &tile, s->d_values, tile.scores, panel_part(s, index, s->at->stacked_d_out),
                    spans, D_VALUES);
    if (s->wants_mask)
        add_to_mask(s, &tile);
    if (s->problem->softcap > 0)
        pass->kernels->multiply_elements(d_scores, shared_part(s, s->at->slopes),
                                         mha_range_length(keys) * tile.stride);
    if (s->d_keys.reals)
        add_to_keys(s, &tile, s->d_keys, d_scores, panel_part(s, index, s->at->stacked_queries),
                    spans, D_KEYS);
    if (s->wants_queries)
        pass->products->multiply(&(mha_product){
            .c = panel_part(s, index, s->at->d_queries),
            .c_stride = panel->lanes,
            .a = mha_skip_keys(pass, s->stacked_keys, true, keys.begin - s->span.begin),
            .b = s->pairs_early ? spare : mha_stack_tile(pass, &tile, d_scores, spare),
            .b_stride = tile.stride,
            .rows = s->problem->dim,
            .lanes = panel->lanes,
            .depth = mha_cells(pass->products, mha_range_length(keys)),
            .update = MHA_ADD,
            .guard = tile.careful ? MHA_GUARD_B : MHA_UNGUARDED,
            .prefetch = s->fetches[D_QUERIES]});
}

/* Room for the addresses behind `fetches`. Backward has no pages, so keys need none. */
typedef struct addresses {
    char *rows[4][MHA_MAX_LANES];
    mha_key_addresses unused;
} addresses;

/* Sums in place are zeroed when a task starts, and others are stored when it ends. */
static mha_rows key_gradient_to_fetch(const sweep *s, addresses *room, const mha_lookahead *ahead,
                                      const mha_view *view, key_sums sums) {
    const mha_portion *whose = sums.in_place ? ahead->next : &s->task->own;
    if (!sums.reals || !whose || ahead->own_rows.range.end < s->task->own.rows.end)
        return (mha_rows){};
    return mha_key_rows(&room->unused, &whose->head, view, sums.columns,
                        mha_share_of(whose->keys, &ahead->in_sweep));
}

static void choose_fetches(sweep *s, addresses *room, const mha_lookahead *ahead) {
    const mha_problem *p = s->problem;
    const mha_gradient_views *g = &s->at->gradients;
    const mha_wanted *next = &ahead->next_rows;
    s->fetches[SCORES][0] = mha_keys_to_fetch(&room->unused, ahead, &p->k, p->dim);
    s->fetches[SCORES][1] = mha_rows_to_fetch(room->rows[0], ahead, next, &p->q, p->dim);
    s->fetches[D_WEIGHTS][0] = mha_keys_to_fetch(&room->unused, ahead, &p->v, p->value_dim);
    s->fetches[D_WEIGHTS][1] = mha_rows_to_fetch(room->rows[1], ahead, next, &g->out, p->value_dim);
    s->fetches[D_VALUES][0] = key_gradient_to_fetch(s, room, ahead, &g->v, s->d_values);
    s->fetches[D_KEYS][0] = key_gradient_to_fetch(s, room, ahead, &g->k, s->d_keys);
    s->fetches[D_QUERIES][0] = mha_rows_to_fetch(room->rows[2], ahead, next, &p->out, p->value_dim);
    if (s->wants_queries)
        s->fetches[D_QUERIES][1] =
            mha_rows_to_fetch(room->rows[3], ahead, &ahead->own_rows, &g->q, p->dim);
}

static mha_portion block_from(const sweep *s, const mha_portion *task, int64_t row) {
    return (mha_portion){task->head, mha_range_from(row, s->at->block_rows, task->rows.end),
                         task->keys};
}

static void sweep_block(sweep *s, const mha_portion *block, const mha_portion *next) {
    const int64_t first = block->rows.begin, end = block->rows.end;
    const mha_pass *pass = s->pass;
    int64_t panels = 0;
    mha_range seen = {0, 0};
    for (int64_t row = first; row < end; row += pass->panel_rows) {
        mha_panel *panel = panel_at(s, panels++);
        mha_panel_init(panel, s->head, row, mha_min(pass->panel_rows, end - row));
        seen = mha_range_hull(seen, panel->seen);
    }
    seen = mha_range_overlap(mha_whole_cells(pass, seen), s->task->own.keys);

    mha_lookahead ahead;
    addresses room;
    if (pass->prefetches)
        mha_look_at_sweep(&ahead, block, next, panel_at(s, 0), panels, seen);

    uint64_t started = 0; /* a bit for each panel */
    for (int64_t key = seen.begin; key < seen.end; key = s->span.end) {
        s->span = mha_tile_around(key, 0, pass->tile_keys, seen);
        if (pass->prefetches)
            mha_look_at_tile(&ahead, s->span);
        bool loaded = false;
        for (int64_t index = 0; index < panels; index++) {
            const mha_panel *panel = panel_at(s, index);
            const mha_range keys = mha_panel_keys(panel, s->head, s->span);
            if (mha_range_is_empty(keys))
                continue;
            const bool is_first = !(started >> index & 1);
            if (pass->prefetches) {
                mha_look_at_visit(&ahead, panel);
                choose_fetches(s, &room, &ahead);
            }
            if (is_first)
                start_panel(s, index);
            if (!loaded)
                load_keys(s, panels > 1);
            started |= UINT64_C(1) << index;
            loaded = true;
            differentiate_tile(s, index, keys);
        }
    }
    for (int64_t index = 0; s->task->owns_rows && index < panels; index++) {
        if (!(started >> index & 1))
            start_panel(s, index);
        if (s->wants_queries)
            finish_panel(s, index);
    }
}

bool mha_backward_sweep(const mha_backward_task *task) {
    const mha_backward_setup *at = task->setup;
    const mha_gradient_views *g = &at->gradients;
    const mha_problem *p = task->own.head.pass->problem;
    sweep s = {.task = task,
               .at = at,
               .head = &task->own.head,
               .pass = task->own.head.pass,
               .problem = p,
               .wants_queries = task->owns_rows && g->q.given,
               .wants_mask = task->owns_keys && g->mask.given,
               .finite = true};
    s.pairs_early = s.pass->products->paired && !at->careful && !s.wants_mask &&
                    !g->weights.given && !p->gates.given && !(p->softcap > 0);
    if (!task->owns_rows && mha_range_is_empty(task->own.keys))
        return true;
    s.d_keys = start_key_sums(&s, &g->k, p->dim, at->key_sums);
    s.d_values = start_key_sums(&s, &g->v, p->value_dim, at->value_sums);
    for (int64_t row = task->own.rows.begin; row < task->own.rows.end; row += at->block_rows) {
        const mha_portion block = block_from(&s, &task->own, row);
        const mha_portion next = block.rows.end == task->own.rows.end && task->next
                                     ? block_from(&s, task->next, task->next->rows.begin)
                                     : block_from(&s, &task->own, block.rows.end);
        sweep_block(&s, &block, &next);
    }
    finish_key_sums(&s, &g->k, s.d_keys, p->scale);
    finish_key_sums(&s, &g->v, s.d_values, 1);
    return s.finite;
}
