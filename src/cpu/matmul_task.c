#include "cpu/matmul_task.h"

/* In a block that spans batch entries: tokens, or a run of paired depth. */
constexpr int MOST_ADDRESSES = 2 * MHA_RUN_CELLS;
static_assert(MHA_MOST_TOKENS <= MOST_ADDRESSES, "a task's tokens need addresses");

typedef mha_matmul_plan plan;

typedef struct task {
    const plan *at;
    char *memory;
    const mha_matrix *y;
    const char *bias;
    mha_range tokens, few, features;
    int64_t first_quad;
    int64_t panels, plain_panels; /* the others are quads */

    /* The part of the sum at hand. */
    const mha_matrix *x, *w;
    mha_range packed, depth; /* the depth that is packed, and a step of it */
    bool is_first, is_last;
    bool careful, finite;
} task;

/* A single vector of lanes is slow, so the last panel takes a second from the one before. */
static mha_range panel_tokens(const task *t, int64_t panel) {
    const int64_t width = t->at->products->panel, vector = t->at->products->vector;
    const int64_t end = t->first_quad;
    if (panel >= t->plain_panels)
        return mha_range_from(end + (panel - t->plain_panels) * vector, vector, t->tokens.end);
    mha_range tokens = mha_range_from(t->tokens.begin + panel * width, width, end);
    if (width > 2 * vector && panel > 0 && mha_range_length(tokens) <= vector)
        tokens.begin -= vector;
    else if (width > 2 * vector && tokens.end < end && end - tokens.end <= vector)
        tokens.end -= vector;
    return tokens;
}

/* Packed tokens lie as [panel][cell][lane]. */
static char *packed_panel(const task *t, int64_t depth, int64_t panel) {
    const mha_kernels *products = t->at->products;
    const int64_t cell = panel * mha_cells(products, t->at->packed_depth) +
                         mha_cells(products, depth - t->packed.begin);
    return mha_reals_at(products, t->memory + t->at->packed_x, cell * t->at->panel_lanes);
}

static void pack_tokens(const task *t) {
    const plan *at = t->at;
    const mha_kernels *products = at->products;
    char *start[MOST_ADDRESSES];
    int64_t *held = (int64_t *)(t->memory + at->packed_token);
    if (at->packs_once && *held == t->tokens.begin)
        return;
    *held = t->tokens.begin;
    for (int64_t panel = 0; panel < t->panels; panel++) {
        const bool quads = panel >= t->plain_panels;
        const int64_t step = quads ? at->depth_step : at->run;
        for (int64_t depth = t->packed.begin; depth < t->packed.end; depth += step) {
            const mha_rows rows = mha_matrix_block(start, t->x, panel_tokens(t, panel),
                                                   mha_range_from(depth, step, t->packed.end));
            if (quads)
                products->pack_quads(packed_panel(t, depth, panel), &rows);
            else if (t->x->transposed)
                products->pack_stacked(packed_panel(t, depth, panel), products->panel, &rows);
            else
                products->pack_panel(packed_panel(t, depth, panel), products->panel, &rows);
        }
    }
    if (!mha_range_is_empty(t->few)) {
        const mha_rows rows = mha_matrix_block(start, t->x, t->few, t->packed);
        at->few_products->pack_rows(t->memory + at->few_x, at->few_x_stride, &rows);
    }
}

static mha_operand weight_operand(const task *t, mha_range step) {
    char *start[MOST_ADDRESSES];
    const mha_rows rows = mha_matrix_block(start, t->w, step, t->depth);
    const mha_kernels *products = t->at->products;
    const int64_t cell = products->real_size;
    const bool transposed = t->w->transposed;
    if (!transposed && mha_rows_are_cells(products, &rows))
        return (mha_operand){rows.first, rows.stride, cell};
    char *cells = t->memory + t->at->packed_w;
    const int64_t stride =
        mha_padded_stride(products, transposed ? MHA_STEP_FEATURES : MHA_RUN_CELLS);
    (transposed ? products->pack_stacked : products->pack_rows)(cells, stride, &rows);
    return transposed ? (mha_operand){cells, cell, stride * cell}
                      : (mha_operand){cells, stride * cell, cell};
}

