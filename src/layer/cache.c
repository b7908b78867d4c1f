#include "layer/cache.h"

#include "base/status.h"

#define NONE MHA_NO_AXIS

static mha_status check_size(const char *name, int64_t size, int64_t least) {
    MHA_REQUIRE(size >= least && size <= MHA_MAX_EXTENT,
                "%s is %" PRId64 ", but must be from %" PRId64 " to %" PRId64, name, size, least,
                MHA_MAX_EXTENT);
    return MHA_OK;
}

static mha_status complete_config(mha_cache_config *c) {
    MHA_CHECK_RESERVED(c, "config");
    MHA_REQUIRE(
        mha_element_size(c->dtype) && (MHA_ONLY(c->dtype) & (MHA_FLOATS | MHA_ONLY(MHA_I8))),
        "the cache's dtype is %s, but must be a float dtype or i8", mha_dtype_name(c->dtype));
    MHA_TRY(check_size("sequences", c->sequences, 0));
    MHA_TRY(check_size("kv_heads", c->kv_heads, 1));
    MHA_TRY(check_size("dim", c->dim, 1));
    MHA_TRY(check_size("capacity", c->capacity, 1));
    c->value_dim = c->value_dim ? c->value_dim : c->dim;
    c->page_size = c->page_size ? c->page_size : c->capacity;
    MHA_TRY(check_size("value_dim", c->value_dim, 1));
    MHA_TRY(check_size("page_size", c->page_size, 1));
    c->pages = c->pages ? c->pages : c->sequences * mha_ceil_div(c->capacity, c->page_size);
    return check_size("the number of pages", c->pages, 0);
}

mha_status mha_cache_create(const mha_cache_config *config, mha_cache **cache) {
    MHA_REQUIRE(config, "config is missing");
    MHA_REQUIRE(cache, "cache is missing");
    mha_cache_config c = *config;
    MHA_TRY(complete_config(&c));
    const int64_t width = mha_ceil_div(c.capacity, c.page_size);
    const int64_t size = mha_element_size(c.dtype);
    const int64_t rows = mha_size_product(c.pages, c.kv_heads * c.page_size);
    const bool scaled = c.dtype == MHA_I8;

    int64_t bytes = 0;
    mha_reserve(&bytes, 1, sizeof(mha_cache));
    const int64_t tables = mha_reserve(&bytes, 2 * c.sequences * width, sizeof(int32_t));
    const int64_t lengths = mha_reserve(&bytes, 2 * c.sequences, sizeof(int64_t));
    const int64_t books = mha_reserve(&bytes, 2 * c.pages, sizeof(int32_t));
    const int64_t k = mha_reserve(&bytes, rows, c.dim * size);
    const int64_t v = mha_reserve(&bytes, rows, c.value_dim * size);
    const int64_t k_scales = mha_reserve(&bytes, scaled ? rows : 0, sizeof(float));
    const int64_t v_scales = mha_reserve(&bytes, scaled ? rows : 0, sizeof(float));
    mha_block block;
    MHA_TRY(mha_block_allocate(&block, bytes, "the cache"));

    char *memory = block.data;
    mha_cache *made = (mha_cache *)memory;
    *made = (mha_cache){.config = c,
                        .block = block,
                        .width = width,
                        .table = (int32_t *)(memory + tables),
                        .spare_table = (int32_t *)(memory + tables) + c.sequences * width,
                        .lengths = (int64_t *)(memory + lengths),
                        .spare_lengths = (int64_t *)(memory + lengths) + c.sequences,
                        .holders = (int32_t *)(memory + books),
                        .free_pages = (int32_t *)(memory + books) + c.pages,
                        .free_count = c.pages};
    made->contents = (mha_cache_contents){
        MHA_TENSOR(memory + k, c.dtype, c.pages, c.kv_heads, c.page_size, c.dim),
        MHA_TENSOR(memory + v, c.dtype, c.pages, c.kv_heads, c.page_size, c.value_dim),
        MHA_TENSOR(scaled ? memory + k_scales : nullptr, MHA_F32, c.pages, c.kv_heads, c.page_size),
        MHA_TENSOR(scaled ? memory + v_scales : nullptr, MHA_F32, c.pages, c.kv_heads, c.page_size),
        MHA_TENSOR(made->table, MHA_I32, c.sequences, width),
        MHA_TENSOR(made->lengths, MHA_I64, c.sequences)};
    memset(made->table, 0xff, (size_t)(c.sequences * width) * sizeof *made->table);
    memset(made->lengths, 0, (size_t)c.sequences * sizeof *made->lengths);
    for (int64_t page = 0; page < c.pages; page++) {
        made->holders[page] = 0;
        made->free_pages[page] = (int32_t)(c.pages - 1 - page);
    }
    *cache = made;
    return MHA_OK;
}

