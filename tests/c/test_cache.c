/* The KV cache. */
#include "support/support.h"

#include <stdio.h>

/* A cache beside plain arrays of what it should hold. */
typedef struct model {
    mha_cache *cache;
    mha_cache_config config;
    mha_dtype dtype; /* of the queries, and of the tokens appended */
    mha_tensor *k, *v, *lengths;
} model;

static mha_cache *create(mha_cache_config config) {
    mha_cache *cache;
    CHECK_OK(mha_cache_create(&config, &cache));
    return cache;
}

static model random_model() {
    model m = {.dtype = random_float_dtype()};
    mha_cache_config *c = &m.config;
    c->sequences = random_between(1, 4);
    c->kv_heads = random_between(1, 2);
    c->dim = PICK(1, 6, 16, 33);
    c->value_dim = one_in(2) ? c->dim : PICK(3, 16);
    c->capacity = random_between(1, 60);
    c->page_size = PICK(0, 1, 3, 8, 16);
    c->pages = c->page_size && one_in(3) ? random_between(1, 12) : 0;
    c->dtype = one_in(4) ? MHA_I8 : m.dtype;
    m.cache = create(*c);
    m.k = dense(m.dtype, SHAPE(c->sequences, c->kv_heads, c->capacity, c->dim));
    m.v = dense(m.dtype, SHAPE(c->sequences, c->kv_heads, c->capacity, c->value_dim));
    m.lengths = filled(dense(MHA_I64, SHAPE(c->sequences)), 0);
    describe_tensor("contents", m.k);
    describe_tensor("pool", &mha_cache_view(m.cache)->k);
    return m;
}

static int64_t entry(const mha_tensor *list, int64_t s) {
    return (int64_t)ref_get(list, REF_INDEX(s));
}

static mha_tensor *tokens_of(const mha_tensor *tensor, int64_t s, int64_t start, int64_t count) {
    return slice(slice(tensor, 0, s, 1), 2, start, count);
}

static void append(const model *m) {
    const mha_cache_config *c = &m->config;
    const int64_t tokens = one_in(2) ? 1 : random_between(0, c->capacity / 2 + 1);
    const ref_index rows = SHAPE(c->sequences, c->kv_heads, tokens);
    const mha_tensor *k = noise(strided(m->dtype, REF_AT(rows, c->dim)), 1);
    const mha_tensor *v = noise(strided(m->dtype, REF_AT(rows, c->value_dim)), 1);
    const bool ragged = one_in(2);
    const mha_tensor *counts =
        integers(strided(random_index_dtype(), SHAPE(c->sequences)), ragged ? 0 : tokens, tokens);
    describe_tensor("append", counts);

    bool fits = true;
    for (int64_t s = 0; s < c->sequences; s++)
        fits = fits && entry(m->lengths, s) + entry(counts, s) <= c->capacity;
    const mha_status status = mha_cache_append(m->cache, k, v, ragged ? counts : nullptr);
    if (!fits || (c->pages && status != MHA_OK)) {
        CHECK_FAILS(status, MHA_CACHE_FULL, "");
        return;
    }
    CHECK_OK(status);
    for (int64_t s = 0; s < c->sequences; s++) {
        const int64_t start = entry(m->lengths, s), count = entry(counts, s);
        copied(tokens_of(m->k, s, start, count), tokens_of(k, s, 0, count));
        copied(tokens_of(m->v, s, start, count), tokens_of(v, s, 0, count));
        ref_add(m->lengths, REF_INDEX(s), (double)count);
    }
}

static void shorten(const model *m) {
    for (int64_t s = 0; s < m->config.sequences; s++)
        if (one_in(2))
            ref_set(m->lengths, REF_INDEX(s), (double)random_between(0, entry(m->lengths, s)));
    describe_tensor("truncate", m->lengths);
    CHECK_OK(mha_cache_truncate(m->cache, m->lengths));
}

static mha_tensor *reordered(const mha_tensor *tensor, const mha_tensor *sources) {
    mha_tensor *result = blank_like(tensor);
    for (int64_t s = 0; s < tensor->shape[0]; s++)
        copied(slice(result, 0, s, 1), slice(tensor, 0, entry(sources, s), 1));
    return result;
}

static void reorder(model *m) {
    const int64_t sequences = m->config.sequences;
    const mha_tensor *sources =
        integers(strided(random_index_dtype(), SHAPE(sequences)), 0, sequences - 1);
    describe_tensor("reorder", sources);
    CHECK_OK(mha_cache_reorder(m->cache, sources));
    m->k = reordered(m->k, sources);
    m->v = reordered(m->v, sources);
    m->lengths = reordered(m->lengths, sources);
}

