/* Feeds the kernels that measure each row, and averages the rows of a head. That is a step of its
 * own, in order, so that threads cannot change the bits. */
#ifndef MHA_CPU_STATISTICS_H
#define MHA_CPU_STATISTICS_H

#include "attention/inspection.h"
#include "cpu/panel.h"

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

/* A KV head's `rows` are reals, as [row][statistic], with -0.0 where a statistic does not apply. */
MHA_INLINE int64_t mha_statistics_bytes(const mha_pass *pass) {
    return mha_size_product(pass->problem->queries * pass->problem->group,
                            MHA_STAT_COUNT * pass->kernels->real_size);
}

/* Fills the panel's `rows`. `inverse` holds the reals 1 / sum of its softmaxes. */
void mha_measures_finish(void *rows, mha_measures *measures, const mha_head *head,
                         const mha_panel *panel, const void *weights, const void *inverse);

/* Writes the means and the counts of a head, which is `unit` = sequence * heads + head, from the
 * `rows` of its KV head. */
void mha_average_statistics(const mha_inspection *request, const mha_pass *pass, const void *rows,
                            int64_t unit);

#endif
