/* A workload's tensors, and the library calls that are timed. */
#include "bench.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

constexpr int MAX_BUFFERS = 24;

static const double SOFTCAP_VALUE = 5;

struct buffer {
    mha_tensor tensor;
    size_t count;
    const char *output_name; /* null unless the harness checks it */
};

struct problem {
    struct shape shape;
    bool from_files;
    uint64_t random_state;
    struct buffer buffers[MAX_BUFFERS];
    int buffer_count;

    const mha_tensor *q, *k, *v, *out;
    mha_window window;
    mha_options options;
    mha_gradients gradients;
    mha_layer layer;
    mha_layer_io io;
    mha_layer_gradients layer_gradients;
};

/* Uniform, with mean 0 and variance 1. */
static float next_random(struct problem *p) {
    p->random_state = p->random_state * 6364136223846793005U + 1442695040888963407U;
    return ((float)(p->random_state >> 40U) * 0x1p-23F - 1) * 1.7320508F;
}

/* Truncates, which serves for random data. */
static void store(const mha_tensor *tensor, size_t index, float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (tensor->dtype == MHA_F32) {
        ((float *)tensor->data)[index] = value;
    } else if (tensor->dtype == MHA_F64) {
        ((double *)tensor->data)[index] = value;
    } else if (tensor->dtype == MHA_BF16) {
        ((uint16_t *)tensor->data)[index] = (uint16_t)(bits >> 16U);
    } else {
        uint32_t half = ((bits >> 16U) & 0x8000U) | (((bits & 0x7fffffffU) - 0x38000000U) >> 13U);
        ((uint16_t *)tensor->data)[index] = fabsf(value) < 0x1p-14F ? 0 : (uint16_t)half;
    }
}

static void transfer(const struct buffer *buffer, const char *name, bool write) {
    char path[64];
    snprintf(path, sizeof path, "%s.%s", name, write ? "out" : "in");
    FILE *file = fopen(path, write ? "wb" : "rb");
    if (!file)
        fail("cannot open", path);
    size_t size = mha_dtype_size(buffer->tensor.dtype);
    size_t done = write ? fwrite(buffer->tensor.data, size, buffer->count, file)
                        : fread(buffer->tensor.data, size, buffer->count, file);
    if (fclose(file) != 0 || done != buffer->count)
        fail("cannot transfer all of", path);
}

/* Gives memory to a tensor that has none. */
static struct buffer *add_buffer(struct problem *p, mha_tensor tensor) {
    double count = 1;
    for (int axis = 0; axis < tensor.rank; axis++)
        count *= (double)tensor.shape[axis];
    if (count > 0x1p40)
        fail("shape", "too large");
    tensor.data = allocate((size_t)count * mha_dtype_size(tensor.dtype));
    struct buffer *buffer = &p->buffers[p->buffer_count++];
    *buffer = (struct buffer){.tensor = tensor, .count = (size_t)count};
    return buffer;
}

static const mha_tensor *add_output(struct problem *p, const char *name, mha_tensor tensor) {
    struct buffer *buffer = add_buffer(p, tensor);
    buffer->output_name = name;
    return &buffer->tensor;
}

static const mha_tensor *add_scaled_input(struct problem *p, const char *name, mha_tensor tensor,
                                          float deviation) {
    const struct buffer *buffer = add_buffer(p, tensor);
    if (p->from_files)
        transfer(buffer, name, false);
    else
        for (size_t i = 0; i < buffer->count; i++)
            store(&buffer->tensor, i, next_random(p) * deviation);
    return &buffer->tensor;
}

static const mha_tensor *add_input(struct problem *p, const char *name, mha_tensor tensor) {
    return add_scaled_input(p, name, tensor, 1);
}

static mha_tensor head_tensor(const struct shape *s, int64_t heads, int64_t length) {
    mha_tensor tensor = MHA_TENSOR(nullptr, s->dtype, s->batch, heads, length, s->dim);
    if (s->layout == TOKENS_FIRST) {
        tensor.strides[1] = s->dim;
        tensor.strides[2] = heads * s->dim;
    }
    return tensor;
}