/* What to fetch during a step: the next weights, and the step's outputs or the next tokens. */
static void look_ahead(mha_rows *ahead, char *start[][MOST_ADDRESSES], const task *t,
                       mha_range step) {
    mha_range features = step;
    int64_t depth = t->depth.end;
    const bool ends_packed = depth == t->packed.end && step.end == t->features.end;
    if (depth == t->packed.end && (!ends_packed || t->at->packs_once)) {
        features = mha_range_from(step.end, MHA_STEP_FEATURES, mha_height(t->w));
        depth = t->packed.begin;
    } else if (ends_packed) {
        features = mha_range_from(t->features.begin, MHA_STEP_FEATURES, t->features.end);
    }
    const mha_range deeper = mha_range_from(depth, t->at->run, mha_width(t->w));
    ahead[0] = t->at->streams ? (mha_rows){} : mha_matrix_block(start[0], t->w, features, deeper);
    if (t->is_last)
        ahead[1] = mha_matrix_block(start[1], t->y, t->tokens, step);
    else
        ahead[1] = ends_packed ? mha_matrix_block(start[1], t->x, t->tokens, deeper) : (mha_rows){};
}

/* A step's sums. If it is finished before the next one starts, they can all use one place. */
static char *sums_of(const task *t, mha_range step) {
    const int64_t row = t->at->packs_once ? 0 : step.begin - t->features.begin;
    return mha_reals_at(t->at->kernels, t->memory + t->at->sums, row * t->at->stride);
}

/* sums[feature][token] (+)= w[feature][depth] x[token][depth] */
static void multiply_panels(const task *t, mha_range step) {
    const plan *at = t->at;
    const mha_kernels *products = at->products;
    const int64_t panels = t->panels;
    const mha_operand a = weight_operand(t, step);
    char *sums = sums_of(t, step);
    char *start[MHA_PREFETCHES][MOST_ADDRESSES];
    mha_rows ahead[MHA_PREFETCHES];
    look_ahead(ahead, start, t, step);
    for (int64_t panel = 0; panel < panels; panel++) {
        const mha_range tokens = panel_tokens(t, panel);
        mha_rows shares[MHA_PREFETCHES];
        for (int i = 0; i < MHA_PREFETCHES; i++) {
            const int64_t first = ahead[i].count * panel / panels;
            shares[i] =
                mha_some_rows(ahead[i], first, ahead[i].count * (panel + 1) / panels - first);
        }
        products->multiply(
            &(mha_product){.c = mha_reals_at(products, sums, tokens.begin - t->tokens.begin),
                           .c_stride = at->stride,
                           .a = a,
                           .b = packed_panel(t, t->depth.begin, panel),
                           .b_stride = products->panel,
                           .rows = mha_range_length(step),
                           .lanes = mha_whole_vectors(products, mha_range_length(tokens)),
                           .depth = mha_cells(products, mha_range_length(t->depth)),
                           .quad_lanes = panel >= t->plain_panels ? mha_range_length(tokens) : 0,
                           .update = t->is_first ? MHA_SET : MHA_ADD,
                           .guard = t->careful ? MHA_GUARD_ZEROS_OF_A : MHA_UNGUARDED,
                           .prefetch = shares});
    }
}

/* Beside wide panels, the step of depth varies with the threads, so this takes its own. */
static void multiply_few(const task *t, mha_range step) {
    const plan *at = t->at;
    const mha_kernels *kernels = at->kernels;
    const int64_t tokens = mha_range_length(t->few);
    const int64_t stride = at->few_stride;
    char *sums = mha_reals_at(kernels, t->memory + at->few_sums, step.begin - t->features.begin);
    char *dots = t->memory + at->few_dots;
    const mha_rows totals = mha_buffer_rows(kernels, sums, stride, tokens, mha_range_length(step));
    for (mha_range depth = {0, t->depth.begin}; depth.end < t->depth.end;) {
        depth = mha_range_from(depth.end, at->narrow ? at->depth_step : at->run, t->depth.end);
        char *start[MOST_ADDRESSES];
        const mha_rows weights = mha_matrix_block(start, t->w, step, depth);
        const char *x = mha_reals_at(kernels, t->memory + at->few_x,
                                     mha_cells(at->few_products, depth.begin - t->packed.begin));
        if (t->w->transposed) {
            at->few_products->few_sums(sums, stride, x, at->few_x_stride, tokens, &weights, 0,
                                       (mha_origin){mha_height(t->w), weights.dtype}, false);
        } else {
            at->few_products->few_dots(dots, stride, x, at->few_x_stride, tokens, 1, &weights, 0);
            kernels->add_rows(&totals, dots, stride);
        }
    }
}

