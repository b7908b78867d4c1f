/* Where a block works, and what it knows of each query.
 *
 * The query heads of one KV head are interleaved into one list of rows: row r is query r / group
 * of head r % group. One pass over K and V then serves them all, and when decoding they fill a
 * tile that one query could not. */
#pragma once

#include "cuda/call.cuh"

namespace mha::cuda {

/* Some heads of one sequence. The pointers are to row 0 or key 0. */
struct alignas(16) Place {
    mha_sequence sequence;
    int kv_head, first_head, group, rows;
    const char *q, *k, *v, *out_gradient, *records, *cells, *block_table;

    MHA_DEVICE int query_of(int row) const {
        return static_cast<int>(static_cast<unsigned>(row) / static_cast<unsigned>(group));
    }

    MHA_DEVICE int head_of(int row) const {
        return first_head + row - query_of(row) * group;
    }

    /* The keys that any of rows [begin, end) may see. */
    MHA_DEVICE mha_range reach(const mha_problem &p, int begin, int end) const {
        return {mha_visible_keys(&p, &sequence, query_of(begin)).begin,
                mha_visible_keys(&p, &sequence, query_of(end - 1)).end};
    }

    /* The keys that all of them may see. */
    MHA_DEVICE mha_range common_keys(const mha_problem &p, int begin, int end) const {
        return {mha_visible_keys(&p, &sequence, query_of(end - 1)).begin,
                mha_visible_keys(&p, &sequence, query_of(begin)).end};
    }

    MHA_DEVICE char *row_in(const mha_problem &p, const mha_view &view, int row) const {
        return mha_query_row(&p, &view, &sequence, head_of(row), query_of(row));
    }

