#include "layers.h"

#include "check.h"
#include "random.h"

#include <math.h>

static mha_projection random_projection(const char *name, mha_dtype dtype, int64_t outputs,
                                        int64_t inputs) {
    mha_projection projection = {};
    projection.weight = noise(strided(dtype, SHAPE(outputs, inputs)), 1 / sqrt((double)inputs));
    if (one_in(2))
        projection.bias = noise(strided(dtype, SHAPE(outputs)), 0.3);
    describe_tensor(name, projection.weight);
    describe(projection.bias ? ", with bias" : "");
    return projection;
}

static int64_t random_width() {
    return one_in(2) ? random_between(1, 100) : PICK(16, 64, 64, 128, 257, 600);
}

static mha_tensor *random_input(const char *name, const problem *core, int64_t length) {
    mha_tensor *input = noise(strided(core->dtype, REF_AT(core->batch, length, random_width())), 1);
    describe_tensor(name, input);
    return input;
}

static void draw_rotary(layer_problem *p) {
    const int64_t most = p->core.dim / 2, pairs = one_in(2) ? most : random_between(1, most);
    mha_tensor *frequencies = strided(one_in(2) ? MHA_F32 : MHA_F64, SHAPE(pairs));
    for (int64_t i = 0; i < pairs; i++)
        ref_set(frequencies, REF_INDEX(i), pow(10000, -(double)i / (double)pairs));
    p->layer.rotary_frequencies = frequencies;
    p->layer.rotary_interleaved = one_in(2);
    describe_tensor(p->layer.rotary_interleaved ? "interleaved rotary" : "rotary", frequencies);
}

static layer_problem build(problem core, bool cross) {
    layer_problem p = {.core = core, .layer = {.heads = core.heads}};
    const mha_tensor *x = p.io.x = random_input("x", &core, core.queries), *keys = x;
    if (cross)
        keys = p.io.key_input = random_input("key_input", &core, core.keys);
    const mha_tensor *values = keys;
    if (cross && one_in(2))
        values = p.io.value_input = random_input("value_input", &core, core.keys);

    const mha_dtype dtype = one_in(6) ? random_float_dtype() : core.dtype;
    mha_layer *l = &p.layer;
    l->query = random_projection("query", dtype, core.heads * core.dim, ref_extent(x, -1));
    l->key = random_projection("key", dtype, core.kv_heads * core.dim, ref_extent(keys, -1));
    l->value =
        random_projection("value", dtype, core.kv_heads * core.value_dim, ref_extent(values, -1));
    l->output = random_projection("output", dtype, random_width(), core.heads * core.value_dim);
    if (core.dim > 1 && one_in(2))
        draw_rotary(&p);
    describe("\n    %d heads", (int)core.heads);
    return p;
}

layer_problem layer_around(problem core) {
    return build(core, false);
}

layer_problem random_layer(int features) {
    const bool cross = one_in(3);
    layer_problem p = build(random_options(features | NARROW | (cross ? 0 : SAME_LENGTHS)), cross);
    if (!cross && p.layer.rotary_frequencies && one_in(3)) {
        const ref_index batch = broadcastable(p.core.batch, 0);
        p.io.positions =
            integers(strided(random_index_dtype(), REF_AT(batch, p.core.queries)), 0, 5000);
        describe_tensor("positions", p.io.positions);
    }
    return p;
}

static mha_tensor *projected(const problem *core, int64_t length, int64_t width) {
    return strided(core->dtype, REF_AT(core->batch, length, width));
}

layer_call blank_layer_call(const layer_problem *p, bool training) {
    const problem *core = &p->core;
    layer_call call = {p->io, core->options};
    call.io.y = projected(core, core->queries, p->layer.output.weight->shape[0]);
    if (training) {
        call.io.saved_q = projected(core, core->queries, core->heads * core->dim);
        call.io.saved_k = projected(core, core->keys, core->kv_heads * core->dim);
        call.io.saved_v = projected(core, core->keys, core->kv_heads * core->value_dim);
        call.io.saved_heads = projected(core, core->queries, core->heads * core->value_dim);
        call.options.normalizer = per_query(core, accumulator_of(core->dtype), 2);
    }
    return call;
}

layer_call run_layer(const layer_problem *p, bool training) {
    const layer_call call = blank_layer_call(p, training);
    CHECK_OK(mha_layer_forward(&p->layer, &call.io, &call.options));
    return call;
}

const char *const layer_gradient_names[LAYER_GRADIENTS] = {
    "dx",   "dkey_input", "dvalue_input", "dW_q", "db_q",  "dW_k",  "db_k",
    "dW_v", "db_v",       "dW_o",         "db_o", "dmask", "dsinks"};

const mha_tensor **layer_gradient(mha_layer_gradients *gradients, int n) {
    mha_layer_gradients *g = gradients;
    const mha_tensor **places[LAYER_GRADIENTS] = {
        &g->x,           &g->key_input, &g->value_input,  &g->query.weight, &g->query.bias,
        &g->key.weight,  &g->key.bias,  &g->value.weight, &g->value.bias,   &g->output.weight,
        &g->output.bias, &g->mask,      &g->sinks};
    return places[n];
}

mha_layer_gradients layer_gradients_like(mha_layer_gradients g,
                                         mha_tensor *(*make)(const mha_tensor *)) {
    for (int n = 0; n < LAYER_GRADIENTS; n++)
        *layer_gradient(&g, n) = make(*layer_gradient(&g, n));
    return g;
}

mha_layer_gradients layer_inputs(const layer_problem *p) {
    const mha_options *o = &p->core.options;
    return (mha_layer_gradients){
        .x = p->io.x,
        .key_input = p->io.key_input,
        .value_input = p->io.value_input,
        .query = p->layer.query,
        .key = p->layer.key,
        .value = p->layer.value,
        .output = p->layer.output,
        .mask = o->mask && o->mask->dtype != MHA_BOOL ? o->mask : nullptr,
        .sinks = o->sinks,
    };
}

mha_layer_gradients blank_layer_gradients(const layer_problem *p) {
    mha_layer_gradients g = layer_gradients_like(layer_inputs(p), blank_like);
    const mha_dtype accumulator = accumulator_of(p->core.dtype);
    const int64_t width = p->layer.output.weight->shape[0];
    g.y = noise(projected(&p->core, p->core.queries, width), 1 / sqrt((double)width));
    g.mask = g.mask ? strided(accumulator, ref_shape(g.mask, 0)) : nullptr;
    g.sinks = g.sinks ? strided(accumulator, ref_shape(g.sinks, 0)) : nullptr;
    return g;
}
