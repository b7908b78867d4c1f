#include "cuda/sum.cuh"

#include "cuda/element.cuh"

namespace mha::cuda {

namespace {

constexpr int most_warps = 32;

/* A lane for each element of the result, and the terms dealt out to the warps. */
MHA_KERNEL(32 * most_warps) void sum_kernel(MHA_PARAMETERS Sum sum) {
    const int64_t index = int64_t{block_index()} * 32 + lane_index();
    const int64_t area = sum.rows * sum.columns;
    const bool exists = index < sum.slices.count() * area;
    const int warps = static_cast<int>(block_threads() / 32);
    const mha_view &terms = sum.terms;
    float total = 0;
    for (int64_t term = warp_index(); exists && term < sum.count; term += warps)
        total += load_number(terms.data + term * terms.row + index * terms.column, terms.dtype);
    shared_store(4 * static_cast<int>(thread_index()), total);
    block_barrier();
    if (!exists || warp_index() > 0)
        return;
    for (int warp = 1; warp < warps; warp++)
        total += shared_load<float>(4 * (32 * warp + lane_index()));
    const mha_view &result = sum.result;
    store_number(sum.slices.slice(result, index / area) + index % area / sum.columns * result.row +
                     index % sum.columns * result.column,
                 result.dtype, total);
}

} // namespace

mha_status sum_terms(Queue &queue, const Sum &sum) {
    const int64_t elements = sum.slices.count() * sum.rows * sum.columns;
    const int threads = 32 * static_cast<int>(mha_clamp(sum.count / 8, 1, most_warps));
    return queue.launch("summing a gradient", sum_kernel, mha_ceil_div(elements, 32), threads,
                        4 * threads, sum);
}

} // namespace mha::cuda
