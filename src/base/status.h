/* Failing with a message. */
#ifndef MHA_BASE_STATUS_H
#define MHA_BASE_STATUS_H

#include <inttypes.h>

#include "multihead.h"

#ifdef __cplusplus
extern "C" {
#endif

[[gnu::cold, gnu::format(printf, 1, 2)]] void mha_set_error(const char *format, ...);

/* Sets this thread's message and evaluates to `status`. */
#define MHA_FAIL(status, ...) (mha_set_error(__VA_ARGS__), (status))

/* Returns from the calling function if `call` fails. */
#define MHA_TRY(call)                                                                              \
    do {                                                                                           \
        const mha_status tried = (call);                                                           \
        if (tried != MHA_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

/* Returns MHA_INVALID from the calling function, with this message, unless `condition` holds. */
#define MHA_REQUIRE(condition, ...)                                                                \
    do {                                                                                           \
        if (!(condition))                                                                          \
            return MHA_FAIL(MHA_INVALID, __VA_ARGS__);                                             \
    } while (0)

mha_status mha_check_reserved(const uint64_t *words, size_t count, const char *name);

/* Refuses a struct that sets a field from a later version of the header. */
#define MHA_CHECK_RESERVED(pointer, name)                                                          \
    MHA_TRY(mha_check_reserved((pointer)->reserved,                                                \
                               sizeof((pointer)->reserved) / sizeof(uint64_t), name))

#ifdef __cplusplus
}
#endif

#endif
