#include "gpu.h"

#include <stdlib.h>
#include <string.h>

enum { MOST_COPIES = 96, MOST_DIM = 256 };

/* A tensor that spans more is mostly gaps, and is copied element by element. */
constexpr int64_t VAST = INT64_C(1) << 28;

typedef struct copy {
    void *allocation;
    mha_tensor host, device;
    int64_t before, bytes; /* its span: the bytes before `data`, and in all */
    bool is_output;
} copy;

static copy copies[MOST_COPIES];
static int copy_count;

void check_cuda_status(mha_status got, mha_status expected, const char *named) {
    if (got != expected)
        fail("status %d, expected %d: %s", got, expected, got ? mha_cuda_last_error() : "no error");
    if (named && !strstr(mha_cuda_last_error(), named))
        fail("\"%s\" is missing from: %s", named, mha_cuda_last_error());
}

mha_cuda_context gpu_context() {
    static mha_cuda_context context;
    if (!context.stream) {
        CHECK_CUDA(cudaStreamCreateWithFlags(&context.stream, cudaStreamNonBlocking));
        CHECK(cublasCreate(&context.cublas) == CUBLAS_STATUS_SUCCESS);
    }
    return context;
}

void *gpu_memory(size_t bytes) {
    CHECK(copy_count < MOST_COPIES);
    void *memory = nullptr;
    CHECK_CUDA(cudaMalloc(&memory, bytes ? bytes : 1));
    copies[copy_count++] = (copy){.allocation = memory};
    return memory;
}

/* Vast tensors lie in each other's gaps, since no GPU could hold them side by side. */
static char *vast_memory(int64_t bytes) {
    const int64_t shift = 1 << 20, size = (INT64_C(1) << 34) + MOST_COPIES * shift;
    static void *memory;
    CHECK(copy_count < MOST_COPIES && copy_count * shift + bytes <= size);
    if (!memory)
        CHECK_CUDA(cudaMalloc(&memory, (size_t)size));
    return (char *)memory + copy_count++ * shift;
}

static void transfer(const copy *c, const mha_tensor *to, const mha_tensor *from) {
    cudaStream_t stream = gpu_context().stream;
    if (c->bytes < VAST) {
        CHECK_CUDA(cudaMemcpyAsync((char *)to->data - c->before, (char *)from->data - c->before,
                                   (size_t)c->bytes, cudaMemcpyDefault, stream));
        return;
    }
    REF_EACH (index, ref_shape(to, 0))
        CHECK_CUDA(cudaMemcpyAsync(ref_address(to, index), ref_address(from, index),
                                   ref_dtype_size(to->dtype), cudaMemcpyDefault, stream));
}

static const mha_tensor *upload(const mha_tensor *tensor, bool is_output) {
    if (!tensor || ref_count(ref_shape(tensor, 0)) == 0)
        return tensor;
    const int64_t size = (int64_t)ref_dtype_size(tensor->dtype);
    copy c = {.host = *tensor, .device = *tensor, .bytes = size, .is_output = is_output};
    for (int axis = 0; axis < tensor->rank; axis++) {
        const int64_t reach = (tensor->shape[axis] - 1) * llabs(tensor->strides[axis]) * size;
        c.before += tensor->strides[axis] < 0 ? reach : 0;
        c.bytes += reach;
    }
    const int64_t lead =
        (int64_t)(((uintptr_t)tensor->data - (uintptr_t)c.before) % 16) / size * size;
    c.allocation = c.bytes < VAST ? gpu_memory((size_t)(lead + c.bytes)) : nullptr;
    char *first = c.allocation ? c.allocation : vast_memory(lead + c.bytes);
    c.device.data = first + lead + c.before;
    copies[copy_count - 1] = c;
    transfer(&c, &c.device, &c.host);
    return view(&c.device);
}

const mha_tensor *gpu_input(const mha_tensor *tensor) {
    return upload(tensor, false);
}

const mha_tensor *gpu_output(const mha_tensor *tensor) {
    return upload(tensor, true);
}

