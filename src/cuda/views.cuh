/* Views as the device needs them: the caller's, checked, and those of working memory. */
#pragma once

#include "base/view.h"
#include "cuda/queue.cuh"

namespace mha::cuda {

/* Refuses a tensor that the kernels cannot load or store. */
mha_status check_supported(const mha_view &view, const char *name);
mha_status check_alignment(const mha_view &view, const char *name);
mha_status check_same_dtype(const mha_view &view, const char *name, mha_dtype dtype,
                            const char *model);

/* The strides of a dense (batch, heads, rows, columns) array of `size`-byte elements. An axis of
 * extent 1 broadcasts, and a null batch has no axes. */
mha_view dense_array(const mha_batch *batch, mha_extents extents, int64_t size);

/* The same, in working memory. */
mha_view take_array(Queue &queue, const mha_batch *batch, mha_extents extents, int64_t size);

} // namespace mha::cuda
