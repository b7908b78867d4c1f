/* The oracle: attention as the formula reads, in f64, with whole L x L matrices.
 *
 * Each function takes the arguments of its namesake in multihead.h and trusts them. Outputs may
 * have any dtype; give f64 for gradients, which are summed in place. It has no random generator:
 * with dropout, `keep` (..., heads, queries, keys) is nonzero where a weight survives, and is
 * otherwise null. It aborts when memory runs out. */
#ifndef MHA_REFERENCE_H
#define MHA_REFERENCE_H

#include "tensor.h"

#ifdef __cplusplus
extern "C" {
#endif

void ref_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                   const mha_tensor *out, const mha_options *options, const mha_tensor *keep);

void ref_attention_backward(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                            const mha_options *options, const mha_tensor *keep,
                            const mha_gradients *gradients);

/* Neither takes a cache, nor touches the saved tensors. */
void ref_layer_forward(const mha_layer *layer, const mha_layer_io *io, const mha_options *options,
                       const mha_tensor *keep);

void ref_layer_backward(const mha_layer *layer, const mha_layer_io *io, const mha_options *options,
                        const mha_tensor *keep, const mha_layer_gradients *gradients);

#ifdef __cplusplus
}
#endif

#endif
