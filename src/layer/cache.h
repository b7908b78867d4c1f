/* The KV cache: cache.c keeps the pages' books, and cache_store.c fills them. */
#ifndef MHA_LAYER_CACHE_H
#define MHA_LAYER_CACHE_H

#include "base/memory.h"
#include "cpu/kernels.h"
#include "cpu/threads.h"

struct mha_cache {
    mha_cache_config config; /* with the defaults filled in */
    mha_cache_contents contents;
    mha_block block; /* holds this struct too */
    int64_t width;   /* of the block table */
    int32_t *table, *spare_table;
    int64_t *lengths, *spare_lengths;
    int32_t *holders; /* for each page, the sequences that use it */
    int32_t *free_pages;
    int64_t free_count;
};

/* An append takes three steps, prepare, claim and store, so that the layer can have all that may
 * fail behind it before the cache changes. */
typedef struct mha_append {
    mha_cache *cache;
    mha_view k, v;
    int64_t *before, *counts; /* for each sequence: its length, and the tokens that it takes */
    const mha_kernels *kernels;
    mha_team team;
    char *memory;
    int64_t worker_bytes;
} mha_append;

/* Checks and allocates; it does not read k or v. */
mha_status mha_append_prepare(mha_append *append, mha_cache *cache, const mha_tensor *k,
                              const mha_tensor *v, const mha_tensor *counts, int threads);

/* The part of that which concerns the pages. */
mha_status mha_append_check_room(const mha_append *append);

/* Gives each sequence pages of its own for its new tokens, and counts them as present. */
void mha_append_claim(const mha_append *append);

/* Converts the tokens into the room that was claimed. */
void mha_append_store(const mha_append *append);

/* Adds the cache's lengths, table and scales to options that must have none. */
mha_status mha_cache_options(const mha_cache *cache, mha_options *options);

#endif
