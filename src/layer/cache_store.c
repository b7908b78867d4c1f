/* Appending to the cache: converts or quantizes new keys and values into their pages. */
#include <float.h>
#include <math.h>

#include "base/status.h"
#include "cpu/float_state.h"
#include "layer/cache.h"

#define NONE MHA_NO_AXIS

mha_status mha_append_prepare(mha_append *append, mha_cache *cache, const mha_tensor *k,
                              const mha_tensor *v, const mha_tensor *counts, int threads) {
    MHA_REQUIRE(cache, "cache is missing");
    const mha_cache_config *c = &cache->config;
    MHA_TRY(mha_tensor_check(k, "k", 2, MHA_FLOATS));
    MHA_TRY(mha_tensor_check(v, "v", 2, MHA_FLOATS));
    const int64_t tokens = mha_tensor_extent(k, 1);
    const mha_batch batch = {.rank = 1, .count = c->sequences, .shape = {c->sequences}};
    mha_view list;
    append->cache = cache;
    MHA_TRY(mha_view_bind(&append->k, k, "k for this cache", &batch,
                          (mha_extents){c->kv_heads, tokens, c->dim}, MHA_FLOATS, MHA_EXACT_INPUT));
    MHA_TRY(mha_view_bind(&append->v, v, "v for this cache", &batch,
                          (mha_extents){c->kv_heads, tokens, c->value_dim}, MHA_FLOATS,
                          MHA_EXACT_INPUT));
    MHA_TRY(mha_view_bind(&list, counts, "counts", nullptr, (mha_extents){NONE, NONE, c->sequences},
                          MHA_INDICES, MHA_EXACT_INPUT));
    MHA_TRY(mha_check_indices(&list, c->sequences, "counts", 0, tokens));
    MHA_TRY(mha_kernels_for(mha_accumulator(c->dtype), &append->kernels));

    const int64_t heads = c->sequences * c->kv_heads;
    const double work = 16.0 * (double)heads * (double)tokens * (double)(c->dim + c->value_dim);
    append->team = mha_team_limit(mha_team_for(threads, work), heads);
    append->worker_bytes =
        mha_round_up(mha_max(c->dim, c->value_dim) * append->kernels->real_size, MHA_CACHE_LINE);
    int64_t bytes = 0;
    mha_reserve_workers(&bytes, append->team.workers, &append->worker_bytes);
    const int64_t lists = mha_reserve(&bytes, 2 * c->sequences, sizeof(int64_t));
    MHA_TRY(mha_scratch(MHA_SCRATCH_CACHE, bytes, &append->memory));
    append->before = (int64_t *)(append->memory + lists);
    append->counts = append->before + c->sequences;
    for (int64_t i = 0; i < c->sequences; i++) {
        append->before[i] = cache->lengths[i];
        append->counts[i] = list.given ? mha_list_at(&list, i) : tokens;
    }
    return mha_append_check_room(append);
}

/* Spreads a row's range over [-127, 127]. A row with NaN or Inf gets NaN for its scale. */
static float quantize(int8_t *to, const float *values, uint32_t count) {
    /* Magnitudes order as their bits do, with NaN on top. */
    uint32_t largest_bits = 0;
    for (int64_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, &values[i], sizeof bits);
        bits &= 0x7fffffffU;
        largest_bits = bits > largest_bits ? bits : largest_bits;
    }
    float largest;
    memcpy(&largest, &largest_bits, sizeof largest);
    if (!(largest <= FLT_MAX) || largest < 256 * FLT_MIN) {
        memset(to, 0, count);
        return largest <= FLT_MAX ? 0 : NAN;
    }
    const float steps = 127 / largest;
    for (int64_t i = 0; i < count; i++)
        to[i] = (int8_t)(values[i] * steps + copysignf(0.5F, values[i]));
    return largest / 127;
}

static void store_row(const mha_append *append, const mha_tensor *pool, const mha_tensor *scales,
                      int64_t row, char *from, const mha_view *view, void *reals) {
    const int64_t columns = pool->shape[3];
    const int64_t size = mha_element_size(pool->dtype);
    char *to = (char *)pool->data + row * columns * size;
    if (view->dtype == pool->dtype && view->column == size) {
        memmove(to, from, (size_t)(columns * size));
        return;
    }
    const mha_rows given = mha_view_rows(view, from, 1, columns);
    const mha_rows stored = {
        .first = to, .count = 1, .columns = columns, .step = size, .dtype = pool->dtype};
    append->kernels->pack_rows(reals, 0, &given);
    if (pool->dtype == MHA_I8)
        ((float *)scales->data)[row] = quantize((int8_t *)to, reals, (uint32_t)columns);
    else
        append->kernels->store_rows(&stored, reals, 0, nullptr);
}

static void store_head(void *argument, int64_t task, int worker) {
    const mha_append *append = argument;
    const mha_cache *cache = append->cache;
    const mha_cache_config *c = &cache->config;
    const int64_t sequence = task / c->kv_heads;
    const int64_t head = task % c->kv_heads;
    const mha_view *const views[] = {&append->k, &append->v};
    const mha_tensor *const pools[] = {&cache->contents.k, &cache->contents.v};
    const mha_tensor *const scales[] = {&cache->contents.k_scales, &cache->contents.v_scales};
    for (int64_t token = 0; token < append->counts[sequence]; token++) {
        const int64_t key = append->before[sequence] + token;
        const int64_t page = cache->table[sequence * cache->width + key / c->page_size];
        const int64_t row = (page * c->kv_heads + head) * c->page_size + key % c->page_size;
        for (int side = 0; side < 2; side++) {
            const mha_view *view = views[side];
            store_row(append, pools[side], scales[side], row,
                      view->data + sequence * view->batch[0] + head * view->head +
                          token * view->row,
                      view, append->memory + worker * append->worker_bytes);
        }
    }
}

void mha_append_store(const mha_append *append) {
    const mha_cache_config *c = &append->cache->config;
    mha_parallel(append->team, c->sequences * c->kv_heads, store_head, (void *)append);
}

static mha_status append_tokens(mha_cache *cache, const mha_tensor *k, const mha_tensor *v,
                                const mha_tensor *counts) {
    mha_append append;
    MHA_TRY(mha_append_prepare(&append, cache, k, v, counts, 0));
    mha_append_claim(&append);
    mha_append_store(&append);
    return MHA_OK;
}

mha_status mha_cache_append(mha_cache *cache, const mha_tensor *k, const mha_tensor *v,
                            const mha_tensor *counts) {
    MHA_RETURN_WITH_FLOAT_STATE(append_tokens(cache, k, v, counts));
}
