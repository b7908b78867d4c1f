#include "cuda/rotary.cuh"

#include <numbers>

#include "cuda/place.cuh"

namespace mha::cuda {

namespace {

constexpr int warps = 4;

struct Rotation {
    Call call;
    Over axis;
    mha_view heads, frequencies, positions;
    int pairs, first_step, second_offset; /* pair i is elements i * first_step + {0, offset} */
    double sign;
};

/* A warp for each row or key of a head, and a lane for each pair. */
MHA_KERNEL(32 * warps) void rotary_kernel(MHA_PARAMETERS Rotation job) {
    const mha_problem &p = job.call.problem;
    const Task task = find_task(job.call, job.axis);
    const Place &place = task.place;
    const mha_sequence &s = place.sequence;
    const bool of_queries = job.axis == Over::rows;
    const int index = task.first + warp_index();
    if (task.empty || index >= (of_queries ? place.rows : s.keys))
        return;

    const int64_t token = of_queries ? place.query_of(index) : index;
    const int64_t row = (of_queries ? s.first_query : s.first_key) + token;
    const auto row_in = [&](const mha_view &view) {
        return mha_view_entry(&view, &p.batch, s.index) + row * view.row;
    };
    const int64_t position = job.positions.given
                                 ? mha_load_index(row_in(job.positions), job.positions.dtype)
                                 : token + (of_queries ? s.q_offset : 0);
    const mha_view &heads = job.heads;
    char *x = row_in(heads) + (of_queries ? place.head_of(index) : place.kv_head) * heads.head;
    for (int64_t pair = lane_index(); pair < job.pairs; pair += 32) {
        /* In f64 until the whole turns are off: an f32 angle is too coarse at long positions. */
        const char *at = job.frequencies.data + pair * job.frequencies.column;
        const double frequency = job.frequencies.dtype == MHA_F64
                                     ? global_load<double>(at)
                                     : load_number(at, job.frequencies.dtype);
        const double turns =
            job.sign * static_cast<double>(position) * frequency * (0.5 / std::numbers::pi);
        const auto [cosine, sine] = half_turns(static_cast<float>(2 * (turns - rint(turns))));

        char *first = x + pair * job.first_step * heads.column;
        char *second = first + job.second_offset * heads.column;
        const float a = load_number(first, heads.dtype);
        const float b = load_number(second, heads.dtype);
        store_number(first, heads.dtype, a * cosine - b * sine);
        store_number(second, heads.dtype, a * sine + b * cosine);
    }
}

} // namespace

mha_status rotate(Queue &queue, const Call &call, const mha_layer_shape &shape, int which,
                  const mha_view &inner, bool reverse) {
    if (shape.rotary_pairs == 0)
        return MHA_OK;
    Rotation job = {call,
                    which == MHA_QUERY ? Over::rows : Over::keys,
                    inner,
                    shape.frequencies,
                    shape.positions,
                    static_cast<int>(shape.rotary_pairs),
                    static_cast<int>(mha_rotary_first(&shape, 1)),
                    static_cast<int>(mha_rotary_second(&shape, 0)),
                    reverse ? -1.0 : 1.0};
    job.heads.head = shape.dim * inner.column;
    if (call.problem.q_starts.given) /* the sequences lie along the rows */
        job.heads.batch[0] = job.positions.batch[0] = 0;
    const int64_t blocks = plan_grid(job.call, job.axis, warps);
    return queue.launch("rotary positions", rotary_kernel, blocks, 32 * warps, 0, job);
}

} // namespace mha::cuda
