/* The definitions of the head statistics, from the sums that the kernels take over each row. */
#ifndef MHA_CPU_STATISTICS_H
#define MHA_CPU_STATISTICS_H

#include "attention/inspection.h"
#include "cpu/panel.h"

/* Rows are averaged in a step of their own, in order, so that threads cannot change the bits. */
typedef struct mha_row_statistics {
    double values[MHA_STAT_COUNT];
    bool applies[MHA_STAT_COUNT];
} mha_row_statistics;

/* A row's weight on a key, from its panel's [key][lane] weights; -0.0 if the key is hidden. */
MHA_INLINE double mha_kept_weight(const mha_head *head, const mha_panel *panel, const void *weights,
                                  int64_t row, int64_t key) {
    if (key < panel->seen.begin || key >= panel->seen.end)
        return -0.0;
    return mha_get_real(head->pass->kernels, weights, key * panel->lanes + row);
}

void mha_measures_start(mha_measures *measures, const mha_inspection *request, const mha_head *head,
                        const mha_panel *panel);
void mha_measures_next_tile(mha_measures *measures, const mha_inspection *request,
                            const mha_head *head, mha_range keys);

/* Fills the panel's entries in its KV head's `rows`, which lie as [head][query]. `inverse` holds
 * the reals 1 / sum of its softmaxes. */
void mha_measures_finish(mha_row_statistics *rows, const mha_measures *measures,
                         const mha_head *head, const mha_panel *panel, const void *weights,
                         const void *inverse);

/* Writes the means and the counts of one head's `rows`: `unit` is sequence * heads + head. */
void mha_average_statistics(const mha_inspection *request, const mha_problem *p,
                            const mha_row_statistics *rows, int64_t unit);

#endif
