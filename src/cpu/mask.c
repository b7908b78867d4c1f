#include "cpu/mask.h"

#include <math.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "base/status.h"
#include "cpu/magnitude.h"
#include "cpu/threads.h"

constexpr int64_t BYTES_A_TASK = INT64_C(64) << 10;
constexpr double FAR_FROM_OVERFLOW = 1e15; /* even when squared */
constexpr int SHORT_ROW_KEYS = 256;
constexpr int64_t MOST_TRANSPOSED_BYTES = INT64_C(1) << 20;

typedef struct scan {
    const mha_problem *problem;
    const mha_kernels *kernels;
    const mha_mask_index *index;
    int64_t heads, queries, count, rows_a_task;
    bool skips_faint, may_give_up;
    atomic_bool trims, adds, has_holes;
    _Atomic double faintness;
} scan;

static char *matrix_at(const scan *job, int64_t matrix) {
    const mha_problem *p = job->problem;
    return mha_view_entry(&p->mask, &p->batch, matrix / job->heads) +
           matrix % job->heads * p->mask.head;
}

/* Looks first, so that the workers can share the flag's cache line. */
static void raise_flag(atomic_bool *flag, bool condition) {
    if (condition && !atomic_load_explicit(flag, memory_order_relaxed))
        atomic_store_explicit(flag, true, memory_order_relaxed);
}

static void lower_to(_Atomic double *least, double value) {
    double known = atomic_load_explicit(least, memory_order_relaxed);
    while (value < known && !atomic_compare_exchange_weak(least, &known, value)) {
    }
}

static mha_mask_row summarize(scan *job, const char *row, int64_t number) {
    const mha_problem *p = job->problem;
    mha_mask_row summary = {};
    const double depth =
        job->skips_faint ? mha_faint_range(&summary, &p->mask, job->kernels, row, p->keys) : 0;
    if (depth == 0)
        return mha_summarize_row(&p->mask, job->kernels, row, p->keys, number);
    lower_to(&job->faintness, depth);
    return summary;
}

/* Whether adding the whole row as a bias would cost about the same. */
static bool saves_nothing(mha_mask_row summary, int64_t keys) {
    return keys <= 4 || (!summary.is_range && summary.end - summary.begin > keys - 8);
}

static void scan_rows(void *argument, int64_t task, int worker) {
    scan *job = argument;
    const mha_problem *p = job->problem;
    const int64_t first = task * job->rows_a_task;
    const char *matrix = matrix_at(job, first / job->queries);
    int64_t query = first % job->queries;
    bool gives_up = false; /* on a matrix of short rows, once one of them was not worth reading */
    (void)worker;
    for (int64_t i = first; i < mha_min(first + job->rows_a_task, job->count); i++, query++) {
        if (query == job->queries) {
            matrix = matrix_at(job, i / job->queries);
            query = 0;
            gives_up = false;
        }
        const mha_mask_row summary = gives_up ? (mha_mask_row){.end = (int32_t)p->keys}
                                              : summarize(job, matrix + query * p->mask.row, i);
        gives_up = job->may_give_up && saves_nothing(summary, p->keys);
        job->index->rows[i] = summary;
        raise_flag(&job->trims, summary.begin > 0 || summary.end < p->keys);
        raise_flag(&job->adds, !summary.is_range);
        raise_flag(&job->has_holes, summary.has_holes);
    }
}

static void transpose_rows(void *argument, int64_t task, int worker) {
    const scan *job = argument;
    const mha_problem *p = job->problem;
    const mha_mask_index *index = job->index;
    const int64_t parts = mha_ceil_div(p->queries, MHA_MAX_LANES);
    const mha_range queries =
        mha_range_from(task % parts * MHA_MAX_LANES, MHA_MAX_LANES, p->queries);
    const mha_rows rows =
        mha_view_rows(&p->mask, matrix_at(job, task / parts) + queries.begin * p->mask.row,
                      mha_range_length(queries), p->keys);
    (void)worker;
    job->kernels->pack_panel(mha_reals_at(job->kernels, index->transposed,
                                          task / parts * index->matrix_stride + queries.begin),
                             index->key_stride, &rows);
}

/* Panels would each transpose their part of the mask. Returns the bytes in which to do that once
 * for all, or 0 if it does not pay. */
static int64_t transposed_bytes(const scan *job) {
    const mha_problem *p = job->problem;
    const int64_t matrices = job->count / job->queries;
    const int64_t bytes =
        mha_size_product(mha_size_product(matrices, p->keys),
                         mha_padded_stride(job->kernels, p->queries) * job->kernels->real_size);
    const bool fits_panels = p->mask.row && p->group == 1 && p->queries > MHA_FEW_ROWS &&
                             !p->q_starts.given && !p->kv_starts.given;
    const bool is_shared = mha_size_product(p->batch.count, p->heads) / 4 >= matrices;
    return fits_panels && is_shared && bytes <= MOST_TRANSPOSED_BYTES ? bytes : 0;
}

