/* y = Concat(head_1 ... head_h) W_o^T, where head_i attends with x W_q^T, x W_k^T and x W_v^T. */
#include "head.h"
#include "reference.h"

#include <math.h>
#include <stdlib.h>

/* Everything between the inputs and the output projection, each (..., length, heads * dim). */
typedef struct activations {
    mha_tensor q, k, v, heads;
} activations;

/* A call with its defaults filled in. */
typedef struct call {
    const mha_layer *layer;
    mha_layer_io io;
    mha_options options;
    int64_t kv_heads;
} call;

static call resolve(const mha_layer *layer, const mha_layer_io *io, const mha_options *options) {
    static const int64_t own_key = 0;
    call c = {.layer = layer, .io = *io, .options = options ? *options : (mha_options){}};
    if (!io->key_input && !c.options.q_offset && !c.options.q_offsets)
        c.options.q_offset = &own_key;
    if (!io->key_input)
        c.io.key_input = io->x;
    if (!io->value_input)
        c.io.value_input = c.io.key_input;
    c.kv_heads = layer->heads * layer->key.weight->shape[0] / layer->query.weight->shape[0];
    return c;
}

static double *dense_copy(const mha_tensor *tensor) {
    double *copy = ref_allocate(ref_count(ref_shape(tensor, 0)), sizeof(double)), *next = copy;
    REF_EACH (index, ref_shape(tensor, 0))
        *next++ = ref_get(tensor, index);
    return copy;
}

/* x weight^T + bias */
static mha_tensor project(const mha_tensor *x, mha_projection projection) {
    const int64_t outputs = projection.weight->shape[0], inputs = projection.weight->shape[1];
    const mha_tensor result = ref_zeros(REF_AT(ref_shape(x, 1), outputs));
    double *y = result.data, *rows = dense_copy(x), *weight = dense_copy(projection.weight);
    for (int64_t t = 0; t < ref_count(ref_shape(x, 1)); t++)
        for (int64_t o = 0; o < outputs; o++)
            y[t * outputs + o] = ref_dot(&rows[t * inputs], &weight[o * inputs], inputs) +
                                 (projection.bias ? ref_get(projection.bias, REF_INDEX(o)) : 0);
    free(rows);
    free(weight);
    return result;
}

static void add_dense(const mha_tensor *tensor, double *values) {
    if (tensor) {
        const double *next = values;
        REF_EACH (index, ref_shape(tensor, 0))
            ref_add(tensor, index, *next++);
    }
    free(values);
}

/* Adds dy weight to dx, and sets the gradients of the weight and the bias. */
static void project_backward(const mha_tensor *x, mha_projection projection, const mha_tensor *dy,
                             const mha_tensor *dx, mha_projection gradient) {
    const int64_t outputs = projection.weight->shape[0], inputs = projection.weight->shape[1];
    const int64_t tokens = ref_count(ref_shape(x, 1));
    double *rows = dense_copy(x), *weight = dense_copy(projection.weight), *given = dense_copy(dy);
    double *d_rows = ref_allocate(tokens * inputs, sizeof(double));
    double *d_weight = ref_allocate(outputs * inputs, sizeof(double));
    double *d_bias = ref_allocate(outputs, sizeof(double));
    for (int64_t t = 0; t < tokens; t++) {
        for (int64_t o = 0; o < outputs; o++) {
            d_bias[o] += given[t * outputs + o];
            for (int64_t c = 0; c < inputs; c++) {
                d_rows[t * inputs + c] += given[t * outputs + o] * weight[o * inputs + c];
                d_weight[o * inputs + c] += given[t * outputs + o] * rows[t * inputs + c];
            }
        }
    }
    ref_fill(gradient.weight, 0);
    ref_fill(gradient.bias, 0);
    add_dense(dx, d_rows);
    add_dense(gradient.weight, d_weight);
    add_dense(gradient.bias, d_bias);
    free(rows);
    free(weight);
    free(given);
}

/* Views (..., length, heads * dim) as (..., heads, length, dim). */
static mha_tensor split(mha_tensor t, int64_t heads) {
    const int last = t.rank++;
    t.shape[last] = t.shape[last - 1] / heads;
    t.strides[last] = 1;
    t.shape[last - 1] = t.shape[last - 2];
    t.strides[last - 1] = t.strides[last - 2];
    t.shape[last - 2] = heads;
    t.strides[last - 2] = t.shape[last];
    return t;
}

static activations split_all(const call *c, const activations *a) {
    return (activations){split(a->q, c->layer->heads), split(a->k, c->kv_heads),
                         split(a->v, c->kv_heads), split(a->heads, c->layer->heads)};
}

