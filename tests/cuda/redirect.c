/* The linker sends the CPU library's four main calls here, so tests/c/support checks the GPU as it
 * checks the CPU. Only `weights` still come from the CPU, which makes its dropout mask the one that
 * the GPU must match. */
#include "gpu.h"

#include <stdio.h>
#include <stdlib.h>

static int computed, refused;

/* Finishes a call. Tests that were written for the CPU leave to it what the GPU refuses. */
static bool goes_to_cpu(mha_status status) {
    finish_on_gpu();
    if (status == MHA_UNSUPPORTED && getenv("MHA_TEST_REFUSED_GOES_TO_CPU")) {
        refused++;
        return true;
    }
    check_cuda_status(status, MHA_OK, nullptr);
    computed++;
    return false;
}

/* They must not pass because it refuses nearly everything. */
[[gnu::destructor]] static void report_refusals() {
    if (refused)
        printf("%d calls ran on the GPU, and it left %d to the CPU\n", computed, refused);
    if (refused > 2 * computed + 10)
        _Exit(EXIT_FAILURE);
}

// NOLINTBEGIN(bugprone-reserved-identifier): the linker's names

typeof(mha_attention) __real_mha_attention;
typeof(mha_attention_backward) __real_mha_attention_backward;
typeof(mha_layer_forward) __real_mha_layer_forward;
typeof(mha_layer_backward) __real_mha_layer_backward;

mha_status __wrap_mha_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                                const mha_tensor *out, const mha_options *options) {
    if (options && options->weights) {
        mha_options weights_alone = *options;
        weights_alone.lse = weights_alone.normalizer = nullptr;
        CHECK_OK(__real_mha_attention(q, k, nullptr, nullptr, &weights_alone));
        if (!out && !options->lse && !options->normalizer)
            return MHA_OK;
    }
    const mha_cuda_context context = gpu_context();
    mha_options o = gpu_options(options, gpu_output);
    o.weights = nullptr;
    const mha_status status =
        mha_cuda_attention(gpu_input(q), gpu_input(k), gpu_input(v), gpu_output(out), &o, &context);
    return goes_to_cpu(status) ? __real_mha_attention(q, k, v, out, options) : MHA_OK;
}

mha_status __wrap_mha_attention_backward(const mha_tensor *q, const mha_tensor *k,
                                         const mha_tensor *v, const mha_tensor *out,
                                         const mha_options *options,
                                         const mha_gradients *gradients) {
    const mha_cuda_context context = gpu_context();
    mha_options o = gpu_options(options, gpu_input);
    o.weights = gradients->weights ? options->weights : nullptr;
    const mha_gradients g = gpu_gradients(gradients);
    const mha_status status = mha_cuda_attention_backward(gpu_input(q), gpu_input(k), gpu_input(v),
                                                          gpu_input(out), &o, &g, &context);
    return goes_to_cpu(status) ? __real_mha_attention_backward(q, k, v, out, options, gradients)
                               : MHA_OK;
}

mha_status __wrap_mha_layer_forward(const mha_layer *layer, const mha_layer_io *io,
                                    const mha_options *options) {
    const mha_cuda_context context = gpu_context();
    const mha_layer l = gpu_layer(layer);
    const mha_layer_io tensors = gpu_layer_io(io, gpu_output);
    const mha_options o = gpu_options(options, gpu_output);
    const mha_status status = mha_cuda_layer_forward(&l, &tensors, &o, &context);
    return goes_to_cpu(status) ? __real_mha_layer_forward(layer, io, options) : MHA_OK;
}

mha_status __wrap_mha_layer_backward(const mha_layer *layer, const mha_layer_io *io,
                                     const mha_options *options,
                                     const mha_layer_gradients *gradients) {
    const mha_cuda_context context = gpu_context();
    const mha_layer l = gpu_layer(layer);
    const mha_layer_io tensors = gpu_layer_io(io, gpu_input);
    const mha_options o = gpu_options(options, gpu_input);
    const mha_layer_gradients g = gpu_layer_gradients(gradients);
    const mha_status status = mha_cuda_layer_backward(&l, &tensors, &o, &g, &context);
    return goes_to_cpu(status) ? __real_mha_layer_backward(layer, io, options, gradients) : MHA_OK;
}

// NOLINTEND(bugprone-reserved-identifier)
