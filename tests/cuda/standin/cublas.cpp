/* cublasGemmEx() as its manual defines it, with the checks that it makes on its arguments. */
#include <cublas_v2.h>

#include <algorithm>
#include <vector>

#include "machine.h"

struct cublasContext {
    cudaStream_t stream = nullptr;
    cublasPointerMode_t pointers = CUBLAS_POINTER_MODE_HOST;
    cublasMath_t math = CUBLAS_DEFAULT_MATH;
};

namespace {

/* Column-major. */
struct Matrix {
    void *data;
    cudaDataType type;
    int64_t leading;
    cublasOperation_t operation;

    bool holds(int64_t rows, int64_t columns) const {
        const size_t size = type == CUDA_R_32F ? 4 : 2;
        return leading >= std::max<int64_t>(1, operation == CUBLAS_OP_N ? rows : columns) &&
               reinterpret_cast<uintptr_t>(data) % size == 0;
    }

    template <class T> T &at(int64_t i, int64_t j) const {
        return static_cast<T *>(data)[operation == CUBLAS_OP_N ? i + j * leading : j + i * leading];
    }

    float get(int64_t i, int64_t j) const {
        if (type == CUDA_R_32F)
            return at<float>(i, j);
        return type == CUDA_R_16F ? __half2float(at<__half>(i, j))
                                  : __bfloat162float(at<__nv_bfloat16>(i, j));
    }

    void set(int64_t i, int64_t j, float value) const {
        if (type == CUDA_R_32F)
            at<float>(i, j) = value;
        else if (type == CUDA_R_16F)
            at<__half>(i, j) = __float2half(value);
        else
            at<__nv_bfloat16>(i, j) = __float2bfloat16(value);
    }
};

void gemm(int64_t m, int64_t n, int64_t k, float alpha, const Matrix &a, const Matrix &b,
          float beta, const Matrix &c) {
    std::vector<float> rows(m * k), column(k);
    for (int64_t i = 0; i < m * k; i++)
        rows[i] = a.get(i / k, i % k);
    for (int64_t j = 0; j < n; j++) {
        for (int64_t l = 0; l < k; l++)
            column[l] = b.get(l, j);
        for (int64_t i = 0; i < m; i++) {
            float sum = 0;
            for (int64_t l = 0; l < k; l++)
                sum += rows[i * k + l] * column[l];
            c.set(i, j, alpha * sum + (beta == 0 ? 0 : beta * c.get(i, j)));
        }
    }
}

} // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasGemmEx_64(cublasHandle_t handle, cublasOperation_t a_operation,
                               cublasOperation_t b_operation, int64_t m, int64_t n, int64_t k,
                               const void *alpha, const void *a_data, cudaDataType a_type,
                               int64_t a_leading, const void *b_data, cudaDataType b_type,
                               int64_t b_leading, const void *beta, void *c_data,
                               cudaDataType c_type, int64_t c_leading, cublasComputeType_t compute,
                               cublasGemmAlgo_t) {
    const Matrix a = {const_cast<void *>(a_data), a_type, a_leading, a_operation};
    const Matrix b = {const_cast<void *>(b_data), b_type, b_leading, b_operation};
    const Matrix c = {c_data, c_type, c_leading, CUBLAS_OP_N};
    if (std::min({m, n, k}) < 0 || !a.holds(m, k) || !b.holds(k, n) || !c.holds(m, n) ||
        handle->pointers != CUBLAS_POINTER_MODE_HOST)
        return CUBLAS_STATUS_INVALID_VALUE;
    if (compute != CUBLAS_COMPUTE_32F || a_type != b_type ||
        (c_type != a_type && c_type != CUDA_R_32F))
        return CUBLAS_STATUS_NOT_SUPPORTED;
    const float times = *static_cast<const float *>(alpha),
                plus = *static_cast<const float *>(beta);
    const cudaError_t error =
        standin::enqueue(handle->stream, [=] { gemm(m, n, k, times, a, b, plus, c); });
    (void)cudaGetLastError();
    return error == cudaSuccess ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_EXECUTION_FAILED;
}

const char *cublasGetStatusName(cublasStatus_t) {
    return "a cublasStatus from the stand-in";
}

cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = new cublasContext;
    return CUBLAS_STATUS_SUCCESS;
}

#define SETTING(Name, Type, field)                                                                 \
    cublasStatus_t cublasGet##Name(cublasHandle_t handle, std::add_pointer_t<Type> value) {        \
        *value = handle->field;                                                                    \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }                                                                                              \
    cublasStatus_t cublasSet##Name(cublasHandle_t handle, Type value) {                            \
        handle->field = value;                                                                     \
        return CUBLAS_STATUS_SUCCESS;                                                              \
    }

SETTING(Stream, cudaStream_t, stream)
SETTING(PointerMode, cublasPointerMode_t, pointers)
SETTING(MathMode, cublasMath_t, math)

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
