/* Everything that only nvcc and a GPU understand. The kernels use nothing else, so that the tests
 * can swap this one file for tests/cuda/standin/cuda/device.cuh and run them on the host.
 *
 * Shared memory is addressed by byte offset. Warp operations need all 32 lanes. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

#define MHA_DEVICE __device__ __forceinline__
/* Asking for one resident block keeps ptxas from spilling to fit more. */
#define MHA_KERNEL(most_threads) __global__ __launch_bounds__(most_threads, 1)
#define MHA_PARAMETERS const __grid_constant__
#define MHA_UNROLLED _Pragma("unroll")
#define MHA_ROLLED _Pragma("unroll 1")

namespace mha::cuda {

template <class Parameters>
cudaError_t launch_kernel(void (*kernel)(Parameters), unsigned blocks, unsigned threads,
                          int shared_bytes, cudaStream_t stream, const Parameters &parameters) {
    void *arguments[] = {const_cast<Parameters *>(&parameters)};
    return cudaLaunchKernel(kernel, blocks, threads, arguments, shared_bytes, stream);
}

MHA_DEVICE unsigned thread_index() {
    return threadIdx.x;
}

MHA_DEVICE unsigned block_threads() {
    return blockDim.x;
}

MHA_DEVICE unsigned block_index() {
    return blockIdx.x;
}

MHA_DEVICE void block_barrier() {
    __syncthreads();
}

/* A block barrier that also tells whether `condition` holds in any thread. */
MHA_DEVICE bool block_any(bool condition) {
    return __syncthreads_or(condition);
}

MHA_DEVICE void warp_barrier() {
    __syncwarp();
}

MHA_DEVICE uint32_t warp_ballot(bool condition) {
    return __ballot_sync(~0U, condition);
}

template <class T> MHA_DEVICE T warp_read(T value, int lane) {
    return __shfl_sync(~0U, value, lane);
}

MHA_DEVICE int lowest_bit(uint32_t bits) {
    return __ffs(static_cast<int>(bits)) - 1;
}

/* 2 to the x, within 2 ulp; results below 2^-126 are 0. */
MHA_DEVICE float fast_exp2(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
    return result;
}

/* The cosine and the sine of pi times x. */
MHA_DEVICE float2 half_turns(float x) {
    return {cospif(x), sinpif(x)};
}

template <class T> MHA_DEVICE T global_load(const char *from) {
    __builtin_assume(__isGlobal(from)); /* it may have passed through shared memory */
    return *reinterpret_cast<const T *>(from);
}

template <class T> MHA_DEVICE void global_store(char *to, const T &value) {
    *reinterpret_cast<T *>(to) = value;
}

MHA_DEVICE char *shared_memory() {
    extern __shared__ uint4 memory[];
    return reinterpret_cast<char *>(memory);
}

MHA_DEVICE uint32_t shared_address(int offset) {
    return static_cast<uint32_t>(__cvta_generic_to_shared(shared_memory())) + offset;
}

template <class T> MHA_DEVICE T shared_load(int offset) {
    return *reinterpret_cast<const T *>(shared_memory() + offset);
}

template <class T> MHA_DEVICE void shared_store(int offset, const T &value) {
    *reinterpret_cast<T *>(shared_memory() + offset) = value;
}

/* Starts copying 16 aligned bytes to shared memory. */
MHA_DEVICE void copy_async(int offset, const char *from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(offset)),
                 "l"(__cvta_generic_to_global(from))
                 : "memory");
}

/* Waits for this thread's copies. Other threads see them after a barrier. */
MHA_DEVICE void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

/* Loads four 8x8 matrices of 16-bit elements. Lane 8i + r names row r of matrix i. */
MHA_DEVICE uint4 load_matrices(int offset) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(offset))
                 : "memory");
    return r;
}

MHA_DEVICE uint4 load_matrices_transposed(int offset) {
    uint4 r;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r.x), "=r"(r.y), "=r"(r.z), "=r"(r.w)
                 : "r"(shared_address(offset))
                 : "memory");
    return r;
}

/* c (16x8, four floats a lane) += a (16x16) b (16x8), on the tensor cores. */
template <class T> MHA_DEVICE void multiply_add(float *c, uint4 a, uint32_t b0, uint32_t b1) {
#define MHA_MMA(types)                                                                             \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 "                            \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, __half>)
        MHA_MMA("f16.f16");
    else
        MHA_MMA("bf16.bf16");
#undef MHA_MMA
}

} // namespace mha::cuda
