#include "cpu/matmul.h"

#include "base/memory.h"
#include "cpu/threads.h"

#define DEPTH_CELLS MHA_RUN_CELLS /* depth is only ever cut at multiples of this */
#define STEP_FEATURES 48          /* rows of w that all a task's panels visit in turn */
#define PACKED_BYTES (384 << 10)  /* of x at a time: it has to stay in L2 */
#define LEAST_TOKENS 96           /* in a task, to repay reading w */
#define STREAM_TOKENS 64          /* up to here, reading w sets the pace */
#define MOST_TOKENS 256
#define MOST_FEATURES 512
#define TASKS_A_WORKER 4
#define MOST_ADDRESSES (2 * DEPTH_CELLS) /* in a block that spans batch entries */

typedef struct plan {
    const mha_matmul *job;
    const mha_kernels *products, *kernels;
    mha_matrix w[MHA_MAX_PARTS];
    int64_t panel_tokens; /* the tokens after these are too few for lanes: see few_rows.h */
    int64_t tokens, run, depth_step, feature_step; /* `run` is DEPTH_CELLS in elements */
    bool streams;         /* whole rows of w pass by, which the CPU fetches best by itself */
    int64_t packed_depth; /* whole steps */
    bool packs_once;      /* all the depth, which then serves the worker's next tasks too */

    mha_team team;
    int64_t task_tokens, task_features;
    int64_t parts[MHA_MAX_PARTS], all_parts; /* blocks of features in each output */
    int64_t tasks;

    char *workers;
    int64_t worker_bytes, packed_x, packed_w, bias; /* a worker's size, and offsets in it */
    int64_t packed_token; /* the offset of an int64_t: the first token in packed_x, or -1 */
    int64_t sums, stride; /* [feature][token] */
    int64_t few_x, few_dots, few_sums; /* [token][depth], and [token][feature] */
    int64_t few_x_stride, few_stride;
} plan;

typedef struct task {
    const plan *at;
    char *memory;
    const mha_matrix *y;
    const char *bias;
    mha_range tokens, few, features;

    /* The part of the sum at hand. */
    const mha_matrix *x, *w;
    mha_range packed, depth; /* the depth that is packed, and a step of it */
    bool is_first, is_last;
    bool careful, finite;
} task;

/* Packed tokens lie as [panel][cell][lane]. */
static char *packed_panel(const task *t, int64_t depth, int64_t token) {
    const mha_kernels *products = t->at->products;
    return mha_reals_at(products, t->memory + t->at->packed_x,
                        (token - t->tokens.begin) * mha_cells(products, t->at->packed_depth) +
                            mha_cells(products, depth - t->packed.begin) * products->panel);
}

static void pack_tokens(const task *t) {
    const plan *at = t->at;
    const mha_kernels *products = at->products;
    char *start[MOST_ADDRESSES];
    int64_t *held = (int64_t *)(t->memory + at->packed_token);
    if (at->packs_once && *held == t->tokens.begin)
        return;
    *held = t->tokens.begin;
    for (int64_t token = t->tokens.begin; token < t->tokens.end; token += products->panel) {
        for (int64_t depth = t->packed.begin; depth < t->packed.end; depth += at->run) {
            const mha_rows rows =
                mha_matrix_block(start, t->x, mha_range_from(token, products->panel, t->tokens.end),
                                 mha_range_from(depth, at->run, t->packed.end));
            if (t->x->transposed)
                products->pack_stacked(packed_panel(t, depth, token), products->panel, &rows);
            else
                products->pack_panel(packed_panel(t, depth, token), products->panel, &rows, 1);
        }
    }
    if (!mha_range_is_empty(t->few)) {
        const mha_rows rows = mha_matrix_block(start, t->x, t->few, t->packed);
        at->kernels->pack_rows(t->memory + at->few_x, at->few_x_stride, &rows);
    }
}

