/* The gradient of a float mask. A block owns one tile of it, and adds up the score gradients of
 * the sequences, heads, queries and keys that the tile is broadcast to. A small mask has too few
 * tiles to fill the GPU, so several blocks then share a tile, and sum_terms() joins their work. */
#include "cuda/products.cuh"
#include "cuda/scores.cuh"
#include "cuda/sum.cuh"
#include "cuda/transfer.cuh"

namespace mha::cuda {

namespace {

constexpr int tile_keys = 32;
constexpr int64_t enough_blocks = 1024;

template <class T, int> using MaskShape = Shape<T, 0, 0, 16, tile_keys>;

/* The query axis or the key axis, in tiles. One of the two counts is 1. */
struct Tiling {
    int64_t own, shared;
    int64_t extent, lanes; /* of the gradient; and the places in a tile that add to each */

    static Tiling of(int64_t length, int64_t stride, int64_t tile) {
        const int64_t tiles = mha_ceil_div(length, tile);
        return stride ? Tiling{tiles, 1, length, 1} : Tiling{1, tiles, 1, mha_min(tile, length)};
    }
};

struct MaskGradient {
    Call call;
    Broadcast broadcast;
    Tiling queries, keys;
    int64_t parts;
    mha_view target; /* has a row and a column for each lane of a broadcast axis */
    int64_t part_stride;
};

MHA_DEVICE int64_t take_digit(int64_t &number, int64_t base) {
    const int64_t digit = number % base;
    number /= base;
    return digit;
}

template <class S>
MHA_KERNEL(most_threads)
void mask_gradient_kernel(MHA_PARAMETERS MaskGradient job) {
    using Scores = typename S::Scores;
    const Call &call = job.call;
    const int span = block_span<S>();
    int64_t slice = block_index();
    const int64_t own_key = take_digit(slice, job.keys.own) * S::streamed;
    const int64_t own_query = take_digit(slice, job.queries.own) * span;
    const int64_t part = take_digit(slice, job.parts);

    const BackwardLayout<S, Over::rows> layout(call, span);
    const Fetch<S> fetch{call};
    const int64_t uses = job.broadcast.shared.count() * job.queries.shared * job.keys.shared;
    Scores total{};
    for (int64_t use = part; use < uses; use += job.parts) {
        int64_t user = use;
        const auto key =
            static_cast<int>(own_key + take_digit(user, job.keys.shared) * S::streamed);
        const auto query =
            static_cast<int>(own_query + take_digit(user, job.queries.shared) * span);
        const SequenceHead at = job.broadcast.user_of(slice, user);
        const Place place = place_of_head(call, at.sequence, at.head);
        const Kind kind = tile_kind(call, place, query, span, key, S::streamed);
        if (!kind)
            continue;
        publish(place);
        fetch.queries(layout.q, query, span);
        fetch.out_gradients(layout.out_gradient, query, span);
        fetch.records(query, span);
        fetch.keys(layout.k, key, S::streamed);
        fetch.values(layout.v, key, S::streamed);
        finish_fetching();

        auto scores = dot_rows<S>(layout.q, layout.k);
        auto gradients = dot_rows<S>(layout.out_gradient, layout.v);
        const Pairs<S, Over::rows> pairs{call, key, kind | some_out_of_range}; /* spare rows */
        pairs.template differentiate<false>(scores, gradients);
        pairs.each_index([&](int i) { total.at[i] += gradients.at[i]; });
    }

    char *target = job.broadcast.own.slice(job.target, slice) + part * job.part_stride;
    MHA_UNROLLED
    for (int i = 0; i < Scores::lane_rows; i++) {
        MHA_UNROLLED
        for (int j = 0; j < Scores::lane_columns; j++) {
            const int64_t query = own_query + int64_t{warp_index()} * S::held + Scores::row(i);
            const int64_t key = own_key + Scores::column(j);
            if (query < job.queries.extent * job.queries.lanes &&
                key < job.keys.extent * job.keys.lanes)
                global_store(target + query * job.target.row + key * job.target.column,
                             total.at[Scores::index(i, j)]);
        }
    }
}

/* Points the job at an array of terms, (part, query lane, key lane), each shaped as the mask. */
Sum redirect_to_terms(Queue &queue, MaskGradient &job) {
    const Axes &own = job.broadcast.own;
    const int64_t count = job.parts * job.queries.lanes * job.keys.lanes;
    const mha_extents extents = {own.heads, job.queries.extent, job.keys.extent};
    const int64_t term_bytes = own.count() * extents.rows * extents.columns * 4;
    Sum sum = {{}, count, job.target, own, extents.rows, extents.columns};
    job.target = dense_array(&own.batch, extents, 4);
    job.target.data = sum.terms.data = queue.take(count, term_bytes);
    sum.terms.row = term_bytes;
    sum.terms.column = 4;
    if (job.keys.lanes > 1)
        job.target.column = term_bytes;
    if (job.queries.lanes > 1)
        job.target.row = term_bytes * job.keys.lanes;
    job.part_stride = term_bytes * job.keys.lanes * job.queries.lanes;
    return sum;
}

} // namespace

mha_status differentiate_mask(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    const mha_view &result = call.gradients.mask;
    if (!result.given)
        return MHA_OK;
    return with_shape<MaskShape>(call, [&](auto shape) {
        using S = decltype(shape);
        using Layout = BackwardLayout<S, Over::rows>;
        const int warps = count_warps<S, Layout>(call, p.queries);
        const int span = warps * S::held;
        MaskGradient job = {call,
                            Broadcast::of(p, result),
                            Tiling::of(p.queries, result.row, span),
                            Tiling::of(p.keys, result.column, S::streamed),
                            1,
                            result,
                            0};
        const int64_t tiles = job.broadcast.own.count() * job.queries.own * job.keys.own;
        const int64_t uses =
            mha_size_product(job.broadcast.shared.count(), job.queries.shared * job.keys.shared);
        job.parts = mha_max(mha_min(enough_blocks / tiles, uses), 1);
        const bool joins = job.parts * job.queries.lanes * job.keys.lanes != 1;
        const Sum sum = joins ? redirect_to_terms(queue, job) : Sum{};
        MHA_TRY(queue.launch("the gradient of mask", mask_gradient_kernel<S>, tiles * job.parts,
                             32 * warps, Layout(call, span).bytes, job));
        return joins ? sum_terms(queue, sum) : MHA_OK;
    });
}

} // namespace mha::cuda
