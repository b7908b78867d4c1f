/* The attention core's entry points: what the GPU supports, and the order of the kernels. */
#include <algorithm>
#include <initializer_list>
#include <span>

#include "cuda/call.cuh"

namespace mha::cuda {

namespace {

struct NamedView {
    const mha_view &view;
    const char *name;
};

mha_status check_all_supported(std::initializer_list<NamedView> views) {
    for (const NamedView &named : views)
        MHA_TRY(check_supported(named.view, named.name));
    return MHA_OK;
}

mha_status check_problem(const mha_problem &p, const mha_options *options) {
    if (p.weights.given)
        return refuse("weights");
    if (options && options->statistics)
        return refuse("statistics");
    MHA_TRY(check_all_supported({{p.q, "q"},
                                 {p.k, "k"},
                                 {p.v, "v"},
                                 {p.out, "out"},
                                 {p.mask, "mask"},
                                 {p.lse, "lse"},
                                 {p.normalizer, "normalizer"},
                                 {p.q_offsets, "q_offsets"},
                                 {p.kv_lens, "kv_lens"},
                                 {p.q_starts, "q_starts"},
                                 {p.kv_starts, "kv_starts"},
                                 {p.alibi, "alibi"},
                                 {p.sinks, "sinks"},
                                 {p.gates, "gates"},
                                 {p.block_table, "block_table"}}));
    MHA_TRY(check_same_dtype(p.k, "k", p.dtype, "q"));
    if (p.dim > most_dim || p.value_dim > most_dim)
        return MHA_FAIL(MHA_UNSUPPORTED, "%s has dim %" PRId64 ", but the limit on CUDA is %d",
                        p.dim > most_dim ? "q" : "v", p.dim > most_dim ? p.dim : p.value_dim,
                        most_dim);
    if (p.queries * p.group > MHA_MAX_EXTENT)
        return MHA_FAIL(MHA_UNSUPPORTED,
                        "q has %" PRId64 " rows for each head of k, but the limit on CUDA is "
                        "%" PRId64,
                        p.queries * p.group, MHA_MAX_EXTENT);
    return MHA_OK;
}

mha_status check_gradients(const mha_problem &p, const mha_gradient_views &g) {
    MHA_TRY(check_all_supported({{g.out, "the gradient of out"},
                                 {g.lse, "the gradient of lse"},
                                 {g.q, "the gradient of q"},
                                 {g.k, "the gradient of k"},
                                 {g.v, "the gradient of v"},
                                 {g.mask, "the gradient of mask"},
                                 {g.sinks, "the gradient of sinks"}}));
    MHA_TRY(check_same_dtype(g.out, "the gradient of out", p.dtype, "q"));
    return g.mask.given && p.q_starts.given ? refuse("the gradient of mask with q_starts") : MHA_OK;
}

bool has_elements(const mha_tensor *tensor) {
    return tensor && !std::ranges::contains(std::span(tensor->shape, tensor->rank), 0);
}

} // namespace

mha_status describe_call(Call &call, const Queue &queue, const mha_tensor *q, const mha_tensor *k,
                         const mha_tensor *v, const mha_tensor *out, const mha_options *options) {
    const mha_problem &p = call.problem;
    MHA_TRY(mha_problem_init(&call.problem, q, k, v, out, options));
    MHA_TRY(check_problem(p, options));
    call.scale = static_cast<float>(p.scale);
    call.softcap = static_cast<float>(p.softcap);
    call.inverse_softcap = p.softcap > 0 ? static_cast<float>(1 / p.softcap) : 0;
    call.dropout_gain = static_cast<float>(mha_dropout_gain(p.dropout));
    call.dropout_threshold = mha_dropout_threshold(p.dropout);
    call.drops = p.dropout > 0;
    call.width = static_cast<int>(mha_round_up(mha_max(p.dim, p.value_dim), 16));
    call.fault = queue.context().fault;
    return MHA_OK;
}

mha_status queue_attention(Queue &queue, const mha_tensor *q, const mha_tensor *k,
                           const mha_tensor *v, const mha_tensor *out, const mha_options *options) {
    Call call{};
    MHA_TRY(describe_call(call, queue, q, k, v, out, options));
    for (const auto step : {survey_mask, attend, check_indices})
        MHA_TRY(step(queue, call));
    return MHA_OK;
}

mha_status queue_attention_backward(Queue &queue, const mha_tensor *q, const mha_tensor *k,
                                    const mha_tensor *v, const mha_tensor *out,
                                    const mha_options *options, const mha_gradients *gradients) {
    Call call{};
    MHA_TRY(describe_call(call, queue, q, k, v, out, options));
    MHA_TRY(mha_gradients_init(&call.gradients, &call.problem, gradients));
    MHA_TRY(check_gradients(call.problem, call.gradients));
    /* An empty view has no strides, so one that is summed would pass for a single element. */
    call.gradients.mask.given = has_elements(gradients->mask);
    call.gradients.sinks.given = has_elements(gradients->sinks);
    for (const auto step : {survey_mask, record_rows, differentiate_queries, differentiate_keys,
                            differentiate_mask, differentiate_sinks, check_indices})
        MHA_TRY(step(queue, call));
    return MHA_OK;
}

} // namespace mha::cuda

using mha::cuda::Queue;

mha_status mha_cuda_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                              const mha_tensor *out, const mha_options *options,
                              const mha_cuda_context *context) {
    return Queue::run(context,
                      [&](Queue &queue) { return queue_attention(queue, q, k, v, out, options); });
}

mha_status mha_cuda_attention_backward(const mha_tensor *q, const mha_tensor *k,
                                       const mha_tensor *v, const mha_tensor *out,
                                       const mha_options *options, const mha_gradients *gradients,
                                       const mha_cuda_context *context) {
    return Queue::run(context, [&](Queue &queue) {
        return queue_attention_backward(queue, q, k, v, out, options, gradients);
    });
}
