/* The parts of backward that need no tiles: each row's record, and the gradient of the sinks. */
#include "cuda/broadcast.cuh"
#include "cuda/place.cuh"
#include "cuda/softmax.cuh"

namespace mha::cuda {

namespace {

constexpr int threads = 128;
constexpr int lanes_per_row = 8;

MHA_KERNEL(threads) void record_kernel(MHA_PARAMETERS Call call) {
    const mha_problem &p = call.problem;
    const mha_gradient_views &g = call.gradients;
    const Task task = find_task(call, Over::rows);
    if (task.empty)
        return;
    const Place &place = task.place;
    const int row = task.first + static_cast<int>(thread_index() / lanes_per_row);
    const int first_column = lane_index() % lanes_per_row;

    /* The weighted mean of the weights' gradients is out . (gradient of out). */
    float dot = 0;
    if (row < place.rows) {
        const char *out = place.row_in(p, p.out, row);
        const char *gradient = place.row_in(p, g.out, row);
        for (int column = first_column; column < p.value_dim; column += lanes_per_row)
            dot = fmaf(load_number(out + column * p.out.column, p.out.dtype),
                       load_number(gradient + column * g.out.column, g.out.dtype), dot);
    }
    dot = lane_sum<lanes_per_row>(dot);
    if (row >= place.rows || first_column > 0)
        return;

    Row record = describe_row(call, place, row);
    const char *normalizer = place.row_in(p, p.normalizer, row);
    record.shift = mha_softmax_shift(global_load<float>(normalizer));
    record.inverse_sum = mha_softmax_inverse(global_load<float>(normalizer + p.normalizer.column));
    record.gain = gain_of(call, place, row);
    record.mean_dot =
        g.lse.given ? dot - load_number(place.row_in(p, g.lse, row), g.lse.dtype) : dot;
    global_store(place.row_in(p, call.records, row), record);
}

struct SinkGradient {
    Call call;
    Broadcast broadcast;
};

/* A block for each sink. A sink is a key whose value is zero. */
MHA_KERNEL(threads) void sink_gradient_kernel(MHA_PARAMETERS SinkGradient job) {
    const Call &call = job.call;
    const mha_problem &p = call.problem;
    float total = 0;
    for (int64_t user = warp_index(); user < job.broadcast.shared.count(); user += threads / 32) {
        const SequenceHead at = job.broadcast.user_of(block_index(), user);
        const Place place = place_of_head(call, at.sequence, at.head);
        const float sink = place.head_value(p, p.sinks, 0, 0);
        for (int row = lane_index(); row < place.rows; row += 32) {
            const auto last =
                global_load<float4>(place.records + row * call.records.row + offsetof(Row, shift));
            const auto [shift, inverse_sum, gain, mean_dot] = last;
            total -= exponential(sink - shift) * inverse_sum * mean_dot;
        }
    }
    total = lane_sum<32>(total);
    if (lane_index() == 0)
        shared_store(4 * warp_index(), total);
    block_barrier();
    if (thread_index() > 0)
        return;
    for (int warp = 1; warp < threads / 32; warp++)
        total += shared_load<float>(4 * warp);
    global_store(job.broadcast.own.slice(call.gradients.sinks, block_index()), total);
}

} // namespace

mha_status record_rows(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    call.records = take_array(queue, mha_query_batch(&p), {p.heads, p.queries, 1}, sizeof(Row));
    /* Bad starts can leave a record unwritten, and its pointer must not be followed. */
    if (p.q_starts.given && p.mask.given)
        MHA_TRY(queue.zero(call.records.data, p.heads * p.queries * int64_t{sizeof(Row)}));
    const int64_t blocks = plan_grid(call, Over::rows, threads / lanes_per_row);
    return queue.launch("preparing backward", record_kernel, blocks, threads, 0, call);
}

mha_status differentiate_sinks(Queue &queue, Call &call) {
    const mha_view &result = call.gradients.sinks;
    if (!result.given)
        return MHA_OK;
    const SinkGradient job = {call, Broadcast::of(call.problem, result)};
    return queue.launch("the gradient of sinks", sink_gradient_kernel, job.broadcast.own.count(),
                        threads, 4 * threads / 32, job);
}

} // namespace mha::cuda