static void check_stored(const model *m, const mha_tensor *pool, const mha_tensor *scales,
                         const mha_tensor *expected) {
    const mha_tensor *table = &mha_cache_view(m->cache)->block_table;
    const int64_t page_size = pool->shape[2];
    for (int64_t s = 0; s < m->config.sequences; s++)
        REF_EACH (n, SHAPE(m->config.kv_heads, entry(m->lengths, s), pool->shape[3])) {
            const int64_t h = n.at[0], j = n.at[1], c = n.at[2];
            const int64_t page = (int64_t)ref_get(table, REF_INDEX(s, j / page_size));
            const ref_index row = REF_INDEX(page, h, j % page_size);
            const double scale = scales->data ? ref_get(scales, row) : 1;
            const double error =
                ref_get(pool, REF_AT(row, c)) * scale - ref_get(expected, REF_INDEX(s, h, j, c));
            CHECK(fabs(error) <= (scales->data ? 0.501 * scale : 0));
        }
}

static void check_attention(const model *m) {
    const mha_cache_config *c = &m->config;
    const mha_cache_contents *stored = mha_cache_view(m->cache);
    problem p =
        plain_problem(m->dtype, c->sequences, 2 * c->kv_heads, c->kv_heads, PICK(1, 9), 0, c->dim);
    p.value_dim = c->value_dim;
    p.options.causal = true;
    const forward got = blank_forward(&p, WITH_LSE);
    CHECK_OK(mha_cache_attention(m->cache, p.q, got.out, &got.options));

    p.k = view(&stored->k);
    p.v = view(&stored->v);
    p.options.block_table = &stored->block_table;
    p.options.kv_lens = &stored->lengths;
    p.options.k_scales = c->dtype == MHA_I8 ? &stored->k_scales : nullptr;
    p.options.v_scales = c->dtype == MHA_I8 ? &stored->v_scales : nullptr;
    const forward expected = reference_forward(&p, WITH_LSE, nullptr);
    check_forward(&p, &got, &expected);
}

RANDOM_TEST(any_series_of_changes, 60) {
    model m = random_model();
    const mha_cache_contents *stored = mha_cache_view(m.cache);
    for (int step = 0; step < 16; step++) {
        if (one_in(5))
            shorten(&m);
        else if (one_in(4))
            reorder(&m);
        else
            append(&m);
        check_same_bits("lengths", &stored->lengths, m.lengths);
        check_stored(&m, &stored->k, &stored->k_scales, m.k);
        check_stored(&m, &stored->v, &stored->v_scales, m.v);
    }
    check_attention(&m);
    mha_cache_destroy(m.cache);
}

static mha_cache_config config_for(const problem *p, mha_dtype dtype, int64_t page_size) {
    return (mha_cache_config){.sequences = p->batch.at[0],
                              .kv_heads = p->kv_heads,
                              .dim = p->dim,
                              .capacity = p->keys,
                              .page_size = page_size,
                              .dtype = dtype};
}

/* Runs a causal problem as a prefill of all but `steps` tokens, and then one token at a time. */
static const mha_tensor *generate(const problem *p, mha_cache_config config, int64_t steps) {
    mha_cache *cache = create(config);
    const mha_tensor *out = per_query(p, p->dtype, p->dim);
    for (int64_t start = 0, count = p->keys - steps; start < p->keys; start += count, count = 1) {
        CHECK_OK(mha_cache_append(cache, slice(p->k, 2, start, count), slice(p->v, 2, start, count),
                                  nullptr));
        CHECK_OK(mha_cache_attention(cache, slice(p->q, 2, start, count),
                                     slice(out, 2, start, count), &p->options));
    }
    mha_cache_destroy(cache);
    return out;
}

TEST(prefill_and_steps_equal_one_causal_pass) {
    const mha_dtype kinds[] = {MHA_F32, MHA_BF16, MHA_F16, MHA_F64, MHA_I8};
    for (int n = 0; n < COUNT_OF(kinds); n++) {
        const bool quantized = kinds[n] == MHA_I8;
        problem p = plain_problem(quantized ? MHA_F32 : kinds[n], 2, 4, 2, 90, 90, 24);
        p.options.causal = true;
        const forward expected = reference_forward(&p, 0, nullptr);
        for (int64_t page_size = 0; page_size <= 16; page_size += 16)
            check_close("out", generate(&p, config_for(&p, kinds[n], page_size), 30), expected.out,
                        quantized ? 2.0 / 254 : tolerance_for(p.dtype, 8), largest(expected.out));
    }
}

static double root_mean_square_error(const mha_tensor *got, const mha_tensor *expected) {
    double error = 0, size = 0;
    REF_EACH (index, ref_shape(got, 0)) {
        error += pow(ref_get(got, index) - ref_get(expected, index), 2);
        size += pow(ref_get(expected, index), 2);
    }
    return sqrt(error / size);
}

static mha_tensor *gaussian(mha_tensor *tensor) {
    REF_EACH (index, ref_shape(tensor, 0)) {
        const double radius = sqrt(-2 * log(1 - random_uniform(0, 1)));
        ref_set(tensor, index, radius * cos(random_uniform(0, 2 * M_PI)));
    }
    return tensor;
}

static const mha_tensor *attend_once(const problem *p, mha_cache_config config) {
    mha_cache *cache = create(config);
    const mha_tensor *out = per_query(p, p->dtype, p->dim);
    CHECK_OK(mha_cache_append(cache, p->k, p->v, nullptr));
    CHECK_OK(mha_cache_attention(cache, p->q, out, &p->options));
    mha_cache_destroy(cache);
    return out;
}

