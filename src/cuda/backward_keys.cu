/* The gradients of k and v. A block holds rows of k and v, and streams q and the gradient of out
 * for every query head that reads them, so its scores are transposed. */
#include "cuda/products.cuh"
#include "cuda/scores.cuh"
#include "cuda/transfer.cuh"

namespace mha::cuda {

namespace {

/* Two results of 256 columns would not fit in the registers. */
template <class T, int WIDTH>
using KeyShape = Shape<T, WIDTH, WIDTH == 64 ? 64 : 128, 16, WIDTH == 256 ? 16 : 32>;

template <class S> MHA_KERNEL(most_threads) void key_gradient_kernel(MHA_PARAMETERS Call call) {
    const mha_problem &p = call.problem;
    const Task task = find_task(call, Over::keys);
    if (task.empty)
        return;
    publish(task.place);

    const int span = block_span<S>();
    const BackwardLayout<S, Over::keys> layout(call, span);
    const Fetch<S> fetch{call};
    Walk<S::streamed> walk({0, task.place.rows});
    const auto sort = [&](int first_row) {
        const Place place = block_place();
        const Kind kind = tile_kind(call, place, first_row, S::streamed, task.first, span);
        return kind && first_row + S::streamed > place.rows ? kind | some_out_of_range : kind;
    };
    Step step = walk.next(sort);
    if (step.kind) {
        fetch.keys(layout.k, task.first, span);
        fetch.values(layout.v, task.first, span);
        fetch.out_gradients(layout.out_gradient, step.first, S::streamed);
    }

    typename S::Sums key_sums{};
    typename S::Sums value_sums{};
    const int first_column = S::first_column(task.slice);
    while (step.kind) {
        const Step next = walk.next(sort);
        const Pairs<S, Over::keys> pairs{call, task.first, step.kind};
        finish_fetching();
        fetch.queries(layout.q, step.first, S::streamed);
        fetch.records(step.first, S::streamed);
        auto gradients = dot_rows<S>(layout.v, layout.out_gradient);

        finish_fetching();
        auto weights = dot_rows<S>(layout.k, layout.q);
        const auto hidden = pairs.template differentiate<true>(weights, gradients);
        if (step.kind & mixed) {
            quarantine<S>(value_sums, hidden, layout.out_gradient, first_column);
            quarantine<S>(key_sums, hidden, layout.q, first_column);
        }
        add_weighted<S>(value_sums, weights, layout.out_gradient, first_column);

        block_barrier();
        if (next.kind)
            fetch.out_gradients(layout.out_gradient, next.first, S::streamed);
        add_weighted<S>(key_sums, gradients, layout.q, first_column);
        step = next;
    }
    block_barrier();

    const auto store = [&](const auto &sums, const mha_view &view, int64_t columns, float factor) {
        if (!view.given)
            return;
        store_sums<S>(sums, layout.staging, view, first_column, columns, [&](int held_key) {
            const Place place = block_place();
            const int key = task.first + held_key;
            if (key >= place.sequence.keys)
                return Destination{};
            return Destination{mha_key_row(&p, &view, &place.sequence, place.kv_head, key), factor};
        });
    };
    store(key_sums, call.gradients.k, p.dim, call.scale);
    store(value_sums, call.gradients.v, p.value_dim, 1);
}

} // namespace

mha_status differentiate_keys(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    if (!call.gradients.k.given && !call.gradients.v.given)
        return MHA_OK;
    return with_shape<KeyShape>(call, [&](auto shape) {
        using S = decltype(shape);
        using Layout = BackwardLayout<S, Over::keys>;
        const int warps = count_warps<S, Layout>(call, p.keys);
        const int span = warps * S::held;
        const int64_t blocks = plan_grid(call, Over::keys, span, S::slices(call.width));
        return queue.launch("the gradients of k and v", key_gradient_kernel<S>, blocks, 32 * warps,
                            Layout(call, span).bytes, call);
    });
}

} // namespace mha::cuda
