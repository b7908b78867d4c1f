/* A view is a caller's tensor after checking: byte strides over (batch, head, row, column), with
 * stride 0 on every axis that broadcasts or is absent. */
#ifndef MHA_BASE_VIEW_H
#define MHA_BASE_VIEW_H

#include "base/dtype.h"

#ifdef __cplusplus
extern "C" {
#endif

constexpr int MHA_MAX_BATCH_RANK = MHA_MAX_RANK - 3;

/* The batch axes of a call. The library numbers their entries in row-major order. */
typedef struct mha_batch {
    int32_t rank;
    int64_t count;
    int64_t shape[MHA_MAX_BATCH_RANK];
} mha_batch;

typedef struct mha_view {
    char *data;
    mha_dtype dtype;
    bool given;
    int64_t head, row, column;
    int64_t batch[MHA_MAX_BATCH_RANK];
} mha_view;

MHA_INLINE char *mha_view_entry(const mha_view *view, const mha_batch *batch, int64_t index) {
    int64_t offset = 0;
    for (int axis = batch->rank - 1; axis > 0; axis--) {
        offset += index % batch->shape[axis] * view->batch[axis];
        index /= batch->shape[axis];
    }
    return view->data + offset + index * view->batch[0];
}

/* What a tensor has after its batch axes, in this order. */
typedef struct mha_extents {
    int64_t heads, rows, columns;
} mha_extents;
constexpr int MHA_NO_AXIS = -1;

typedef enum mha_role {
    MHA_EXACT_INPUT,
    MHA_SHARED_INPUT,    /* its batch axes may broadcast */
    MHA_BROADCAST_INPUT, /* any axis may */
    MHA_OUTPUT,
    MHA_SUMMED_OUTPUT, /* any axis may, and is summed over */
} mha_role;

/* Checks that a tensor is there, with a rank, a dtype and sizes that we can address. */
mha_status mha_tensor_check(const mha_tensor *tensor, const char *name, int least_rank,
                            mha_dtypes dtypes);

/* The extent `from_end` axes before the last one; 1 where the tensor has no such axis. */
MHA_INLINE int64_t mha_tensor_extent(const mha_tensor *tensor, int from_end) {
    return from_end < tensor->rank ? tensor->shape[tensor->rank - 1 - from_end] : 1;
}

/* The axes of a checked tensor before its last `trailing` ones. */
mha_status mha_batch_of(mha_batch *batch, const mha_tensor *tensor, const char *name, int trailing);

/* Checks a tensor against (batch, extents), from the right. Null gives a view that is not given.
 * A null batch has no axes. */
mha_status mha_view_bind(mha_view *view, const mha_tensor *tensor, const char *name,
                         const mha_batch *batch, mha_extents extents, mha_dtypes dtypes,
                         mha_role role);

/* Checks that each entry of a list of indices, bound on its column axis, is in [low, high]. */
mha_status mha_check_indices(const mha_view *list, int64_t count, const char *name, int64_t low,
                             int64_t high);

/* Sets every element of a checked float tensor to 0. */
void mha_tensor_zero(const mha_tensor *tensor);

MHA_INLINE int64_t mha_list_at(const mha_view *list, int64_t index) {
    return mha_load_index(list->data + index * list->column, list->dtype);
}

#ifdef __cplusplus
}
#endif

#endif