static mha_operand weight_operand(const task *t, const mha_rows *rows) {
    const mha_kernels *products = t->at->products;
    const int64_t cell = products->real_size;
    const bool transposed = t->w->transposed;
    if (!transposed && mha_rows_are_cells(products, rows))
        return (mha_operand){rows->first, rows->stride, cell};
    char *cells = t->memory + t->at->packed_w;
    const int64_t stride = mha_padded_stride(products, transposed ? STEP_FEATURES : DEPTH_CELLS);
    (transposed ? products->pack_stacked : products->pack_rows)(cells, stride, rows);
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
        features = mha_range_from(step.end, STEP_FEATURES, mha_height(t->w));
        depth = t->packed.begin;
    } else if (ends_packed) {
        features = mha_range_from(t->features.begin, STEP_FEATURES, t->features.end);
    }
    const mha_range deeper = mha_range_from(depth, t->at->run, mha_width(t->w));
    ahead[0] = t->at->streams ? (mha_rows){0} : mha_matrix_block(start[0], t->w, features, deeper);
    if (t->is_last)
        ahead[1] = mha_matrix_block(start[1], t->y, t->tokens, step);
    else
        ahead[1] =
            ends_packed ? mha_matrix_block(start[1], t->x, t->tokens, deeper) : (mha_rows){0};
}

/* A step's sums. If it is finished before the next one starts, they can all use one place. */
static char *sums_of(const task *t, mha_range step) {
    const int64_t row = t->at->packs_once ? 0 : step.begin - t->features.begin;
    return mha_reals_at(t->at->kernels, t->memory + t->at->sums, row * t->at->stride);
}

/* sums[feature][token] (+)= w[feature][depth] x[token][depth] */
static void multiply_panels(const task *t, mha_range step, const mha_rows *weights) {
    const plan *at = t->at;
    const mha_kernels *products = at->products;
    const int64_t lanes = mha_whole_vectors(products, mha_range_length(t->tokens));
    const int64_t panels = mha_ceil_div(lanes, products->panel);
    const mha_operand a = weight_operand(t, weights);
    char *sums = sums_of(t, step);
    char *start[MHA_PREFETCHES][MOST_ADDRESSES];
    mha_rows ahead[MHA_PREFETCHES];
    look_ahead(ahead, start, t, step);
    for (int64_t panel = 0; panel < panels; panel++) {
        const int64_t lane = panel * products->panel;
        mha_rows shares[MHA_PREFETCHES];
        for (int i = 0; i < MHA_PREFETCHES; i++) {
            const int64_t first = ahead[i].count * panel / panels;
            shares[i] =
                mha_some_rows(ahead[i], first, ahead[i].count * (panel + 1) / panels - first);
        }
        products->multiply(
            &(mha_product){.c = mha_reals_at(products, sums, lane),
                           .c_stride = at->stride,
                           .a = a,
                           .b = packed_panel(t, t->depth.begin, t->tokens.begin + lane),
                           .b_stride = products->panel,
                           .rows = mha_range_length(step),
                           .lanes = mha_min(products->panel, lanes - lane),
                           .depth = mha_cells(products, mha_range_length(t->depth)),
                           .update = t->is_first ? MHA_SET : MHA_ADD,
                           .guard = t->careful ? MHA_GUARD_ZEROS_OF_A : MHA_UNGUARDED,
                           .prefetch = shares});
    }
}

static void multiply_few(const task *t, mha_range step, const mha_rows *weights) {
    const plan *at = t->at;
    const mha_kernels *kernels = at->kernels;
    const int64_t tokens = mha_range_length(t->few);
    char *sums = mha_reals_at(kernels, t->memory + at->few_sums, step.begin - t->features.begin);
    char *x = mha_reals_at(kernels, t->memory + at->few_x, t->depth.begin - t->packed.begin);
    if (t->w->transposed) {
        kernels->few_sums(sums, at->few_stride, x, at->few_x_stride, tokens, weights, false);
        return;
    }
    char *dots = t->memory + at->few_dots;
    const mha_rows rows =
        mha_buffer_rows(kernels, sums, at->few_stride, tokens, mha_range_length(step));
    kernels->few_dots(dots, at->few_stride, x, at->few_x_stride, tokens, weights);
    kernels->add_rows(&rows, dots, at->few_stride);
}

