/* The layer: projections on cuBLAS, around the core, which reads their results where they lie. */
#include <array>
#include <cstdio>

#include "cuda/matmul.cuh"
#include "cuda/rotary.cuh"
#include "cuda/sum.cuh"

namespace mha::cuda {

namespace {

/* q, k, v and the joined heads, or their gradients; and the same with the heads split. */
using Inner = std::array<mha_view, MHA_PROJECTIONS>;
using Heads = std::array<mha_tensor, MHA_PROJECTIONS>;

constexpr const char *weight_names[] = {"query.weight", "key.weight", "value.weight",
                                        "output.weight"};
constexpr const char *bias_names[] = {"query.bias", "key.bias", "value.bias", "output.bias"};
constexpr const char *input_names[] = {"x", "key_input", "value_input"};

mha_status check_operand(const mha_layer_shape &s, const mha_view &view, const char *name) {
    MHA_TRY(check_supported(view, name));
    return check_same_dtype(view, name, s.dtype, "x");
}

mha_status describe_layer(mha_layer_shape &s, const Queue &queue, const mha_layer *layer,
                          const mha_layer_io *io, bool with_y) {
    MHA_TRY(mha_layer_shape_init(&s, layer, io, with_y));
    if (io->cache)
        return refuse("cache");
    const mha_cuda_context &context = queue.context();
    MHA_REQUIRE(context.cublas || context.measure_workspace, "the layer needs context->cublas");
    for (int which = 0; which < MHA_OUT; which++)
        MHA_TRY(check_supported(s.input[which], input_names[which]));
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        MHA_TRY(check_operand(s, s.weight[which], weight_names[which]));
        MHA_TRY(check_operand(s, s.bias[which], bias_names[which]));
    }
    MHA_TRY(check_supported(s.y, "y"));
    MHA_TRY(check_alignment(s.positions, "positions"));
    return check_alignment(s.frequencies, "rotary_frequencies");
}

mha_status check_gradient(const mha_view &view, const char *of) {
    char name[64];
    (void)std::snprintf(name, sizeof name, "the gradient of %s", of);
    return check_supported(view, name);
}

mha_status check_gradients(const mha_layer_shape &s, const mha_layer_gradient_views &g) {
    for (int which = 0; which < MHA_OUT; which++)
        MHA_TRY(check_gradient(g.input[which], input_names[which]));
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        MHA_TRY(check_gradient(g.weight[which], weight_names[which]));
        MHA_TRY(check_gradient(g.bias[which], bias_names[which]));
    }
    return check_operand(s, g.y, "the gradient of y");
}

/* The saved tensors, if they are wanted and given, and working memory for the others. */
Inner take_inner(Queue &queue, const mha_layer_shape &s, bool saved) {
    Inner inner;
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        const int64_t columns = mha_inner_columns(&s, which);
        const int64_t elements = mha_size_product(s.batch.count * s.length[which], columns);
        inner[which] =
            saved && s.inner[which].given
                ? s.inner[which]
                : mha_inner_view(&s, which, queue.take(elements, mha_element_size(s.dtype)),
                                 columns);
    }
    return inner;
}

Heads split_heads(const mha_layer_shape &s, const Inner &inner) {
    Heads heads;
    for (int which = 0; which < MHA_PROJECTIONS; which++)
        heads[which] = mha_split_heads(&s, which, &inner[which]);
    return heads;
}

/* The three matrices of a projection, result = input weight^T, or of their gradients. */
struct Projection {
    const mha_layer_shape &s;
    int which;

    Matrix input(const mha_view &view) const {
        return {view, s.batch, s.length[which], s.in[which]};
    }

    Matrix weight(const mha_view &view) const {
        return {view, no_batch, s.out[which], s.in[which]};
    }

    Matrix result(const mha_view &view) const {
        return {view, s.batch, s.length[which], s.out[which]};
    }

    mha_status forward(Queue &queue, const mha_view &x, const mha_view &y) const {
        Product product{};
        MHA_TRY(prepare_operand(queue, input(x), product.left));
        MHA_TRY(prepare_operand(queue, weight(s.weight[which]), product.right));
        product.right = product.right.transposed();
        return multiply(queue, result(y), &product, 1, s.bias[which]);
    }

