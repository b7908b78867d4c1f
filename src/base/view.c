#include "base/view.h"

#include <stdckdint.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/status.h"

/* Far past any memory, yet small enough that sums of a few offsets cannot overflow. */
constexpr int64_t MOST_BYTES = INT64_C(1) << 56;

mha_tensor mha_contiguous(const void *data, mha_dtype dtype, int rank, const int64_t *shape) {
    mha_tensor tensor = {.data = (void *)data, .dtype = dtype, .rank = shape || !rank ? rank : -1};
    if (tensor.rank > MHA_MAX_RANK)
        return tensor;
    uint64_t stride = 1; /* unsigned, as a shape that overflows is reported later */
    for (int axis = tensor.rank; axis-- > 0;) {
        tensor.shape[axis] = shape[axis];
        tensor.strides[axis] = (int64_t)stride;
        stride *= (uint64_t)shape[axis];
    }
    return tensor;
}

typedef struct text {
    char characters[192];
} text;

static void append(text *to, const char *separator, const char *word) {
    const size_t used = strlen(to->characters);
    (void)snprintf(to->characters + used, sizeof to->characters - used, "%s%s",
                   used ? separator : "", word);
}

static text describe_list(const int64_t *values, int count) {
    text list = {{0}};
    for (int i = 0; i < count; i++) {
        char number[24];
        (void)snprintf(number, sizeof number, "%" PRId64, values[i]);
        append(&list, ", ", number);
    }
    return list;
}

static text describe_dtypes(mha_dtypes dtypes) {
    text list = {{0}};
    for (mha_dtype dtype = MHA_F32; dtype <= MHA_I64; dtype++) {
        const bool last = dtypes >> dtype == 1;
        if (dtypes & MHA_ONLY(dtype))
            append(&list, last ? " or " : ", ", mha_dtype_name(dtype));
    }
    return list;
}

static bool is_empty(const mha_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == 0)
            return true;
    return false;
}

static bool is_addressable(const mha_tensor *tensor) {
    const int64_t limit = MOST_BYTES / 8;
    int64_t elements = 1;
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t extent = tensor->shape[axis];
        int64_t span = 0;
        if (extent < 0)
            return false;
        if (extent > 1 && (ckd_mul(&elements, elements, extent) ||
                           ckd_mul(&span, extent - 1, tensor->strides[axis]) || elements > limit ||
                           span > limit || span < -limit))
            return false;
    }
    return true;
}

mha_status mha_tensor_check(const mha_tensor *tensor, const char *name, int least_rank,
                            mha_dtypes dtypes) {
    MHA_REQUIRE(tensor, "%s is missing", name);
    MHA_REQUIRE(tensor->rank >= least_rank && tensor->rank <= MHA_MAX_RANK,
                "%s has rank %d, but must have %d to %d axes", name, tensor->rank, least_rank,
                MHA_MAX_RANK);
    MHA_REQUIRE(mha_element_size(tensor->dtype) && (dtypes & MHA_ONLY(tensor->dtype)),
                "%s has dtype %s, but must be %s", name, mha_dtype_name(tensor->dtype),
                describe_dtypes(dtypes).characters);
    MHA_REQUIRE(is_addressable(tensor),
                "%s has shape (%s) and strides (%s): a size is negative or overflows", name,
                describe_list(tensor->shape, tensor->rank).characters,
                describe_list(tensor->strides, tensor->rank).characters);
    MHA_REQUIRE(tensor->data || is_empty(tensor), "%s has NULL data", name);
    return MHA_OK;
}

mha_status mha_batch_of(mha_batch *batch, const mha_tensor *tensor, const char *name,
                        int trailing) {
    *batch = (mha_batch){.rank = (int32_t)mha_max(tensor->rank - trailing, 0), .count = 1};
    MHA_REQUIRE(batch->rank <= MHA_MAX_BATCH_RANK, "%s has %d batch axes, but the limit is %d",
                name, batch->rank, MHA_MAX_BATCH_RANK);
    for (int axis = 0; axis < batch->rank; axis++) {
        batch->shape[axis] = tensor->shape[axis];
        batch->count *= tensor->shape[axis];
    }
    return MHA_OK;
}

/* True unless each axis steps over everything that the finer axes reach. */
static bool may_overlap_itself(const mha_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++) {
        if (tensor->shape[axis] == 1)
            continue;
        const int64_t stride = llabs(tensor->strides[axis]);
        int64_t reach = 0;
        for (int other = 0; other < tensor->rank; other++)
            if (other != axis && tensor->shape[other] > 1 &&
                llabs(tensor->strides[other]) <= stride)
                reach += llabs(tensor->strides[other]) * (tensor->shape[other] - 1);
        if (reach >= stride)
            return true;
    }
    return false;
}

