/* The tiles and the working memory of a backward call. */
#ifndef MHA_CPU_BACKWARD_LAYOUT_H
#define MHA_CPU_BACKWARD_LAYOUT_H

#include "cpu/panel.h"

/* What all tasks share. Offsets are bytes in one worker's memory. */
typedef struct mha_backward_setup {
    mha_gradient_views gradients;
    double *sink_terms; /* each row's part of the gradient of its sink */
    bool careful;
    int64_t block_rows; /* a block of panels shares each tile of keys */

    int64_t bytes;
    int64_t panels, scores, d_scores, spare, slopes, d_weights, few_queries;
    int64_t keys, stacked_keys, values, key_sums, value_sums;
    int64_t per_panel, panel_bytes; /* where the panels' own parts start, and the size of each */
    int64_t queries, d_out, stacked_queries, stacked_d_out, d_queries, top, inverse, delta;
} mha_backward_setup;

/* Sets `panel_rows` and `tile_keys`. */
void mha_backward_choose_tiles(mha_pass *pass);

/* A gradient of reals in whole vectors can hold its own sums. */
bool mha_sums_in_place(const mha_kernels *kernels, const mha_view *view, int64_t columns);

/* The memory that a worker needs for the gradients of this many keys and values. */
int64_t mha_key_sum_bytes(const mha_backward_setup *setup, const mha_pass *pass, int64_t keys);

/* Sets the offsets, for tasks that own up to `keys` keys. */
void mha_backward_lay_out(mha_backward_setup *setup, const mha_pass *pass, int64_t keys);

MHA_INLINE double *mha_sink_term(const mha_backward_setup *setup, const mha_problem *p,
                                 const mha_sequence *s, int64_t head, int64_t query) {
    const int64_t entry = p->q_starts.given ? 0 : s->index;
    return setup->sink_terms + (entry * p->heads + head) * p->queries + s->first_query + query;
}

#endif
