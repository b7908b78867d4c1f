/* Chooses the kernel set. This file is compiled for the baseline CPU. */
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"
#include "cpu/kernels.h"

typedef struct kernel_set {
    const char *name;
    bool (*runs_here)(void);
    const mha_kernels *f32, *bf16, *f64;
} kernel_set;

static bool always() {
    return true;
}

#ifdef __x86_64__
#include <cpuid.h>

/* The compiler's checks include the operating system's support for the registers. */
static bool has_avx2() {
    unsigned unused = 0;
    unsigned features = 0;
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &unused, &unused, &features, &unused) && (features & bit_F16C);
}

#ifdef MHA_EMULATE_AVX512
#define has_avx512 has_avx2
#define has_avx512bf16 has_avx2
#else
static bool has_avx512() {
    return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_avx512bf16() {
    return has_avx512() && __builtin_cpu_supports("avx512bf16");
}
#endif
#endif

extern const mha_kernels mha_avx512_bf16, mha_avx512_f32, mha_avx512_f64, mha_avx2_f32,
    mha_avx2_f64, mha_neon_f32, mha_neon_f64, mha_portable_f32, mha_portable_f64;

/* Best first. */
static const kernel_set sets[] = {
#if defined(__x86_64__)
    {"avx512bf16", has_avx512bf16, &mha_avx512_f32, &mha_avx512_bf16, &mha_avx512_f64},
    {"avx512", has_avx512, &mha_avx512_f32, &mha_avx512_f32, &mha_avx512_f64},
    {"avx2", has_avx2, &mha_avx2_f32, &mha_avx2_f32, &mha_avx2_f64},
#elif defined(__aarch64__)
    {"neon", always, &mha_neon_f32, &mha_neon_f32, &mha_neon_f64},
#endif
    {"portable", always, &mha_portable_f32, &mha_portable_f32, &mha_portable_f64},
};

static const kernel_set *_Atomic current;

static const kernel_set *available_set(int index) {
    for (size_t i = 0; i < sizeof sets / sizeof *sets; i++)
        if (sets[i].runs_here() && index-- == 0)
            return &sets[i];
    return nullptr;
}

const char *mha_available_isa(int index) {
    const kernel_set *set = index >= 0 ? available_set(index) : nullptr;
    return set ? set->name : nullptr;
}

mha_status mha_set_isa(const char *name) {
    const char *wanted = name ? name : getenv("MHA_ISA");
    char choices[96] = "";
    for (int index = 0; available_set(index); index++) {
        const kernel_set *set = available_set(index);
        if (!wanted || !*wanted || strcmp(wanted, set->name) == 0) {
            atomic_store(&current, set);
            return MHA_OK;
        }
        const size_t used = strlen(choices);
        (void)snprintf(choices + used, sizeof choices - used, "%s%s", used ? ", " : "", set->name);
    }
    return MHA_FAIL(MHA_UNSUPPORTED, "%s is \"%.40s\", but this CPU runs only: %s",
                    name ? "the kernel set" : "MHA_ISA", wanted, choices);
}

static const kernel_set *current_set() {
    if (!atomic_load(&current) && mha_set_isa(nullptr) != MHA_OK)
        return nullptr;
    return atomic_load(&current);
}

const char *mha_get_isa() {
    const kernel_set *set = current_set();
    return set ? set->name : nullptr;
}

mha_status mha_kernels_for(mha_dtype dtype, const mha_kernels **kernels) {
    const kernel_set *set = current_set();
    if (!set)
        return MHA_UNSUPPORTED;
    *kernels = dtype == MHA_F64 ? set->f64 : dtype == MHA_BF16 ? set->bf16 : set->f32;
    return MHA_OK;
}
