/* The gradient of q. A block holds rows of q and of the gradient of out, and streams v and k.
 *
 * The gradients of q and of the keys each recompute the scores. That is two products more than
 * one kernel with atomic adds would need, and is why every run gives the same bits. */
#include "cuda/products.cuh"
#include "cuda/scores.cuh"
#include "cuda/transfer.cuh"

namespace mha::cuda {

namespace {

template <class T, int WIDTH> using QueryShape = Shape<T, WIDTH, WIDTH, WIDTH == 64 ? 32 : 16, 32>;

template <class S> MHA_KERNEL(most_threads) void query_gradient_kernel(MHA_PARAMETERS Call call) {
    const mha_problem &p = call.problem;
    const Task task = find_task(call, Over::rows);
    if (task.empty)
        return;
    publish(task.place);

    const int span = block_span<S>();
    const BackwardLayout<S, Over::rows> layout(call, span);
    const Fetch<S> fetch{call};
    fetch.queries(layout.q, task.first, span);
    fetch.out_gradients(layout.out_gradient, task.first, span);
    fetch.records(task.first, span);

    const int end_row = static_cast<int>(mha_min(task.first + span, task.place.rows));
    Walk<S::streamed> walk(task.place.reach(p, task.first, end_row));
    const auto sort = [&](int first_key) {
        return tile_kind(call, block_place(), task.first, span, first_key, S::streamed);
    };
    Step step = walk.next(sort);
    if (step.kind)
        fetch.values(layout.v, step.first, S::streamed);

    typename S::Sums sums{};
    const int first_column = S::first_column(task.slice);
    while (step.kind) {
        const Step next = walk.next(sort);
        const Pairs<S, Over::rows> pairs{call, step.first, step.kind};
        finish_fetching();
        fetch.keys(layout.k, step.first, S::streamed);
        auto gradients = dot_rows<S>(layout.out_gradient, layout.v);

        finish_fetching();
        if (next.kind)
            fetch.values(layout.v, next.first, S::streamed);
        auto scores = dot_rows<S>(layout.q, layout.k);
        const auto hidden = pairs.template differentiate<true>(scores, gradients);
        if (step.kind & mixed)
            quarantine<S>(sums, hidden, layout.k, first_column);
        add_weighted<S>(sums, gradients, layout.k, first_column);
        step = next;
    }
    finish_fetching();

    const mha_view &result = call.gradients.q;
    store_sums<S>(sums, layout.staging, result, first_column, p.dim, [&](int held_row) {
        const Place place = block_place();
        const int row = task.first + held_row;
        return Destination{row < place.rows ? place.row_in(p, result, row) : nullptr, call.scale};
    });
}

} // namespace

mha_status differentiate_queries(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    if (!call.gradients.q.given)
        return MHA_OK;
    return with_shape<QueryShape>(call, [&](auto shape) {
        using S = decltype(shape);
        using Layout = BackwardLayout<S, Over::rows>;
        const int warps = count_warps<S, Layout>(call, p.queries * p.group);
        const int span = warps * S::held;
        const int64_t blocks = plan_grid(call, Over::rows, span, S::slices(p.dim));
        return queue.launch("the gradient of q", query_gradient_kernel<S>, blocks, 32 * warps,
                            Layout(call, span).bytes, call);
    });
}

} // namespace mha::cuda
