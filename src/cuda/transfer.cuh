/* Moving tiles between global and shared memory. Eight lanes take one row, 16 bytes at a time. */
#pragma once

#include "cuda/shape.cuh"

namespace mha::cuda {

MHA_DEVICE bool is_aligned(const char *pointer, unsigned bytes) {
    return reinterpret_cast<uintptr_t>(pointer) % bytes == 0;
}

/* Up to 16 bytes of elements that lie `stride` apart, and zeros after them. */
template <class T> MHA_DEVICE uint4 gather(const char *from, int64_t stride, int count) {
    using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
    constexpr int per_word = sizeof(uint32_t) / sizeof(T);
    uint32_t words[4] = {};
    MHA_UNROLLED
    for (int i = 0; i < 4 * per_word; i++)
        if (i < count)
            words[i / per_word] |= uint32_t{global_load<Bits>(from + i * stride)}
                                   << i % per_word * 16;
    return {words[0], words[1], words[2], words[3]};
}

/* Starts filling a tile with the rows that source(row) points to. It holds zeros past `columns`,
 * and in rows for which that is null. */
template <class S, class Source>
MHA_DEVICE void fetch(Tile tile, int rows, const mha_view &view, int64_t columns, Source source) {
    using T = typename S::Type;
    constexpr int size = sizeof(T);
    const int first_byte = static_cast<int>(thread_index() % 8 * 16);
    const int bytes = static_cast<int>(columns) * size;
    MHA_ROLLED
    for (int row = static_cast<int>(thread_index() / 8); row < rows;
         row += static_cast<int>(block_threads() / 8)) {
        const char *from = source(row);
        const bool dense = from && view.column == size && is_aligned(from, 16);
        if (dense && S::fixed_width && bytes == tile.row_bytes) {
            MHA_UNROLLED
            for (int byte = 0; byte < S::fixed_width * size; byte += 128)
                copy_async(tile.at(row, first_byte + byte), from + first_byte + byte);
            continue;
        }
        MHA_ROLLED
        for (int byte = first_byte; byte < tile.row_bytes; byte += 128) {
            if (!from || byte >= bytes)
                shared_store(tile.at(row, byte), uint4{});
            else if (dense && byte + 16 <= bytes)
                copy_async(tile.at(row, byte), from + byte);
            else
                shared_store(tile.at(row, byte), gather<T>(from + byte / size * view.column,
                                                           view.column, (bytes - byte) / size));
        }
    }
}

MHA_DEVICE const char *row_after(const char *first, const mha_view &view, const Place &place,
                                 int row) {
    if (row >= place.rows)
        return nullptr;
    return first + place.query_of(row) * view.row +
           (place.head_of(row) - place.first_head) * view.head;
}

/* As mha_key_row(), from a pointer that is already at the sequence and head. */
MHA_DEVICE const char *key_after(const char *first, const mha_view &view, const mha_problem &p,
                                 const Place &place, int key) {
    if (key >= static_cast<int>(place.sequence.valid_keys))
        return nullptr;
    if (!p.block_table.given)
        return first + key * view.row;
    const auto page_size = static_cast<unsigned>(p.page_size);
    const char *entry = place.block_table + key / page_size * p.block_table.column;
    const int64_t page =
        p.block_table.dtype == MHA_I32 ? global_load<int32_t>(entry) : global_load<int64_t>(entry);
    if (page < 0 || page >= p.pages) /* check_indices() reports it */
        return nullptr;
    return first + page * view.batch[0] + key % page_size * view.row;
}

/* The loads of a tile kernel. Each starts filling `tile` with `count` rows from `first` on. */
template <class S> struct Fetch {
    const Call &call;

    MHA_DEVICE void queries(Tile tile, int first, int count) const {
        const Place place = block_place();
        const mha_view &view = call.problem.q;
        fetch<S>(tile, count, view, call.problem.dim,
                 [&](int row) { return row_after(place.q, view, place, first + row); });
    }

    MHA_DEVICE void out_gradients(Tile tile, int first, int count) const {
        const Place place = block_place();
        const mha_view &view = call.gradients.out;
        fetch<S>(tile, count, view, call.problem.value_dim,
                 [&](int row) { return row_after(place.out_gradient, view, place, first + row); });
    }

    MHA_DEVICE void keys(Tile tile, int first, int count) const {
        const Place place = block_place();
        const mha_problem &p = call.problem;
        fetch<S>(tile, count, p.k, p.dim,
                 [&](int key) { return key_after(place.k, p.k, p, place, first + key); });
    }

    MHA_DEVICE void values(Tile tile, int first, int count) const {
        const Place place = block_place();
        const mha_problem &p = call.problem;
        fetch<S>(tile, count, p.v, p.value_dim,
                 [&](int key) { return key_after(place.v, p.v, p, place, first + key); });
    }

    MHA_DEVICE void records(int first, int count) const {
        const Place place = block_place();
        MHA_ROLLED
        for (int row = static_cast<int>(thread_index()); row < count;
             row += static_cast<int>(block_threads())) {
            const char *from = row_after(place.records, call.records, place, first + row);
            if (!from) {
                shared_store(S::row_record(row), Row{});
                continue;
            }
            MHA_UNROLLED
            for (int byte = 0; byte < static_cast<int>(sizeof(Row)); byte += 16)
                copy_async(S::row_record(row) + byte, from + byte);
        }
    }
};

/* After this, all that the block fetched has arrived, and all that it read may be replaced. */
MHA_DEVICE void finish_fetching() {
    wait_for_copies();
    block_barrier();
}

/* Where one row of a result goes, or null, and what to multiply it by. */
struct Destination {
    char *row;
    float factor;
};

MHA_DEVICE void store_four(char *to, const mha_view &view, int count, float4 values) {
    const int size = view.dtype == MHA_F32 ? 4 : 2;
    if (count >= 4 && view.column == size && is_aligned(to, 4 * size)) {
        if (size == 4)
            global_store(to, values);
        else
            global_store(to, uint2{narrow_halves(values.x, values.y, view.dtype),
                                   narrow_halves(values.z, values.w, view.dtype)});
        return;
    }
    MHA_ROLLED
    for (int i = 0; i < 4 && i < count; i++) {
        store_number(to + i * view.column, view.dtype, values.x);
        values = {values.y, values.z, values.w, 0};
    }
}

/* Results leave through shared memory, so that stores to global memory are whole lines. */
template <class S> __host__ __device__ Tile staging_tile(Tile first) {
    return {first.offset, S::slice * static_cast<int>(sizeof(float)) + 16};
}

/* The shared memory of a backward kernel that holds `span` rows or keys. */
template <class S, Over HOLDS> struct BackwardLayout {
    int rows, keys;
    Tile q, out_gradient, k, v, staging;
    int bytes;

    __host__ __device__ BackwardLayout(const Call &call, int span)
        : rows(HOLDS == Over::rows ? span : S::streamed), keys(span + S::streamed - rows),
          q(S::first_tile(call, rows)), out_gradient(q.from(rows)), k(out_gradient.from(rows)),
          v(k.from(keys)), staging(staging_tile<S>(q)),
          bytes(static_cast<int>(mha_max(v.at(keys), staging.at(span)))) {}
};

/* Stores this warp's sums as columns from `first_column` on of the rows that destination(row of
 * the block) names. Nobody else may be using the staging tile. */
template <class S, class Locate>
MHA_DEVICE void store_sums(const typename S::Sums &sums, Tile staging, const mha_view &view,
                           int first_column, int64_t columns, Locate destination) {
    using Sums = typename S::Sums;
    const int first_row = warp_index() * S::held;
    MHA_UNROLLED
    for (int i = 0; i < Sums::lane_rows; i++) {
        MHA_UNROLLED
        for (int j = 0; j < Sums::lane_columns; j += 2)
            shared_store(staging.at(first_row + Sums::row(i), 4 * Sums::column(j)),
                         float2{sums.at[Sums::index(i, j)], sums.at[Sums::index(i, j + 1)]});
    }
    warp_barrier();
    const int count = static_cast<int>(mha_min(columns - first_column, S::slice));
    MHA_ROLLED
    for (int row = first_row + lane_index() / 8; row < first_row + S::held; row += 4) {
        const Destination to = destination(row);
        MHA_ROLLED
        for (int column = lane_index() % 8 * 4; to.row && column < count; column += 32) {
            const auto x = shared_load<float4>(staging.at(row, 4 * column));
            store_four(to.row + (first_column + column) * view.column, view, count - column,
                       {x.x * to.factor, x.y * to.factor, x.z * to.factor, x.w * to.factor});
        }
    }
    warp_barrier();
}

} // namespace mha::cuda
