#include "base/status.h"

#include <stdarg.h>
#include <stdio.h>

static thread_local char message[512];

const char *mha_last_error() {
    return message;
}

void mha_set_error(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
}

mha_status mha_check_reserved(const uint64_t *words, size_t count, const char *name) {
    uint64_t any = 0;
    for (size_t i = 0; i < count; i++)
        any |= words[i];
    if (any)
        return MHA_FAIL(MHA_UNSUPPORTED,
                        "%s->reserved is not zero: the struct is uninitialised, or uses a field "
                        "that is newer than multihead " MHA_VERSION,
                        name);
    return MHA_OK;
}