    /* A row's entry in a (..., heads) tensor. */
    MHA_DEVICE float head_value(const mha_problem &p, const mha_view &view, int row,
                                float otherwise) const {
        if (!view.given)
            return otherwise;
        const char *heads = mha_view_entry(&view, &p.batch, sequence.index);
        return load_number(heads + head_of(row) * view.head, view.dtype);
    }
};

MHA_DEVICE Place place_at(const Call &call, int64_t index, int kv_head, int64_t first_head,
                          int64_t group) {
    const mha_problem &p = call.problem;
    const mha_sequence s = mha_sequence_at(&p, index);
    const auto first_row = [&](const mha_view &view) {
        return view.given ? mha_query_row(&p, &view, &s, first_head, 0) : nullptr;
    };
    const auto slice = [&](const mha_view &view, int64_t head) {
        return view.given ? mha_view_entry(&view, &p.batch, index) + head * view.head : nullptr;
    };
    const auto first_key = [&](const mha_view &view) {
        return p.block_table.given ? view.data + kv_head * view.head
                                   : slice(view, kv_head) + s.first_key * view.row;
    };
    return {s,
            kv_head,
            static_cast<int>(first_head),
            static_cast<int>(group),
            static_cast<int>(s.queries * group),
            first_row(p.q),
            first_key(p.k),
            first_key(p.v),
            first_row(call.gradients.out),
            first_row(call.records),
            slice(call.cells, first_head),
            slice(p.block_table, 0)};
}

MHA_DEVICE Place place_of_head(const Call &call, int64_t index, int64_t head) {
    return place_at(call, index, static_cast<int>(head / call.problem.group), head, 1);
}

/* The tile kernels keep their Place at the start of shared memory, to spare registers. */
MHA_DEVICE void publish(const Place &place) {
    if (thread_index() == 0)
        shared_store(0, place);
    block_barrier();
}

MHA_DEVICE Place block_place() {
    return shared_load<Place>(0);
}

/* One block's share of a launch. It is `empty` if its sequence is too short to have one. */
struct Task {
    Place place;
    int first; /* row or key */
    int slice, part;
    bool empty;
};

enum class Over : uint8_t { rows, keys };

/* Sets the call's grid, and returns the number of blocks. Packed sequences each get a spare tile,
 * so that a block can find its own from the starts alone. */
inline int64_t plan_grid(Call &call, Over axis, int span, int slices = 1, int parts = 1) {
    const mha_problem &p = call.problem;
    const int64_t length = axis == Over::rows ? p.queries * p.group : p.keys;
    const bool packed = p.q_starts.given;
    const int64_t tiles = packed ? length / span + p.batch.count : mha_ceil_div(length, span);
    call.grid = {span, static_cast<int>(tiles), slices, parts};
    const int64_t sequences = packed ? mha_min(p.batch.count, 1) : p.batch.count;
    return mha_size_product(mha_size_product(sequences, p.kv_heads),
                            mha_size_product(tiles, int64_t{slices} * parts));
}

MHA_DEVICE Task find_task(const Call &call, Over axis) {
    const mha_problem &p = call.problem;
    const Grid &grid = call.grid;
    unsigned block = block_index();
    const auto next_digit = [&block](unsigned base) {
        const unsigned digit = block % base;
        block /= base;
        return static_cast<int>(digit);
    };
    const int slice = next_digit(grid.slices);
    const int part = next_digit(grid.parts);
    int64_t tile = next_digit(grid.tiles);
    const int kv_head = next_digit(p.kv_heads);
    int64_t index = block;
    const bool over_rows = axis == Over::rows;
    if (over_rows) /* under a causal mask the last rows take longest, so they start first */
        tile = grid.tiles - 1 - tile;

    if (p.q_starts.given) {
        const auto first_tile = [&](int64_t sequence) {
            const mha_sequence s = mha_sequence_at(&p, sequence);
            return (over_rows ? s.first_query * p.group : s.first_key) / grid.span + sequence;
        };
        int64_t found = 0;
        for (int64_t end = p.batch.count; end - index > 1;) {
            const int64_t middle = (index + end) / 2;
            const int64_t start = first_tile(middle);
            if (start <= tile) {
                index = middle;
                found = start;
            } else {
                end = middle;
            }
        }
        tile -= found;
    }
    const Place place = place_at(call, index, kv_head, kv_head * p.group, p.group);
    const int64_t first = tile * grid.span;
    return {place, static_cast<int>(first), slice, part,
            first >= (over_rows ? place.rows : place.sequence.keys)};
}

/* What the score rules need of one row. All zero, it sees no key. */
struct alignas(16) Row {
    int32_t begin, end; /* the keys that causal, window and kv_lens leave */
    const char *mask;   /* at key 0 */
    mha_dropout_row dropout;
    int32_t position;
    float slope;

    /* Backward: a weight is exp(score - shift) * inverse_sum. `gain` is what the head's gate and
     * dropout multiply it by, and `mean_dot` the weighted mean of the weights' gradients. */
    float shift, inverse_sum, gain, mean_dot;
};

MHA_DEVICE Row describe_row(const Call &call, const Place &place, int row) {
    const mha_problem &p = call.problem;
    const mha_sequence &s = place.sequence;
    const int query = place.query_of(row);
    const mha_range keys = mha_visible_keys(&p, &s, query);
    Row result{};
    result.begin = static_cast<int32_t>(keys.begin);
    result.end = static_cast<int32_t>(keys.end);
    if (p.mask.given)
        result.mask = place.row_in(p, p.mask, row) + s.first_key * p.mask.column;
    if (call.drops)
        result.dropout = mha_dropout_row_at(p.seed, s.index, place.head_of(row), query);
    result.position = static_cast<int32_t>(query + s.q_offset);
    result.slope = place.head_value(p, p.alibi, row, 0);
    return result;
}

MHA_DEVICE float gain_of(const Call &call, const Place &place, int row) {
    return place.head_value(call.problem, call.problem.gates, row, 1) * call.dropout_gain;
}

} // namespace mha::cuda