/* Turns every head of one token. */
static void turn(const call *c, const mha_tensor *t, ref_index batch, int64_t token,
                 int64_t default_position, double direction) {
    const mha_tensor *frequencies = c->layer->rotary_frequencies, *positions = c->io.positions;
    const bool interleaved = c->layer->rotary_interleaved;
    const int64_t n = frequencies->shape[0];
    const double position =
        positions ? ref_get(positions, REF_AT(batch, token)) : (double)default_position;
    for (int64_t i = 0; i < n; i++) {
        const double angle = direction * position * ref_get(frequencies, REF_INDEX(i));
        for (int64_t h = 0; h < ref_extent(t, -3); h++) {
            const ref_index first = REF_AT(batch, h, token, interleaved ? 2 * i : i);
            const ref_index second = REF_AT(batch, h, token, interleaved ? 2 * i + 1 : i + n);
            const double a = ref_get(t, first), b = ref_get(t, second);
            ref_set(t, first, a * cos(angle) - b * sin(angle));
            ref_set(t, second, a * sin(angle) + b * cos(angle));
        }
    }
}

/* The gradient of a rotation is the rotation back: direction -1. */
static void rotate(const call *c, const activations *by_head, double direction) {
    if (!c->layer->rotary_frequencies)
        return;
    REF_EACH (batch, ref_batch_shape(&by_head->q, &c->options)) {
        const ref_sequence s = ref_locate(&by_head->q, &by_head->k, &c->options, batch);
        for (int64_t i = 0; i < s.queries; i++)
            turn(c, &by_head->q, batch, s.first_query + i, i + s.offset, direction);
        for (int64_t j = 0; j < s.keys; j++)
            turn(c, &by_head->k, batch, s.first_key + j, j, direction);
    }
}

static activations attend(const call *c, const mha_tensor *keep) {
    const mha_layer *layer = c->layer;
    const activations a = {
        .q = project(c->io.x, layer->query),
        .k = project(c->io.key_input, layer->key),
        .v = project(c->io.value_input, layer->value),
        .heads = ref_zeros(REF_AT(ref_shape(c->io.x, 1), layer->output.weight->shape[1])),
    };
    const activations by_head = split_all(c, &a);
    rotate(c, &by_head, 1);
    ref_attention(&by_head.q, &by_head.k, &by_head.v, &by_head.heads, &c->options, keep);
    return a;
}

static void release(const activations *a) {
    free(a->q.data);
    free(a->k.data);
    free(a->v.data);
    free(a->heads.data);
}

void ref_layer_forward(const mha_layer *layer, const mha_layer_io *io, const mha_options *options,
                       const mha_tensor *keep) {
    const call c = resolve(layer, io, options);
    const activations a = attend(&c, keep);
    ref_fill(io->y, 0);
    add_dense(io->y, project(&a.heads, layer->output).data);
    release(&a);
}

void ref_layer_backward(const mha_layer *layer, const mha_layer_io *io, const mha_options *options,
                        const mha_tensor *keep, const mha_layer_gradients *gradients) {
    call c = resolve(layer, io, options);
    c.options.lse = c.options.normalizer = c.options.weights = nullptr;
    c.options.statistics = nullptr;
    const activations a = attend(&c, keep), by_head = split_all(&c, &a);
    const activations d = {ref_zeros(ref_shape(&a.q, 0)), ref_zeros(ref_shape(&a.k, 0)),
                           ref_zeros(ref_shape(&a.v, 0)), ref_zeros(ref_shape(&a.heads, 0))};
    const activations d_by_head = split_all(&c, &d);
    const mha_gradients core = {
        .out = &d_by_head.heads,
        .lse = gradients->lse,
        .weights = gradients->weights,
        .q = &d_by_head.q,
        .k = &d_by_head.k,
        .v = &d_by_head.v,
        .mask = gradients->mask,
        .sinks = gradients->sinks,
    };
    project_backward(&a.heads, layer->output, gradients->y, &d.heads, gradients->output);
    ref_attention_backward(&by_head.q, &by_head.k, &by_head.v, &c.options, keep, &core);
    rotate(&c, &d_by_head, -1);

    const mha_tensor *d_key_input = io->key_input ? gradients->key_input : gradients->x;
    const mha_tensor *d_value_input = io->value_input ? gradients->value_input : d_key_input;
    ref_fill(gradients->x, 0);
    ref_fill(d_key_input, 0);
    ref_fill(d_value_input, 0);
    project_backward(c.io.x, layer->query, &d.q, gradients->x, gradients->query);
    project_backward(c.io.key_input, layer->key, &d.k, d_key_input, gradients->key);
    project_backward(c.io.value_input, layer->value, &d.v, d_value_input, gradients->value);
    release(&a);
    release(&d);
}
