/* The forward tile loop: some rows of one KV head pass over its keys, a tile at a time, keeping
 *
 *     top = max(score),   sum = sum of exp(score - top),   output = sum of exp(score - top) v
 *
 * Tiles lie on a fixed grid and a row meets only its own lane, so a row's bits do not depend on
 * which other rows share its sweep. */
#ifndef MHA_CPU_SWEEP_H
#define MHA_CPU_SWEEP_H

#include "cpu/panel.h"
#include "cpu/scalar_softmax.h"

/* Byte offsets in one worker's memory. */
typedef struct mha_sweep_layout {
    int64_t bytes;
    int64_t panels, scores, spare, keys, values;
    int64_t per_panel, panel_bytes; /* where the panels' own parts start, and the size of each */
    int64_t queries, outputs, top, next_top, sum, rescale; /* inside such a part */
} mha_sweep_layout;

mha_sweep_layout mha_sweep_layout_for(const mha_pass *pass, int64_t panels);

typedef struct mha_sweep {
    mha_portion own;
    const mha_portion *next; /* what the worker will most likely do next, or null */
    const mha_sweep_layout *layout;
    char *memory;
    int64_t panel_count;
    bool by_row;        /* one panel of few rows, whose scores lie as [row][key] */
    bool row_outputs;   /* outputs lie as [row][column], not [column][lane]. Set by the run */
    bool with_values;   /* false if only the softmax is wanted */
    bool careful;       /* keep NaN behind hidden pairs out, at some cost */
    char *kept;         /* null, or room for each panel's scores as [key][lane] */
    int64_t kept_bytes; /* for one panel */
} mha_sweep;

MHA_INLINE mha_panel *mha_sweep_panel(const mha_sweep *sweep, int64_t index) {
    return (mha_panel *)(sweep->memory + sweep->layout->panels) + index;
}

/* One of the parts that a panel has to itself, such as layout->outputs. */
MHA_INLINE char *mha_sweep_part(const mha_sweep *sweep, int64_t index, int64_t part) {
    return sweep->memory + sweep->layout->per_panel + index * sweep->layout->panel_bytes + part;
}

MHA_INLINE mha_softmax mha_sweep_softmax(const mha_sweep *sweep, int64_t index, int64_t row) {
    const mha_kernels *kernels = sweep->own.head.pass->kernels;
    return (mha_softmax){
        mha_get_real(kernels, mha_sweep_part(sweep, index, sweep->layout->top), row),
        mha_get_real(kernels, mha_sweep_part(sweep, index, sweep->layout->sum), row)};
}

MHA_INLINE mha_softmax_state mha_sweep_state(const mha_sweep *sweep, int64_t index) {
    const mha_sweep_layout *at = sweep->layout;
    return (mha_softmax_state){
        mha_sweep_part(sweep, index, at->top), mha_sweep_part(sweep, index, at->sum),
        mha_sweep_part(sweep, index, at->next_top), mha_sweep_part(sweep, index, at->rescale)};
}

void mha_sweep_make_panels(mha_sweep *sweep);

/* Takes a panel's results when its sweep is done, and returns whether they were all finite. */
typedef bool mha_sweep_result(const mha_sweep *sweep, int64_t index, void *context);

/* Sweeps and hands over each panel. A NaN may have come from behind a mask, as 0 * NaN; then it
 * does both again, with care. */
void mha_sweep_run(mha_sweep *sweep, mha_sweep_result *take, void *context);

/* ---- sweep_finish.c ---- */

/* Stores a panel's outputs, each row times its scale if `rows` has them. */
bool mha_sweep_store(const mha_sweep *sweep, int64_t index, const mha_rows *rows);

/* Lets the sinks join a panel's softmaxes, and gives the factors that complete its outputs. The
 * panel's `rescale` then holds 1 / sum. */
void mha_sweep_close(const mha_sweep *sweep, int64_t index, double factors[MHA_MAX_LANES]);

/* The mha_sweep_result that closes a panel, and writes `out`, `lse` and `normalizer`. */
bool mha_sweep_finish(const mha_sweep *sweep, int64_t index, void *context);

#endif
