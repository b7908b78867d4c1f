/* The steps from a panel and a tile of keys to their scores, which forward, backward and inspection
 * share. */
#ifndef MHA_CPU_SCORES_H
#define MHA_CPU_SCORES_H

#include "cpu/panel.h"

/* Transposes the panel's queries into cells, for mha_score_panel(). */
void mha_pack_queries(void *cells, const mha_panel *panel, const mha_head *head);

/* Scaled dot products of a panel's queries with the keys of a [key][lane] tile, which start
 * `skipped` keys into `keys`. If it can, it adds the mask and raises `next_top`, unless that is
 * null, and says so in the tile. Meanwhile it fetches `prefetch`, whose last entry gives way to the
 * tile's part of a large mask. */
void mha_score_panel(mha_tile *tile, const mha_head *head, const mha_operand *keys, int64_t skipped,
                     const void *queries, void *next_top, const mha_rows prefetch[MHA_PREFETCHES]);

/* The same two steps for few rows and a [row][key] tile. */
void mha_pack_few_queries(void *cells, const mha_panel *panel, const mha_head *head);
void mha_score_few(const mha_tile *tile, const mha_head *head, const mha_rows *keys, int64_t ahead,
                   const void *queries);

/* Turns dot products into scores. `room` is as large as the tile; `slopes` is for backward. */
void mha_apply_rules(const mha_tile *tile, const mha_head *head, void *room, void *slopes);

/* A tile as an operand of a product that sums over keys; `room` holds it if
 * it has to be paired. */
const void *mha_stack_tile(const mha_pass *pass, const mha_tile *tile, const void *reals,
                           void *room);

#endif