static bool may_broadcast(mha_role role, bool is_batch_axis) {
    return role == MHA_BROADCAST_INPUT || role == MHA_SUMMED_OUTPUT ||
           (role == MHA_SHARED_INPUT && is_batch_axis);
}

mha_status mha_view_bind(mha_view *view, const mha_tensor *tensor, const char *name,
                         const mha_batch *batch, mha_extents extents, mha_dtypes dtypes,
                         mha_role role) {
    *view = (mha_view){};
    if (!tensor)
        return MHA_OK;
    MHA_TRY(mha_tensor_check(tensor, name, 0, dtypes));

    int64_t wanted[MHA_MAX_RANK];
    int64_t *strides[MHA_MAX_RANK];
    const int batch_rank = batch ? batch->rank : 0;
    int rank = 0;
    for (; rank < batch_rank; rank++) {
        wanted[rank] = batch->shape[rank];
        strides[rank] = &view->batch[rank];
    }
    const int64_t trailing[] = {extents.heads, extents.rows, extents.columns};
    int64_t *const trailing_strides[] = {&view->head, &view->row, &view->column};
    for (int i = 0; i < 3; i++) {
        if (trailing[i] == MHA_NO_AXIS)
            continue;
        MHA_REQUIRE(trailing[i] <= MHA_MAX_EXTENT,
                    "%s would have an axis of %" PRId64 ", but the limit is %" PRId64, name,
                    trailing[i], MHA_MAX_EXTENT);
        wanted[rank] = trailing[i];
        strides[rank++] = trailing_strides[i];
    }

    for (int from_end = 0; from_end < mha_max(rank, tensor->rank); from_end++) {
        const int axis = rank - 1 - from_end;
        const int64_t extent = mha_tensor_extent(tensor, from_end);
        const bool broadcasts = may_broadcast(role, axis < batch_rank);
        MHA_REQUIRE(extent == (axis < 0 ? 1 : wanted[axis]) || (extent == 1 && broadcasts),
                    "%s has shape (%s), but must %s (%s)", name,
                    describe_list(tensor->shape, tensor->rank).characters,
                    broadcasts ? "broadcast to" : "be", describe_list(wanted, rank).characters);
        if (extent > 1 && axis >= 0)
            *strides[axis] =
                tensor->strides[tensor->rank - 1 - from_end] * mha_element_size(tensor->dtype);
    }
    const bool empty = is_empty(tensor);
    MHA_REQUIRE(role < MHA_OUTPUT || empty || !may_overlap_itself(tensor),
                "%s is an output, but with shape (%s) and strides (%s) its elements overlap", name,
                describe_list(tensor->shape, tensor->rank).characters,
                describe_list(tensor->strides, tensor->rank).characters);

    /* An empty tensor is never read or written, but addresses inside it are still formed. */
    static alignas(16) char nothing[16];
    if (empty)
        *view = (mha_view){};
    view->data = empty ? nothing : tensor->data;
    view->dtype = tensor->dtype;
    view->given = true;
    return MHA_OK;
}

mha_status mha_check_indices(const mha_view *list, int64_t count, const char *name, int64_t low,
                             int64_t high) {
    for (int64_t i = 0; list->given && i < count; i++) {
        const int64_t value = mha_list_at(list, i);
        MHA_REQUIRE(value >= low && value <= high,
                    "%s[%" PRId64 "] is %" PRId64 ", but must be from %" PRId64 " to %" PRId64,
                    name, i, value, low, high);
    }
    return MHA_OK;
}

void mha_tensor_zero(const mha_tensor *tensor) {
    const int64_t size = mha_element_size(tensor->dtype);
    const int last = tensor->rank - 1;
    const bool dense_rows = last >= 0 && tensor->strides[last] == 1;
    const int outer = dense_rows ? last : tensor->rank;
    int64_t runs = is_empty(tensor) ? 0 : 1;
    for (int axis = 0; axis < outer; axis++)
        runs *= tensor->shape[axis];
    for (int64_t run = 0; run < runs; run++) {
        int64_t offset = 0;
        for (int64_t axis = outer - 1, rest = run; axis >= 0; rest /= tensor->shape[axis--])
            offset += rest % tensor->shape[axis] * tensor->strides[axis];
        memset((char *)tensor->data + offset * size, 0,
               (size_t)((dense_rows ? tensor->shape[last] : 1) * size));
    }
}