static void start_scan(scan *job, const mha_problem *problem, const mha_kernels *kernels) {
    const mha_view *mask = &problem->mask;
    bool by_sequence = false;
    for (int axis = 0; axis < problem->batch.rank; axis++)
        by_sequence |= mask->batch[axis] != 0;
    *job = (scan){.problem = problem,
                  .kernels = kernels,
                  .heads = mask->head ? problem->heads : 1,
                  .queries = mask->row ? problem->queries : 1,
                  .faintness = INFINITY};
    job->count =
        mha_size_product(by_sequence ? problem->batch.count : 1, job->heads * job->queries);
}

static void run_scan(scan *job, mha_mask_index *index) {
    const mha_problem *p = job->problem;
    const int64_t row_bytes = p->keys * mha_element_size(p->mask.dtype) + 256;
    job->index = index;
    job->rows_a_task = mha_ceil_div(BYTES_A_TASK, row_bytes);
    mha_parallel(mha_team_for(p->threads, (double)job->count * (double)row_bytes),
                 mha_ceil_div(job->count, job->rows_a_task), scan_rows, job);
    index->trims = job->trims;
    index->adds = job->adds;
    index->has_holes = job->has_holes;
    index->faintness = job->faintness;
    index->transposed = index->adds ? index->transposed_room : nullptr;
    if (index->transposed)
        mha_parallel(mha_team_for(p->threads, 8.0 * (double)job->count * (double)p->keys),
                     job->count / job->queries * mha_ceil_div(job->queries, MHA_MAX_LANES),
                     transpose_rows, job);
}

static bool may_skip_faint(const mha_problem *p) {
    /* No other rule may hide a row's range, or lift its faint keys. */
    const bool mask_alone = p->left >= MHA_UNLIMITED && p->right >= MHA_UNLIMITED &&
                            !p->kv_lens.given && !p->alibi.given;
    const bool plain_tensors = !p->q_starts.given && !p->kv_starts.given && !p->block_table.given &&
                               p->k.dtype != MHA_I8 && p->v.dtype != MHA_I8;
    return p->mask.dtype != MHA_BOOL && p->keys > 0 && mask_alone && plain_tensors;
}

mha_status mha_index_mask(mha_mask_index *index, const mha_problem *problem,
                          const mha_kernels *kernels, bool may_estimate) {
    const mha_view *mask = &problem->mask;
    *index = (mha_mask_index){.faintness = INFINITY};
    if (!mask->given || problem->batch.count == 0 || problem->heads == 0 || problem->queries == 0)
        return MHA_OK;
    scan job;
    start_scan(&job, problem, kernels);
    job.skips_faint = may_estimate && may_skip_faint(problem);
    /* A packed batch may hold sequences of few rows, whose bits depend on where their keys start.
     */
    job.may_give_up = may_estimate && problem->keys <= SHORT_ROW_KEYS && !problem->q_starts.given;
    char *memory = nullptr;
    const int64_t transposed = transposed_bytes(&job);
    int64_t bytes = transposed;
    const int64_t rows = mha_reserve(&bytes, job.count, sizeof *index->rows);
    MHA_TRY(mha_scratch(MHA_SCRATCH_MASK, bytes, &memory));
    index->rows = (mha_mask_row *)(memory + rows);
    index->sequence = job.count > job.heads * job.queries ? job.heads * job.queries : 0;
    index->head = mask->head ? job.queries : 0;
    index->query = mask->row ? 1 : 0;
    index->transposed_room = transposed ? memory : nullptr;
    index->queries = job.queries;
    index->key_stride = mha_padded_stride(kernels, job.queries);
    index->matrix_stride = problem->keys * index->key_stride;
    run_scan(&job, index);
    return MHA_OK;
}

void mha_confirm_mask(mha_mask_index *index, const mha_problem *p, const mha_kernels *kernels,
                      const mha_gradient_views *gradients) {
    if (index->faintness == INFINITY)
        return;
    const double q =
        mha_largest_magnitude(p, kernels, &p->q, (mha_extents){p->heads, p->queries, p->dim});
    const double k =
        mha_largest_magnitude(p, kernels, &p->k, (mha_extents){p->kv_heads, p->keys, p->dim});
    double others =
        mha_largest_magnitude(p, kernels, &p->v, (mha_extents){p->kv_heads, p->keys, p->value_dim});
    if (gradients)
        others += mha_largest_magnitude(p, kernels, &gradients->out,
                                        (mha_extents){p->heads, p->queries, p->value_dim}) +
                  mha_largest_magnitude(p, kernels, &gradients->lse,
                                        (mha_extents){p->heads, p->queries, 1});
    /* Two scores differ by at most twice the bound; a third covers their rounding. */
    const double dots = q * k * (double)p->dim;
    if (fmax(dots, others) < FAR_FROM_OVERFLOW &&
        3 * dots * fabs(p->scale) + MHA_FAINT <= fmin(index->faintness, FAR_FROM_OVERFLOW))
        return;
    scan job;
    start_scan(&job, p, kernels);
    run_scan(&job, index);
}
