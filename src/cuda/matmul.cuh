/* The layer's matrix products, on cuBLAS. */
#pragma once

#include "cuda/views.cuh"

namespace mha::cuda {

/* A tensor as a matrix: its rows are the `length` rows of each entry of the batch. */
struct Matrix {
    mha_view view;
    mha_batch batch;
    int64_t length, columns;

    __host__ __device__ int64_t rows() const {
        return batch.count * length;
    }
};

constexpr mha_batch no_batch = {0, 1, {}};

/* A matrix that cuBLAS can address: one of its two strides is 1. */
struct Operand {
    char *data;
    mha_dtype dtype;
    int64_t rows, columns, row_stride, column_stride;

    Operand transposed() const {
        return {data, dtype, columns, rows, column_stride, row_stride};
    }
};

/* The matrix where it lies, or else a dense copy. */
mha_status prepare_operand(Queue &queue, const Matrix &matrix, Operand &operand);

/* Converts and broadcasts. A source that is not given is zero. */
mha_status copy_matrix(Queue &queue, const Matrix &to, const mha_view &from);

struct Product {
    Operand left, right;
};

/* result = the sum of `count` products, plus `bias` in each row if it is given. */
mha_status multiply(Queue &queue, const Matrix &result, const Product *products, int count,
                    const mha_view &bias = {});

} // namespace mha::cuda
