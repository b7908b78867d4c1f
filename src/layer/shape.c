#include "layer/shape.h"

#include "base/status.h"

#define NONE MHA_NO_AXIS

/* A tensor's name in messages, and that of its gradient. */
typedef const char *const names[2];
#define NAMES(name) {name, "the gradient of " name}

static names weight_names[] = {NAMES("query.weight"), NAMES("key.weight"), NAMES("value.weight"),
                               NAMES("output.weight")};
static names bias_names[] = {NAMES("query.bias"), NAMES("key.bias"), NAMES("value.bias"),
                             NAMES("output.bias")};
static names input_names[] = {NAMES("x"), NAMES("key_input"), NAMES("value_input")};
static const char *const saved_names[] = {"saved_q", "saved_k", "saved_v", "saved_heads"};

static mha_status bind_tokens(mha_view *view, const mha_tensor *tensor, const char *name,
                              const mha_layer_shape *s, int which, int64_t columns,
                              mha_dtypes dtypes, mha_role role) {
    return mha_view_bind(view, tensor, name, &s->batch,
                         (mha_extents){NONE, s->length[which], columns}, dtypes, role);
}

static mha_status bind_projection(mha_view *weight, mha_view *bias, const mha_projection *given,
                                  const mha_layer_shape *s, int which, mha_role role) {
    const bool is_gradient = role == MHA_OUTPUT;
    MHA_TRY(mha_view_bind(weight, given->weight, weight_names[which][is_gradient], nullptr,
                          (mha_extents){NONE, s->out[which], s->in[which]}, MHA_FLOATS, role));
    return mha_view_bind(bias, given->bias, bias_names[which][is_gradient], nullptr,
                         (mha_extents){NONE, NONE, s->out[which]}, MHA_FLOATS, role);
}

static mha_status bind_weights(mha_layer_shape *s, const mha_layer *layer) {
    const mha_projection *given[] = {&layer->query, &layer->key, &layer->value, &layer->output};
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        MHA_TRY(mha_tensor_check(given[which]->weight, weight_names[which][0], 2, MHA_FLOATS));
        s->out[which] = mha_tensor_extent(given[which]->weight, 1);
        s->in[which] = mha_tensor_extent(given[which]->weight, 0);
        MHA_TRY(bind_projection(&s->weight[which], &s->bias[which], given[which], s, which,
                                MHA_EXACT_INPUT));
    }
    const int64_t *out = s->out;
    s->heads = layer->heads;
    MHA_REQUIRE(s->heads > 0 && out[MHA_QUERY] > 0 && out[MHA_QUERY] % s->heads == 0,
                "query.weight has %" PRId64 " rows, which cannot be split into %" PRId64 " heads",
                out[MHA_QUERY], s->heads);
    s->dim = out[MHA_QUERY] / s->heads;
    s->kv_heads = out[MHA_KEY] / s->dim;
    MHA_REQUIRE(s->kv_heads > 0 && out[MHA_KEY] % s->dim == 0 && s->heads % s->kv_heads == 0,
                "key.weight has %" PRId64 " rows, but must hold heads of dim %" PRId64
                ", in a number that divides the %" PRId64 " query heads",
                out[MHA_KEY], s->dim, s->heads);
    MHA_REQUIRE(out[MHA_VALUE] > 0 && out[MHA_VALUE] % s->kv_heads == 0,
                "value.weight has %" PRId64 " rows, which cannot be split into %" PRId64
                " KV heads",
                out[MHA_VALUE], s->kv_heads);
    s->value_dim = out[MHA_VALUE] / s->kv_heads;
    MHA_REQUIRE(s->in[MHA_OUT] == s->heads * s->value_dim,
                "output.weight has %" PRId64 " columns, but %" PRId64 " heads of dim %" PRId64
                " give %" PRId64,
                s->in[MHA_OUT], s->heads, s->value_dim, s->heads * s->value_dim);
    return MHA_OK;
}