static void store_step(task *t, mha_range step) {
    const plan *at = t->at;
    const mha_kernels *kernels = at->kernels;
    const int64_t done = step.begin - t->features.begin;
    const char *bias = t->bias ? mha_reals_at(kernels, t->bias, done) : nullptr;
    char *start[MOST_ADDRESSES];
    mha_rows rows = mha_matrix_block(start, t->y, t->tokens, step);
    t->finite &= (t->y->transposed ? at->products->store_rows : at->products->store_panel)(
        &rows, sums_of(t, step), at->stride, bias);
    if (mha_range_is_empty(t->few))
        return;
    rows = mha_matrix_block(start, t->y, t->few, step);
    kernels->store_rows(&rows, mha_reals_at(kernels, t->memory + at->few_sums, done),
                        at->few_stride, bias);
}

static void multiply_packed(task *t, bool starts_sum, bool ends_sum) {
    pack_tokens(t);
    for (mha_range step = {0, t->features.begin}; step.end < t->features.end;) {
        step = mha_range_from(step.end, t->at->feature_step, t->features.end);
        for (t->depth.end = t->packed.begin; t->depth.end < t->packed.end;) {
            t->depth = mha_range_from(t->depth.end, t->at->depth_step, t->packed.end);
            t->is_first = starts_sum && t->depth.begin == 0;
            t->is_last = ends_sum && t->depth.end == mha_width(t->x);
            if (!mha_range_is_empty(t->tokens))
                multiply_panels(t, step);
            if (!mha_range_is_empty(t->few))
                multiply_few(t, step);
        }
        if (t->is_last)
            store_step(t, step);
    }
}

static void sum_terms(task *t, int output) {
    const plan *at = t->at;
    const mha_matmul *job = at->job;
    const mha_kernels *kernels = at->kernels;
    t->finite = true;
    if (!mha_range_is_empty(t->few))
        memset(t->memory + at->few_sums, 0,
               (size_t)(mha_range_length(t->few) * at->few_stride * kernels->real_size));
    for (int term = 0; term < job->terms; term++) {
        t->x = &job->x[term];
        t->w = &at->w[term + output];
        const int64_t depth = mha_width(t->x);
        for (t->packed.end = 0; t->packed.end < depth;) {
            t->packed = mha_range_from(t->packed.end, at->packed_depth, depth);
            multiply_packed(t, term == 0, term == job->terms - 1);
        }
    }
    if (mha_width(&job->x[0]) == 0) { /* an empty sum; one of several terms is never empty */
        memset(t->memory + at->sums, 0,
               (size_t)(at->task_features * at->stride * kernels->real_size));
        for (int64_t feature = t->features.begin; feature < t->features.end;
             feature += MHA_STEP_FEATURES)
            store_step(t, mha_range_from(feature, MHA_STEP_FEATURES, t->features.end));
    }
}

void mha_matmul_task(void *argument, int64_t index, int worker) {
    const plan *at = argument;
    const mha_matmul *job = at->job;
    const mha_kernels *kernels = at->kernels;
    int output = 0;
    int64_t part = index % at->all_parts;
    for (; part >= at->parts[output]; output++)
        part -= at->parts[output];
    task t = {.at = at,
              .memory = at->workers + worker * at->worker_bytes,
              .y = &job->y[output],
              .tokens = mha_range_from(index / at->all_parts * at->task_tokens, at->task_tokens,
                                       at->panel_tokens),
              .features = mha_range_from(part * at->task_features, at->task_features,
                                         mha_height(&at->w[output]))};
    t.first_quad = mha_clamp(at->first_quad, t.tokens.begin, t.tokens.end);
    t.plain_panels = mha_ceil_div(t.first_quad - t.tokens.begin, kernels->panel);
    t.panels = t.plain_panels + mha_ceil_div(t.tokens.end - t.first_quad, kernels->vector);
    if (t.tokens.end == at->panel_tokens)
        t.few = (mha_range){at->panel_tokens, at->tokens};
    const mha_view *bias = &job->bias[output];
    if (bias->given) {
        const mha_rows row = mha_view_rows(bias, bias->data + t.features.begin * bias->column, 1,
                                           mha_range_length(t.features));
        kernels->pack_rows(t.memory + at->bias, 0, &row);
        t.bias = t.memory + at->bias;
    }

    sum_terms(&t, output);
    if (!t.finite && job->ignores_unused_x) {
        t.careful = true;
        sum_terms(&t, output);
    }
}
