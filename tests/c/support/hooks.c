#include "hooks.h"

#include "random.h"

#include <tensor.h>

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

static heap_usage heap;

static void *allocate(void *context, size_t bytes) {
    heap_usage *usage = context;
    if (++usage->attempts == usage->failing_attempt || bytes > (size_t)1 << 34)
        return nullptr;
    max_align_t *header = malloc(sizeof *header + bytes);
    if (!header)
        return nullptr;
    memcpy(header, &bytes, sizeof bytes);
    const int64_t live = usage->live_bytes += (int64_t)bytes;
    if (live > usage->peak_bytes)
        usage->peak_bytes = live;
    return memset(header + 1, 0xff, bytes);
}

static void release(void *context, void *memory) {
    max_align_t *header = (max_align_t *)memory - 1;
    size_t bytes;
    memcpy(&bytes, header, sizeof bytes);
    ((heap_usage *)context)->live_bytes -= (int64_t)bytes;
    free(header);
}

heap_usage *watch_heap() {
    mha_release_memory();
    heap.attempts = heap.live_bytes = heap.peak_bytes = heap.failing_attempt = 0;
    mha_set_allocator(&(mha_allocator){allocate, release, &heap});
    return &heap;
}

static void run_shuffled(void *context, int64_t tasks, int workers, mha_task_body *body,
                         void *argument) {
    pool_usage *usage = context;
    usage->tasks = tasks > usage->tasks ? tasks : usage->tasks;
    usage->workers = workers > usage->workers ? workers : usage->workers;
    int64_t *order = ref_allocate(tasks, sizeof *order);
    for (int64_t n = 0; n < tasks; n++) {
        const int64_t other = random_between(0, n);
        order[n] = order[other];
        order[other] = n;
    }
    for (int64_t n = 0; n < tasks; n++)
        body(argument, order[n], (int)random_between(0, workers - 1));
    free(order);
}

pool_usage *use_shuffling_pool() {
    static pool_usage usage;
    usage = (pool_usage){};
    mha_set_parallel_for(run_shuffled, &usage);
    return &usage;
}

typedef struct worker {
    pthread_t thread;
    int index, count;
    int64_t tasks;
    mha_task_body *body;
    void *argument;
} worker;

/* A fixed share each: a shared counter would order the tasks, and so hide races between them. */
static void *work(void *self) {
    const worker *w = self;
    for (int64_t task = w->index; task < w->tasks; task += w->count)
        w->body(w->argument, task, w->index);
    return nullptr;
}

static void run_on_pthreads(void *context, int64_t tasks, int workers, mha_task_body *body,
                            void *argument) {
    (void)context;
    worker *team = ref_allocate(workers, sizeof *team);
    for (int n = 0; n < workers; n++) {
        team[n] = (worker){
            .index = n, .count = workers, .tasks = tasks, .body = body, .argument = argument};
        if (pthread_create(&team[n].thread, nullptr, work, &team[n]) != 0)
            abort();
    }
    for (int n = 0; n < workers; n++)
        pthread_join(team[n].thread, nullptr);
    free(team);
}

void use_pthread_pool() {
    mha_set_parallel_for(run_on_pthreads, nullptr);
}
