/* How many cores this process may use. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for sched_getaffinity */

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#include "base/inline.h"
#include "cpu/threads.h"

#ifdef __linux__

/* The first two numbers in a file; 0 for each that is not there, as for "max". */
static void read_numbers(const char *folder, const char *name, int64_t numbers[2]) {
    char text[1024];
    numbers[0] = numbers[1] = 0;
    if (snprintf(text, sizeof text, "%s/%s", folder, name) >= (int)sizeof text)
        return;
    FILE *file = fopen(text, "re");
    if (!file)
        return;
    if (fgets(text, sizeof text, file)) {
        char *rest = nullptr;
        numbers[0] = strtoll(text, &rest, 10);
        numbers[1] = strtoll(rest, nullptr, 10);
    }
    (void)fclose(file);
}

/* The tightest CPU quota of a control group and those above it. */
static int64_t quota_of(const char *mount, const char *group, bool version_2) {
    char folder[768];
    (void)snprintf(folder, sizeof folder, "%s%s", mount, group);
    int64_t cores = MHA_MAX_THREADS;
    for (;;) {
        int64_t quota[2];
        int64_t period[2];
        read_numbers(folder, version_2 ? "cpu.max" : "cpu.cfs_quota_us", quota);
        if (!version_2) {
            read_numbers(folder, "cpu.cfs_period_us", period);
            quota[1] = period[0];
        }
        if (quota[0] > 0 && quota[1] > 0)
            cores = mha_min(cores, mha_ceil_div(quota[0], quota[1]));
        char *parent_end = strrchr(folder + strlen(mount), '/');
        if (!parent_end)
            return cores;
        *parent_end = '\0';
    }
}

static int64_t quota_cores() {
    int64_t cores = MHA_MAX_THREADS;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (!groups)
        return cores;
    char line[512]; /* id:controllers:path */
    while (fgets(line, sizeof line, groups)) {
        char *newline = strchr(line, '\n');
        if (newline)
            *newline = '\0';
        const char *path = strchr(line, '/');
        if (path && strncmp(line, "0::", 3) == 0)
            cores = mha_min(cores, quota_of("/sys/fs/cgroup", path, true));
        else if (path && (strstr(line, ":cpu,") || strstr(line, "cpu:/")))
            cores = mha_min(cores, quota_of("/sys/fs/cgroup/cpu", path, false));
    }
    (void)fclose(groups);
    return cores;
}

#endif

static int64_t allowed_cores() {
    int64_t cores = sysconf(_SC_NPROCESSORS_ONLN);
#ifdef __linux__
    cpu_set_t affinity;
    if (sched_getaffinity(0, sizeof affinity, &affinity) == 0)
        cores = CPU_COUNT(&affinity);
#ifdef _OPENMP
    /* Under OMP_PROC_BIND, the runtime has already narrowed this thread to one place. */
    if (omp_get_proc_bind() != omp_proc_bind_false)
        cores = omp_get_num_procs();
#endif
    cores = mha_min(cores, quota_cores());
#endif
    return cores;
}

static int64_t from_environment(const char *name) {
    const char *value = getenv(name);
    return value ? strtoll(value, nullptr, 10) : 0;
}

int mha_count_cores() {
    int64_t cores = from_environment("MHA_NUM_THREADS");
    if (cores <= 0)
        cores = from_environment("OMP_NUM_THREADS");
    if (cores <= 0)
        cores = allowed_cores();
    return (int)mha_clamp(cores, 1, MHA_MAX_THREADS);
}
