#include "cpu/matmul.h"

#include "base/memory.h"
#include "cpu/threads.h"

/* Sums run over this many cells in registers. The figure sets the bits; no other here does. */
#define DEPTH_CELLS 256
#define MOST_TOKENS 128   /* rows of x in a task: DEPTH_CELLS of each stay in L2 */
#define MOST_FEATURES 768 /* rows of w in a task, which repay packing its x */
#define STEP_FEATURES 48  /* rows of w that all the task's panels visit in turn */
#define TASKS_A_WORKER 4

static int64_t stored_rows(const mha_matrix *m) {
    return m->batch ? m->batch->count * m->length : m->length;
}

static int64_t height(const mha_matrix *m) {
    return m->transposed ? m->columns : stored_rows(m);
}

static int64_t width(const mha_matrix *m) {
    return m->transposed ? stored_rows(m) : m->columns;
}

mha_rows mha_matrix_rows(char **start, const mha_matrix *matrix, mha_range rows,
                         mha_range columns) {
    const mha_view *view = &matrix->view;
    const int64_t count = rows.end - rows.begin;
    mha_rows found = mha_view_rows(view, view->data, count, columns.end - columns.begin);
    for (int64_t done = 0; done < count;) {
        const int64_t entry = matrix->batch ? (rows.begin + done) / matrix->length : 0;
        const int64_t row = rows.begin + done - entry * matrix->length;
        const int64_t end = mha_min(done + matrix->length - row, count);
        found.first = (matrix->batch ? mha_view_entry(view, matrix->batch, entry) : view->data) +
                      row * view->row + columns.begin * view->column;
        if (done == 0 && end == count)
            break;
        found.list = start;
        for (int64_t i = 0; done < end; i++)
            start[done++] = found.first + i * found.stride;
    }
    return found;
}

/* The stored rows behind a block of the matrix. */
static mha_rows block_of(char **start, const mha_matrix *m, mha_range rows, mha_range columns) {
    return m->transposed ? mha_matrix_rows(start, m, columns, rows)
                         : mha_matrix_rows(start, m, rows, columns);
}

/* Describes a matrix that lies column by column as the transpose of one that lies row by row. */
static mha_matrix along_memory(mha_matrix m) {
    const int64_t size = mha_element_size(m.view.dtype);
    if (m.batch || m.view.column == size || m.view.row != size)
        return m;
    mha_matrix flipped = {m.view, NULL, m.columns, m.length, !m.transposed};
    flipped.view.row = m.view.column;
    flipped.view.column = m.view.row;
    return flipped;
}

typedef struct plan {
    const mha_matmul *job;
    mha_matrix w[MHA_MAX_PARTS];
    mha_team team;
    bool few_tokens;
    int64_t tokens, task_tokens, task_features;
    int64_t parts[MHA_MAX_PARTS], all_parts; /* blocks of features in each output */
    int64_t tasks;
    char *workers;
    int64_t worker_bytes, sums, packed_x, packed_w, bias; /* size, and offsets in it */
    int64_t stride;                                       /* of the sums */
} plan;

typedef struct task {
    const plan *plan;
    char *memory;
    int output;
    mha_range tokens, features;
} task;

static int64_t length_of(mha_range range) {
    return range.end - range.begin;
}

static mha_range next_block(int64_t begin, int64_t size, int64_t end) {
    return (mha_range){begin, mha_min(begin + size, end)};
}

/* Each panel of tokens becomes [cell][lane], one after the other. */
static void pack_tokens(const task *t, const mha_matrix *x, mha_range depth) {
    const mha_kernels *products = t->plan->job->products;
    char *start[2 * DEPTH_CELLS];
    for (int64_t token = t->tokens.begin; token < t->tokens.end; token += products->panel) {
        const mha_rows rows =
            block_of(start, x, next_block(token, products->panel, t->tokens.end), depth);
        char *cells = mha_reals_at(products, t->memory + t->plan->packed_x,
                                   (token - t->tokens.begin) * DEPTH_CELLS);
        if (x->transposed)
            products->pack_stacked(cells, products->panel, &rows);
        else
            products->pack_panel(cells, products->panel, &rows, 1);
    }
}

