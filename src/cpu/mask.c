#include "cpu/mask.h"

#include <math.h>
#include <stdatomic.h>

#include "base/memory.h"
#include "base/status.h"
#include "cpu/threads.h"

#define BYTES_A_TASK (INT64_C(64) << 10)
#define MOST_TRANSPOSED_BYTES (INT64_C(1) << 20)

/* Elements are compared as bits, so one scan serves every dtype. */

static uint64_t hidden_pattern(mha_dtype dtype) {
    switch (dtype) {
    case MHA_F64:
        return UINT64_C(0xfff0000000000000);
    case MHA_F32:
        return UINT64_C(0xff800000ff800000);
    case MHA_BF16:
        return UINT64_C(0xff80ff80ff80ff80);
    case MHA_F16:
        return UINT64_C(0xfc00fc00fc00fc00);
    default:
        return 0;
    }
}

/* Other spellings of "no effect", such as -0.0, only take the slower path. */
static uint64_t neutral_pattern(mha_dtype dtype) {
    return dtype == MHA_BOOL ? UINT64_C(0x0101010101010101) : 0;
}

MHA_INLINE int64_t strided_run(const char *element, int64_t step, int64_t count, uint64_t pattern,
                               size_t size) {
    int64_t run = 0;
    while (run < count && memcmp(element + run * step, &pattern, size) == 0)
        run++;
    return run;
}

/* How many keys at the start of `keys`, or at their end, hold the pattern. */
static int64_t run_length(const mha_view *mask, const mha_kernels *kernels, const char *row,
                          mha_range keys, uint64_t pattern, bool from_end) {
    const int64_t size = mha_element_size(mask->dtype);
    const int64_t count = mha_range_length(keys);
    if (count <= 0)
        return 0;
    if (mask->column == size)
        return (from_end ? kernels->trailing_run : kernels->leading_run)(row + keys.begin * size,
                                                                         count * size, pattern) >>
               __builtin_ctzll((uint64_t)size);
    const char *first = row + (from_end ? keys.end - 1 : keys.begin) * mask->column;
    const int64_t step = from_end ? -mask->column : mask->column;
    const int64_t distinct = step ? count : 1;
    const int64_t run = size == 1   ? strided_run(first, step, distinct, pattern, 1)
                        : size == 2 ? strided_run(first, step, distinct, pattern, 2)
                        : size == 4 ? strided_run(first, step, distinct, pattern, 4)
                                    : strided_run(first, step, distinct, pattern, 8);
    return step ? run : run * count;
}

mha_range mha_trim_hidden(const mha_view *mask, const mha_kernels *kernels, const char *row,
                          mha_range keys) {
    const uint64_t hidden = hidden_pattern(mask->dtype);
    keys.begin += run_length(mask, kernels, row, keys, hidden, false);
    keys.end -= run_length(mask, kernels, row, keys, hidden, true);
    return keys;
}

/* Looks at one key in SAMPLE_STEP. Neighbouring rows look at different ones, so that together the
 * rows of a panel find a hole as wide as a tile. */
static bool finds_hidden(const mha_view *mask, const char *row, mha_range keys, int64_t number) {
    enum { SAMPLE_STEP = 256 };
    bool found = mha_load_number(row + keys.begin * mask->column, mask->dtype) == -INFINITY;
    for (int64_t key = keys.begin + number * 80 % SAMPLE_STEP; !found && key < keys.end;
         key += SAMPLE_STEP)
        found = mha_load_number(row + key * mask->column, mask->dtype) == -INFINITY;
    return found;
}

/* Reads a row that is a range once, forwards, and leaves most others after a few elements. */
static mha_mask_row summarize(const mha_view *mask, const mha_kernels *kernels, const char *row,
                              int64_t keys, int64_t number) {
    const uint64_t hidden = hidden_pattern(mask->dtype);
    mha_range rest = {0, keys};
    const int64_t begin = run_length(mask, kernels, row, rest, hidden, false);
    rest.begin = begin;
    rest.begin += run_length(mask, kernels, row, rest, neutral_pattern(mask->dtype), false);
    if (rest.begin + run_length(mask, kernels, row, rest, hidden, false) == keys)
        return (mha_mask_row){(int32_t)begin, (int32_t)rest.begin, true, false};
    const int64_t end = keys - run_length(mask, kernels, row, rest, hidden, true);
    return (mha_mask_row){(int32_t)begin, (int32_t)end, false,
                          finds_hidden(mask, row, (mha_range){rest.begin, end}, number)};
}

typedef struct scan {
    const mha_problem *problem;
    const mha_kernels *kernels;
    mha_mask_row *rows;
    const mha_mask_index *index;
    int64_t heads, queries, count, rows_a_task;
    atomic_bool trims, adds, has_holes;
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

static void scan_rows(void *argument, int64_t task, int worker) {
    scan *job = argument;
    const mha_problem *p = job->problem;
    const int64_t first = task * job->rows_a_task;
    (void)worker;
    for (int64_t i = first; i < mha_min(first + job->rows_a_task, job->count); i++) {
        const char *row = matrix_at(job, i / job->queries) + i % job->queries * p->mask.row;
        const mha_mask_row summary = summarize(&p->mask, job->kernels, row, p->keys, i);
        job->rows[i] = summary;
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

mha_status mha_index_mask(mha_mask_index *index, const mha_problem *problem,
                          const mha_kernels *kernels) {
    const mha_view *mask = &problem->mask;
    *index = (mha_mask_index){0};
    if (!mask->given || problem->batch.count == 0 || problem->heads == 0 || problem->queries == 0)
        return MHA_OK;
    bool by_sequence = false;
    for (int axis = 0; axis < problem->batch.rank; axis++)
        by_sequence |= mask->batch[axis] != 0;

    scan job = {.problem = problem,
                .kernels = kernels,
                .index = index,
                .heads = mask->head ? problem->heads : 1,
                .queries = mask->row ? problem->queries : 1};
    job.count = mha_size_product(by_sequence ? problem->batch.count : 1, job.heads * job.queries);
    char *memory = NULL;
    const int64_t transposed = transposed_bytes(&job);
    int64_t bytes = transposed;
    const int64_t rows = mha_reserve(&bytes, job.count, sizeof *job.rows);
    MHA_TRY(mha_scratch(MHA_SCRATCH_MASK, bytes, &memory));
    job.rows = (mha_mask_row *)(memory + rows);

    const int64_t row_bytes = problem->keys * mha_element_size(mask->dtype) + 256;
    job.rows_a_task = mha_ceil_div(BYTES_A_TASK, row_bytes);
    mha_parallel(mha_team_for(problem->threads, (double)job.count * (double)row_bytes),
                 mha_ceil_div(job.count, job.rows_a_task), scan_rows, &job);
    *index = (mha_mask_index){.rows = job.rows,
                              .sequence = by_sequence ? job.heads * job.queries : 0,
                              .head = mask->head ? job.queries : 0,
                              .query = mask->row ? 1 : 0,
                              .trims = job.trims,
                              .adds = job.adds,
                              .has_holes = job.has_holes};
    if (transposed && index->adds) {
        index->transposed = memory;
        index->queries = job.queries;
        index->key_stride = mha_padded_stride(kernels, job.queries);
        index->matrix_stride = problem->keys * index->key_stride;
        mha_parallel(mha_team_for(problem->threads, 2.0 * (double)transposed),
                     job.count / job.queries * mha_ceil_div(job.queries, MHA_MAX_LANES),
                     transpose_rows, &job);
    }
    return MHA_OK;
}
