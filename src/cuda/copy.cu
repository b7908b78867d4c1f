#include "cuda/element.cuh"
#include "cuda/matmul.cuh"

namespace mha::cuda {

namespace {

constexpr int warps = 4;

struct Copy {
    Matrix to;
    mha_view from;
};

/* A warp for each row. */
MHA_KERNEL(32 * warps) void copy_kernel(MHA_PARAMETERS Copy job) {
    const Matrix &to = job.to;
    const int64_t row = int64_t{block_index()} * warps + warp_index();
    if (row >= to.rows())
        return;
    const auto row_in = [&](const mha_view &view) {
        return mha_view_entry(&view, &to.batch, row / to.length) + row % to.length * view.row;
    };
    char *target = row_in(to.view);
    const char *source = job.from.given ? row_in(job.from) : nullptr;
    for (int64_t column = lane_index(); column < to.columns; column += 32)
        store_number(target + column * to.view.column, to.view.dtype,
                     source ? load_number(source + column * job.from.column, job.from.dtype) : 0);
}

} // namespace

mha_status copy_matrix(Queue &queue, const Matrix &to, const mha_view &from) {
    return queue.launch("copying a matrix", copy_kernel, mha_ceil_div(to.rows(), warps), 32 * warps,
                        0, Copy{to, from});
}

} // namespace mha::cuda
