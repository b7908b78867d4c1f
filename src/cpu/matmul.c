/* Divides a matrix product into tasks. */
#include "cpu/matmul.h"

#include "base/memory.h"
#include "cpu/matmul_task.h"

constexpr int PACKED_BYTES = 384 << 10; /* of x at a time: it has to stay in L2 */
constexpr int LEAST_TOKENS = 96;        /* in a task, to repay reading w */
/* Up to here, reading w sets the pace; half that if it is not near. */
constexpr int STREAM_TOKENS = 64;
constexpr double NEAR_BYTES = 1.5e6; /* a weight of this size is likely in L2 or close */
constexpr double FAR_BYTES = 6e6;    /* and with four of this size, not even in L3 */
constexpr int MOST_FEATURES = 512;
constexpr int TASKS_A_WORKER = 4;

typedef mha_matmul_plan plan;

/* The size, a multiple of `unit`, that cuts `total` into `blocks` even ones. */
static int64_t even_size(int64_t total, int64_t blocks, int64_t unit) {
    return mha_max(mha_round_up(mha_ceil_div(total, mha_max(blocks, 1)), unit), unit);
}

/* How many tokens, or runs of their depth, fit in so many bytes, given the other number. */
static int64_t fit_in(const plan *at, int64_t bytes, int64_t other) {
    return bytes / (mha_max(other, 1) * MHA_RUN_CELLS * at->products->real_size);
}

/* If all the depth is packed, no sums wait in L2. With 64-byte vectors that is 1 MB or more. */
static int64_t bytes_for_all_depth(const plan *at) {
    return at->products->vector * at->products->real_size >= 64 ? 2 * PACKED_BYTES : PACKED_BYTES;
}

/* Few enough tokens to pack all their depth, if that leaves enough; otherwise many. */
static int64_t most_tokens(const plan *at, int64_t steps) {
    for (int64_t bytes = PACKED_BYTES; at->job->terms == 1 && bytes <= bytes_for_all_depth(at);
         bytes *= 2) {
        const int64_t fit = fit_in(at, bytes, steps) / at->products->panel * at->products->panel;
        if (fit >= LEAST_TOKENS)
            return mha_min(fit, MHA_MOST_TOKENS);
    }
    return MHA_MOST_TOKENS;
}

