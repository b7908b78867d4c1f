/* Runs calls on the device, for tests that keep their tensors on the host. */
#ifndef MHA_TESTS_GPU_H
#define MHA_TESTS_GPU_H

#include "support/support.h"

#include <cublas_v2.h>
#include <cuda_runtime_api.h>
#include <multihead_cuda.h>

#define CHECK_CUDA(call) CHECK((call) == cudaSuccess)

/* As CHECK_FAILS(), for a mha_cuda_ call. */
void check_cuda_status(mha_status got, mha_status expected, const char *named);

/* A context with the tests' own stream and cuBLAS handle. */
mha_cuda_context gpu_context();

/* Device memory until the next finish_on_gpu(). */
void *gpu_memory(size_t bytes);

/* Copies with the same strides, aligned to their elements; null for null. */
const mha_tensor *gpu_input(const mha_tensor *tensor);
const mha_tensor *gpu_output(const mha_tensor *tensor);

/* The same for every tensor of a struct. `results` takes those that forward writes. */
typedef const mha_tensor *gpu_upload(const mha_tensor *);
mha_options gpu_options(const mha_options *options, gpu_upload *results);
mha_gradients gpu_gradients(const mha_gradients *gradients);
mha_layer gpu_layer(const mha_layer *layer);
mha_layer_io gpu_layer_io(const mha_layer_io *io, gpu_upload *results);
mha_layer_gradients gpu_layer_gradients(const mha_layer_gradients *gradients);

/* Waits for the stream, copies the outputs back with their gaps, and frees the device memory. */
void finish_on_gpu();

/* A random problem, and gradients for it, with nothing that the GPU refuses. */
problem random_gpu_problem(int features);
mha_gradients blank_gpu_gradients(const problem *p, const forward *f);

#endif