static mha_tensor token_tensor(const struct shape *s, int64_t heads) {
    return MHA_TENSOR(nullptr, s->dtype, s->batch, s->q_len, heads * s->dim);
}

static const mha_tensor *add_boolean_mask(struct problem *p, int64_t sequences, int64_t queries) {
    int64_t keys = p->shape.kv_len;
    const struct buffer *mask =
        add_buffer(p, MHA_TENSOR(nullptr, MHA_BOOL, sequences, 1, queries, keys));
    if (p->from_files) {
        transfer(mask, "mask", false);
        return &mask->tensor;
    }
    bool *row = mask->tensor.data;
    for (int64_t i = 0; i < sequences * queries; i++, row += keys) {
        struct key_range visible = visible_keys(&p->shape, i / queries, i % queries);
        for (int64_t key = visible.begin; key < visible.end; key++)
            row[key] = p->shape.mask != RANDOM || next_random(p) > 0;
    }
    return &mask->tensor;
}

static const mha_tensor *add_lengths(struct problem *p) {
    const mha_tensor *lengths =
        add_output(p, nullptr, MHA_TENSOR(nullptr, MHA_I64, p->shape.batch));
    for (int64_t i = 0; i < p->shape.batch; i++)
        ((int64_t *)lengths->data)[i] = visible_keys(&p->shape, i, 0).end;
    return lengths;
}

static const mha_tensor *add_slopes(struct problem *p) {
    const mha_tensor *slopes = add_output(p, nullptr, MHA_TENSOR(nullptr, MHA_F32, p->shape.heads));
    for (int64_t i = 0; i < p->shape.heads; i++)
        ((float *)slopes->data)[i] = exp2f(-8 * (float)(i + 1) / (float)p->shape.heads);
    return slopes;
}

static void set_options(struct problem *p) {
    const struct shape *s = &p->shape;
    mha_options *options = &p->options;
    options->dropout = s->dropout;
    options->causal = s->mask == CAUSAL || s->mask == LOCAL;

    p->window = (mha_window){.left = s->mask_size - 1};
    if (s->mask == LOCAL)
        options->window = &p->window;
    else if (s->mask == LENGTHS)
        options->kv_lens = add_lengths(p);
    else if (s->mask == PADDING)
        options->mask = add_boolean_mask(p, s->batch, 1);
    else if (s->mask == BIAS)
        options->mask =
            add_input(p, "mask", MHA_TENSOR(nullptr, s->dtype, 1, s->heads, s->q_len, s->kv_len));
    else if (s->mask != NONE && s->mask != CAUSAL)
        options->mask = add_boolean_mask(p, 1, s->q_len);

    if (s->option == SOFTCAP)
        options->softcap = SOFTCAP_VALUE;
    else if (s->option == ALIBI)
        options->alibi = add_slopes(p);
    else if (s->option == SINKS)
        options->sinks = add_input(p, "sinks", MHA_TENSOR(nullptr, s->dtype, s->heads));

    if (s->op == BACKWARD || s->op == LAYER_BACKWARD) {
        mha_dtype accumulator = s->dtype == MHA_F64 ? MHA_F64 : MHA_F32;
        options->normalizer = add_output(
            p, nullptr, MHA_TENSOR(nullptr, accumulator, s->batch, s->heads, s->q_len, 2));
    }
}

static void set_core(struct problem *p) {
    const struct shape *s = &p->shape;
    mha_tensor queries = head_tensor(s, s->heads, s->q_len);
    mha_tensor keys = head_tensor(s, s->kv_heads, s->kv_len);
    p->q = add_input(p, "q", queries);
    p->k = add_input(p, "k", keys);
    p->v = add_input(p, "v", keys);
    p->out = add_output(p, "out", queries);
    if (s->op == BACKWARD) {
        p->gradients.out = add_input(p, "d_out", queries);
        p->gradients.q = add_output(p, "d_q", queries);
        p->gradients.k = add_output(p, "d_k", keys);
        p->gradients.v = add_output(p, "d_v", keys);
    }
}