/* Halves the blocks until every worker has several. */
static void divide(plan *at, int64_t features, int64_t depth) {
    const int64_t panel = at->products->panel;
    /* Part of a panel must not be a single vector, which is slow. */
    const int64_t unit = panel > 2 * at->products->vector ? at->products->vector : panel;
    const int64_t steps = mha_ceil_div(depth, at->run);
    int64_t token_blocks = mha_ceil_div(at->panel_tokens, most_tokens(at, steps));
    int64_t feature_blocks = mha_ceil_div(features, MOST_FEATURES);
    for (;;) {
        at->task_tokens = even_size(at->panel_tokens, token_blocks, unit);
        const int64_t lanes =
            at->first_quad ? mha_round_up(at->task_tokens, panel) : at->panel_tokens;
        const bool fits =
            !at->panel_tokens ||
            (at->job->terms == 1 && steps <= fit_in(at, bytes_for_all_depth(at), lanes));
        const int64_t packed_steps = fits ? steps : mha_min(steps, fit_in(at, PACKED_BYTES, lanes));
        at->packed_depth = mha_max(packed_steps, 1) * at->run;
        at->packs_once = at->packed_depth >= depth && at->job->terms == 1;
        /* Small tasks end together, but each repeats the packing unless it can stay. */
        const int64_t wanted =
            (at->team.workers > 1 ? at->team.workers : 0) *
            (int64_t)(at->packs_once && at->panel_tokens ? 3 * TASKS_A_WORKER : TASKS_A_WORKER);
        at->task_features =
            even_size(features, feature_blocks, at->panel_tokens ? MHA_STEP_FEATURES : 16);
        at->all_parts = 0;
        for (int i = 0; i < at->job->outputs; i++) {
            at->parts[i] = mha_ceil_div(mha_height(&at->w[i]), at->task_features);
            at->all_parts += at->parts[i];
        }
        const int64_t blocks =
            mha_max(mha_ceil_div(at->panel_tokens, at->task_tokens), at->tokens > 0);
        at->tasks = mha_size_product(blocks, at->all_parts);
        const bool more_features = at->task_features > MHA_STEP_FEATURES;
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

/* Whether products can broadcast the weights from where they lie. */
static bool weights_are_cells(const plan *at) {
    bool all = true;
    for (int i = 0; i < at->job->terms * at->job->outputs; i++) {
        const mha_matrix *w = &at->w[i];
        const mha_rows rows = mha_view_rows(&w->view, nullptr, w->length, w->columns);
        all &= !w->transposed && !w->batch && mha_rows_are_cells(at->products, &rows);
    }
    return all;
}

static bool takes_quads(const plan *at) {
    bool all = at->products->pack_quads && !at->job->x[0].transposed;
    for (int i = 0; i < at->job->terms * at->job->outputs; i++)
        all &= !at->w[i].transposed;
    return all;
}

/* The last tokens, if they would leave most of a vector empty and that would matter. */
static int64_t few_tokens(const plan *at, double weight_bytes) {
    const int64_t vector = at->products->vector;
    const int64_t rest = at->tokens % vector;
    if (takes_quads(at) && weights_are_cells(at)) {
        /* Quads do more arithmetic for few tokens, but are better at waiting on memory. */
        const int64_t most = at->tokens > vector ? 4 : weight_bytes > FAR_BYTES ? 2 : 6;
        return rest <= most && at->tokens <= MHA_MOST_TOKENS ? rest : 0;
    }
    if (at->job->x[0].transposed || at->tokens > 6 * vector)
        return 0;
    /* The few-row kernels convert weights for free. */
    if (at->tokens <= MHA_FEW_ROWS || (!weights_are_cells(at) && at->tokens <= vector * 3 / 2))
        return at->tokens;
    return rest <= vector / (at->few_products == at->products ? 2 : 4) ? rest : 0;
}

/* The last of the panels' tokens, if quads would waste fewer lanes. Or all, to spare a single
 * vector of lanes, or because they wait less on far weights. */
static int64_t quad_tokens(const plan *at, double weight_bytes) {
    const int64_t tokens = at->panel_tokens, vector = at->products->vector;
    const int64_t rest = tokens % vector <= vector - 4 ? tokens % vector : 0;
    if (!takes_quads(at))
        return 0;
    const bool waits = weight_bytes > FAR_BYTES && tokens <= 3 * vector && weights_are_cells(at);
    return waits || tokens - rest <= vector ? tokens : rest;
}

static void choose_steps(plan *at, double weight_bytes) {
    const int64_t most =
        weight_bytes > NEAR_BYTES && at->first_quad ? STREAM_TOKENS / 2 - 1 : STREAM_TOKENS;
    at->streams = at->panel_tokens == 0 || (at->panel_tokens <= most && weights_are_cells(at));
    at->narrow =
        at->streams && at->panel_tokens <= at->products->panel && !at->job->ignores_unused_x;
    at->depth_step = at->streams ? at->packed_depth : at->run;
    at->feature_step = at->panel_tokens ? MHA_STEP_FEATURES : MOST_FEATURES;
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
    const int64_t panels = (at->first_quad ? mha_ceil_div(at->task_tokens, kernels->panel) : 0) +
                           mha_ceil_div(at->panel_tokens - at->first_quad, kernels->vector);
    at->packed_x = mha_reserve(bytes, panels * at->panel_lanes,
                               mha_cells(at->products, at->packed_depth) * size);
    at->packed_w = mha_reserve(bytes, mha_padded_stride(kernels, MHA_RUN_CELLS),
                               mha_padded_stride(kernels, MHA_STEP_FEATURES) * size);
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
    bool all_bf16 = true;
    double weights = 0;
    int64_t features = 0;
    int64_t depth = 0;
    for (int i = 0; i < job->terms * job->outputs; i++) {
        at->w[i] = mha_along_memory(job->w[i]);
        all_bf16 &=
            at->w[i].view.dtype == MHA_BF16 && job->x[i % job->terms].view.dtype == MHA_BF16;
        weights += (double)mha_height(&at->w[i]) * (double)mha_width(&at->w[i]);
        features = mha_max(features, mha_height(&at->w[i]));
        depth = mha_max(depth, mha_width(&at->w[i]));
    }
    at->few_products = all_bf16 ? at->products : at->kernels;
    const double weight_bytes =
        (double)features * (double)depth * (double)mha_element_size(at->w[0].view.dtype);
    at->panel_tokens = at->tokens - few_tokens(at, weight_bytes);
    at->first_quad = at->panel_tokens - quad_tokens(at, weight_bytes);
    at->panel_lanes = at->first_quad ? at->products->panel : at->products->vector;
    at->run = (at->products->paired ? 2 : 1) * MHA_RUN_CELLS;
    at->team = mha_team_for(job->threads, weights * (double)mha_max(at->tokens, 4));
    divide(at, features, depth);
    choose_steps(at, weight_bytes);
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
    mha_parallel(at.team, at.tasks, mha_matmul_task, &at);
}
