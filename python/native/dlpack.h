/* The part of DLPack's ABI (major version 1) that the extension reads, under its own names. */
#ifndef MULTIHEAD_PYTHON_DLPACK_H
#define MULTIHEAD_PYTHON_DLPACK_H

#include <stdint.h>

constexpr int DLPACK_MAJOR = 1;
enum { DLPACK_CPU = 1, DLPACK_PINNED = 3 };
enum { DLPACK_INT = 0, DLPACK_UINT = 1, DLPACK_FLOAT = 2, DLPACK_BFLOAT = 4, DLPACK_BOOL = 6 };

typedef struct dlpack_tensor {
    void *data;
    int32_t device_type, device_index;
    int32_t rank;
    uint8_t type_code, type_bits;
    uint16_t type_lanes;
    const int64_t *shape, *strides;
    uint64_t byte_offset;
} dlpack_tensor;

/* What the capsule in a tensor type's `__dlpack_c_exchange_api__` points to. */
typedef struct dlpack_exchange {
    uint32_t major, minor;
    const void *older;
    void (*unused[3])(void);
    /* Describes a Python tensor without taking a reference. Nonzero: an exception is set. */
    int (*borrow)(void *object, dlpack_tensor *tensor);
} dlpack_exchange;

#endif
