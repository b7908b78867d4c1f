#include "cuda/matmul.cuh"

#include <cublas_v2.h>

#include <optional>

namespace mha::cuda {

namespace {

mha_status check_cublas(cublasStatus_t status) {
    if (status == CUBLAS_STATUS_SUCCESS)
        return MHA_OK;
    return MHA_FAIL(status == CUBLAS_STATUS_ALLOC_FAILED ? MHA_NO_MEMORY : MHA_DEVICE_ERROR,
                    "a projection failed with %s", cublasGetStatusName(status));
}

/* The bytes from each row to the next, if that is the same throughout the batch. */
std::optional<int64_t> row_step(const Matrix &matrix) {
    int64_t step = matrix.view.row;
    int64_t rows = matrix.length;
    for (int axis = matrix.batch.rank; axis-- > 0; rows *= matrix.batch.shape[axis]) {
        const int64_t stride = matrix.view.batch[axis];
        if (rows == 1)
            step = stride;
        else if (matrix.batch.shape[axis] > 1 && rows > 0 && stride != step * rows)
            return std::nullopt;
    }
    return step;
}

bool is_row_major(const Operand &operand) {
    return operand.column_stride == 1 && operand.row_stride >= operand.columns;
}

std::optional<Operand> in_place(const Matrix &matrix) {
    const std::optional<int64_t> step = row_step(matrix);
    if (!step)
        return std::nullopt;
    const mha_view &view = matrix.view;
    const int64_t size = mha_element_size(view.dtype);
    const Operand operand = {view.data,
                             view.dtype,
                             matrix.rows(),
                             matrix.columns,
                             matrix.rows() > 1 ? *step / size : matrix.columns,
                             matrix.columns > 1 ? view.column / size : 1};
    if (is_row_major(operand) || is_row_major(operand.transposed()))
        return operand;
    return std::nullopt;
}

Matrix take_matrix(Queue &queue, Matrix like, mha_dtype dtype) {
    like.view =
        take_array(queue, &like.batch, {1, like.length, like.columns}, mha_element_size(dtype));
    like.view.dtype = dtype;
    return like;
}

Operand dense_operand(const Matrix &dense) {
    return {dense.view.data, dense.view.dtype, dense.rows(), dense.columns, dense.columns, 1};
}

cudaDataType cuda_type(mha_dtype dtype) {
    return dtype == MHA_F32 ? CUDA_R_32F : dtype == MHA_BF16 ? CUDA_R_16BF : CUDA_R_16F;
}

/* cuBLAS is column-major, so it is asked for the transpose: result^T = right^T left^T. */
cublasStatus_t gemm(cublasHandle_t handle, const Operand &result, const Product &product,
                    bool adds) {
    const auto operation = [](const Operand &x) {
        return is_row_major(x) ? CUBLAS_OP_N : CUBLAS_OP_T;
    };
    const auto leading = [](const Operand &x) {
        return is_row_major(x) ? x.row_stride : x.column_stride;
    };
    const Operand &left = product.left;
    const Operand &right = product.right;
    const float alpha = 1;
    const float beta = adds ? 1 : 0;
    return cublasGemmEx_64(handle, operation(right), operation(left), result.columns, result.rows,
                           left.columns, &alpha, right.data, cuda_type(right.dtype), leading(right),
                           left.data, cuda_type(left.dtype), leading(left), &beta, result.data,
                           cuda_type(result.dtype), result.row_stride, CUBLAS_COMPUTE_32F,
                           CUBLAS_GEMM_DEFAULT);
}

/* Runs a product with the settings that it needs, and gives the caller's back. */
mha_status queue_gemm(const Queue &queue, const Operand &result, const Product &product,
                      bool adds) {
    cublasHandle_t handle = queue.context().cublas;
    if (queue.rehearsing())
        return MHA_OK;
    cudaStream_t stream = nullptr;
    cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
    MHA_TRY(check_cublas(cublasGetStream(handle, &stream)));
    MHA_TRY(check_cublas(cublasGetPointerMode(handle, &pointers)));
    MHA_TRY(check_cublas(cublasGetMathMode(handle, &math)));
    if (stream != queue.context().stream) /* setting it also drops the handle's workspace */
        MHA_TRY(check_cublas(cublasSetStream(handle, queue.context().stream)));

    const cublasStatus_t statuses[] = {
        cublasSetPointerMode(handle, CUBLAS_POINTER_MODE_HOST),
        cublasSetMathMode(handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
        gemm(handle, result, product, adds),
        cublasSetMathMode(handle, math),
        cublasSetPointerMode(handle, pointers),
    };
    for (const cublasStatus_t status : statuses)
        MHA_TRY(check_cublas(status));
    return MHA_OK;
}

} // namespace

mha_status prepare_operand(Queue &queue, const Matrix &matrix, Operand &operand) {
    if (const std::optional<Operand> found = in_place(matrix)) {
        operand = *found;
        return MHA_OK;
    }
    const Matrix dense = take_matrix(queue, matrix, matrix.view.dtype);
    operand = dense_operand(dense);
    return copy_matrix(queue, dense, matrix.view);
}

mha_status multiply(Queue &queue, const Matrix &result, const Product *products, int count,
                    const mha_view &bias) {
    if (result.rows() == 0 || result.columns == 0)
        return MHA_OK;
    /* cuBLAS writes the operands' dtype, or f32. */
    const mha_dtype dtype = result.view.dtype;
    const std::optional<Operand> found = in_place(result);
    const bool direct =
        found && is_row_major(*found) && (dtype == products->left.dtype || dtype == MHA_F32);
    const Matrix sum = direct ? result : take_matrix(queue, result, MHA_F32);
    const Operand target = direct ? *found : dense_operand(sum);

    bool started = bias.given || products->left.columns == 0;
    if (started)
        MHA_TRY(copy_matrix(queue, sum, bias));
    for (const Product *product = products; product < products + count; product++) {
        if (product->left.columns > 0)
            MHA_TRY(queue_gemm(queue, target, *product, started));
        started = true;
    }
    return direct ? MHA_OK : copy_matrix(queue, result, sum.view);
}

} // namespace mha::cuda
