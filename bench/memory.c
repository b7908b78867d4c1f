/* The memory that a call needs beyond its tensors. */
#include "bench.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/resource.h>

static void *counted_allocate(void *total, size_t bytes) {
    atomic_fetch_add((atomic_size_t *)total, bytes);
    return malloc(bytes);
}

static void counted_release(void *total, void *memory) {
    (void)total;
    free(memory);
}

static double peak_resident_bytes(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
#ifdef __APPLE__
    return (double)usage.ru_maxrss;
#else
    return (double)usage.ru_maxrss * 1024;
#endif
}

/* The allocator's total is exact. The resident size also sees stacks and the thread pool. */
void report_memory(struct problem *problem) {
    static atomic_size_t total;
    mha_set_allocator(&(mha_allocator){counted_allocate, counted_release, &total});
    double before = peak_resident_bytes();
    run_problem(problem);
    printf("%.2f MB allocated, %.2f MB more resident\n", (double)atomic_load(&total) / 1e6,
           (peak_resident_bytes() - before) / 1e6);
    mha_set_allocator(NULL);
}
