/* Instantiates the templates for the vector header included before this one. The build names the
 * table KERNELS, and its sibling with unpaired cells UNPAIRED_KERNELS. A paired table holds only
 * the kernels that know about cells. */
#ifndef MHA_KERNELS_TABLE_H
#define MHA_KERNELS_TABLE_H

#include "cpu/kernels/few_dots.h"
#include "cpu/kernels/few_sums.h"
#include "cpu/kernels/gradient.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/softmax.h"
#include "cpu/kernels/store.h"
#if !PAIRED
#include "cpu/kernels/measure.h"
#include "cpu/kernels/rules.h"
#include "cpu/kernels/scan.h"
#include "cpu/kernels/statistics.h"
#endif

const mha_kernels KERNELS = {
    .real = REAL_DTYPE,
    .real_size = REAL_BYTES,
    .paired = PAIRED,
    .vector = LANES,
    .panel = (int64_t)PANEL_VECTORS * LANES,
    .unpaired = &UNPAIRED_KERNELS,
    .pack_rows = pack_rows,
    .pack_stacked = pack_stacked,
    .pack_panel = pack_panel,
#ifdef vec_broadcast_quad
    .pack_quads = pack_quads,
#endif
    .store_rows = store_rows,
    .store_panel = store_panel,
    .multiply = multiply,
    .peak_loop = peak_loop,
    .few_dots = few_dots,
    .few_sums = few_sums,
    .softmax_step = softmax_step,
    .softmax_gradient = softmax_gradient,
#if !PAIRED
    .add_rows = add_rows,
    .dot_rows = dot_rows,
    .close_softmax = close_softmax,
    .apply_rules = apply_rules,
    .drop = drop,
    .multiply_elements = multiply_elements,
    .normalize = normalize,
    .strongest = strongest,
    .define_statistics = define_statistics,
    .add_statistics = add_statistics,
    .largest_magnitude = largest_magnitude,
    .leading_run = leading_run,
    .trailing_run = trailing_run,
#endif
};

#endif