static mha_status bind_inputs(mha_layer_shape *s, const mha_layer_io *io) {
    const mha_tensor *const given[] = {io->x, io->key_input, io->value_input};
    MHA_TRY(mha_tensor_check(io->x, "x", 2, MHA_FLOATS));
    MHA_TRY(mha_batch_of(&s->batch, io->x, "x", 2));
    s->dtype = io->x->dtype;
    s->self_attention = !io->key_input;
    for (int which = 0; which < MHA_OUT; which++) {
        const int source = which == 0 || given[which] ? which : s->source[which - 1];
        const char *name = input_names[source][0];
        s->source[which] = source;
        MHA_TRY(mha_tensor_check(given[source], name, 2, MHA_ONLY(s->dtype)));
        MHA_REQUIRE(mha_tensor_extent(given[source], 0) == s->in[which],
                    "%s has %" PRId64 " features, but %s takes %" PRId64, name,
                    mha_tensor_extent(given[source], 0), weight_names[which][0], s->in[which]);
        s->length[which] =
            which == MHA_VALUE ? s->length[MHA_KEY] : mha_tensor_extent(given[source], 1);
        MHA_TRY(bind_tokens(&s->input[which], given[source], name, s, which, s->in[which],
                            MHA_FLOATS, MHA_EXACT_INPUT));
    }
    s->length[MHA_OUT] = s->length[MHA_QUERY];
    return MHA_OK;
}

static mha_status bind_rotary(mha_layer_shape *s, const mha_layer *layer, const mha_layer_io *io) {
    const mha_tensor *frequencies = layer->rotary_frequencies;
    s->rotary_pairs = 0;
    s->rotary_interleaved = layer->rotary_interleaved;
    if (frequencies) {
        MHA_TRY(mha_tensor_check(frequencies, "rotary_frequencies", 1, MHA_FLOATS));
        s->rotary_pairs = mha_tensor_extent(frequencies, 0);
        MHA_REQUIRE(s->rotary_pairs <= s->dim / 2,
                    "rotary_frequencies has %" PRId64 " entries, but a head of dim %" PRId64
                    " has only %" PRId64 " pairs",
                    s->rotary_pairs, s->dim, s->dim / 2);
    }
    MHA_REQUIRE(!io->positions || frequencies, "positions needs rotary_frequencies");
    MHA_REQUIRE(!io->positions || s->self_attention,
                "positions is for self-attention, but key_input is given");
    MHA_TRY(mha_view_bind(&s->frequencies, frequencies, "rotary_frequencies", nullptr,
                          (mha_extents){NONE, NONE, s->rotary_pairs}, MHA_FLOATS, MHA_EXACT_INPUT));
    return bind_tokens(&s->positions, io->positions, "positions", s, MHA_QUERY, NONE, MHA_INDICES,
                       MHA_SHARED_INPUT);
}

mha_status mha_layer_shape_init(mha_layer_shape *shape, const mha_layer *layer,
                                const mha_layer_io *io, bool with_y) {
    MHA_REQUIRE(layer, "layer is missing");
    MHA_REQUIRE(io, "io is missing");
    MHA_CHECK_RESERVED(layer, "layer");
    MHA_CHECK_RESERVED(io, "io");
    MHA_TRY(bind_weights(shape, layer));
    MHA_TRY(bind_inputs(shape, io));
    MHA_TRY(bind_rotary(shape, layer, io));
    MHA_REQUIRE(io->y || !with_y, "y is missing");
    MHA_TRY(bind_tokens(&shape->y, with_y ? io->y : nullptr, "y", shape, MHA_OUT,
                        shape->out[MHA_OUT], MHA_ONLY(shape->dtype), MHA_OUTPUT));
    const mha_tensor *const saved[] = {io->saved_q, io->saved_k, io->saved_v, io->saved_heads};
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        MHA_REQUIRE(!saved[which] || !io->cache, "%s is for training, which takes no cache",
                    saved_names[which]);
        MHA_TRY(bind_tokens(&shape->inner[which], saved[which], saved_names[which], shape, which,
                            mha_inner_columns(shape, which), MHA_ONLY(shape->dtype), MHA_OUTPUT));
    }
    MHA_REQUIRE(io->cache || !io->counts, "counts needs a cache");
    MHA_REQUIRE(!io->cache || shape->self_attention,
                "a cache is for self-attention, but key_input is given");
    return MHA_OK;
}

