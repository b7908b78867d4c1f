#include "cpu/backward_layout.h"

#include "base/memory.h"
#include "cpu/keys.h"

void mha_backward_choose_tiles(mha_pass *pass) {
    /* A panel's rows are the depth of the products for dK and dV, which wants to be long; two
     * tiles have to share L1. Both figures set the bits, so neither may depend on the lengths. */
    pass->panel_rows = mha_max(pass->kernels->panel, 32);
    pass->tile_keys = 64;
    pass->prefetches = mha_repays_fetching(pass->problem, 2);
}

bool mha_sums_in_place(const mha_kernels *kernels, const mha_view *view, int64_t columns) {
    return view->dtype == kernels->real && view->column == kernels->real_size &&
           columns == mha_whole_vectors(kernels, columns) &&
           (uintptr_t)view->data % (uintptr_t)kernels->real_size == 0;
}

static int64_t sum_row_bytes(const mha_kernels *kernels, const mha_view *view, int64_t columns) {
    if (!view->given || mha_sums_in_place(kernels, view, columns))
        return 0;
    return mha_padded_stride(kernels, columns) * kernels->real_size;
}

int64_t mha_key_sum_bytes(const mha_backward_setup *setup, const mha_pass *pass, int64_t keys) {
    return mha_size_product(
        keys, sum_row_bytes(pass->kernels, &setup->gradients.k, pass->problem->dim) +
                  sum_row_bytes(pass->kernels, &setup->gradients.v, pass->problem->value_dim));
}

void mha_backward_lay_out(mha_backward_setup *setup, const mha_pass *pass, int64_t keys) {
    const mha_problem *p = pass->problem;
    const mha_kernels *kernels = pass->kernels;
    const int64_t row_bytes = pass->panel_rows * kernels->real_size;
    const int64_t dim = mha_padded_stride(kernels, p->dim);
    const int64_t value_dim = mha_padded_stride(kernels, p->value_dim);
    const int64_t panels = setup->block_rows / pass->panel_rows;
    mha_backward_setup *at = setup;
    at->bytes = at->panel_bytes = 0;
    at->queries = mha_reserve(&at->panel_bytes, p->dim, row_bytes);
    at->d_out = mha_reserve(&at->panel_bytes, p->value_dim, row_bytes);
    at->stacked_queries = mha_reserve(&at->panel_bytes, dim, row_bytes);
    at->stacked_d_out = mha_reserve(&at->panel_bytes, value_dim, row_bytes);
    at->d_queries = mha_reserve(&at->panel_bytes, p->dim, row_bytes);
    at->top = mha_reserve(&at->panel_bytes, 1, row_bytes);
    at->inverse = mha_reserve(&at->panel_bytes, 1, row_bytes);
    at->delta = mha_reserve(&at->panel_bytes, 1, row_bytes);
    at->scores = mha_reserve(&at->bytes, pass->tile_keys, row_bytes);
    at->d_scores = mha_reserve(&at->bytes, pass->tile_keys, row_bytes);
    at->spare = mha_reserve(&at->bytes, pass->tile_keys, row_bytes);
    at->slopes = mha_reserve(&at->bytes, pass->tile_keys, row_bytes);
    at->d_weights = mha_reserve(&at->bytes, pass->tile_keys, row_bytes);
    at->few_queries = mha_reserve(&at->bytes, dim, MHA_FEW_ROWS * kernels->real_size);
    at->per_panel = mha_reserve(&at->bytes, panels, at->panel_bytes);
    at->panels = mha_reserve(&at->bytes, panels, sizeof(mha_panel));
    at->keys = mha_reserve(&at->bytes, 1, mha_key_buffer_bytes(pass, p->dim));
    at->stacked_keys = mha_reserve(&at->bytes, 1, mha_key_buffer_bytes(pass, p->dim));
    at->values = mha_reserve(&at->bytes, 1, mha_key_buffer_bytes(pass, p->value_dim));
    at->key_sums = mha_reserve(&at->bytes, keys, sum_row_bytes(kernels, &at->gradients.k, p->dim));
    at->value_sums =
        mha_reserve(&at->bytes, keys, sum_row_bytes(kernels, &at->gradients.v, p->value_dim));
}
