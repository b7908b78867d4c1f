/* One call of the layer after validation, as every back end sees it. Reads no tensor data. */
#ifndef MHA_LAYER_SHAPE_H
#define MHA_LAYER_SHAPE_H

#include "attention/range.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The four projections. Each turns an `input` into a `result`; attention lies between the results
 * of the first three and the input of the last. */
enum { MHA_QUERY, MHA_KEY, MHA_VALUE, MHA_OUT, MHA_PROJECTIONS };

typedef struct mha_layer_shape {
    mha_batch batch;
    mha_dtype dtype;
    int64_t heads, kv_heads, dim, value_dim;
    bool self_attention;
    int source[MHA_OUT]; /* the first projection that reads the same input */

    int64_t length[MHA_PROJECTIONS], in[MHA_PROJECTIONS], out[MHA_PROJECTIONS];
    mha_view weight[MHA_PROJECTIONS]; /* row and column axes */
    mha_view bias[MHA_PROJECTIONS];   /* a column axis */
    mha_view input[MHA_OUT], y;       /* batch, row and column axes, as all that follow */
    mha_view inner[MHA_PROJECTIONS];  /* q, k, v and the joined heads: given if they are saved */

    mha_view frequencies, positions; /* a column axis; batch and row axes */
    int64_t rotary_pairs;
    bool rotary_interleaved;
} mha_layer_shape;

/* Backward passes `with_y` as false. */
mha_status mha_layer_shape_init(mha_layer_shape *shape, const mha_layer *layer,
                                const mha_layer_io *io, bool with_y);

MHA_INLINE int64_t mha_inner_columns(const mha_layer_shape *shape, int which) {
    return which == MHA_OUT ? shape->in[which] : shape->out[which];
}

/* An inner tensor in memory of the back end's, with this many elements from row to row. */
mha_view mha_inner_view(const mha_layer_shape *shape, int which, char *data, int64_t row_stride);

/* An inner tensor, or its gradient, as the core's (..., heads, length, dim). Nothing is copied. */
mha_tensor mha_split_heads(const mha_layer_shape *shape, int which, const mha_view *inner);

/* The core's options: the caller's, with the defaults of self-attention. */
mha_options mha_core_options(const mha_layer_shape *shape, const mha_options *options);

/* mha_layer_gradients after validation. */
typedef struct mha_layer_gradient_views {
    mha_view y, input[MHA_OUT];
    mha_view weight[MHA_PROJECTIONS], bias[MHA_PROJECTIONS];
} mha_layer_gradient_views;

mha_status mha_layer_gradients_init(mha_layer_gradient_views *views, const mha_layer_shape *shape,
                                    const mha_layer_io *io, const mha_layer_gradients *gradients);

/* The two elements of a head that rotary pair `pair` turns:
 * (first, second) becomes (first cos - second sin, first sin + second cos). */
MHA_INLINE int64_t mha_rotary_first(const mha_layer_shape *shape, int64_t pair) {
    return shape->rotary_interleaved ? 2 * pair : pair;
}

MHA_INLINE int64_t mha_rotary_second(const mha_layer_shape *shape, int64_t pair) {
    return shape->rotary_interleaved ? 2 * pair + 1 : pair + shape->rotary_pairs;
}

#ifdef __cplusplus
}
#endif

#endif