void mha_cache_destroy(mha_cache *cache) {
    if (cache)
        mha_block_free(&cache->block);
}

const mha_cache_contents *mha_cache_view(const mha_cache *cache) {
    return cache ? &cache->contents : nullptr;
}

static int64_t pages_for(const mha_cache *cache, int64_t length) {
    return mha_ceil_div(length, cache->config.page_size);
}

static int32_t *slot_of(const mha_cache *cache, int64_t sequence, int64_t slot) {
    return cache->table + sequence * cache->width + slot;
}

static int32_t take_page(mha_cache *cache) {
    const int32_t page = cache->free_pages[--cache->free_count];
    cache->holders[page] = 1;
    return page;
}

static void shorten(mha_cache *cache, int64_t sequence, int64_t length) {
    for (int64_t slot = pages_for(cache, cache->lengths[sequence]);
         slot-- > pages_for(cache, length);) {
        int32_t *page = slot_of(cache, sequence, slot);
        if (--cache->holders[*page] == 0)
            cache->free_pages[cache->free_count++] = *page;
        *page = -1;
    }
    cache->lengths[sequence] = length;
}

/* Copies a list into `spare_lengths`, as it may be a view of the cache's own lengths. */
static mha_status read_list(mha_cache *cache, const mha_tensor *tensor, const char *name,
                            mha_role role, int64_t most) {
    MHA_REQUIRE(tensor, "%s is missing", name);
    const int64_t sequences = cache->config.sequences;
    mha_view list;
    MHA_TRY(mha_view_bind(&list, tensor, name, nullptr, (mha_extents){NONE, NONE, sequences},
                          MHA_INDICES, role));
    MHA_TRY(mha_check_indices(&list, sequences, name, 0, most));
    for (int64_t i = 0; i < sequences; i++)
        cache->spare_lengths[i] = mha_list_at(&list, i);
    return MHA_OK;
}

mha_status mha_cache_truncate(mha_cache *cache, const mha_tensor *lengths) {
    MHA_REQUIRE(cache, "cache is missing");
    MHA_TRY(read_list(cache, lengths, "lengths", MHA_BROADCAST_INPUT, cache->config.capacity));
    const int64_t *wanted = cache->spare_lengths;
    for (int64_t i = 0; i < cache->config.sequences; i++)
        MHA_REQUIRE(wanted[i] <= cache->lengths[i],
                    "lengths[%" PRId64 "] is %" PRId64 ", but that sequence has only %" PRId64
                    " tokens",
                    i, wanted[i], cache->lengths[i]);
    for (int64_t i = 0; i < cache->config.sequences; i++)
        shorten(cache, i, wanted[i]);
    return MHA_OK;
}

mha_status mha_cache_reorder(mha_cache *cache, const mha_tensor *sources) {
    MHA_REQUIRE(cache, "cache is missing");
    const int64_t sequences = cache->config.sequences;
    MHA_TRY(read_list(cache, sources, "sources", MHA_EXACT_INPUT, sequences - 1));
    const size_t row_bytes = (size_t)cache->width * sizeof *cache->table;
    /* The new holders come before the old ones leave, so that no page in use falls free. */
    for (int64_t i = 0; i < sequences; i++) {
        const int64_t source = cache->spare_lengths[i];
        memcpy(cache->spare_table + i * cache->width, slot_of(cache, source, 0), row_bytes);
        cache->spare_lengths[i] = cache->lengths[source];
        for (int64_t slot = 0; slot < pages_for(cache, cache->lengths[source]); slot++)
            cache->holders[*slot_of(cache, source, slot)]++;
    }
    for (int64_t i = 0; i < sequences; i++)
        shorten(cache, i, 0);
    memcpy(cache->table, cache->spare_table, (size_t)sequences * row_bytes);
    memcpy(cache->lengths, cache->spare_lengths, (size_t)sequences * sizeof *cache->lengths);
    return MHA_OK;
}

