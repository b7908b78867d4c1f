#include "cpu/threads.h"

#include <pthread.h>
#include <stdatomic.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/inline.h"
#include "base/status.h"
#include "cpu/float_state.h"

/* Multiply-adds that repay waking one more worker: about five microseconds. */
constexpr double WORK_FOR_A_WORKER = 200e3;
constexpr double BRIEF_WORK = 2e6; /* for each worker */

static atomic_int chosen_threads;
static mha_parallel_for *host_loop;
static void *host_context;

mha_status mha_set_num_threads(int threads) {
    MHA_REQUIRE(threads >= 0 && threads <= MHA_MAX_THREADS,
                "threads is %d, but must be from 0 (the default) to %d", threads, MHA_MAX_THREADS);
    atomic_store(&chosen_threads, threads);
    return MHA_OK;
}

static bool has_pool() {
#ifdef _OPENMP
    return true;
#else
    return host_loop != nullptr;
#endif
}

int mha_get_num_threads() {
    if (!has_pool())
        return 1;
    int threads = atomic_load_explicit(&chosen_threads, memory_order_relaxed);
    if (threads > 0)
        return threads;
    /* A negative value is the default, once counted. */
    if (threads == 0) {
        const int cores = mha_count_cores();
        atomic_compare_exchange_strong(&chosen_threads, &threads, -cores);
        return cores;
    }
    return -threads;
}

void mha_set_parallel_for(mha_parallel_for *function, void *context) {
    host_loop = function;
    host_context = context;
}

mha_team mha_team_for(int threads, double work) {
    if (threads == 0 || !has_pool())
        threads = mha_get_num_threads();
    const double worthwhile = work / WORK_FOR_A_WORKER;
    const int workers = worthwhile >= threads ? threads : (int)mha_max((int)worthwhile, 1);
    return (mha_team){threads, workers, work < BRIEF_WORK * workers, false};
}

mha_team mha_team_limit(mha_team team, int64_t tasks) {
    team.workers = (int)mha_clamp(tasks, 1, team.workers);
    return team;
}

/* Tasks are cut into ranges, and each worker starts on its own. Neighbouring tasks share data, and
 * so do the same ranges of successive loops, which then stays in one core's cache. A worker that
 * is done helps with the other ranges. */
constexpr int MOST_RANGES = 64;

typedef struct loop {
    mha_task_body *body;
    void *argument;
    int64_t tasks;
    int ranges; /* 0: each worker does its even share, and no more */
    struct {
        alignas(64) _Atomic int64_t next;
    } cursors[MOST_RANGES];
} loop;

static int64_t range_start(int64_t tasks, int range, int ranges) {
    return tasks / ranges * range + mha_min(range, tasks % ranges);
}

/* Takes runs of tasks that shrink towards the end, so that tiny tasks share an atomic operation
 * and the workers still finish together. */
static void take_tasks(loop *shared, int range, int worker, int workers) {
    _Atomic int64_t *next = &shared->cursors[range].next;
    const int64_t end = range_start(shared->tasks, range + 1, shared->ranges);
    int64_t first = atomic_load_explicit(next, memory_order_relaxed);
    while (first < end) {
        const int64_t last = first + mha_ceil_div(end - first, INT64_C(4) * workers);
        if (!atomic_compare_exchange_weak_explicit(next, &first, last, memory_order_relaxed,
                                                   memory_order_relaxed))
            continue;
        for (; first < last; first++)
            shared->body(shared->argument, first, worker);
    }
}

static void work(loop *shared, int worker, int workers) {
    const mha_float_state saved = mha_float_enter(true);
    if (shared->ranges == 0) {
        const int64_t end = range_start(shared->tasks, worker + 1, workers);
        for (int64_t task = range_start(shared->tasks, worker, workers); task < end; task++)
            shared->body(shared->argument, task, worker);
    }
    for (int i = 0; i < shared->ranges; i++)
        take_tasks(shared, (worker + i) % shared->ranges, worker, workers);
    mha_float_leave(saved);
}

static void run_for_host(void *argument, int64_t task, int worker) {
    const loop *shared = argument;
    const mha_float_state saved = mha_float_enter(true);
    shared->body(shared->argument, task, worker);
    mha_float_leave(saved);
}

void mha_parallel(mha_team team, int64_t tasks, mha_task_body *body, void *argument) {
    team = mha_team_limit(team, tasks);
    loop shared;
    shared.body = body;
    shared.argument = argument;
    shared.tasks = tasks;
    shared.ranges = team.brief || team.workers == 1 ? 0
                    : team.heavy_first              ? 1
                                                    : (int)mha_min(team.workers, MOST_RANGES);
    for (int range = 0; range < shared.ranges; range++)
        atomic_init(&shared.cursors[range].next, range_start(tasks, range, shared.ranges));
    if (team.workers > 1 && host_loop) {
        host_loop(host_context, tasks, team.workers, run_for_host, &shared);
        return;
    }
#ifdef _OPENMP
    if (team.workers > 1) {
#pragma omp parallel num_threads(team.threads)
        if (omp_get_thread_num() < team.workers)
            work(&shared, omp_get_thread_num(), (int)mha_min(team.workers, omp_get_num_threads()));
        return;
    }
#endif
    work(&shared, 0, 1);
}

#if defined(_OPENMP) && !defined(__clang__)
/* In a forked child, libgomp would wait for threads that are gone. It starts new ones if the
 * parent let the old ones go. The pool may be PyTorch's, so this cannot wait for our first call. */
static void release_pool() {
    omp_pause_resource_all(omp_pause_soft);
}

[[gnu::constructor]] static void prepare_for_forks() {
    pthread_atfork(release_pool, nullptr, nullptr);
}
#endif