static void set_layer(struct problem *p) {
    const struct shape *s = &p->shape;
    int64_t width = s->heads * s->dim;
    mha_tensor square = MHA_TENSOR(nullptr, s->dtype, width, width);
    mha_tensor narrow = MHA_TENSOR(nullptr, s->dtype, s->kv_heads * s->dim, width);
    mha_tensor tokens = token_tensor(s, s->heads);
    float deviation = 1 / sqrtf((float)width);

    p->layer.heads = s->heads;
    p->layer.query.weight = add_scaled_input(p, "W_q", square, deviation);
    p->layer.key.weight = add_scaled_input(p, "W_k", narrow, deviation);
    p->layer.value.weight = add_scaled_input(p, "W_v", narrow, deviation);
    p->layer.output.weight = add_scaled_input(p, "W_o", square, deviation);
    p->io.x = add_input(p, "x", tokens);
    p->io.y = add_output(p, "out", tokens);
    if (s->op == LAYER_BACKWARD) {
        p->io.saved_q = add_output(p, nullptr, tokens);
        p->io.saved_k = add_output(p, nullptr, token_tensor(s, s->kv_heads));
        p->io.saved_v = add_output(p, nullptr, token_tensor(s, s->kv_heads));
        p->io.saved_heads = add_output(p, nullptr, tokens);
        p->layer_gradients.y = add_input(p, "d_out", tokens);
        p->layer_gradients.x = add_output(p, "d_x", tokens);
        p->layer_gradients.query.weight = add_output(p, "d_W_q", square);
        p->layer_gradients.key.weight = add_output(p, "d_W_k", narrow);
        p->layer_gradients.value.weight = add_output(p, "d_W_v", narrow);
        p->layer_gradients.output.weight = add_output(p, "d_W_o", square);
    }
}

static void set_cache(struct problem *p) {
    const struct shape *s = &p->shape;
    mha_cache_config config = {.sequences = s->batch,
                               .kv_heads = s->kv_heads,
                               .dim = s->dim,
                               .capacity = s->kv_len,
                               .dtype = s->dtype};
    require(mha_cache_create(&config, &p->io.cache));
    p->k = add_input(p, "k", head_tensor(s, s->kv_heads, s->kv_len));
    p->v = add_input(p, "v", head_tensor(s, s->kv_heads, s->kv_len));
    require(mha_cache_append(p->io.cache, p->k, p->v, nullptr));
}

struct problem *create_problem(const struct shape *shape, bool from_files) {
    struct problem *p = allocate(sizeof *p);
    p->shape = *shape;
    p->from_files = from_files;
    set_options(p);
    if (shape->op == FORWARD || shape->op == BACKWARD)
        set_core(p);
    else
        set_layer(p);
    if (shape->op == STEP)
        set_cache(p);
    return p;
}

void run_problem(struct problem *p) {
    enum op op = p->shape.op;
    p->options.seed++;
    if (op == STEP) {
        int64_t past = p->shape.kv_len - p->shape.q_len;
        mha_tensor length = MHA_TENSOR(&past, MHA_I64, 1);
        require(mha_cache_truncate(p->io.cache, &length));
    }
    if (op == FORWARD || op == BACKWARD)
        require(mha_attention(p->q, p->k, p->v, p->out, &p->options));
    else
        require(mha_layer_forward(&p->layer, &p->io, &p->options));
    if (op == BACKWARD)
        require(mha_attention_backward(p->q, p->k, p->v, p->out, &p->options, &p->gradients));
    if (op == LAYER_BACKWARD)
        require(mha_layer_backward(&p->layer, &p->io, &p->options, &p->layer_gradients));
}

void save_outputs(const struct problem *p) {
    for (int i = 0; i < p->buffer_count; i++)
        if (p->buffers[i].output_name)
            transfer(&p->buffers[i], p->buffers[i].output_name, true);
}

void destroy_problem(struct problem *p) {
    if (!p)
        return;
    for (int i = 0; i < p->buffer_count; i++)
        free(p->buffers[i].tensor.data);
    if (p->io.cache)
        mha_cache_destroy(p->io.cache);
    free(p);
}
