/* Measures the ceiling that benchmarks compare with. */
#include <time.h>

#include "base/status.h"
#include "cpu/float_state.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

constexpr int ROUNDS = 20000; /* of the peak loop in a task: some 40 microseconds */

typedef struct trial {
    const mha_kernels *kernels;
    double flops_a_task;
} trial;

static void spin(void *argument, int64_t task, int worker) {
    trial *shared = argument;
    const double flops = shared->kernels->peak_loop(ROUNDS);
    (void)worker;
    if (task == 0)
        shared->flops_a_task = flops;
}

static double seconds_now() {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static mha_status measure(mha_dtype dtype, double *flops) {
    MHA_REQUIRE(mha_element_size(dtype) && (MHA_FLOATS & MHA_ONLY(dtype)),
                "dtype is %s, but must be a float dtype", mha_dtype_name(dtype));
    MHA_REQUIRE(flops, "flops is missing");
    trial shared = {};
    MHA_TRY(mha_kernels_for(dtype, &shared.kernels));
    const mha_team team = mha_team_for(0, 1e18);
    const int64_t tasks = INT64_C(100) * team.workers;
    double best = 0;
    for (int attempt = 0; attempt < 5; attempt++) {
        const double start = seconds_now();
        mha_parallel(team, tasks, spin, &shared);
        const double rate = shared.flops_a_task * (double)tasks / (seconds_now() - start);
        best = rate > best ? rate : best;
    }
    *flops = best;
    return MHA_OK;
}

mha_status mha_measure_peak(mha_dtype dtype, double *flops) {
    MHA_RETURN_WITH_FLOAT_STATE(measure(dtype, flops));
}
