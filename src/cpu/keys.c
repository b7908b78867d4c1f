#include "cpu/keys.h"

static void list_keys(char **start, const mha_head *head, const mha_view *view, mha_range keys) {
    const mha_problem *p = head->pass->problem;
    for (int64_t key = keys.begin; key < keys.end;) {
        const int64_t end = p->block_table.given
                                ? mha_min(key + p->page_size - key % p->page_size, keys.end)
                                : keys.end;
        char *const first = mha_key_row(p, view, &head->sequence, head->kv_head, key);
        const int64_t stride = view->row;
        for (int64_t i = 0; i < end - key; i++)
            start[key - keys.begin + i] = first + i * stride;
        key = end;
    }
}

bool mha_list_paged_keys(char **start, const mha_head *head, const mha_view *view, mha_range keys) {
    const int64_t page_size = head->pass->problem->page_size;
    if (keys.begin % page_size + mha_range_length(keys) <= page_size)
        return false;
    list_keys(start, head, view, keys);
    return true;
}

void mha_read_key_scales(mha_key_addresses *room, const mha_head *head, const mha_view *scales,
                         mha_range keys) {
    list_keys(room->start, head, scales, keys);
    for (int64_t i = 0; i < mha_range_length(keys); i++) {
        float scale;
        memcpy(&scale, room->start[i], sizeof scale);
        room->scales[i] = scale;
    }
}

int64_t mha_stream_buffer_bytes(const mha_pass *pass) {
    const mha_problem *p = pass->problem;
    const mha_rows keys = mha_view_rows(&p->k, nullptr, MHA_MAX_TILE_KEYS, p->dim);
    const mha_rows values = mha_view_rows(&p->v, nullptr, MHA_MAX_TILE_KEYS, p->value_dim);
    if (!mha_lie_transposed(&keys) && !mha_lie_transposed(&values))
        return 0;
    return MHA_MAX_TILE_KEYS * mha_padded_stride(pass->kernels, mha_max(p->dim, p->value_dim)) *
           pass->kernels->real_size;
}