static mha_operand weight_operand(const task *t, const mha_matrix *w, mha_range features,
                                  mha_range depth) {
    const mha_kernels *products = t->plan->job->products;
    const int64_t cell = products->real_size;
    char *start[2 * DEPTH_CELLS];
    const mha_rows rows = block_of(start, w, features, depth);
    const bool holds_cells = products->paired
                                 ? rows.dtype == MHA_BF16 && rows.step == 2 && rows.columns % 2 == 0
                                 : rows.dtype == products->real && rows.step == cell;
    if (holds_cells && !w->transposed && !rows.list)
        return (mha_operand){rows.first, rows.stride, cell};
    char *cells = t->memory + t->plan->packed_w;
    const int64_t stride = mha_padded_stride(products, w->transposed ? STEP_FEATURES : DEPTH_CELLS);
    (w->transposed ? products->pack_stacked : products->pack_rows)(cells, stride, &rows);
    return w->transposed ? (mha_operand){cells, cell, stride * cell}
                         : (mha_operand){cells, stride * cell, cell};
}

/* sums[feature][token] (+)= w[feature][depth] x[token][depth] */
static void multiply_depth(const task *t, const mha_matrix *w, mha_range depth, bool is_first) {
    const plan *at = t->plan;
    const mha_kernels *products = at->job->products;
    const int64_t lanes = mha_whole_vectors(products, length_of(t->tokens));
    const int64_t panels = mha_ceil_div(lanes, products->panel);
    for (int64_t feature = t->features.begin; feature < t->features.end; feature += STEP_FEATURES) {
        const mha_range step = next_block(feature, STEP_FEATURES, t->features.end);
        const mha_operand a = weight_operand(t, w, step, depth);

        /* Each panel fetches its share of the weights that come next. */
        char *start[2 * DEPTH_CELLS];
        const bool wraps = step.end == t->features.end;
        const mha_rows ahead = block_of(
            start, w,
            next_block(wraps ? t->features.begin : step.end, STEP_FEATURES, t->features.end),
            wraps ? next_block(depth.end, length_of(depth), width(w)) : depth);

        for (int64_t panel = 0; panel < panels; panel++) {
            const int64_t lane = panel * products->panel;
            const int64_t share = ahead.count * panel / panels;
            products->multiply(&(mha_product){
                .c = mha_reals_at(products, t->memory + at->sums,
                                  (feature - t->features.begin) * at->stride + lane),
                .c_stride = at->stride,
                .a = a,
                .b = mha_reals_at(products, t->memory + at->packed_x, lane * DEPTH_CELLS),
                .b_stride = products->panel,
                .rows = length_of(step),
                .lanes = mha_min(products->panel, lanes - lane),
                .depth = mha_cells(products, length_of(depth)),
                .update = is_first ? MHA_SET : MHA_ADD,
                .prefetch = (mha_rows[MHA_PREFETCHES]){
                    mha_some_rows(ahead, share, ahead.count * (panel + 1) / panels - share)}});
        }
    }
}

static const void *load_bias(const task *t) {
    const mha_view *bias = &t->plan->job->bias[t->output];
    if (!bias->given)
        return NULL;
    const mha_rows row = mha_view_rows(bias, bias->data + t->features.begin * bias->column, 1,
                                       length_of(t->features));
    t->plan->job->products->unpaired->pack_rows(t->memory + t->plan->bias, 0, &row);
    return t->memory + t->plan->bias;
}

static void multiply_panels(const task *t) {
    const plan *at = t->plan;
    const mha_matmul *job = at->job;
    const mha_kernels *kernels = job->products->unpaired;
    const int64_t step = job->products->paired ? 2 * DEPTH_CELLS : DEPTH_CELLS;
    char *sums = t->memory + at->sums;
    bool is_first = true;
    for (int term = 0; term < job->terms; term++) {
        const mha_matrix *x = &job->x[term];
        for (int64_t begin = 0; begin < width(x); begin += step, is_first = false) {
            pack_tokens(t, x, next_block(begin, step, width(x)));
            multiply_depth(t, &at->w[term + t->output], next_block(begin, step, width(x)),
                           is_first);
        }
    }
    if (is_first)
        memset(sums, 0, (size_t)(length_of(t->features) * at->stride * kernels->real_size));

    char *start[MOST_FEATURES];
    const mha_matrix *y = &job->y[t->output];
    const mha_rows rows = block_of(start, y, t->tokens, t->features);
    if (y->transposed)
        kernels->store_rows(&rows, sums, at->stride, NULL);
    else
        kernels->store_panel(&rows, sums, at->stride, load_bias(t));
}

