#include "tensor.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

ref_index ref_extend(ref_index index, int count, const int64_t *more) {
    for (int n = 0; n < count; n++)
        index.at[index.rank++] = more[n];
    return index;
}

ref_index ref_shape(const mha_tensor *tensor, int dropped) {
    return ref_extend((ref_index){}, tensor->rank - dropped, tensor->shape);
}

int64_t ref_extent(const mha_tensor *tensor, int axis) {
    return tensor->rank + axis >= 0 ? tensor->shape[tensor->rank + axis] : 1;
}

int64_t ref_count(ref_index shape) {
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; axis++)
        count *= shape.at[axis];
    return count;
}

ref_index ref_first(ref_index shape) {
    return (ref_index){.rank = ref_count(shape) ? shape.rank : -1};
}

void ref_advance(ref_index *index, ref_index shape) {
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        if (++index->at[axis] < shape.at[axis])
            return;
        index->at[axis] = 0;
    }
    index->rank = -1;
}

size_t ref_dtype_size(mha_dtype dtype) {
    static const size_t sizes[] = {[MHA_F32] = 4,  [MHA_BF16] = 2, [MHA_F16] = 2, [MHA_F64] = 8,
                                   [MHA_BOOL] = 1, [MHA_I8] = 1,   [MHA_I32] = 4, [MHA_I64] = 8};
    return sizes[dtype];
}

void *ref_address(const mha_tensor *tensor, ref_index index) {
    int64_t offset = 0;
    for (int axis = tensor->rank - 1, n = index.rank - 1; axis >= 0 && n >= 0; axis--, n--)
        if (tensor->shape[axis] != 1)
            offset += index.at[n] * tensor->strides[axis];
    return (char *)tensor->data + offset * (int64_t)ref_dtype_size(tensor->dtype);
}

/* A 16-bit float is a sign, an exponent, and `digits` bits of fraction: 7 in bf16, 10 in f16. */
static double decode_half(uint16_t bits, int digits) {
    const int top = (1 << (15 - digits)) - 1, bias = top / 2;
    const int exponent = (bits >> digits) & top, fraction = bits & ((1 << digits) - 1);
    double size;
    if (exponent == top)
        size = fraction ? NAN : INFINITY;
    else if (exponent == 0)
        size = ldexp(fraction, 1 - bias - digits);
    else
        size = ldexp(fraction + (1 << digits), exponent - bias - digits);
    return bits >> 15 ? -size : size;
}

static uint16_t encode_half(double value, int digits) {
    const int top = (1 << (15 - digits)) - 1, bias = top / 2, sign = signbit(value) ? 0x8000 : 0;
    const double size = fabs(value);
    if (isnan(value))
        return 0x7fff;
    if (size >= ldexp(2, bias))
        return (uint16_t)(sign | top << digits);
    const int exponent = size < ldexp(1, 1 - bias) ? 1 - bias : ilogb(size);
    /* The leading one, and a carry out of the rounding, add themselves to the exponent field. */
    const int significand = (int)rint(ldexp(size, digits - exponent));
    return (uint16_t)(sign | (((exponent + bias - 1) << digits) + significand));
}

typedef union element {
    float f32;
    double f64;
    uint16_t half;
    int8_t i8;
    int32_t i32;
    int64_t i64;
} element;

double ref_get(const mha_tensor *tensor, ref_index index) {
    element e = {.i64 = 0};
    memcpy(&e, ref_address(tensor, index), ref_dtype_size(tensor->dtype));
    switch (tensor->dtype) {
    case MHA_F32:
        return e.f32;
    case MHA_BF16:
        return decode_half(e.half, 7);
    case MHA_F16:
        return decode_half(e.half, 10);
    case MHA_F64:
        return e.f64;
    case MHA_BOOL:
        return e.i8 != 0;
    case MHA_I8:
        return e.i8;
    case MHA_I32:
        return e.i32;
    case MHA_I64:
        return (double)e.i64;
    }
    abort();
}

void ref_set(const mha_tensor *tensor, ref_index index, double value) {
    if (!tensor)
        return;
    element e = {.i64 = 0};
    switch (tensor->dtype) {
    case MHA_F32:
        e.f32 = (float)value;
        break;
    case MHA_BF16:
        e.half = encode_half(value, 7);
        break;
    case MHA_F16:
        e.half = encode_half(value, 10);
        break;
    case MHA_F64:
        e.f64 = value;
        break;
    case MHA_BOOL:
    case MHA_I8:
        e.i8 = (int8_t)value;
        break;
    case MHA_I32:
        e.i32 = (int32_t)value;
        break;
    case MHA_I64:
        e.i64 = (int64_t)value;
        break;
    }
    memcpy(ref_address(tensor, index), &e, ref_dtype_size(tensor->dtype));
}

void ref_add(const mha_tensor *tensor, ref_index index, double value) {
    if (tensor)
        ref_set(tensor, index, ref_get(tensor, index) + value);
}

void ref_fill(const mha_tensor *tensor, double value) {
    if (!tensor)
        return;
    REF_EACH (index, ref_shape(tensor, 0))
        ref_set(tensor, index, value);
}

void *ref_allocate(int64_t count, size_t size) {
    void *memory = calloc((size_t)count + 1, size);
    if (!memory)
        abort();
    return memory;
}

mha_tensor ref_zeros(ref_index shape) {
    mha_tensor tensor = {.dtype = MHA_F64, .rank = shape.rank};
    int64_t count = 1;
    for (int axis = shape.rank - 1; axis >= 0; axis--) {
        tensor.shape[axis] = shape.at[axis];
        tensor.strides[axis] = count;
        count *= shape.at[axis];
    }
    tensor.data = ref_allocate(count, sizeof(double));
    return tensor;
}
