/* The floating-point control and status registers. The library computes under settings of its
 * own, and gives the caller's back, flags included. */
#ifndef MHA_CPU_FLOAT_STATE_H
#define MHA_CPU_FLOAT_STATE_H

#include <stdint.h>

typedef struct mha_float_state {
    uint64_t control, status;
} mha_float_state;

/* Rounds to nearest, with no traps. Tasks also `flush` subnormals to zero, as weights that
 * underflow would slow some CPUs a hundredfold; no thread may be started under that setting. */
mha_float_state mha_float_enter(bool flush);
void mha_float_leave(mha_float_state saved);

/* The body of a public function: returns what `call` returns, under the library's settings. */
#define MHA_RETURN_WITH_FLOAT_STATE(call)                                                          \
    const mha_float_state callers = mha_float_enter(false);                                        \
    const mha_status result = (call);                                                              \
    mha_float_leave(callers);                                                                      \
    return result

#endif
