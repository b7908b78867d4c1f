/* mha_problem_check_indices() for indices on the device. The kernels clamp a bad index, which is
 * safe but gives a plausible wrong result; this runs after them, and replaces it with NaN. */
#include "cuda/place.cuh"

namespace mha::cuda {

namespace {

constexpr int threads = 128;

MHA_DEVICE bool starts_are_bad(const mha_view &starts, int64_t sequences, int64_t length) {
    bool bad = false;
    for (int64_t i = thread_index(); starts.given && i <= sequences; i += threads) {
        const int64_t start = mha_list_at(&starts, i);
        bad |= i == 0 ? start != 0 : start < mha_list_at(&starts, i - 1);
        bad |= i == sequences && start != length;
    }
    return block_any(bad);
}

/* An entry is bad if mha_sequence_at() had to clamp it. */
MHA_DEVICE mha_cuda_fault fault_in(const mha_problem &p, const mha_sequence &s) {
    if (p.q_offsets.given && mha_sequence_entry(&p, &p.q_offsets, s.index) != s.q_offset)
        return MHA_CUDA_BAD_Q_OFFSETS;
    if (p.kv_lens.given && mha_sequence_entry(&p, &p.kv_lens, s.index) != s.valid_keys)
        return MHA_CUDA_BAD_KV_LENS;
    bool bad = false;
    for (int64_t slot = thread_index(); p.block_table.given && slot * p.page_size < s.valid_keys;
         slot += threads) {
        const int64_t page = mha_page_at(&p, s.index, slot);
        bad |= page < 0 || page >= p.pages;
    }
    return block_any(bad) ? MHA_CUDA_BAD_BLOCK_TABLE : MHA_CUDA_NO_FAULT;
}

/* Fills the part of a result that belongs to one sequence. */
MHA_DEVICE void spoil(const mha_problem &p, const mha_view &view, int64_t index, int64_t first_row,
                      mha_extents extents) {
    if (!view.given)
        return;
    const int64_t heads = view.head ? extents.heads : mha_min(extents.heads, 1);
    const int64_t rows = view.row ? extents.rows : mha_min(extents.rows, 1);
    char *first = mha_view_entry(&view, &p.batch, index) + first_row * view.row;
    MHA_ROLLED
    for (int64_t i = thread_index(); i < heads * rows; i += threads) {
        char *row = first + i / rows * view.head + i % rows * view.row;
        MHA_ROLLED
        for (int64_t column = 0; column < extents.columns; column++)
            store_number(row + column * view.column, view.dtype, NAN);
    }
}

MHA_DEVICE void spoil_results(const Call &call, const mha_sequence &s) {
    const mha_problem &p = call.problem;
    const mha_gradient_views &g = call.gradients;
    const auto rows = [&](const mha_view &view, int64_t columns) {
        spoil(p, view, s.index, s.first_query, {p.heads, s.queries, columns});
    };
    if (!g.out.given) {
        rows(p.out, p.value_dim);
        rows(p.lse, 1);
        rows(p.normalizer, 2);
        return;
    }
    rows(g.q, p.dim);
    rows(g.mask, p.keys);
    spoil(p, g.k, s.index, s.first_key, {p.kv_heads, s.keys, p.dim});
    spoil(p, g.v, s.index, s.first_key, {p.kv_heads, s.keys, p.value_dim});
    spoil(p, g.sinks, s.index, 0, {p.heads, 1, 1});
}

/* A block for each sequence. The first also checks the starts. */
MHA_KERNEL(threads) void index_kernel(MHA_PARAMETERS Call call) {
    const mha_problem &p = call.problem;
    mha_sequence spoiled = {0, 0, p.queries, 0, p.keys, 0, 0};
    mha_cuda_fault fault = MHA_CUDA_NO_FAULT;
    if (block_index() == 0 && starts_are_bad(p.q_starts, p.batch.count, p.queries))
        fault = MHA_CUDA_BAD_Q_STARTS;
    else if (block_index() == 0 && starts_are_bad(p.kv_starts, p.batch.count, p.keys))
        fault = MHA_CUDA_BAD_KV_STARTS;
    else if (block_index() < p.batch.count) {
        spoiled = mha_sequence_at(&p, block_index());
        fault = fault_in(p, spoiled);
    }
    if (fault == MHA_CUDA_NO_FAULT)
        return;
    spoil_results(call, spoiled);
    if (call.fault && thread_index() == 0)
        global_store(reinterpret_cast<char *>(call.fault), static_cast<int32_t>(fault));
}

} // namespace

mha_status check_indices(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    if (!p.q_starts.given && !p.q_offsets.given && !p.kv_lens.given)
        return MHA_OK;
    return queue.launch("checking the indices", index_kernel, mha_max(p.batch.count, 1), threads, 0,
                        call);
}

} // namespace mha::cuda
