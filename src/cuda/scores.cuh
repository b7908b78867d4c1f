/* From a fragment of dot products to scores, and back to gradients. */
#pragma once

#include "cuda/shape.cuh"
#include "cuda/softmax.cuh"
#include "cuda/walk.cuh"

namespace mha::cuda {

/* The (row, key) pairs behind one warp's scores, in a kernel whose blocks hold HOLDS. The block's
 * rows are described in shared memory, and its keys start at `first_key`. */
template <class S, Over HOLDS> struct Pairs {
    using Scores = typename S::Scores;
    using Bits = typename S::Bits;

    const Call &call;
    int first_key;
    Kind kind;

    /* Calls visit(index in the fragment, Row, key) for each pair of this lane. */
    template <class Visit> MHA_DEVICE void each(Visit visit) const {
        constexpr bool holds_rows = HOLDS == Over::rows;
        const int first_held = warp_index() * S::held;
        MHA_UNROLLED
        for (int r = 0; r < (holds_rows ? Scores::lane_rows : Scores::lane_columns); r++) {
            const auto row = shared_load<Row>(
                S::row_record(holds_rows ? first_held + Scores::row(r) : Scores::column(r)));
            MHA_UNROLLED
            for (int k = 0; k < (holds_rows ? Scores::lane_columns : Scores::lane_rows); k++)
                if constexpr (holds_rows)
                    visit(Scores::index(r, k), row, first_key + Scores::column(k));
                else
                    visit(Scores::index(k, r), row, first_key + first_held + Scores::row(k));
        }
    }

    template <class Visit> static MHA_DEVICE void each_index(Visit visit) {
        MHA_UNROLLED
        for (int i = 0; i < Scores::size; i++)
            visit(i);
    }

    static MHA_DEVICE void clear(Scores &scores, Bits which) {
        if (which)
            each_index([&](int i) { scores.at[i] = which >> i & 1 ? 0 : scores.at[i]; });
    }

    MHA_DEVICE void scale_and_cap(Scores &scores) const {
        each_index([&](int i) { scores.at[i] *= call.scale; });
        if (call.softcap > 0)
            each_index([&](int i) {
                scores.at[i] = mha_softcap(scores.at[i], call.softcap, call.inverse_softcap);
            });
    }

    /* Adds ALiBi and the mask, sets the hidden scores to -inf, and returns which they are. */
    MHA_DEVICE Bits bias_and_hide(Scores &scores) const {
        if (call.problem.alibi.given)
            each([&](int i, const Row &row, int key) {
                const auto distance = static_cast<int>(static_cast<unsigned>(row.position) - key);
                scores.at[i] = mha_alibi(scores.at[i], row.slope, static_cast<float>(distance));
            });
        if (!(kind & mixed))
            return 0;

        /* One loop for each size of element, so that its loads are all in flight together. */
        const mha_view &mask = call.problem.mask;
        const auto add_bias = [&](auto bias_at) {
            each([&](int i, const Row &row, int key) {
                const bool in_range = key >= row.begin && key < row.end;
                const float bias = in_range ? bias_at(row.mask + key * mask.column) : MHA_HIDDEN;
                scores.at[i] = mha_add_bias(scores.at[i], bias);
            });
        };
        if (!(kind & some_masked))
            add_bias([](const char *) { return 0.0F; });
        else if (mask.dtype == MHA_BOOL)
            add_bias([](const char *at) { return load_number(at, MHA_BOOL); });
        else if (mask.dtype == MHA_F32)
            add_bias([](const char *at) { return load_number(at, MHA_F32); });
        else
            add_bias(
                [&](const char *at) { return widen_half(global_load<uint16_t>(at), mask.dtype); });

        Bits hidden = 0;
        each_index([&](int i) { hidden |= Bits{scores.at[i] == MHA_HIDDEN} << i; });
        return hidden;
    }

    MHA_DEVICE Bits dropped() const {
        Bits bits = 0;
        if (call.drops)
            each([&](int i, const Row &row, int key) {
                bits |= Bits{!mha_dropout_keeps(row.dropout, key, call.dropout_threshold)} << i;
            });
        return bits;
    }

    /* Turns q . k into the weight that v gets, and (gradient of out) . v into the gradient of the
     * score: before softcap, or after it, where the mask joins. Returns the hidden pairs. */
    template <bool BEFORE_SOFTCAP>
    MHA_DEVICE Bits differentiate(Scores &scores, Scores &gradients) const {
        const Bits lost = dropped();
        clear(gradients, lost);
        each([&](int i, const Row &row, int) {
            gradients.at[i] = fmaf(gradients.at[i], row.gain, -row.mean_dot);
        });
        scale_and_cap(scores);
        if (BEFORE_SOFTCAP && call.softcap > 0)
            each_index([&](int i) {
                gradients.at[i] *= mha_softcap_slope(scores.at[i], call.inverse_softcap);
            });
        const Bits hidden = bias_and_hide(scores);
        each([&](int i, const Row &row, int) {
            const float weight = exponential(scores.at[i] - row.shift) * row.inverse_sum;
            gradients.at[i] *= weight;
            scores.at[i] = weight * row.gain;
        });
        clear(scores, hidden | lost);
        clear(gradients, hidden);
        return hidden;
    }
};

} // namespace mha::cuda