mha_view mha_inner_view(const mha_layer_shape *shape, int which, char *data, int64_t row_stride) {
    const int64_t size = mha_element_size(shape->dtype);
    mha_view view = {.data = data,
                     .dtype = shape->dtype,
                     .given = true,
                     .row = row_stride * size,
                     .column = size};
    int64_t stride = shape->batch.count ? view.row * shape->length[which] : 0;
    for (int axis = shape->batch.rank; axis-- > 0; stride *= shape->batch.shape[axis])
        view.batch[axis] = stride;
    return view;
}

mha_tensor mha_split_heads(const mha_layer_shape *shape, int which, const mha_view *inner) {
    const int64_t size = mha_element_size(inner->dtype);
    const int64_t dim = which < MHA_VALUE ? shape->dim : shape->value_dim;
    const int rank = shape->batch.rank;
    mha_tensor tensor = {.data = inner->data, .dtype = inner->dtype, .rank = rank + 3};
    for (int axis = 0; axis < rank; axis++) {
        tensor.shape[axis] = shape->batch.shape[axis];
        tensor.strides[axis] = inner->batch[axis] / size;
    }
    tensor.shape[rank] = which == MHA_KEY || which == MHA_VALUE ? shape->kv_heads : shape->heads;
    tensor.shape[rank + 1] = shape->length[which];
    tensor.shape[rank + 2] = dim;
    tensor.strides[rank] = dim * inner->column / size;
    tensor.strides[rank + 1] = inner->row / size;
    tensor.strides[rank + 2] = inner->column / size;
    return tensor;
}

mha_options mha_core_options(const mha_layer_shape *shape, const mha_options *options) {
    static const int64_t own_key = 0;
    mha_options core = {};
    if (options)
        core = *options;
    if (shape->self_attention && !core.q_offset && !core.q_offsets)
        core.q_offset = &own_key;
    if (shape->self_attention && !core.kv_starts)
        core.kv_starts = core.q_starts;
    return core;
}

mha_status mha_layer_gradients_init(mha_layer_gradient_views *views, const mha_layer_shape *shape,
                                    const mha_layer_io *io, const mha_layer_gradients *gradients) {
    const mha_layer_gradients *g = gradients;
    MHA_REQUIRE(g, "gradients is missing");
    MHA_CHECK_RESERVED(g, "gradients");
    if (io->cache)
        return MHA_FAIL(MHA_UNSUPPORTED, "backward does not support a cache");
    MHA_REQUIRE(g->y, "the gradient of y is missing");
    MHA_TRY(bind_tokens(&views->y, g->y, "the gradient of y", shape, MHA_OUT, shape->out[MHA_OUT],
                        MHA_FLOATS, MHA_EXACT_INPUT));
    const mha_tensor *const inputs[] = {g->x, g->key_input, g->value_input};
    for (int which = 0; which < MHA_OUT; which++) {
        MHA_REQUIRE(!inputs[which] || shape->source[which] == which, "%s needs %s",
                    input_names[which][1], input_names[which][0]);
        MHA_TRY(bind_tokens(&views->input[which], inputs[which], input_names[which][1], shape,
                            which, shape->in[which], MHA_FLOATS, MHA_OUTPUT));
    }
    const mha_projection *given[] = {&g->query, &g->key, &g->value, &g->output};
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        MHA_REQUIRE(shape->inner[which].given, "backward needs the forward's %s",
                    saved_names[which]);
        MHA_TRY(bind_projection(&views->weight[which], &views->bias[which], given[which], shape,
                                which, MHA_OUTPUT));
    }
    return MHA_OK;
}
