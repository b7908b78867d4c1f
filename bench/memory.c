/* The memory that a call needs beyond its tensors. */
#include "bench.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

static void *counted_allocate(void *total, size_t bytes) {
    atomic_fetch_add((atomic_size_t *)total, bytes);
    return malloc(bytes);
}

static void counted_release(void *total, void *memory) {
    (void)total;
    free(memory);
}

/* Adds up every allocation of a first call, so it is no less than the peak. */
void report_memory(struct problem *problem) {
    static atomic_size_t total;
    atomic_store(&total, 0);
    mha_set_allocator(&(mha_allocator){counted_allocate, counted_release, &total});
    run_problem(problem);
    mha_set_allocator(nullptr);
    printf("%.2f MB allocated\n", (double)atomic_load(&total) / 1e6);
}