/* A decoding step: the weights stream by once, and the sums lie as [token][feature]. */
static void multiply_few(const task *t) {
    const plan *at = t->plan;
    const mha_kernels *kernels = at->job->products->unpaired;
    const mha_matrix *w = &at->w[t->output];
    const int64_t depth = width(w);
    const int64_t tokens = length_of(t->tokens);
    const int64_t x_stride = mha_padded_stride(kernels, depth);
    char *x = t->memory + at->packed_x;
    char *sums = t->memory + at->sums;
    char *start[MOST_FEATURES];
    mha_rows rows = block_of(start, &at->job->x[0], t->tokens, (mha_range){0, depth});
    kernels->pack_rows(x, x_stride, &rows);
    if (w->transposed) {
        memset(sums, 0, (size_t)(tokens * at->stride * kernels->real_size));
        for (int64_t begin = 0; begin < depth; begin += MOST_FEATURES) {
            rows = block_of(start, w, t->features, next_block(begin, MOST_FEATURES, depth));
            kernels->few_sums(sums, at->stride, mha_reals_at(kernels, x, begin), x_stride, tokens,
                              &rows, false);
        }
    } else {
        rows = block_of(start, w, t->features, (mha_range){0, depth});
        kernels->few_dots(sums, at->stride, x, x_stride, tokens, &rows);
    }
    rows = block_of(start, &at->job->y[t->output], t->tokens, t->features);
    kernels->store_rows(&rows, sums, at->stride, load_bias(t));
}

static void run_task(void *argument, int64_t index, int worker) {
    const plan *at = argument;
    task t = {at,
              at->workers + worker * at->worker_bytes,
              0,
              next_block(index / at->all_parts * at->task_tokens, at->task_tokens, at->tokens),
              {0, 0}};
    int64_t part = index % at->all_parts;
    for (; part >= at->parts[t.output]; t.output++)
        part -= at->parts[t.output];
    t.features = next_block(part * at->task_features, at->task_features, height(&at->w[t.output]));
    if (at->few_tokens)
        multiply_few(&t);
    else
        multiply_panels(&t);
}

static void count_tasks(plan *at) {
    at->all_parts = 0;
    for (int i = 0; i < at->job->outputs; i++) {
        at->parts[i] = mha_ceil_div(height(&at->w[i]), at->task_features);
        at->all_parts += at->parts[i];
    }
    at->tasks = mha_size_product(mha_ceil_div(at->tokens, at->task_tokens), at->all_parts);
}

/* The size, a multiple of `unit`, that cuts `total` into `blocks` even ones. */
static int64_t even_size(int64_t total, int64_t blocks, int64_t unit) {
    return mha_max(mha_round_up(mha_ceil_div(total, mha_max(blocks, 1)), unit), unit);
}

static void divide(plan *at, int64_t features) {
    const mha_kernels *products = at->job->products;
    int64_t token_blocks = mha_ceil_div(at->tokens, MOST_TOKENS);
    int64_t feature_blocks = mha_ceil_div(features, MOST_FEATURES);
    const int64_t wanted = at->team.workers > 1 ? (int64_t)at->team.workers * TASKS_A_WORKER : 0;
    for (;;) {
        at->task_tokens = even_size(at->tokens, token_blocks, products->panel);
        at->task_features = even_size(features, feature_blocks, 16);
        count_tasks(at);
        const bool more_features = at->task_features > STEP_FEATURES;
        const bool more_tokens = at->task_tokens > products->panel && !at->few_tokens;
        if (at->tasks == 0 || at->tasks >= wanted || !(more_features || more_tokens))
            return;
        if (more_features && (at->task_features > at->task_tokens || !more_tokens))
            feature_blocks *= 2;
        else
            token_blocks *= 2;
    }
}

