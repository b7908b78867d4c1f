/* Times the library through its C API: alone, for profiling, or for `multihead bench`. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

constexpr int MAX_CALLS = 1 << 20;
constexpr int ROUNDS = 5;
constexpr int CACHE_LINE = 64;
constexpr int HUGE_PAGE = 2 << 20;

static const char USAGE[] =
    "mha_bench CASES [DTYPE [THREADS [SECONDS | memory | balance]]]\n"
    "  CASES    names from workloads.csv, or shapes, with spaces between them\n"
    "           shape: op,batch,heads,kv_heads,q_len,kv_len,head_dim,mask,dropout,layout,option\n"
    "           such as forward,1,12,12,1000,1000,64,causal\n"
    "  DTYPE    f32 (default), bf16, f16 or f64\n"
    "  THREADS  0 (default) for all\n"
    "  SECONDS  time spent on each case (default 0.5)\n"
    "  memory   print the memory needed beyond the tensors\n"
    "  balance  print how the work divides among THREADS simulated threads";

[[noreturn]] void fail(const char *what, const char *detail) {
    fprintf(stderr, "%s: %s\n", what, detail);
    exit(EXIT_FAILURE);
}

void require(mha_status status) {
    if (status != MHA_OK)
        fail("multihead", mha_last_error());
}

/* Large arrays get huge pages, as the NumPy arrays of every other contender do. Zeroing makes the
 * pages resident. */
void *allocate(size_t bytes) {
    void *memory;
    bool large = bytes / HUGE_PAGE >= 2;
    if (posix_memalign(&memory, large ? HUGE_PAGE : CACHE_LINE, bytes) != 0)
        fail("mha_bench", "out of memory");
#ifdef MADV_HUGEPAGE
    if (large)
        madvise(memory, bytes, MADV_HUGEPAGE);
#endif
    return memset(memory, 0, bytes);
}

double now() {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static int compare_times(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

/* One round: the median of the calls that fit in `seconds`, and of one at least. */
static double time_round(struct problem *problem, double seconds) {
    static double times[MAX_CALLS];
    size_t calls = 0;
    double begin = now(), previous = begin;
    do {
        run_problem(problem);
        double finished = now();
        times[calls++] = finished - previous;
        previous = finished;
    } while (previous - begin < seconds && calls < MAX_CALLS);
    qsort(times, calls, sizeof *times, compare_times);
    return times[(calls - 1) / 2];
}

static void report_speed(const struct shape *shape, struct problem *problem, double seconds) {
    double best = INFINITY, peak = 0, begin = now();
    for (int round = 0; round < 2 || now() - begin < seconds; round++)
        best = fmin(best, time_round(problem, seconds / ROUNDS));
    for (int round = 0; round < 3; round++) {
        double flops;
        require(mha_measure_peak(shape->dtype, &flops));
        peak = fmax(peak, flops);
    }
    double flops = useful_flops(shape) / best;
    printf("%10.4f ms %6.1f GFLOP/s %3.0f%% of %.0f (%s) %6.1f GB/s\n", best * 1e3, flops / 1e9,
           100 * flops / peak, peak / 1e9, mha_get_isa(), bytes_to_read(shape) / best / 1e9);
}

static void set_threads(const char *text) {
    char *end;
    long threads = strtol(text, &end, 10);
    if (*end || threads != (int)threads)
        fail("not a number of threads", text);
    require(mha_set_num_threads((int)threads));
}

/* Answers the harness as python/multihead/bench/worker.py does, which describes the requests. */
static void serve() {
    struct problem *problem = nullptr;
    char line[512], text[256], dtype[16], threads[16];
    printf("{\"version\": \"%s\"}\n", MHA_VERSION);
    while (fflush(stdout) == 0 && fgets(line, sizeof line, stdin)) {
        if (sscanf(line, "load %255s %15s %15s", text, dtype, threads) == 3) {
            struct shape shape = parse_shape(text, dtype);
            set_threads(threads);
            destroy_problem(problem);
            problem = create_problem(&shape, true);
            double seconds = time_round(problem, 0);
            save_outputs(problem);
            printf("{\"seconds\": %g}\n", seconds);
        } else if (problem && sscanf(line, "time %255s", text) == 1) {
            printf("{\"seconds\": %g}\n", time_round(problem, strtod(text, nullptr)));
        } else {
            fail("bad request", line);
        }
    }
    destroy_problem(problem);
}

int main(int argc, char **argv) {
    if (argc < 2 || argc > 5 || argv[1][0] == '-')
        fail("usage", USAGE);
    if (strcmp(argv[1], "serve") == 0) {
        serve();
        return 0;
    }
    const char *dtype = argc > 2 ? argv[2] : "f32";
    const char *report = argc > 4 ? argv[4] : "0.5";
    double seconds = strtod(report, nullptr);
    bool memory = strcmp(report, "memory") == 0, balance = strcmp(report, "balance") == 0;
    if (!memory && !balance && !(seconds > 0))
        fail("usage", USAGE);
    set_threads(argc > 3 ? argv[3] : "0");

    char *rest;
    for (char *name = strtok_r(argv[1], " ", &rest); name; name = strtok_r(nullptr, " ", &rest)) {
        struct shape shape = parse_shape(name, dtype);
        struct problem *problem = create_problem(&shape, false);
        printf("%-15s %-4s %2d threads ", name, dtype, mha_get_num_threads());
        if (memory)
            report_memory(problem);
        else if (balance)
            report_balance(problem);
        else
            report_speed(&shape, problem, seconds);
        fflush(stdout);
        destroy_problem(problem);
        mha_release_memory();
    }
    return 0;
}
