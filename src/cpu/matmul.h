/* The projections and their gradients: y = x w^T + bias, on the attention's own micro-kernel. The
 * rows of x go across the lanes and w is broadcast from where it lies, so no packed copy of a
 * weight outlives the call. */
#ifndef MHA_CPU_MATMUL_H
#define MHA_CPU_MATMUL_H

#include "cpu/matrix.h"

constexpr int MHA_MAX_PARTS = 3;

/* Either several outputs of one x, y[i] = x[0] w[i]^T + bias[i], or one output of several terms,
 * y[0] = sum of x[i] w[i]^T. */
typedef struct mha_matmul {
    const mha_kernels *products;
    int threads;
    int terms, outputs;
    bool ignores_unused_x; /* NaN in x counts as 0 where w is 0; x is transposed */
    mha_matrix x[MHA_MAX_PARTS], w[MHA_MAX_PARTS], y[MHA_MAX_PARTS];
    mha_view bias[MHA_MAX_PARTS];
} mha_matmul;

/* Allocates what mha_matmul_run() will need, which then cannot fail. */
mha_status mha_matmul_reserve(const mha_matmul *job);
void mha_matmul_run(const mha_matmul *job);

#endif