/* A row of 128 normal values peaks near 2.8, so rounding errs by 2.8 / 127 / sqrt(12) = 0.64% in
 * keys and in values: 0.9% together. */
TEST(the_error_of_int8_is_that_of_its_rounding) {
    const problem p = plain_problem(MHA_F32, 1, 32, 1, 1, 1024, 128);
    gaussian(p.q);
    gaussian(p.k);
    gaussian(p.v);
    const double error = root_mean_square_error(attend_once(&p, config_for(&p, MHA_I8, 0)),
                                                reference_forward(&p, 0, nullptr).out);
    printf("     int8 cache: relative RMS error %.2f%% (1,024 normal keys of dim 128)\n",
           100 * error);
    CHECK(error < 0.011);
}

TEST(int8_keeps_zero_rows_and_passes_on_nan) {
    const problem p = plain_problem(MHA_F32, 2, 1, 1, 1, 3, 8);
    filled(p.k, 0);
    filled(p.v, 0);
    ref_set(p.k, REF_INDEX(1, 0, 1, 5), NAN);
    const mha_tensor *out = attend_once(&p, config_for(&p, MHA_I8, 0));
    check_all_near("out", slice(out, 0, 0, 1), 0, 0);
    check_all_near("out", slice(out, 0, 1, 1), NAN, 0);
}

RANDOM_TEST(the_capacity_does_not_change_the_bits, 12) {
    const int64_t queries = PICK(1, 1, 4, 20, 70), keys = PICK(70, 511, 513, 1500, 2100);
    problem p = plain_problem(random_float_dtype(), 1, 2, 1, queries, keys, 16);
    p.options.causal = true;
    const mha_dtype stored = one_in(4) ? MHA_I8 : p.dtype;
    mha_cache_config config = config_for(&p, stored, PICK(0, 0, 16, 256));
    const mha_tensor *tight = attend_once(&p, config);
    config.capacity = keys + PICK(1, 700, 40000);
    check_same_bits("out", attend_once(&p, config), tight);
}

TEST(unused_slots_may_hold_nan) {
    const problem p = plain_problem(MHA_F32, 1, 2, 1, 1, 40, 16);
    mha_cache *cache = create(config_for(&p, MHA_F32, 16));
    const mha_tensor *garbage = filled(blank_like(p.k), NAN);
    CHECK_OK(mha_cache_append(cache, garbage, garbage, nullptr));
    CHECK_OK(mha_cache_truncate(cache, LIST(MHA_I32, 0)));
    CHECK_OK(mha_cache_append(cache, p.k, p.v, LIST(MHA_I32, 21)));
    const forward got = blank_forward(&p, 0);
    CHECK_OK(mha_cache_attention(cache, p.q, got.out, nullptr));
    mha_cache_destroy(cache);

    problem shorter = p;
    shorter.options.kv_lens = LIST(MHA_I32, 21);
    const forward expected = reference_forward(&shorter, 0, nullptr);
    check_forward(&p, &got, &expected);
}

TEST(a_shared_prefix_is_stored_once) {
    const problem p = plain_problem(MHA_F32, 4, 1, 1, 1, 64, 8);
    mha_cache_config config = config_for(&p, MHA_F32, 8);
    config.pages = 4 + 4; /* the prefix, and one page for each sequence */
    mha_cache *cache = create(config);
    CHECK_OK(mha_cache_append(cache, p.k, p.v, LIST(MHA_I32, 35, 0, 0, 0)));
    CHECK_OK(mha_cache_reorder(cache, LIST(MHA_I32, 0, 0, 0, 0)));
    CHECK_OK(mha_cache_append(cache, p.k, p.v, LIST(MHA_I32, 5, 5, 5, 5)));
    CHECK_FAILS(mha_cache_append(cache, p.k, p.v, LIST(MHA_I32, 1, 0, 0, 0)), MHA_CACHE_FULL,
                "page");
    check_all_near("lengths", &mha_cache_view(cache)->lengths, 40, 0);
    mha_cache_destroy(cache);
}

TEST(packed_queries_attend_to_their_own_sequences) {
    problem p = plain_problem(MHA_F32, 3, 2, 1, 12, 30, 8);
    mha_cache *cache = create(config_for(&p, MHA_F32, 8));
    const mha_tensor *lengths = LIST(MHA_I32, 30, 4, 17);
    CHECK_OK(mha_cache_append(cache, p.k, p.v, lengths));
    p.batch = SHAPE(1);
    p.q = slice(p.q, 0, 0, 1);
    p.options = (mha_options){.causal = true, .q_starts = LIST(MHA_I32, 0, 1, 1, 12)};
    const forward got = blank_forward(&p, WITH_LSE);
    CHECK_OK(mha_cache_attention(cache, p.q, got.out, &got.options));
    mha_cache_destroy(cache);

    p.options.kv_lens = lengths;
    const forward expected = reference_forward(&p, WITH_LSE, nullptr);
    check_forward(&p, &got, &expected);
}
