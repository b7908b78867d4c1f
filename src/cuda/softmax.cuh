/* The shared score rules, for one float. */
#pragma once

#include <numbers>

#include "cuda/element.cuh"

#define MHA_SCORE_TYPE float
#define MHA_SCORE_SPLAT(x) static_cast<float>(x)
#define MHA_SCORE_SELECT(condition, a, b) ((condition) ? (a) : (b))
#define MHA_SCORE_EXP(x) mha::cuda::exponential(x)
#define MHA_SCORE_TANH(x) tanhf(x)

namespace mha::cuda {

/* Scores stay in natural units until the top one is off: finfo.min times log2(e) overflows. */
static __host__ __device__ inline float exponential(float x) {
#if defined(__CUDACC__) && !defined(__CUDA_ARCH__)
    return expf(x); /* nvcc's host pass, where nothing calls it */
#else
    return fast_exp2(x * std::numbers::log2e_v<float>);
#endif
}

} // namespace mha::cuda

#include "attention/score.h"
