/* Stand-ins for the library's allocator and thread pool. The runner removes them after a case. */
#ifndef MHA_TESTS_HOOKS_H
#define MHA_TESTS_HOOKS_H

#include <multihead.h>

typedef struct heap_usage {
    _Atomic int64_t attempts, live_bytes, peak_bytes;
    int64_t failing_attempt; /* counted from 1; 0 fails none */
} heap_usage;

/* Frees this thread's working memory and counts from zero. New memory is filled with NaN. */
heap_usage *watch_heap();

/* The most tasks and workers that any one loop had. */
typedef struct pool_usage {
    int64_t tasks;
    int workers;
} pool_usage;

/* Runs the tasks one at a time, in a random order and as random workers. */
pool_usage *use_shuffling_pool();

/* Starts real threads for each loop. Unlike OpenMP's, ThreadSanitizer understands them. */
void use_pthread_pool();

#endif
