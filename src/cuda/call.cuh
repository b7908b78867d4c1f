/* What the attention kernels are told, and the host functions that launch them. */
#pragma once

#include "attention/dropout.h"
#include "attention/range.h"
#include "cuda/element.cuh"
#include "cuda/views.cuh"

namespace mha::cuda {

constexpr int most_dim = 256;

/* How a launch deals work to blocks. A block takes `span` rows or keys of one KV head. */
struct Grid {
    int span;
    int tiles;  /* spans in a sequence, or in a whole packed batch */
    int slices; /* blocks that share a span, each for some columns of the result */
    int parts;  /* and each for some of the keys, when decoding */
};

struct Call {
    mha_problem problem;
    mha_gradient_views gradients;

    /* The options, in the form that the inner loops want. */
    float scale, softcap, inverse_softcap, dropout_gain;
    int32_t dropout_threshold;
    bool drops;
    int width; /* the larger dim, rounded up to 16 */

    /* Working memory. */
    mha_view cells;    /* what the mask does in each square of it: see walk.cuh */
    mha_view records;  /* backward: the Row of each query */
    mha_view partials; /* decoding: each query's result over each part of the keys */

    Grid grid;
    int32_t *fault;
};

/* Checks the arguments of a forward call, and fills a zeroed Call from them. */
mha_status describe_call(Call &call, const Queue &queue, const mha_tensor *q, const mha_tensor *k,
                         const mha_tensor *v, const mha_tensor *out, const mha_options *options);

/* The work of the two public calls, which the layer also uses. */
mha_status queue_attention(Queue &queue, const mha_tensor *q, const mha_tensor *k,
                           const mha_tensor *v, const mha_tensor *out, const mha_options *options);
mha_status queue_attention_backward(Queue &queue, const mha_tensor *q, const mha_tensor *k,
                                    const mha_tensor *v, const mha_tensor *out,
                                    const mha_options *options, const mha_gradients *gradients);

/* Their steps, in order. */
mha_status survey_mask(Queue &queue, Call &call);
mha_status attend(Queue &queue, Call &call);
mha_status record_rows(Queue &queue, Call &call);
mha_status differentiate_queries(Queue &queue, Call &call);
mha_status differentiate_keys(Queue &queue, Call &call);
mha_status differentiate_mask(Queue &queue, Call &call);
mha_status differentiate_sinks(Queue &queue, Call &call);
mha_status check_indices(Queue &queue, Call &call);

} // namespace mha::cuda
