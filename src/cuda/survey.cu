/* Reads an array mask once, however many heads share it, and notes the Kind of each cell. */
#include "cuda/broadcast.cuh"
#include "cuda/walk.cuh"

namespace mha::cuda {

namespace {

constexpr int warps = 4;
constexpr int rows_in_flight = 8;

struct Survey {
    mha_view mask, cells;
    Axes slices;
    int64_t queries, keys; /* 1 where the mask broadcasts */
};

/* A warp for each cell, and a lane for each of its keys. */
MHA_KERNEL(32 * warps) void survey_kernel(MHA_PARAMETERS Survey job) {
    static_assert(cell_size == 32);
    const int64_t across = mha_ceil_div(job.keys, cell_size);
    const int64_t down = mha_ceil_div(job.queries, cell_size);
    const int64_t cell = int64_t{block_index()} * warps + warp_index();
    const int64_t slice = cell / across / down;
    const int64_t i = cell / across % down;
    const int64_t j = cell % across;
    if (slice >= job.slices.count())
        return;

    /* Past an edge, a lane reads the last row or key again. */
    const mha_view &mask = job.mask;
    const char *column = job.slices.slice(mask, slice) + i * cell_size * mask.row +
                         mha_min(j * cell_size + lane_index(), job.keys - 1) * mask.column;
    const int64_t rows = mha_min(job.queries - i * cell_size, cell_size);
    Kind kind = 0;
    for (int row = 0; row < rows && kind != (some_visible | some_masked); row += rows_in_flight) {
        bool visible = false;
        bool masked = false;
        MHA_UNROLLED
        for (int r = 0; r < rows_in_flight; r++) {
            const float bias =
                load_number(column + mha_min(row + r, rows - 1) * mask.row, mask.dtype);
            visible |= bias != -INFINITY;
            masked |= bias != 0;
        }
        kind |= warp_ballot(visible) ? some_visible : 0;
        kind |= warp_ballot(masked) ? some_masked : 0;
    }
    if (lane_index() == 0)
        global_store(job.slices.slice(job.cells, slice) + i * job.cells.row + j * job.cells.column,
                     static_cast<uint8_t>(kind));
}

} // namespace

mha_status survey_mask(Queue &queue, Call &call) {
    const mha_problem &p = call.problem;
    if (!p.mask.given || !p.batch.count || !p.heads || !p.queries || !p.keys)
        return MHA_OK;
    const Axes slices = Broadcast::of(p, p.mask).own;
    const int64_t queries = p.mask.row ? p.queries : 1;
    const int64_t keys = p.mask.column ? p.keys : 1;
    const mha_extents extents = {slices.heads, mha_ceil_div(queries, cell_size),
                                 mha_ceil_div(keys, cell_size)};
    call.cells = take_array(queue, &slices.batch, extents, 1);
    const int64_t cells = slices.count() * extents.rows * extents.columns;
    return queue.launch("surveying the mask", survey_kernel, mha_ceil_div(cells, warps), 32 * warps,
                        0, Survey{p.mask, call.cells, slices, queries, keys});
}

} // namespace mha::cuda
