/* Which tiles a block visits, and how much care each needs. */
#pragma once

#include "cuda/place.cuh"

namespace mha::cuda {

/* What a set of (row, key) pairs holds. With no bit set, all are hidden. */
using Kind = uint32_t;
constexpr Kind some_visible = 1;
constexpr Kind some_masked = 2;       /* the mask hides one, or adds to it */
constexpr Kind some_out_of_range = 4; /* causal, window or a length hides one */
constexpr Kind mixed = some_masked | some_out_of_range;

/* survey_mask() notes the Kind of each cell_size x cell_size square of the mask, in one byte. */
constexpr int cell_size = 32;

MHA_DEVICE Kind mask_kind(const Call &call, const Place &place, int first_row, int end_row,
                          mha_range keys) {
    const mha_view &cells = call.cells;
    const mha_sequence &s = place.sequence;
    const auto cell = [](int64_t index) { return static_cast<int>(index) / cell_size; };
    const int top = cell(s.first_query + place.query_of(first_row));
    const int bottom = cells.row ? cell(s.first_query + place.query_of(end_row - 1)) : top;
    const int heads = cells.head ? place.group : 1;
    Kind kind = 0;
    MHA_ROLLED
    for (int head = 0; head < heads; head++) {
        MHA_ROLLED
        for (int i = top; i <= bottom; i++) {
            const char *row = place.cells + head * cells.head + i * cells.row;
            MHA_ROLLED
            for (int j = cell(s.first_key + keys.begin); j <= cell(s.first_key + keys.end - 1); j++)
                kind |= global_load<uint8_t>(row + j * cells.column);
        }
    }
    return kind;
}

/* The Kind of `rows` rows by `keys` keys, less any rows past the last. */
MHA_DEVICE Kind tile_kind(const Call &call, const Place &place, int first_row, int rows,
                          int first_key, int keys) {
    const mha_problem &p = call.problem;
    const int end_row = static_cast<int>(mha_min(first_row + rows, place.rows));
    if (first_row >= end_row)
        return 0;
    const mha_range tile = {first_key, first_key + keys};
    const mha_range reached = mha_range_overlap(tile, place.reach(p, first_row, end_row));
    if (mha_range_is_empty(reached))
        return 0;
    const mha_range common = place.common_keys(p, first_row, end_row);
    const Kind kind =
        p.mask.given ? mask_kind(call, place, first_row, end_row, reached) : some_visible;
    if (!(kind & some_visible))
        return 0;
    return common.begin <= tile.begin && tile.end <= common.end ? kind : kind | some_out_of_range;
}

/* A tile to visit: its first row or key. A Kind of 0 ends the walk. */
struct Step {
    int first;
    Kind kind;
};

/* Steps over the tiles that are not hidden. Each lane sorts one of the next 32, so a run of
 * hidden tiles costs little. Tiles start at multiples of SIZE whatever the range, which keeps a
 * row's bits independent of its neighbours. Every warp of a block takes the same steps. */
template <int SIZE> class Walk {
  public:
    MHA_DEVICE explicit Walk(mha_range range)
        : sorted_(static_cast<int>(range.begin) / SIZE * SIZE), end_(static_cast<int>(range.end)) {}

    /* sort(first) is the Kind of one tile. */
    template <class Sort> MHA_DEVICE Step next(Sort sort) {
        while (!waiting_) {
            if (sorted_ >= end_)
                return {0, 0};
            const int first = sorted_ + lane_index() * SIZE;
            kind_ = first < end_ ? sort(first) : 0;
            waiting_ = warp_ballot(kind_ != 0);
            sorted_ += 32 * SIZE;
        }
        const int lane = lowest_bit(waiting_);
        waiting_ &= waiting_ - 1;
        return {sorted_ - (32 - lane) * SIZE, warp_read(kind_, lane)};
    }

  private:
    int sorted_, end_;
    uint32_t waiting_ = 0; /* one bit for each lane whose tile is still to come */
    Kind kind_ = 0;
};

} // namespace mha::cuda