mha_options gpu_options(const mha_options *options, gpu_upload *results) {
    mha_options o = options ? *options : (mha_options){};
    const mha_tensor **inputs[] = {&o.mask,  &o.q_offsets, &o.kv_lens,   &o.alibi,      &o.sinks,
                                   &o.gates, &o.q_starts,  &o.kv_starts, &o.block_table};
    for (int n = 0; n < COUNT_OF(inputs); n++)
        *inputs[n] = gpu_input(*inputs[n]);
    o.lse = results(o.lse);
    o.normalizer = results(o.normalizer);
    return o;
}

mha_gradients gpu_gradients(const mha_gradients *gradients) {
    mha_gradients g = *gradients;
    g.out = gpu_input(g.out);
    g.lse = gpu_input(g.lse);
    const mha_tensor **outputs[] = {&g.q, &g.k, &g.v, &g.mask, &g.sinks};
    for (int n = 0; n < COUNT_OF(outputs); n++)
        *outputs[n] = gpu_output(*outputs[n]);
    return g;
}

mha_layer gpu_layer(const mha_layer *layer) {
    mha_layer l = *layer;
    mha_projection *projections[] = {&l.query, &l.key, &l.value, &l.output};
    for (int n = 0; n < COUNT_OF(projections); n++) {
        projections[n]->weight = gpu_input(projections[n]->weight);
        projections[n]->bias = gpu_input(projections[n]->bias);
    }
    l.rotary_frequencies = gpu_input(l.rotary_frequencies);
    return l;
}

mha_layer_io gpu_layer_io(const mha_layer_io *io, gpu_upload *results) {
    mha_layer_io t = *io;
    const mha_tensor **inputs[] = {&t.x, &t.key_input, &t.value_input, &t.positions};
    for (int n = 0; n < COUNT_OF(inputs); n++)
        *inputs[n] = gpu_input(*inputs[n]);
    const mha_tensor **outputs[] = {&t.y, &t.saved_q, &t.saved_k, &t.saved_v, &t.saved_heads};
    for (int n = 0; n < COUNT_OF(outputs); n++)
        *outputs[n] = results(*outputs[n]);
    return t;
}

mha_layer_gradients gpu_layer_gradients(const mha_layer_gradients *gradients) {
    mha_layer_gradients g = *gradients;
    g.y = gpu_input(g.y);
    g.lse = gpu_input(g.lse);
    for (int n = 0; n < LAYER_GRADIENTS; n++)
        *layer_gradient(&g, n) = gpu_output(*layer_gradient(&g, n));
    return g;
}

void finish_on_gpu() {
    const int count = copy_count;
    copy_count = 0;
    for (const copy *c = copies; c < copies + count; c++)
        if (c->is_output)
            transfer(c, &c->host, &c->device);
    CHECK_CUDA(cudaStreamSynchronize(gpu_context().stream));
    for (const copy *c = copies; c < copies + count; c++)
        CHECK_CUDA(cudaFree(c->allocation));
}

static const mha_tensor *converted(const mha_tensor *tensor, mha_dtype dtype) {
    return copied(strided(dtype, ref_shape(tensor, 0)), tensor);
}

static void narrow_options(mha_options *options) {
    const mha_tensor **floats[] = {&options->mask, &options->alibi, &options->sinks,
                                   &options->gates};
    for (int n = 0; n < COUNT_OF(floats); n++)
        if (*floats[n] && (*floats[n])->dtype == MHA_F64)
            *floats[n] = converted(*floats[n], MHA_F32);
}

problem random_gpu_problem(int features) {
    for (;;) {
        problem p = random_problem(features);
        if (p.dtype != MHA_F64 && p.k->dtype == p.dtype && p.dim <= MOST_DIM &&
            p.value_dim <= MOST_DIM) {
            narrow_options(&p.options);
            return p;
        }
        describe("\n  which is not for the GPU, so instead:");
    }
}

mha_gradients blank_gpu_gradients(const problem *p, const forward *f) {
    mha_gradients g = blank_gradients(p, f);
    g.out = converted(g.out, p->dtype);
    if (p->options.q_starts)
        g.mask = nullptr;
    return g;
}
