/* How well a call divides among more threads than this machine has.
 *
 * Tasks run one after another and are timed. Each goes to the simulated worker that is free first,
 * as in a dynamic schedule. A loop ends with its slowest worker, so one interrupted task would
 * decide it: each task counts with its best time so far. Shared memory bandwidth and the cost of
 * barriers are not modelled. */
#include "bench.h"

#include <math.h>
#include <stdio.h>

constexpr int ATTEMPTS = 8;
constexpr int MOST_TASKS = 1 << 20;

struct schedule {
    int64_t loops, tasks;
    int workers;    /* the most that a loop asked for */
    double elapsed; /* seconds in loops, on this attempt */
    double work;    /* seconds in tasks */
    double span;    /* seconds until each loop's last worker is done, summed over loops */
    bool is_first;
};

static void simulate_loop(void *context, int64_t tasks, int workers, mha_task_body *body,
                          void *argument) {
    static double best[MOST_TASKS];
    struct schedule *schedule = context;
    if (schedule->tasks + tasks > MOST_TASKS)
        fail("balance", "too many tasks");
    double busy_until[MHA_MAX_THREADS] = {}, span = 0, begin = now();
    for (int64_t task = 0; task < tasks; task++) {
        int worker = 0;
        for (int other = 1; other < workers; other++)
            if (busy_until[other] < busy_until[worker])
                worker = other;
        double *seconds = &best[schedule->tasks++], started = now();
        body(argument, task, worker);
        *seconds = fmin(now() - started, schedule->is_first ? INFINITY : *seconds);
        schedule->work += *seconds;
        busy_until[worker] += *seconds;
        span = fmax(span, busy_until[worker]);
    }
    schedule->loops++;
    schedule->elapsed += now() - begin;
    schedule->span += span;
    if (workers > schedule->workers)
        schedule->workers = workers;
}

void report_balance(struct problem *problem) {
    struct schedule schedule;
    double serial = INFINITY;
    mha_set_parallel_for(simulate_loop, &schedule);
    for (int attempt = 0; attempt < ATTEMPTS; attempt++) {
        schedule = (struct schedule){.workers = 1, .is_first = attempt == 0};
        double begin = now();
        run_problem(problem);
        serial = fmin(serial, now() - begin - schedule.elapsed);
    }
    mha_set_parallel_for(nullptr, nullptr);
    double speedup = (serial + schedule.work) / (serial + schedule.span);
    printf("%2d loops, %5d tasks, %2d workers, speed-up %4.1f, balance %3.0f%%\n",
           (int)schedule.loops, (int)schedule.tasks, schedule.workers, speedup,
           100 * speedup / schedule.workers);
}