static mha_status make_plan(plan *at, const mha_matmul *job) {
    const mha_kernels *kernels = job->products->unpaired;
    at->job = job;
    at->tokens = height(&job->x[0]);
    at->few_tokens = at->tokens <= MHA_FEW_ROWS && job->terms == 1 && !job->x[0].transposed &&
                     width(&job->x[0]) > 0;
    double weights = 0;
    int64_t features = 0;
    for (int i = 0; i < job->terms * job->outputs; i++) {
        at->w[i] = along_memory(job->w[i]);
        weights += (double)height(&at->w[i]) * (double)width(&at->w[i]);
        features = mha_max(features, height(&at->w[i]));
    }
    at->team = mha_team_for(job->threads, weights * (double)mha_max(at->tokens, 4));
    divide(at, features);
    if (at->few_tokens)
        at->task_tokens = MHA_FEW_ROWS;
    count_tasks(at);
    at->team = mha_team_limit(at->team, at->tasks);

    const int64_t size = kernels->real_size;
    const int64_t x_row =
        at->few_tokens ? mha_padded_stride(kernels, width(&job->x[0])) : DEPTH_CELLS;
    at->stride = mha_padded_stride(kernels, at->few_tokens ? at->task_features : at->task_tokens);
    at->worker_bytes = 0;
    at->sums = mha_reserve(&at->worker_bytes, at->few_tokens ? MHA_FEW_ROWS : at->task_features,
                           at->stride * size);
    at->packed_x = mha_reserve(&at->worker_bytes, at->task_tokens, x_row * size);
    at->packed_w = mha_reserve(&at->worker_bytes, mha_padded_stride(kernels, DEPTH_CELLS),
                               mha_padded_stride(kernels, STEP_FEATURES) * size);
    at->bias = mha_reserve(&at->worker_bytes, at->task_features, size);
    int64_t bytes = 0;
    mha_reserve_workers(&bytes, at->team.workers, &at->worker_bytes);
    return mha_scratch(MHA_SCRATCH_MATMUL, bytes, &at->workers);
}

mha_status mha_matmul_reserve(const mha_matmul *job) {
    plan at;
    return job->terms && job->outputs ? make_plan(&at, job) : MHA_OK;
}

void mha_matmul_run(const mha_matmul *job) {
    plan at;
    if (job->terms && job->outputs && make_plan(&at, job) == MHA_OK)
        mha_parallel(at.team, at.tasks, run_task, &at);
}

#define SUM_BLOCK 128 /* rows and columns at a time */

typedef struct row_sum {
    const mha_view *sum;
    const mha_matrix *matrix;
    const mha_kernels *kernels;
} row_sum;

static void sum_columns(void *argument, int64_t index, int worker) {
    const row_sum *job = argument;
    const mha_kernels *kernels = job->kernels;
    const mha_range columns = next_block(index * SUM_BLOCK, SUM_BLOCK, job->matrix->columns);
    _Alignas(MHA_CACHE_LINE) char ones[SUM_BLOCK * sizeof(double)];
    _Alignas(MHA_CACHE_LINE) char total[SUM_BLOCK * sizeof(double)] = {0};
    char *start[SUM_BLOCK];
    (void)worker;
    for (int i = 0; i < SUM_BLOCK; i++)
        mha_set_real(kernels, ones, i, 1);
    for (int64_t row = 0; row < stored_rows(job->matrix); row += SUM_BLOCK) {
        _Alignas(MHA_CACHE_LINE) char part[sizeof total] = {0};
        mha_rows rows = mha_matrix_rows(
            start, job->matrix, next_block(row, SUM_BLOCK, stored_rows(job->matrix)), columns);
        kernels->few_sums(part, 0, ones, 0, 1, &rows, false);
        rows = mha_buffer_rows(kernels, total, 0, 1, SUM_BLOCK);
        kernels->add_rows(&rows, part, 0);
    }
    const mha_rows sum = mha_view_rows(job->sum, job->sum->data + columns.begin * job->sum->column,
                                       1, length_of(columns));
    kernels->store_rows(&sum, total, 0, NULL);
}

void mha_sum_rows(const mha_view *sum, const mha_matrix *matrix, const mha_kernels *kernels,
                  int threads) {
    const double work = 4.0 * (double)stored_rows(matrix) * (double)matrix->columns;
    mha_parallel(mha_team_for(threads, work), mha_ceil_div(matrix->columns, SUM_BLOCK), sum_columns,
                 &(row_sum){sum, matrix, kernels});
}