static void store_step(task *t, mha_range step) {
    const plan *at = t->at;
    const mha_kernels *kernels = at->kernels;
    const int64_t done = step.begin - t->features.begin;
    const char *bias = t->bias ? mha_reals_at(kernels, t->bias, done) : NULL;
    char *start[MOST_ADDRESSES];
    mha_rows rows = mha_matrix_block(start, t->y, t->tokens, step);
    t->finite &= (t->y->transposed ? kernels->store_rows : kernels->store_panel)(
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
            char *start[MOST_ADDRESSES];
            const mha_rows weights = mha_matrix_block(start, t->w, step, t->depth);
            if (!mha_range_is_empty(t->tokens))
                multiply_panels(t, step, &weights);
            if (!mha_range_is_empty(t->few))
                multiply_few(t, step, &weights);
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
    if (mha_width(t->x) == 0) { /* an empty sum; one of several terms is never empty */
        memset(t->memory + at->sums, 0,
               (size_t)(at->task_features * at->stride * kernels->real_size));
        for (int64_t feature = t->features.begin; feature < t->features.end;
             feature += STEP_FEATURES)
            store_step(t, mha_range_from(feature, STEP_FEATURES, t->features.end));
    }
}

static void run_task(void *argument, int64_t index, int worker) {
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

/* The size, a multiple of `unit`, that cuts `total` into `blocks` even ones. */
static int64_t even_size(int64_t total, int64_t blocks, int64_t unit) {
    return mha_max(mha_round_up(mha_ceil_div(total, mha_max(blocks, 1)), unit), unit);
}

/* Few enough tokens to pack all their depth, if that leaves enough; otherwise many. */
static int64_t most_tokens(const plan *at, int64_t depth) {
    const int64_t bytes = mha_ceil_div(depth, at->run) * DEPTH_CELLS * at->products->real_size;
    const int64_t fit =
        PACKED_BYTES / mha_max(bytes, 1) / at->products->panel * at->products->panel;
    return at->job->terms == 1 && fit >= LEAST_TOKENS ? mha_min(fit, MOST_TOKENS) : MOST_TOKENS;
}

/* Halves the blocks until every worker has several. */
static void divide(plan *at, int64_t features, int64_t depth) {
    const int64_t panel = at->products->panel;
    const int64_t steps = mha_ceil_div(depth, at->run);
    int64_t token_blocks = mha_ceil_div(at->panel_tokens, most_tokens(at, depth));
    int64_t feature_blocks = mha_ceil_div(features, MOST_FEATURES);
    for (;;) {
        at->task_tokens = even_size(at->panel_tokens, token_blocks, panel);
        const int64_t fit =
            PACKED_BYTES / (at->task_tokens * DEPTH_CELLS * at->products->real_size);
        at->packed_depth =
            mha_clamp(steps, 1, at->panel_tokens ? mha_max(fit, 1) : MHA_MAX_EXTENT) * at->run;
        at->packs_once = at->packed_depth >= depth && at->job->terms == 1;
        /* Small tasks end together, but each repeats the packing unless it can stay. */
        const int64_t wanted =
            (at->team.workers > 1 ? at->team.workers : 0) *
            (int64_t)(at->packs_once && at->panel_tokens ? 3 * TASKS_A_WORKER : TASKS_A_WORKER);
        at->task_features =
            even_size(features, feature_blocks, at->panel_tokens ? STEP_FEATURES : 16);
        at->all_parts = 0;
        for (int i = 0; i < at->job->outputs; i++) {
            at->parts[i] = mha_ceil_div(mha_height(&at->w[i]), at->task_features);
            at->all_parts += at->parts[i];
        }
        const int64_t blocks =
            mha_max(mha_ceil_div(at->panel_tokens, at->task_tokens), at->tokens > 0);
        at->tasks = mha_size_product(blocks, at->all_parts);
        const bool more_features = at->task_features > STEP_FEATURES;
        const bool more_tokens = at->task_tokens > panel;
        const bool enough =
            at->tasks >= wanted || (at->team.brief && at->tasks % at->team.workers == 0);
        if (at->tasks == 0 || enough || !(more_features || more_tokens))
            return;
        if (more_features && (at->task_features > at->task_tokens || !more_tokens ||
                              (at->packs_once && token_blocks >= at->team.workers)))
            feature_blocks *= 2;
        else
            token_blocks *= 2;
    }
}

/* The last tokens, if they would leave most of a vector empty and that would matter. */
static int64_t few_tokens(const plan *at) {
    const int64_t vector = at->products->vector;
    const int64_t rest = at->tokens % vector;
    if (at->job->x[0].transposed || at->tokens > 6 * vector)
        return 0;
    if (at->tokens <= MHA_FEW_ROWS)
        return at->tokens;
    return rest <= vector / (at->products->paired ? 4 : 2) ? rest : 0;
}

static void choose_steps(plan *at) {
    at->streams = at->panel_tokens <= STREAM_TOKENS;
    for (int i = 0; at->panel_tokens && i < at->job->terms * at->job->outputs; i++) {
        const mha_matrix *w = &at->w[i];
        const mha_rows rows = mha_view_rows(&w->view, NULL, w->length, w->columns);
        at->streams &= !w->transposed && !w->batch && mha_rows_are_cells(at->products, &rows);
    }
    at->depth_step = at->streams ? at->packed_depth : at->run;
    at->feature_step = at->panel_tokens ? STEP_FEATURES : MOST_FEATURES;
}

static mha_status allocate(plan *at) {
    const mha_kernels *kernels = at->kernels;
    const int64_t size = kernels->real_size;
    const int64_t few = at->tokens - at->panel_tokens;
    int64_t *bytes = &at->worker_bytes;
    at->stride = mha_padded_stride(kernels, at->task_tokens);
    at->few_x_stride = mha_padded_stride(kernels, at->packed_depth);
    at->few_stride = mha_padded_stride(kernels, at->task_features);
    at->sums = mha_reserve(bytes, at->task_features, at->stride * size);
    at->packed_token = mha_reserve(bytes, 1, sizeof(int64_t));
    at->packed_x = mha_reserve(bytes, at->panel_tokens ? at->task_tokens : 0,
                               mha_cells(at->products, at->packed_depth) * size);
    at->packed_w = mha_reserve(bytes, mha_padded_stride(kernels, DEPTH_CELLS),
                               mha_padded_stride(kernels, STEP_FEATURES) * size);
    at->bias = mha_reserve(bytes, at->task_features, size);
    at->few_x = mha_reserve(bytes, few, at->few_x_stride * size);
    at->few_dots = mha_reserve(bytes, few, at->few_stride * size);
    at->few_sums = mha_reserve(bytes, few, at->few_stride * size);
    int64_t total = 0;
    mha_reserve_workers(&total, at->team.workers, bytes);
    return mha_scratch(MHA_SCRATCH_MATMUL, total, &at->workers);
}

static mha_status make_plan(plan *at, const mha_matmul *job) {
    *at = (plan){.job = job,
                 .products = job->products,
                 .kernels = job->products->unpaired,
                 .tokens = mha_height(&job->x[0])};
    double weights = 0;
    int64_t features = 0;
    int64_t depth = 0;
    for (int i = 0; i < job->terms * job->outputs; i++) {
        at->w[i] = mha_along_memory(job->w[i]);
        weights += (double)mha_height(&at->w[i]) * (double)mha_width(&at->w[i]);
        features = mha_max(features, mha_height(&at->w[i]));
        depth = mha_max(depth, mha_width(&at->w[i]));
    }
    at->panel_tokens = at->tokens - few_tokens(at);
    at->run = (at->products->paired ? 2 : 1) * DEPTH_CELLS;
    at->team = mha_team_for(job->threads, weights * (double)mha_max(at->tokens, 4));
    divide(at, features, depth);
    choose_steps(at);
    at->team = mha_team_limit(at->team, at->tasks);
    return allocate(at);
}

mha_status mha_matmul_reserve(const mha_matmul *job) {
    plan at;
    return job->terms && job->outputs ? make_plan(&at, job) : MHA_OK;
}

void mha_matmul_run(const mha_matmul *job) {
    plan at;
    if (!job->terms || !job->outputs || make_plan(&at, job) != MHA_OK)
        return;
    for (int worker = 0; worker < at.team.workers; worker++)
        *(int64_t *)(at.workers + worker * at.worker_bytes + at.packed_token) = -1;
    mha_parallel(at.team, at.tasks, run_task, &at);
}
