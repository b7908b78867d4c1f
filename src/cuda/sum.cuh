/* Sums in a fixed order, for the gradients of tensors that broadcast. */
#pragma once

#include "cuda/broadcast.cuh"
#include "cuda/queue.cuh"

namespace mha::cuda {

/* Element i of the result, counted in row-major order, is the sum of element i of every term. */
struct Sum {
    mha_view terms; /* a row for each term */
    int64_t count;

    mha_view result;
    Axes slices;
    int64_t rows, columns;
};

mha_status sum_terms(Queue &queue, const Sum &sum);

} // namespace mha::cuda
