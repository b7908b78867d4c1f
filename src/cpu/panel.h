/* A pass over a call, and the panels of query rows that it takes at a time.
 *
 * The rows of a KV head are numbered query * group + (head within the group), so the heads that
 * share keys lie side by side in a panel, and read those keys together. */
#ifndef MHA_CPU_PANEL_H
#define MHA_CPU_PANEL_H

#include "base/memory.h"
#include "cpu/mask.h"

/* A sequence with few rows cannot occupy many cores, so its keys are split instead: into chunks of
 * this many, or not at all if it is 0. The choice rests on the sequence alone, never on threads or
 * batch, which keeps the bits fixed. */
MHA_INLINE int64_t mha_chunk_keys(const mha_problem *p, int64_t queries, int64_t keys) {
    const int64_t rows = queries * p->group;
    /* Each chunk leaves its rows to be merged, so more rows need longer chunks. */
    const int64_t chunk = rows <= 64 ? 512 : mha_size_product(rows, p->kv_heads) <= 512 ? 1024 : 0;
    return keys > chunk ? chunk : 0;
}

/* What every task of a call reads. */
typedef struct mha_pass {
    const mha_problem *problem;
    const mha_kernels *kernels;
    const mha_kernels *products; /* for packing and multiplying: the same, or paired */
    mha_mask_index mask;
    int64_t panel_rows, tile_keys;
    bool prefetches;
    bool hides_pairs; /* a tile may hold hidden pairs, behind which NaN may lie */
} mha_pass;

mha_status mha_pass_init(mha_pass *pass, const mha_problem *problem, bool inspects);

/* For a pass over so many `copies` of q, k, v and out: their gradients are a second one. */
bool mha_repays_fetching(const mha_problem *p, int copies);

/* Under a causal mask the parts of a unit differ in work. If there are workers to spare, all units
 * should start with their heaviest. */
MHA_INLINE bool mha_heavy_parts_first(const mha_pass *pass, int64_t units, int workers) {
    return pass->hides_pairs && units < workers;
}

/* From the first key that any query of the sequence may see to the last. */
mha_range mha_keys_in_use(const mha_pass *pass, const mha_sequence *s);

/* One KV head of one sequence. */
typedef struct mha_head {
    const mha_pass *pass;
    mha_sequence sequence;
    int64_t kv_head;
} mha_head;

/* KV heads are numbered through the batch. */
MHA_INLINE mha_head mha_head_at(const mha_pass *pass, int64_t number) {
    const int64_t sequence = number / pass->problem->kv_heads;
    return (mha_head){pass, mha_sequence_at(pass->problem, sequence),
                      number - sequence * pass->problem->kv_heads};
}

MHA_INLINE int64_t mha_head_rows(const mha_head *head) {
    return head->sequence.queries * head->pass->problem->group;
}

/* Some rows of a head, over some of its keys. Rows before row 0 are left out. */
typedef struct mha_portion {
    mha_head head;
    mha_range rows, keys;
} mha_portion;

/* The keys that one row may see. */
mha_range mha_keys_of_row(const mha_head *head, int64_t row);

/* Whether a sequence takes the kernels of few_rows.h, whose scores have other bits. The number of
 * keys must not decide: backward may get a normalizer that was merged from parts of them. */
MHA_INLINE bool mha_has_few_rows(const mha_pass *pass, const mha_sequence *s) {
    const mha_problem *p = pass->problem;
    /* From 7 rows on a panel is quicker, unless it would have much to convert or to pair. */
    const bool copies = pass->products->paired ? p->dim > 64 : p->k.dtype != pass->kernels->real;
    return s->queries * p->group <= (copies ? MHA_FEW_ROWS : 6);
}

/* Where the grid of panels starts. If later rows see far more keys, it starts before row 0, so that
 * the panel with empty lanes is the first, which has the least to do. */
int64_t mha_panel_origin(const mha_head *head);

/* Describes the `rows` rows from `first` on. */
void mha_panel_init(mha_panel *panel, const mha_head *head, int64_t first, int64_t rows);

/* The same, once the caller has set `rows` and their entries in `head` and `query`. */
void mha_panel_describe(mha_panel *panel, const mha_head *head);

/* The tile that holds `key`, on a grid of `size` keys from `origin`, cut to the keys `seen`. */
MHA_INLINE mha_range mha_tile_around(int64_t key, int64_t origin, int64_t size, mha_range seen) {
    const int64_t begin = key - origin < size ? origin : key - (key - origin) % size;
    return mha_range_overlap((mha_range){begin, begin + size}, seen);
}

/* Whether some row's range ends inside the tile. */
MHA_INLINE bool mha_has_edge(const mha_tile *tile) {
    return tile->keys.begin < tile->panel->clear.begin || tile->keys.end > tile->panel->clear.end;
}

/* Paired keys always start on an even one, so that a pair is the same for every panel. */
MHA_INLINE mha_range mha_whole_cells(const mha_pass *pass, mha_range keys) {
    return (mha_range){pass->products->paired ? keys.begin & ~1 : keys.begin, keys.end};
}

/* The keys of `tile` that are worth scoring: maybe none. Pairs of keys stay whole. */
mha_range mha_panel_keys(const mha_panel *panel, const mha_head *head, mha_range tile);

/* `columns` of the panel's rows in a view like q or the mask, from `first_column` on. */
MHA_INLINE mha_rows mha_panel_columns(char **start, const mha_panel *panel, const mha_head *head,
                                      const mha_view *view, int64_t first_column, int64_t columns) {
    char *const origin = mha_query_row(head->pass->problem, view, &head->sequence, 0, 0) +
                         first_column * view->column;
    const int64_t head_stride = view->head;
    mha_rows rows =
        mha_view_rows(view, origin + panel->head[0] * head_stride + panel->query[0] * view->row,
                      panel->rows, columns);
    if (panel->consecutive)
        return rows;
    for (int64_t row = 0; row < rows.count; row++)
        start[row] = origin + panel->head[row] * head_stride + panel->query[row] * rows.stride;
    rows.list = start;
    return rows;
}

MHA_INLINE mha_rows mha_panel_rows(char **start, const mha_panel *panel, const mha_head *head,
                                   const mha_view *view, int64_t columns) {
    return mha_panel_columns(start, panel, head, view, 0, columns);
}

MHA_INLINE mha_rows mha_panel_key_columns(char **start, const mha_panel *panel,
                                          const mha_head *head, const mha_view *view,
                                          mha_range keys) {
    return mha_panel_columns(start, panel, head, view, head->sequence.first_key + keys.begin,
                             mha_range_length(keys));
}

#endif
