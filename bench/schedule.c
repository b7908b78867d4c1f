/* How well a call divides among more threads than this machine has.
 *
 * Tasks run one after another and are timed. Each goes to the simulated worker that is free first,
 * as in a dynamic schedule. Shared memory bandwidth and the cost of barriers are not modelled. */
#include "bench.h"

#include <stdio.h>
#include <time.h>

enum { ATTEMPTS = 3 };

struct schedule {
    int64_t loops, tasks;
    int workers; /* the most that a loop asked for */
    double work; /* seconds in tasks */
    double span; /* seconds until each loop's last worker is done, summed over loops */
};

static double thread_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void simulate_loop(void *context, int64_t tasks, int workers, mha_task_body *body,
                          void *argument) {
    struct schedule *schedule = context;
    double busy_until[MHA_MAX_THREADS] = {0}, span = 0;
    double begin = thread_seconds(), previous = begin;
    for (int64_t task = 0; task < tasks; task++) {
        int worker = 0;
        for (int other = 1; other < workers; other++)
            if (busy_until[other] < busy_until[worker])
                worker = other;
        body(argument, task, worker);
        double now = thread_seconds();
        busy_until[worker] += now - previous;
        previous = now;
        if (busy_until[worker] > span)
            span = busy_until[worker];
    }
    schedule->loops++;
    schedule->tasks += tasks;
    schedule->work += previous - begin;
    schedule->span += span;
    if (workers > schedule->workers)
        schedule->workers = workers;
}

void report_balance(struct problem *problem) {
    struct schedule best = {0};
    double best_speedup = 0;
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        struct schedule schedule = {.workers = 1};
        mha_set_parallel_for(simulate_loop, &schedule);
        double begin = thread_seconds();
        run_problem(problem);
        double total = thread_seconds() - begin;
        double speedup = total / (total - schedule.work + schedule.span);
        /* The first call touches fresh pages, which would pass for well-divided work. */
        if (attempt > 0 && speedup > best_speedup) {
            best = schedule;
            best_speedup = speedup;
        }
    }
    mha_set_parallel_for(NULL, NULL);
    printf("%2d loops, %5d tasks, %2d workers, speed-up %4.1f, balance %3.0f%%\n", (int)best.loops,
           (int)best.tasks, best.workers, best_speedup, 100 * best_speedup / best.workers);
}
