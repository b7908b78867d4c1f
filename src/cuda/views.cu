#include "cuda/views.cuh"

namespace mha::cuda {

mha_status check_supported(const mha_view &view, const char *name) {
    if (view.given && (view.dtype == MHA_F64 || view.dtype == MHA_I8))
        return MHA_FAIL(MHA_UNSUPPORTED,
                        "%s has dtype %s, which the CUDA back end does not support", name,
                        mha_dtype_name(view.dtype));
    return check_alignment(view, name);
}

mha_status check_alignment(const mha_view &view, const char *name) {
    const int64_t size = view.given ? mha_element_size(view.dtype) : 1;
    if (reinterpret_cast<uintptr_t>(view.data) % size != 0)
        return MHA_FAIL(MHA_UNSUPPORTED,
                        "%s is at %p, but on CUDA must be aligned to its %" PRId64 "-byte elements",
                        name, static_cast<void *>(view.data), size);
    return MHA_OK;
}

mha_status check_same_dtype(const mha_view &view, const char *name, mha_dtype dtype,
                            const char *model) {
    if (view.given && view.dtype != dtype)
        return MHA_FAIL(MHA_UNSUPPORTED, "%s has dtype %s, but on CUDA must be %s, as %s is", name,
                        mha_dtype_name(view.dtype), mha_dtype_name(dtype), model);
    return MHA_OK;
}

mha_view dense_array(const mha_batch *batch, mha_extents extents, int64_t size) {
    mha_view view{};
    const auto step_over = [&size](int64_t extent) {
        const int64_t stride = extent > 1 ? size : 0;
        size = mha_size_product(size, extent);
        return stride;
    };
    view.column = step_over(extents.columns);
    view.row = step_over(extents.rows);
    view.head = step_over(extents.heads);
    for (int axis = batch ? batch->rank : 0; axis-- > 0;)
        view.batch[axis] = step_over(batch->shape[axis]);
    view.given = true;
    return view;
}

mha_view take_array(Queue &queue, const mha_batch *batch, mha_extents extents, int64_t size) {
    mha_view view = dense_array(batch, extents, size);
    const int64_t slices = mha_size_product(batch ? batch->count : 1, extents.heads);
    view.data = queue.take(mha_size_product(slices, extents.rows * extents.columns), size);
    return view;
}

} // namespace mha::cuda
