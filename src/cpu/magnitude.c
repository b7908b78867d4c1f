#include "cpu/magnitude.h"

#include <stdatomic.h>

#include "cpu/threads.h"

constexpr int ROWS_A_TASK = 512;

typedef struct search {
    const mha_batch *batch;
    const mha_kernels *kernels;
    const mha_view *view;
    mha_extents extents;
    int64_t parts; /* of a head */
    _Atomic double largest;
} search;

static void search_rows(void *argument, int64_t task, int worker) {
    search *job = argument;
    const mha_view *view = job->view;
    const int64_t unit = task / job->parts;
    const mha_range part =
        mha_range_from(task % job->parts * ROWS_A_TASK, ROWS_A_TASK, job->extents.rows);
    char *first = mha_view_entry(view, job->batch, unit / job->extents.heads) +
                  unit % job->extents.heads * view->head + part.begin * view->row;
    const mha_rows rows = mha_view_rows(view, first, mha_range_length(part), job->extents.columns);
    const double found = job->kernels->largest_magnitude(&rows);
    double known = atomic_load(&job->largest);
    (void)worker;
    while (found > known && !atomic_compare_exchange_weak(&job->largest, &known, found)) {
    }
}

double mha_largest_magnitude(const mha_problem *problem, const mha_kernels *kernels,
                             const mha_view *view, mha_extents extents) {
    if (!view->given || extents.columns == 0)
        return 0;
    search job = {
        &problem->batch, kernels, view, extents, mha_ceil_div(extents.rows, ROWS_A_TASK), 0};
    const int64_t units = problem->batch.count * extents.heads;
    const double work = 4.0 * (double)units * (double)extents.rows * (double)extents.columns;
    mha_parallel(mha_team_for(problem->threads, work), units * job.parts, search_rows, &job);
    return atomic_load(&job.largest);
}
