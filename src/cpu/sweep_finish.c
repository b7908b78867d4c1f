/* From a panel whose sweep is done to the caller's tensors. */
#include "attention/dropout.h"
#include "cpu/sweep.h"

bool mha_sweep_store(const mha_sweep *sweep, int64_t index, const mha_rows *rows) {
    const mha_kernels *kernels = sweep->own.head.pass->products;
    const char *outputs = mha_sweep_part(sweep, index, sweep->layout->outputs);
    if (sweep->row_outputs)
        return kernels->store_rows(rows, outputs, mha_whole_vectors(kernels, rows->columns),
                                   nullptr);
    return kernels->store_panel(rows, outputs, mha_sweep_panel(sweep, index)->lanes, nullptr);
}

void mha_sweep_close(const mha_sweep *sweep, int64_t index, double factors[MHA_MAX_LANES]) {
    const mha_problem *p = sweep->own.head.pass->problem;
    const mha_kernels *kernels = sweep->own.head.pass->kernels;
    const mha_panel *panel = mha_sweep_panel(sweep, index);
    const mha_softmax_state state = mha_sweep_state(sweep, index);
    void *sinks = p->sinks.given ? sweep->memory + sweep->layout->spare : nullptr;
    if (sinks) {
        char *start[MHA_MAX_LANES];
        const mha_rows logits = mha_panel_rows(start, panel, &sweep->own.head, &p->sinks, 1);
        kernels->pack_rows(sinks, 1,
                           &logits); /* each row overwrites the padding of the one before */
    }
    kernels->close_softmax(factors, &state, sinks, panel->lanes, mha_dropout_gain(p->dropout));
    for (int64_t row = 0; p->gates.given && row < panel->rows; row++)
        factors[row] *= panel->gate[row];
}

static void store_softmaxes(const mha_sweep *sweep, int64_t index) {
    const mha_problem *p = sweep->own.head.pass->problem;
    const mha_kernels *kernels = sweep->own.head.pass->kernels;
    const mha_sweep_layout *at = sweep->layout;
    const mha_panel *panel = mha_sweep_panel(sweep, index);
    char *start[MHA_MAX_LANES];
    if (p->normalizer.given) {
        const mha_rows rows = mha_panel_rows(start, panel, &sweep->own.head, &p->normalizer, 2);
        kernels->store_panel(&rows, mha_sweep_part(sweep, index, at->top),
                             mha_reals_in(kernels, at->sum - at->top), nullptr);
    }
    if (p->lse.given) {
        const mha_rows rows = mha_panel_rows(start, panel, &sweep->own.head, &p->lse, 1);
        for (int64_t row = 0; row < rows.count; row++) {
            const mha_softmax whole = mha_sweep_softmax(sweep, index, row);
            mha_store_number(mha_row_start(&rows, row), rows.dtype, whole.top + log(whole.sum));
        }
    }
}

bool mha_sweep_finish(const mha_sweep *sweep, int64_t index, void *context) {
    const mha_problem *p = sweep->own.head.pass->problem;
    alignas(MHA_CACHE_LINE) double factors[MHA_MAX_LANES];
    char *start[MHA_MAX_LANES];
    (void)context;
    mha_sweep_close(sweep, index, factors);
    store_softmaxes(sweep, index);
    if (!sweep->with_values)
        return true;
    mha_rows out = mha_panel_rows(start, mha_sweep_panel(sweep, index), &sweep->own.head, &p->out,
                                  p->value_dim);
    out.scales = factors;
    return mha_sweep_store(sweep, index, &out);
}