/* The slot of the page that a sequence writes to next. */
static int32_t *open_page(const mha_cache *cache, int64_t sequence) {
    return slot_of(cache, sequence, cache->lengths[sequence] / cache->config.page_size);
}

static bool continues_page(const mha_append *append, int64_t sequence) {
    const mha_cache *cache = append->cache;
    return append->counts[sequence] > 0 && cache->lengths[sequence] % cache->config.page_size != 0;
}

mha_status mha_append_check_room(const mha_append *append) {
    mha_cache *cache = append->cache;
    const int64_t sequences = cache->config.sequences;
    int64_t needed = 0;
    for (int64_t i = 0; i < sequences; i++) {
        const int64_t length = cache->lengths[i] + append->counts[i];
        if (length > cache->config.capacity)
            return MHA_FAIL(MHA_CACHE_FULL,
                            "the cache is full: sequence %" PRId64 " has %" PRId64
                            " tokens, and %" PRId64 " more would pass its capacity of %" PRId64,
                            i, cache->lengths[i], append->counts[i], cache->config.capacity);
        needed += pages_for(cache, length) - pages_for(cache, cache->lengths[i]);
    }
    /* Each writer but a page's last holder leaves with a copy: rehearse that, and undo it. */
    for (int64_t i = 0; i < sequences; i++)
        if (continues_page(append, i))
            needed += cache->holders[*open_page(cache, i)]-- > 1;
    for (int64_t i = 0; i < sequences; i++)
        if (continues_page(append, i))
            cache->holders[*open_page(cache, i)]++;
    if (needed > cache->free_count)
        return MHA_FAIL(MHA_CACHE_FULL,
                        "the cache is full: this append needs %" PRId64 " more pages, but %" PRId64
                        " of %" PRId64 " are free",
                        needed, cache->free_count, cache->config.pages);
    return MHA_OK;
}

static void copy_tokens(const mha_tensor *pool, int64_t to, int64_t from, int64_t tokens) {
    const int64_t size = mha_element_size(pool->dtype);
    for (int64_t head = 0; pool->data && head < pool->shape[1]; head++) {
        char *of_head = (char *)pool->data + head * pool->strides[1] * size;
        memcpy(of_head + to * pool->strides[0] * size, of_head + from * pool->strides[0] * size,
               (size_t)(tokens * pool->strides[2] * size));
    }
}

void mha_append_claim(const mha_append *append) {
    mha_cache *cache = append->cache;
    const mha_cache_contents *c = &cache->contents;
    for (int64_t i = 0; i < cache->config.sequences; i++) {
        int32_t *open = open_page(cache, i);
        if (continues_page(append, i) && cache->holders[*open] > 1) {
            const int32_t shared = *open;
            const mha_tensor *const pools[] = {&c->k, &c->v, &c->k_scales, &c->v_scales};
            cache->holders[shared]--;
            *open = take_page(cache);
            for (int pool = 0; pool < 4; pool++)
                copy_tokens(pools[pool], *open, shared,
                            cache->lengths[i] % cache->config.page_size);
        }
        const int64_t length = cache->lengths[i] + append->counts[i];
        for (int64_t slot = pages_for(cache, cache->lengths[i]); slot < pages_for(cache, length);
             slot++)
            *slot_of(cache, i, slot) = take_page(cache);
        cache->lengths[i] = length;
    }
}

mha_status mha_cache_options(const mha_cache *cache, mha_options *options) {
    MHA_REQUIRE(cache, "cache is missing");
    MHA_REQUIRE(!options->kv_lens && !options->block_table && !options->k_scales &&
                    !options->v_scales && !options->kv_starts,
                "the cache knows where its keys lie: leave out kv_lens, kv_starts, block_table, "
                "k_scales and v_scales");
    const mha_cache_contents *c = &cache->contents;
    options->kv_lens = &c->lengths;
    options->block_table = &c->block_table;
    options->k_scales = c->k_scales.data ? &c->k_scales : nullptr;
    options->v_scales = c->v_scales.data ? &c->v_scales : nullptr;
    return MHA_OK;
}

mha_status mha_cache_attention(const mha_cache *cache, const mha_tensor *q, const mha_tensor *out,
                               const mha_options *options) {
    mha_options over_cache = {};
    if (options)
        over_cache = *options;
    MHA_TRY(mha_cache_options(cache, &over_cache));
    return mha_attention(q, &cache->contents.k, out ? &cache->contents.v : nullptr, out,
                         &over_cache);
}