    /* From dy: dweight = dy^T x, and dbias. Leaves in `to_input` the product dx = dy weight. */
    mha_status backward(Queue &queue, const mha_layer_gradient_views &g, const mha_view &x,
                        const mha_view &dy, Product &to_input) const {
        MHA_TRY(prepare_operand(queue, result(dy), to_input.left));
        MHA_TRY(prepare_operand(queue, weight(s.weight[which]), to_input.right));
        const Operand &given = to_input.left;
        if (g.weight[which].given) {
            Product to_weight = {given.transposed(), {}};
            MHA_TRY(prepare_operand(queue, input(x), to_weight.right));
            MHA_TRY(multiply(queue, weight(g.weight[which]), &to_weight, 1));
        }
        if (!g.bias[which].given)
            return MHA_OK;
        const int64_t size = mha_element_size(given.dtype);
        const mha_view rows = {
            given.data, given.dtype, true, 0, given.row_stride * size, given.column_stride * size,
            {}};
        return sum_terms(queue, {rows, given.rows, g.bias[which], {no_batch, 1}, 1, given.columns});
    }
};

mha_status queue_forward(Queue &queue, const mha_layer *layer, const mha_layer_io *io,
                         const mha_options *options) {
    mha_layer_shape s;
    MHA_TRY(describe_layer(s, queue, layer, io, true));
    const mha_options core = mha_core_options(&s, options);
    const Inner inner = take_inner(queue, s, true);
    const auto [q, k, v, out] = split_heads(s, inner);
    Call call{};
    MHA_TRY(describe_call(call, queue, &q, &k, &v, &out, &core));

    for (const int which : {MHA_QUERY, MHA_KEY, MHA_VALUE})
        MHA_TRY((Projection{s, which}.forward(queue, s.input[which], inner[which])));
    for (const int which : {MHA_QUERY, MHA_KEY})
        MHA_TRY(rotate(queue, call, s, which, inner[which], false));
    MHA_TRY(queue_attention(queue, &q, &k, &v, &out, &core));
    return Projection{s, MHA_OUT}.forward(queue, inner[MHA_OUT], s.y);
}

mha_status queue_backward(Queue &queue, const mha_layer *layer, const mha_layer_io *io,
                          const mha_options *options, const mha_layer_gradients *gradients) {
    mha_layer_shape s;
    mha_layer_gradient_views g;
    MHA_TRY(describe_layer(s, queue, layer, io, false));
    MHA_TRY(mha_layer_gradients_init(&g, &s, io, gradients));
    MHA_TRY(check_gradients(s, g));
    const mha_options core = mha_core_options(&s, options);
    const auto [q, k, v, out] = split_heads(s, take_inner(queue, s, true));
    Call call{};
    MHA_TRY(describe_call(call, queue, &q, &k, &v, &out, &core));

    const Inner d_inner = take_inner(queue, s, false);
    const Heads d_heads = split_heads(s, d_inner);
    const auto wanted = [&](int which) {
        const bool needed =
            g.input[s.source[which]].given || g.weight[which].given || g.bias[which].given;
        return needed ? &d_heads[which] : nullptr;
    };
    const mha_gradients of_core = {&d_heads[MHA_OUT], gradients->lse,   gradients->weights,
                                   wanted(MHA_QUERY), wanted(MHA_KEY),  wanted(MHA_VALUE),
                                   gradients->mask,   gradients->sinks, {}};

    Product to_inputs[MHA_PROJECTIONS];
    const Projection last{s, MHA_OUT};
    MHA_TRY(last.backward(queue, g, s.inner[MHA_OUT], g.y, to_inputs[MHA_OUT]));
    MHA_TRY(multiply(queue, last.input(d_inner[MHA_OUT]), &to_inputs[MHA_OUT], 1));
    MHA_TRY(queue_attention_backward(queue, &q, &k, &v, &out, &core, &of_core));

    for (const int which : {MHA_QUERY, MHA_KEY, MHA_VALUE}) {
        if (!wanted(which))
            continue;
        const Projection projection{s, which};
        if (which != MHA_VALUE)
            MHA_TRY(rotate(queue, call, s, which, d_inner[which], true));
        MHA_TRY(projection.backward(queue, g, s.input[which], d_inner[which], to_inputs[which]));

        /* Projections that read one input are neighbours, and the last sums their products. */
        const int source = s.source[which];
        if (g.input[source].given && (which == MHA_VALUE || s.source[which + 1] != source))
            MHA_TRY(multiply(queue, projection.input(g.input[source]), &to_inputs[source],
                             which - source + 1));
    }
    return MHA_OK;
}

} // namespace

} // namespace mha::cuda

using mha::cuda::Queue;

mha_status mha_cuda_layer_forward(const mha_layer *layer, const mha_layer_io *io,
                                  const mha_options *options, const mha_cuda_context *context) {
    return Queue::run(
        context, [&](Queue &queue) { return mha::cuda::queue_forward(queue, layer, io, options); });
}

mha_status mha_cuda_layer_backward(const mha_layer *layer, const mha_layer_io *io,
                                   const mha_options *options, const mha_layer_gradients *gradients,
                                   const mha_cuda_context *context) {
    return Queue::run(context, [&](Queue &queue) {
        return mha::cuda::queue_backward(queue, layer, io, options, gradients);
    });
}
