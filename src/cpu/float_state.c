#include "cpu/float_state.h"

#if defined(__x86_64__)

constexpr int FLAGS = 0x3f;
constexpr int NO_TRAPS = 0x1f80;
constexpr int FLUSH = 0x8040;

mha_float_state mha_float_enter(bool flush) {
    uint32_t saved = 0;
    __asm__ volatile("stmxcsr %0" : "=m"(saved));
    const uint32_t ours = (saved & FLAGS) | NO_TRAPS | (flush ? FLUSH : 0);
    if (ours != saved)
        __asm__ volatile("ldmxcsr %0" : : "m"(ours) : "memory");
    return (mha_float_state){saved, 0};
}

void mha_float_leave(mha_float_state saved) {
    const uint32_t theirs = (uint32_t)saved.control;
    __asm__ volatile("ldmxcsr %0" : : "m"(theirs) : "memory");
}

#elif defined(__aarch64__)

mha_float_state mha_float_enter(bool flush) {
    mha_float_state saved = {0, 0};
    __asm__ volatile("mrs %0, fpcr\n\tmrs %1, fpsr" : "=r"(saved.control), "=r"(saved.status));
    const uint64_t ours = flush ? UINT64_C(1) << 24 : 0;
    if (ours != saved.control)
        __asm__ volatile("msr fpcr, %0" : : "r"(ours) : "memory");
    return saved;
}

void mha_float_leave(mha_float_state saved) {
    __asm__ volatile("msr fpcr, %0\n\tmsr fpsr, %1"
                     :
                     : "r"(saved.control), "r"(saved.status)
                     : "memory");
}

#else

#include <fenv.h>

/* Standard C cannot flush subnormals. */
mha_float_state mha_float_enter(bool flush) {
    (void)flush;
    const mha_float_state saved = {(uint64_t)fegetround(), (uint64_t)fetestexcept(FE_ALL_EXCEPT)};
    fesetround(FE_TONEAREST);
    return saved;
}

void mha_float_leave(mha_float_state saved) {
    fesetround((int)saved.control);
    feclearexcept(FE_ALL_EXCEPT & ~(int)saved.status);
}

#endif
