/* multihead on NVIDIA GPUs, sm_80 and newer. The structs, and what they mean, are those of
 * multihead.h; every tensor's `data` is memory that the current device can address.
 *
 * These kernels have not run on hardware. They are compiled for sm_80 and sm_90a, and tested on a
 * host stand-in for the GPU: see docs/cuda.md.
 *
 * A call checks its arguments, queues work on the caller's stream and returns. It never waits for
 * the device, so it can be captured in a graph. Results have the same bits on every run.
 *
 * These are refused by name, as MHA_UNSUPPORTED:
 *
 * - i8 and f64 (other than `rotary_frequencies`), and data not aligned to its element size;
 * - a dim over 256;
 * - `weights` and `statistics`;
 * - k, v or a gradient of `out` whose dtype is not that of q;
 * - the gradient of `mask` for a packed batch;
 * - in the layer, `cache`, and a weight, bias or gradient of y whose dtype is not that of x.
 */
#ifndef MULTIHEAD_CUDA_H
#define MULTIHEAD_CUDA_H

#include "multihead.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The host cannot read indices that lie on the device, so the device checks them. A bad entry is
 * never followed: it turns the results of its sequence into NaN, or those of the whole batch if
 * it is in a list of starts, and is reported as one of these. */
typedef enum mha_cuda_fault {
    MHA_CUDA_NO_FAULT = 0,
    MHA_CUDA_BAD_Q_STARTS,
    MHA_CUDA_BAD_KV_STARTS,
    MHA_CUDA_BAD_Q_OFFSETS,
    MHA_CUDA_BAD_KV_LENS,
    MHA_CUDA_BAD_BLOCK_TABLE,
} mha_cuda_fault;

/* Where a call runs. NULL, or all zero, is the default stream. */
typedef struct mha_cuda_context {
    struct CUstream_st *stream;   /* a cudaStream_t of the current device */
    struct cublasContext *cublas; /* a cublasHandle_t, for the layer, which sets its stream */

    /* Working memory on the device, on a 16-byte boundary, that no other stream is using. By
     * default a call that needs some takes it with cudaMallocAsync(). */
    void *workspace;
    size_t workspace_bytes;

    /* If given, the call only checks its arguments, and stores the workspace_bytes it needs. */
    size_t *measure_workspace;

    /* Memory that the device can write. Receives a mha_cuda_fault if there is one; never reset. */
    int32_t *fault;

    uint64_t reserved[8];
} mha_cuda_context;

/* The message of this thread's latest failure in a mha_cuda_ call. After MHA_DEVICE_ERROR, part
 * of the work may have been queued; after any other failure, none has. */
MHA_API const char *mha_cuda_last_error(void);

MHA_API mha_status mha_cuda_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                                      const mha_tensor *out, const mha_options *options,
                                      const mha_cuda_context *context);

MHA_API mha_status mha_cuda_attention_backward(const mha_tensor *q, const mha_tensor *k,
                                               const mha_tensor *v, const mha_tensor *out,
                                               const mha_options *options,
                                               const mha_gradients *gradients,
                                               const mha_cuda_context *context);

MHA_API mha_status mha_cuda_layer_forward(const mha_layer *layer, const mha_layer_io *io,
                                          const mha_options *options,
                                          const mha_cuda_context *context);

MHA_API mha_status mha_cuda_layer_backward(const mha_layer *layer, const mha_layer_io *io,
                                           const mha_options *options,
                                           const mha_layer_gradients *gradients,
                                           const mha_cuda_context *context);

#ifdef __cplusplus
}
#endif

#endif /* MULTIHEAD_CUDA_H */
