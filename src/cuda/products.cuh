/* The two matrix products of attention, for one warp: on the tensor cores for bf16 and f16, and
 * with plain multiply-adds into the same fragments for f32. */
#pragma once

#include "cuda/shape.cuh"

namespace mha::cuda {

template <class S> constexpr bool is_plain = std::is_same_v<typename S::Type, float>;

/* Every dot product of one of this warp's held rows with a streamed row. */
template <class S> MHA_DEVICE typename S::Scores dot_rows(Tile held, Tile streamed) {
    using Scores = typename S::Scores;
    const int lane = lane_index();
    const Tile own = held.from(warp_index() * S::held);
    Scores dots{};
    if constexpr (is_plain<S>) {
        MHA_ROLLED
        for (int byte = 0; byte < own.row_bytes; byte += 16) {
            MHA_UNROLLED
            for (int i = 0; i < Scores::lane_rows; i++) {
                const auto a = shared_load<float4>(own.at(Scores::row(i), byte));
                MHA_UNROLLED
                for (int j = 0; j < Scores::lane_columns; j++) {
                    const auto b = shared_load<float4>(streamed.at(Scores::column(j), byte));
                    dots.at[Scores::index(i, j)] +=
                        fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x)));
                }
            }
        }
    } else {
        const auto add_16_columns = [&](int byte) {
            uint4 a[S::held / 16];
            MHA_UNROLLED
            for (int m = 0; m < S::held / 16; m++)
                a[m] = load_matrices(own.at(16 * m + lane % 16, byte + lane / 16 * 16));
            MHA_UNROLLED
            for (int n = 0; n < S::streamed / 8; n += 2) {
                const uint4 b = load_matrices(
                    streamed.at(8 * n + lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16));
                MHA_UNROLLED
                for (int m = 0; m < S::held / 16; m++) {
                    multiply_add<typename S::Type>(dots.accumulator(m, n), a[m], b.x, b.y);
                    multiply_add<typename S::Type>(dots.accumulator(m, n + 1), a[m], b.z, b.w);
                }
            }
        };
        if constexpr (S::fixed_width != 0) {
            MHA_UNROLLED
            for (int byte = 0; byte < 2 * S::fixed_width; byte += 32)
                add_16_columns(byte);
        } else {
            MHA_ROLLED
            for (int byte = 0; byte < own.row_bytes; byte += 32)
                add_16_columns(byte);
        }
    }
    return dots;
}

/* Calls add(i, index in the sums, element) for each of the lane's rows i, and each element of a
 * streamed row that falls in the lane's columns. */
template <class S, class Add>
MHA_DEVICE void spread_row(Tile streamed, int row, int first_column, Add add) {
    using Sums = typename S::Sums;
    using E = Element<typename S::Type>;
    constexpr int size = sizeof(typename S::Type);
    MHA_UNROLLED
    for (int j = 0; j < Sums::lane_columns; j += 2) {
        if (!S::has_column(streamed, first_column + 4 * j))
            break;
        const int byte = (first_column + Sums::column(j)) * size;
        const float2 pair = E::widen(shared_load<typename E::Pair>(streamed.at(row, byte)));
        MHA_UNROLLED
        for (int i = 0; i < Sums::lane_rows; i++) {
            add(i, Sums::index(i, j), pair.x);
            add(i, Sums::index(i, j + 1), pair.y);
        }
    }
}

