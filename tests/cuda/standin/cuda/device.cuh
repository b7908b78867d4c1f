/* src/cuda/device.cuh for the host. This folder comes first on the stand-in's include path. */
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <numbers>
#include <type_traits>

#include "machine.h"

#define MHA_DEVICE inline
#define MHA_KERNEL(most_threads)
#define MHA_PARAMETERS const
#define MHA_UNROLLED
#define MHA_ROLLED

namespace mha::cuda {

using standin::Site;

template <class Parameters>
cudaError_t launch_kernel(void (*kernel)(Parameters), unsigned blocks, unsigned threads,
                          int shared_bytes, cudaStream_t stream, const Parameters &parameters) {
    return standin::launch(reinterpret_cast<const void *>(kernel), blocks, threads, shared_bytes,
                           stream, [kernel, parameters] { kernel(parameters); });
}

inline unsigned thread_index() {
    return standin::position.thread;
}

inline unsigned block_threads() {
    return standin::position.threads;
}

inline unsigned block_index() {
    return standin::position.block;
}

inline void block_barrier(Site site = Site::current()) {
    standin::block_barrier(false, site);
}

inline bool block_any(bool condition, Site site = Site::current()) {
    return standin::block_barrier(condition, site);
}

inline void warp_barrier(Site site = Site::current()) {
    standin::converge(standin::warp_barrier, nullptr, site);
}

inline uint32_t warp_ballot(bool condition, Site site = Site::current()) {
    standin::Exchange operands = {condition, 0};
    standin::converge(standin::ballot, &operands, site);
    return static_cast<uint32_t>(operands.value);
}

template <class T> T warp_read(T value, int lane, Site site = Site::current()) {
    standin::Exchange operands = {0, lane};
    std::memcpy(&operands.value, &value, sizeof value);
    standin::converge(standin::shuffle, &operands, site);
    std::memcpy(&value, &operands.value, sizeof value);
    return value;
}

inline int lowest_bit(uint32_t bits) {
    return std::countr_zero(bits);
}

inline float fast_exp2(float x) {
    return x < -126 ? 0 : std::exp2(x);
}

inline float2 half_turns(float x) {
    return {static_cast<float>(std::cos(std::numbers::pi * x)),
            static_cast<float>(std::sin(std::numbers::pi * x))};
}

template <class T> void check_aligned(const char *address, Site site) {
    if (reinterpret_cast<uintptr_t>(address) % alignof(T) != 0)
        standin::fault(site, "misaligned access to global memory");
}

template <class T> T global_load(const char *from, Site site = Site::current()) {
    check_aligned<T>(from, site);
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class T> void global_store(char *to, const T &value, Site site = Site::current()) {
    check_aligned<T>(to, site);
    std::memcpy(to, &value, sizeof value);
}

template <class T> T shared_load(int offset, Site site = Site::current()) {
    T value;
    standin::read_shared(&value, offset, sizeof value, alignof(T), site);
    return value;
}

template <class T> void shared_store(int offset, const T &value, Site site = Site::current()) {
    standin::write_shared(offset, &value, sizeof value, alignof(T), site);
}

inline void copy_async(int offset, const char *from, Site site = Site::current()) {
    check_aligned<uint4>(from, site);
    standin::copy_async(offset, from, site);
}

inline void wait_for_copies(Site site = Site::current()) {
    standin::wait_for_copies(site);
}

inline uint4 load_matrices(int offset, Site site = Site::current(),
                           standin::WarpOperation operation = standin::ldmatrix) {
    standin::MatrixLoad operands = {offset, {}};
    standin::converge(operation, &operands, site);
    return {operands.r[0], operands.r[1], operands.r[2], operands.r[3]};
}

inline uint4 load_matrices_transposed(int offset, Site site = Site::current()) {
    return load_matrices(offset, site, standin::ldmatrix_trans);
}

template <class T>
void multiply_add(float *c, uint4 a, uint32_t b0, uint32_t b1, Site site = Site::current()) {
    standin::Product operands = {{a.x, a.y, a.z, a.w}, {b0, b1}, nullptr};
    operands.c = c;
    standin::converge(std::is_same_v<T, __half> ? standin::mma_f16 : standin::mma_bf16, &operands,
                      site);
}

} // namespace mha::cuda
