/* Finding a tile's keys or values, and making them an operand of a product. The common cases are
 * inline: for a small head, passing their results through memory costs a tenth of the time. */
#ifndef MHA_CPU_KEYS_H
#define MHA_CPU_KEYS_H

#include "cpu/panel.h"

/* Room for the addresses of a tile's rows. */
typedef struct mha_key_addresses {
    char *start[MHA_MAX_TILE_KEYS];
    double scales[MHA_MAX_TILE_KEYS];
} mha_key_addresses;

/* Lists the rows' addresses if they span pages, and says whether they do. */
bool mha_list_paged_keys(char **start, const mha_head *head, const mha_view *view, mha_range keys);
void mha_read_key_scales(mha_key_addresses *room, const mha_head *head, const mha_view *scales,
                         mha_range keys);

/* The rows of `keys` in k, v or a view like them. */
MHA_INLINE mha_rows mha_key_rows(mha_key_addresses *room, const mha_head *head,
                                 const mha_view *view, int64_t columns, mha_range keys) {
    const mha_problem *p = head->pass->problem;
    mha_rows rows = mha_view_rows(view, view->data, mha_range_length(keys), columns);
    if (rows.count <= 0)
        return rows;
    rows.first = mha_key_row(p, view, &head->sequence, head->kv_head, keys.begin);
    if (view->dtype == MHA_I8) {
        mha_read_key_scales(room, head, view == &p->k ? &p->k_scales : &p->v_scales, keys);
        rows.scales = room->scales;
    }
    if (p->block_table.given && mha_list_paged_keys(room->start, head, view, keys))
        rows.list = room->start;
    return rows;
}

/* Bytes of the buffer that the operands below may need. */
MHA_INLINE int64_t mha_key_buffer_bytes(const mha_pass *pass, int64_t columns) {
    return pass->tile_keys * mha_padded_stride(pass->kernels, columns) * pass->kernels->real_size;
}

/* Keys or values as the broadcast operand, summed along each row or else across the rows. They
 * are read in place if the dtype allows, unless `reused` often enough to repay a tidy copy. */
MHA_INLINE mha_operand mha_key_operand(const mha_pass *pass, const mha_rows *rows, bool across_rows,
                                       bool reused, void *buffer) {
    const mha_kernels *products = pass->products;
    const int64_t cell = products->real_size;
    const bool in_place = mha_rows_are_cells(products, rows) && !(products->paired && across_rows);
    /* Rows that lie a large power of two apart fall into few sets of the CPU's cache. */
    const bool scattered = rows->stride % (across_rows ? 512 : 1024) == 0;
    mha_operand operand = {rows->first, rows->stride, cell};
    if (!in_place || (reused && scattered)) {
        const int64_t stride = mha_padded_stride(
            products, across_rows ? rows->columns : mha_cells(products, rows->columns));
        (across_rows ? products->pack_stacked : products->pack_rows)(buffer, stride, rows);
        operand = (mha_operand){buffer, stride * cell, cell};
    }
    return across_rows ? (mha_operand){operand.cells, cell, operand.row} : operand;
}

/* The operand across the rows, fit to be loaded as whole vectors too. */
MHA_INLINE mha_operand mha_key_vectors(const mha_pass *pass, const mha_rows *rows, bool reused,
                                       void *buffer) {
    const mha_kernels *products = pass->products;
    const int64_t cell = products->real_size;
    const int64_t stride = mha_whole_vectors(products, rows->columns);
    const int64_t alignment = reused ? products->vector * cell : cell;
    const bool aligned = (((intptr_t)rows->first | rows->stride) & (alignment - 1)) == 0;
    if (!products->paired && mha_rows_are_cells(products, rows) && stride == rows->columns &&
        aligned && (!reused || rows->stride == stride * cell))
        return (mha_operand){rows->first, cell, rows->stride};
    products->pack_stacked(buffer, stride, rows);
    return (mha_operand){buffer, cell, stride * cell};
}

/* Bytes of the buffer below, for keys or values. */
int64_t mha_stream_buffer_bytes(const mha_pass *pass);

/* Makes keys or values fit the few-row kernels. Transposed ones are copied, not read by other
 * kernels, which would give other bits. */
MHA_INLINE void mha_key_streams(mha_rows *rows, const mha_pass *pass, void *buffer) {
    const mha_kernels *products = pass->products;
    if (!mha_lie_transposed(rows))
        return;
    const int64_t stride = mha_padded_stride(products, mha_cells(products, rows->columns));
    products->pack_rows(buffer, stride, rows);
    *rows = mha_buffer_rows(products, buffer, stride, rows->count, rows->columns);
    if (products->paired) {
        rows->dtype = MHA_BF16;
        rows->step = 2;
    }
}

/* The same operand, from `keys` keys further on. */
MHA_INLINE mha_operand mha_skip_keys(const mha_pass *pass, mha_operand operand, bool across_rows,
                                     int64_t keys) {
    operand.cells +=
        across_rows ? mha_cells(pass->products, keys) * operand.step : keys * operand.row;
    return operand;
}

#endif
