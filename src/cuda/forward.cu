/* out = softmax(q k^T) v. A block holds rows of q, and streams k and v past them with an online
 * softmax. While it multiplies by one of the two, the other is on its way. */
#include "cuda/products.cuh"
#include "cuda/scores.cuh"
#include "cuda/transfer.cuh"

namespace mha::cuda {

namespace {

template <class T, int WIDTH>
using ForwardShape = Shape<T, WIDTH, WIDTH, WIDTH <= 128 ? 32 : 16, WIDTH == 64 ? 64 : 32>;

/* With this few rows for each KV head, blocks split the keys. The parts have a fixed size, so
 * that neither the batch nor the length of a cache changes a result. */
constexpr int most_decoding_rows = 32;
constexpr int part_keys = 256;

/* A partial result is its mha_softmax, padded to 16 bytes, and then its unscaled sums. */
constexpr int partial_header = 16;

__host__ __device__ int64_t partial_bytes(const mha_problem &p) {
    return partial_header + mha_round_up(p.value_dim, 4) * int64_t{sizeof(float)};
}

template <class S> struct Layout {
    Tile q, k, v, staging;
    int bytes;

    __host__ __device__ Layout(const Call &call, int rows)
        : q(S::first_tile(call, rows)), k(q.from(rows)), v(k.from(S::streamed)),
          staging(staging_tile<S>(q)),
          bytes(static_cast<int>(mha_max(v.at(S::streamed), staging.at(rows)))) {}
};

/* Completes a row's softmax, and returns what its sums are to be multiplied by. One thread for
 * each row also `reports` the further outputs. */
MHA_DEVICE float finish_row(const Call &call, const Place &place, int row, mha_softmax softmax,
                            bool reports) {
    const mha_problem &p = call.problem;
    const float top = softmax.top;
    if (p.sinks.given)
        softmax = mha_softmax_merge(softmax, {place.head_value(p, p.sinks, row, 0), 1});
    if (reports && p.lse.given)
        global_store(place.row_in(p, p.lse, row), softmax.top + logf(softmax.sum));
    if (reports && p.normalizer.given) {
        char *to = place.row_in(p, p.normalizer, row);
        global_store(to, softmax.top);
        global_store(to + p.normalizer.column, softmax.sum);
    }
    return mha_softmax_rescale(top, softmax.top) * mha_softmax_inverse(softmax.sum) *
           gain_of(call, place, row);
}

/* Turns scores into exp(score - top), and brings what was summed so far to the new top. Each
 * lane keeps its own share of a row's sum. */
template <class S>
MHA_DEVICE void extend_softmax(mha_softmax *softmax, typename S::Scores &scores,
                               typename S::Sums &sums) {
    using Scores = typename S::Scores;
    using Sums = typename S::Sums;
    MHA_UNROLLED
    for (int i = 0; i < Scores::lane_rows; i++) {
        float top = softmax[i].top;
        MHA_UNROLLED
        for (int j = 0; j < Scores::lane_columns; j++)
            top = fmaxf(top, scores.at[Scores::index(i, j)]);
        top = fmaxf(top, warp_read(top, lane_index() ^ 1));
        top = fmaxf(top, warp_read(top, lane_index() ^ 2));

        const float shift = mha_softmax_shift(top);
        float sum = 0;
        MHA_UNROLLED
        for (int j = 0; j < Scores::lane_columns; j++) {
            float &score = scores.at[Scores::index(i, j)];
            score = exponential(score - shift);
            sum += score;
        }
        const float rescale = mha_softmax_rescale(softmax[i].top, top);
        softmax[i] = {top, fmaf(softmax[i].sum, rescale, sum)};
        MHA_UNROLLED
        for (int j = 0; j < Sums::lane_columns; j++)
            sums.at[Sums::index(i, j)] *= rescale;
    }
}

template <class S>
MHA_DEVICE void store_rows(const Call &call, const Layout<S> &layout, int first_row, int slice,
                           int part, const mha_softmax *softmax, const typename S::Sums &sums) {
    using Sums = typename S::Sums;
    MHA_UNROLLED
    for (int i = 0; i < Sums::lane_rows; i++) { /* into the Row records, which are done with */
        const mha_softmax whole = {softmax[i].top, lane_sum<4>(softmax[i].sum)};
        if (lane_index() % 4 == 0)
            shared_store(S::row_record(warp_index() * S::held + Sums::row(i)), whole);
    }
    const mha_problem &p = call.problem;
    const bool splits = call.partials.given;
    const bool reports = slice == 0 && lane_index() % 8 == 0;
    const auto destination = [&](int held_row) -> Destination {
        const Place place = block_place();
        const int row = first_row + held_row;
        if (row >= place.rows)
            return {};
        const auto whole = shared_load<mha_softmax>(S::row_record(held_row));
        char *to = place.row_in(p, splits ? call.partials : p.out, row);
        if (!splits)
            return {to, finish_row(call, place, row, whole, reports)};
        to += part * partial_bytes(p);
        if (reports)
            global_store(to, whole);
        return {to + partial_header, 1};
    };
    store_sums<S>(sums, layout.staging, splits ? call.partials : p.out, S::first_column(slice),
                  p.value_dim, destination);
}

template <class S> MHA_KERNEL(most_threads) void attend_kernel(MHA_PARAMETERS Call call) {
    const Task task = find_task(call, Over::rows);
    if (task.empty)
        return;
    const int span = block_span<S>();
    const int end_row = static_cast<int>(mha_min(task.first + span, task.place.rows));
    mha_range keys = task.place.reach(call.problem, task.first, end_row);
    if (call.partials.given) {
        const int64_t first_key = int64_t{task.part} * part_keys;
        keys = mha_range_overlap(keys, {first_key, first_key + part_keys});
        if (mha_range_is_empty(keys))
            return;
    }
    publish(task.place);

    const Layout<S> layout(call, span);
    const Fetch<S> fetch{call};
    fetch.queries(layout.q, task.first, span);
    if (const int row = static_cast<int>(thread_index()); row < span)
        shared_store(S::row_record(row), task.first + row < end_row
                                             ? describe_row(call, task.place, task.first + row)
                                             : Row{});

    Walk<S::streamed> walk(keys);
    const auto sort = [&](int first_key) {
        return tile_kind(call, block_place(), task.first, span, first_key, S::streamed);
    };
    Step step = walk.next(sort);
    if (step.kind)
        fetch.keys(layout.k, step.first, S::streamed);

    typename S::Sums sums{};
    mha_softmax softmax[S::Sums::lane_rows];
    MHA_UNROLLED
    for (mha_softmax &of_row : softmax)
        of_row = {MHA_HIDDEN, 0};
    const int first_column = S::first_column(task.slice);
    while (step.kind) {
        const Step next = walk.next(sort);
        const Pairs<S, Over::rows> pairs{call, step.first, step.kind};
        finish_fetching();
        fetch.values(layout.v, step.first, S::streamed);
        auto scores = dot_rows<S>(layout.q, layout.k);
        pairs.scale_and_cap(scores);
        const auto hidden = pairs.bias_and_hide(scores);

        finish_fetching();
        if (next.kind)
            fetch.keys(layout.k, next.first, S::streamed);
        extend_softmax<S>(softmax, scores, sums);
        pairs.clear(scores, pairs.dropped());
        if (step.kind & mixed)
            quarantine<S>(sums, hidden, layout.v, first_column);
        add_weighted<S>(sums, scores, layout.v, first_column);
        step = next;
    }
    finish_fetching();
    store_rows<S>(call, layout, task.first, task.slice, task.part, softmax, sums);
}

/* A block for each row and a thread for each column. It reads only the parts in the row's range,
 * as the others were never written. */
MHA_KERNEL(most_dim) void merge_kernel(MHA_PARAMETERS Call call) {
    const mha_problem &p = call.problem;
    const Task task = find_task(call, Over::rows);
    const mha_range keys = task.place.reach(p, task.first, task.first + 1);
    const int64_t first = keys.begin / part_keys;
    const int64_t end = mha_range_is_empty(keys) ? first : mha_ceil_div(keys.end, part_keys);
    const char *partials = task.place.row_in(p, call.partials, task.first);
    const int64_t column = thread_index();

    mha_softmax softmax = {MHA_HIDDEN, 0};
    for (int64_t part = first; part < end; part++) {
        const auto header = global_load<float2>(partials + part * partial_bytes(p));
        softmax = mha_softmax_merge(softmax, {header.x, header.y});
    }
    const float factor = finish_row(call, task.place, task.first, softmax, column == 0);
    if (column >= p.value_dim)
        return;
    float sum = 0;
    for (int64_t part = first; part < end; part++) {
        const char *partial = partials + part * partial_bytes(p);
        sum = fmaf(mha_softmax_rescale(global_load<float>(partial), softmax.top),
                   global_load<float>(partial + partial_header + column * sizeof(float)), sum);
    }
    store_number(task.place.row_in(p, p.out, task.first) + column * p.out.column, p.out.dtype,
                 sum * factor);
}

} // namespace

mha_status attend(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    const int64_t rows = p.queries * p.group;
    const bool splits = !p.q_starts.given && rows <= most_decoding_rows && p.keys > part_keys;
    const int parts = splits ? static_cast<int>(mha_ceil_div(p.keys, part_keys)) : 1;
    if (splits) {
        call.partials = take_array(queue, &p.batch, {p.heads, p.queries, 1},
                                   mha_size_product(parts, partial_bytes(p)));
        call.partials.dtype = MHA_F32;
        call.partials.column = sizeof(float);
    }
    MHA_TRY(with_shape<ForwardShape>(call, [&](auto shape) {
        using S = decltype(shape);
        const int warps = count_warps<S, Layout<S>>(call, rows);
        const int span = warps * S::held;
        const int64_t blocks = plan_grid(call, Over::rows, span, S::slices(p.value_dim), parts);
        return queue.launch("attention", attend_kernel<S>, blocks, 32 * warps,
                            Layout<S>(call, span).bytes, call);
    }));
    if (!splits)
        return MHA_OK;
    const int64_t blocks = plan_grid(call, Over::rows, 1);
    const auto threads = static_cast<int>(mha_max(mha_round_up(p.value_dim, 32), 32));
    return queue.launch("merging the parts of the keys", merge_kernel, blocks, threads, 0, call);
}

} // namespace mha::cuda