/* sums += weights x streamed, over the columns from `first_column` on. */
template <class S>
MHA_DEVICE void add_weighted(typename S::Sums &sums, typename S::Scores &weights, Tile streamed,
                             int first_column) {
    using Scores = typename S::Scores;
    using T = typename S::Type;
    const int lane = lane_index();
    if constexpr (is_plain<S>) {
        MHA_UNROLLED
        for (int j = 0; j < Scores::lane_columns; j++) {
            MHA_ROLLED
            for (int owner = 0; owner < 4; owner++) {
                float weight[Scores::lane_rows];
                MHA_UNROLLED
                for (int i = 0; i < Scores::lane_rows; i++)
                    weight[i] = warp_read(weights.at[Scores::index(i, j)], lane / 4 * 4 + owner);
                spread_row<S>(streamed, j / 2 * 8 + owner * 2 + j % 2, first_column,
                              [&](int i, int index, float x) {
                                  sums.at[index] = fmaf(weight[i], x, sums.at[index]);
                              });
            }
        }
    } else {
        MHA_UNROLLED
        for (int k = 0; k < S::streamed / 16; k++) {
            /* Two accumulators side by side are laid out as one left operand. */
            uint4 a[S::held / 16];
            MHA_UNROLLED
            for (int m = 0; m < S::held / 16; m++) {
                const float *w = weights.accumulator(m, 2 * k);
                a[m] = {Element<T>::narrow(w[0], w[1]), Element<T>::narrow(w[2], w[3]),
                        Element<T>::narrow(w[4], w[5]), Element<T>::narrow(w[6], w[7])};
            }
            MHA_UNROLLED
            for (int n = 0; n < S::slice / 8; n += 2) {
                const uint4 b = load_matrices_transposed(
                    streamed.at(16 * k + lane % 16, 2 * (first_column + 8 * n) + lane / 16 * 16));
                MHA_UNROLLED
                for (int m = 0; m < S::held / 16; m++) {
                    multiply_add<T>(sums.accumulator(m, n), a[m], b.x, b.y);
                    multiply_add<T>(sums.accumulator(m, n + 1), a[m], b.z, b.w);
                }
            }
        }
    }
}

/* Calls visit(offset) for this thread's share of the 16-byte pieces of a streamed tile. */
template <class S, class Visit> MHA_DEVICE void for_each_piece(Tile streamed, Visit visit) {
    MHA_ROLLED
    for (int row = static_cast<int>(thread_index() / 8); row < S::streamed;
         row += static_cast<int>(block_threads() / 8))
        for (int byte = lane_index() % 8 * 16; byte < streamed.row_bytes; byte += 128)
            visit(streamed.at(row, byte));
}

/* A hidden pair has weight 0, but 0 x NaN is NaN. So before add_weighted() on a tile with hidden
 * pairs, the whole block moves each NaN or Inf from the tile into the sums that may see it, and
 * leaves a zero. The other sums then get the very bits that clean data would give. */
template <class S>
MHA_DEVICE void quarantine(typename S::Sums &sums, typename S::Bits hidden, Tile streamed,
                           int first_column) {
    using Scores = typename S::Scores;
    using T = typename S::Type;
    uint32_t found = 0;
    for_each_piece<S>(streamed, [&](int offset) {
        const auto piece = shared_load<uint4>(offset);
        found |= non_finite_signs<T>(piece.x) | non_finite_signs<T>(piece.y) |
                 non_finite_signs<T>(piece.z) | non_finite_signs<T>(piece.w);
    });
    if (!block_any(found != 0))
        return;

    MHA_ROLLED
    for (int row = 0; row < S::streamed; row++) {
        const typename S::Bits of_row = warp_read(hidden, lane_index() / 4 * 4 + row / 2 % 4) >>
                                        Scores::index(0, row / 8 * 2 + row % 2);
        spread_row<S>(streamed, row, first_column, [&](int i, int index, float x) {
            if (!(fabsf(x) < INFINITY) && !(of_row >> Scores::index(i, 0) & 1))
                sums.at[index] += x;
        });
    }
    block_barrier();
    for_each_piece<S>(streamed, [](int offset) {
        const auto piece = shared_load<uint4>(offset);
        shared_store(offset, uint4{zero_non_finite<T>(piece.x), zero_non_finite<T>(piece.y),
                                   zero_non_finite<T>(piece.z), zero_non_finite<T>(piece.w)});
    });
    block_barrier();
}

} // namespace mha::cuda
