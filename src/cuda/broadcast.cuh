/* For a tensor that broadcasts: which heads of which sequences share each of its slices. */
#pragma once

#include "attention/problem.h"
#include "cuda/device.cuh"

namespace mha::cuda {

/* Some of the batch and head axes. The others have extent 1. */
struct Axes {
    mha_batch batch;
    int64_t heads;

    __host__ __device__ int64_t count() const {
        return batch.count * heads;
    }

    MHA_DEVICE char *slice(const mha_view &view, int64_t index) const {
        return mha_view_entry(&view, &batch, index / heads) + index % heads * view.head;
    }
};

struct SequenceHead {
    int64_t sequence, head;
};

struct Broadcast {
    Axes own;    /* those that the tensor has */
    Axes shared; /* those that it broadcasts over */

    static Broadcast of(const mha_problem &problem, const mha_view &view) {
        Broadcast result{{problem.batch, view.head ? problem.heads : 1},
                         {problem.batch, view.head ? 1 : problem.heads}};
        result.own.batch.count = result.shared.batch.count = 1;
        for (int axis = 0; axis < problem.batch.rank; axis++) {
            const bool has_axis = view.batch[axis] != 0;
            (has_axis ? result.shared : result.own).batch.shape[axis] = 1;
            (has_axis ? result.own : result.shared).batch.count *= problem.batch.shape[axis];
        }
        return result;
    }

    /* User number `user` of slice number `slice`. */
    MHA_DEVICE SequenceHead user_of(int64_t slice, int64_t user) const {
        SequenceHead result{0, slice % own.heads + user % shared.heads};
        slice /= own.heads;
        user /= shared.heads;
        int64_t step = 1;
        MHA_ROLLED
        for (int axis = own.batch.rank - 1; axis >= 0; axis--) {
            const int64_t slices = own.batch.shape[axis];
            const int64_t users = shared.batch.shape[axis];
            result.sequence += (slice % slices + user % users) * step;
            slice /= slices;
            user /= users;
            step *= slices * users;
        }
        return result;
    }
};

} // namespace mha::cuda
