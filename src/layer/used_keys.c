#include "layer/used_keys.h"

#include <math.h>

int64_t mha_list_used_keys(int64_t *rows, const mha_pass *pass) {
    const mha_problem *p = pass->problem;
    /* Faint keys are not hidden, and mha_confirm_mask() reads them. */
    if (p->q_starts.given || p->kv_starts.given || isfinite(pass->mask.faintness))
        return -1;
    int64_t count = 0;
    for (int64_t index = 0; index < p->batch.count; index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        const mha_range keys = mha_keys_in_use(pass, &s);
        if (mha_range_is_empty(keys))
            continue;
        /* Paired kernels read whole pairs. */
        for (int64_t key = keys.begin & ~1; key < mha_min(mha_round_up(keys.end, 2), s.keys); key++)
            rows[count++] = index * p->keys + key;
    }
    /* A product of their own packs the tokens again, and reads few of them as slowly as many. */
    const int64_t all = p->batch.count * p->keys;
    return all - count >= mha_max(all / 8, 16) ? count : -1;
}
