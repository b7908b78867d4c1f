/* Working memory: failures are clean, warm calls allocate nothing, and it grows linearly. */
#include "support/support.h"

#include <pthread.h>
#include <sys/resource.h>

/* Makes the first allocation fail, then the second, and so on, until `call` succeeds. `untouched`
 * must hold after each failure. */
#define FAIL_EACH_ALLOCATION(call, untouched)                                                      \
    for (int64_t attempt = 1;; attempt++) {                                                        \
        heap_usage *heap = watch_heap();                                                           \
        heap->failing_attempt = attempt;                                                           \
        const mha_status status = call;                                                            \
        heap->failing_attempt = 0;                                                                 \
        if (heap->attempts < attempt) {                                                            \
            CHECK_OK(status);                                                                      \
            break;                                                                                 \
        }                                                                                          \
        describe("\n    allocation %d failed", (int)attempt);                                      \
        CHECK_FAILS(status, MHA_NO_MEMORY, "memory");                                              \
        CHECK(untouched);                                                                          \
        mha_release_memory();                                                                      \
        CHECK(heap->live_bytes == 0);                                                              \
    }

static bool none_written(int count, const mha_tensor *const *tensors) {
    for (int n = 0; n < count; n++)
        if (tensors[n] && !is_unwritten(tensors[n]))
            return false;
    return true;
}

#define NONE_WRITTEN(...)                                                                          \
    none_written(sizeof((const mha_tensor *[]){__VA_ARGS__}) / sizeof(mha_tensor *),               \
                 (const mha_tensor *[]){__VA_ARGS__})

RANDOM_TEST(failed_allocations_in_the_core, 25) {
    const problem p = random_problem(MAY_PACK | MAY_DROP);
    forward f = blank_forward(&p, one_in(2) ? WITH_ALL : WITH_NORMALIZER);
    const mha_statistics s = {.means = dense(MHA_F64, REF_AT(p.batch, p.heads, MHA_STAT_COUNT))};
    f.options.statistics = !p.options.q_starts && one_in(2) ? &s : nullptr;
    const mha_options *o = &f.options;
    FAIL_EACH_ALLOCATION(mha_attention(p.q, p.k, p.v, f.out, o),
                         NONE_WRITTEN(f.out, o->lse, o->normalizer, o->weights, s.means))
    check_same_bits("out", f.out, run_forward(&p, 0).out);

    const mha_gradients g = blank_gradients(&p, &f);
    FAIL_EACH_ALLOCATION(mha_attention_backward(p.q, p.k, p.v, f.out, o, &g),
                         NONE_WRITTEN(g.q, g.k, g.v, g.mask, g.sinks))
    if (p.options.q_starts)
        return;
    const mha_tensor *weights = per_query(&p, p.dtype, p.keys);
    FAIL_EACH_ALLOCATION(mha_attention_weights(p.q, p.k, nullptr, nullptr, weights, &p.options),
                         NONE_WRITTEN(weights))
}

static bool no_gradient_written(mha_layer_gradients g) {
    for (int n = 0; n < LAYER_GRADIENTS; n++)
        if (!none_written(1, layer_gradient(&g, n)))
            return false;
    return true;
}

RANDOM_TEST(failed_allocations_in_the_layer, 20) {
    const layer_problem p = random_layer(MAY_PACK | MAY_DROP);
    const bool training = !one_in(3);
    const layer_call c = blank_layer_call(&p, training);
    FAIL_EACH_ALLOCATION(mha_layer_forward(&p.layer, &c.io, &c.options),
                         NONE_WRITTEN(c.io.y, c.io.saved_q, c.io.saved_k, c.io.saved_v,
                                      c.io.saved_heads, c.options.normalizer))
    if (!training)
        return;
    const mha_layer_gradients g = blank_layer_gradients(&p);
    FAIL_EACH_ALLOCATION(mha_layer_backward(&p.layer, &c.io, &c.options, &g),
                         no_gradient_written(g))
}

static mha_status try_cache(const mha_cache_config *config) {
    mha_cache *cache = nullptr;
    const mha_status status = mha_cache_create(config, &cache);
    CHECK((status == MHA_OK) == (cache != nullptr));
    mha_cache_destroy(cache);
    return status;
}

TEST(failed_allocations_with_a_cache) {
    const mha_cache_config config = {
        .sequences = 2, .kv_heads = 1, .dim = 8, .capacity = 40, .page_size = 4, .dtype = MHA_I8};
    FAIL_EACH_ALLOCATION(try_cache(&config), heap->live_bytes == 0)

    const layer_problem p = layer_around(plain_problem(MHA_F32, 2, 2, 1, 20, 20, 8));
    layer_call c = blank_layer_call(&p, false);
    mha_set_allocator(nullptr);
    CHECK_OK(mha_cache_create(&config, &c.io.cache));
    const mha_cache_contents *stored = mha_cache_view(c.io.cache);
    FAIL_EACH_ALLOCATION(mha_layer_forward(&p.layer, &c.io, &c.options),
                         NONE_WRITTEN(c.io.y) && largest(&stored->lengths) == 0)
    check_all_near("lengths", &stored->lengths, 20, 0);
    mha_cache_destroy(c.io.cache);
}

RANDOM_TEST(warm_calls_allocate_nothing, 10) {
    const problem p = random_problem(MAY_PACK | MAY_DROP);
    const layer_problem l = random_layer(MAY_DROP);
    const mha_layer_gradients layer_gradients = blank_layer_gradients(&l);
    const layer_call c = blank_layer_call(&l, true);
    const forward f = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&p, &f);
    heap_usage *heap = watch_heap();
    for (int round = 0; round < 2; round++) {
        heap->attempts = 0;
        CHECK_OK(mha_attention(p.q, p.k, p.v, f.out, &f.options));
        run_backward(&p, &f, &g);
        CHECK_OK(mha_layer_forward(&l.layer, &c.io, &c.options));
        CHECK_OK(mha_layer_backward(&l.layer, &c.io, &c.options, &layer_gradients));
    }
    CHECK(heap->attempts == 0);
    mha_release_memory();
    CHECK(heap->live_bytes == 0);
}

static long peak_resident_kilobytes() {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

TEST(memory_is_flat_over_100_000_calls) {
    const problem p = plain_problem(MHA_F32, 1, 2, 1, 1, 1, 4);
    const forward f = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&p, &f);
    const mha_cache_config config = {.sequences = 1, .kv_heads = 1, .dim = 4, .capacity = 5};
    const mha_tensor *empty = LIST(MHA_I32, 0);
    const heap_usage *heap = watch_heap();
    mha_cache *cache;
    CHECK_OK(mha_cache_create(&config, &cache));
    int64_t warm_attempts = 0;
    long warm_kilobytes = 0;
    for (int64_t round = 0, rounds = scaled(20000) + 10; round < rounds; round++) {
        if (round == 10) {
            warm_attempts = heap->attempts;
            warm_kilobytes = peak_resident_kilobytes();
        }
        CHECK_OK(mha_attention(p.q, p.k, p.v, f.out, &f.options));
        run_backward(&p, &f, &g);
        CHECK_FAILS(mha_attention(p.q, nullptr, p.v, f.out, nullptr), MHA_INVALID, "k");
        CHECK_OK(mha_cache_append(cache, p.k, p.v, nullptr));
        CHECK_OK(mha_cache_attention(cache, p.q, f.out, nullptr));
        if (round % config.capacity == 0)
            CHECK_OK(mha_cache_truncate(cache, empty));
    }
    mha_cache_destroy(cache);
    CHECK(heap->attempts == warm_attempts);
    CHECK(peak_resident_kilobytes() - warm_kilobytes < 1024);
}

static void *attend(void *argument) {
    const problem *p = argument;
    return mha_attention(p->q, p->k, nullptr, nullptr, &p->options) == MHA_OK ? argument : nullptr;
}

TEST(a_thread_frees_its_memory_when_it_exits) {
    problem p = plain_problem(MHA_F32, 1, 1, 1, 70, 70, 16);
    p.options = (mha_options){.lse = dense(MHA_F32, row_shape(&p)), .threads = 1};
    const heap_usage *heap = watch_heap();
    pthread_t thread;
    void *result = nullptr;
    CHECK(pthread_create(&thread, nullptr, attend, &p) == 0 && pthread_join(thread, &result) == 0);
    CHECK(result && heap->attempts > 0 && heap->live_bytes == 0);
}

/* A narrow window keeps these quick, and an L x L matrix would show all the same. */
static problem long_problem(ref_index batch, int64_t heads, int64_t length, int64_t dim) {
    static const mha_window window = {.left = 3};
    problem p = {.batch = batch,
                 .heads = heads,
                 .kv_heads = 1,
                 .queries = length,
                 .keys = length,
                 .dim = dim,
                 .value_dim = dim};
    p.q = sparse(MHA_F32, REF_AT(row_shape(&p), dim), (ref_index){});
    p.k = p.v = sparse(MHA_F32, REF_AT(batch, 1, length, dim), (ref_index){});
    p.options = (mha_options){.causal = true, .window = &window, .threads = 2};
    return p;
}

static mha_tensor *zeros_like(const mha_tensor *tensor) {
    return sparse(tensor->dtype, ref_shape(tensor, 0), (ref_index){});
}

TEST(forward_over_65_536_tokens_needs_under_16_mb) {
    const problem p = long_problem(SHAPE(1), 1, 65536, 64);
    const heap_usage *heap = watch_heap();
    CHECK_OK(mha_attention(p.q, p.k, p.v, zeros_like(p.q), &p.options));
    CHECK(heap->peak_bytes < 16000000);
}

TEST(training_with_dropout_over_32_768_tokens_needs_under_64_mb) {
    problem p = long_problem(SHAPE(1), 1, 32768, 64);
    p.options.dropout = 0.1;
    p.options.normalizer = dense(MHA_F32, REF_AT(row_shape(&p), 2));
    const mha_tensor *out = zeros_like(p.q);
    const mha_gradients g = {
        .out = p.q, .q = zeros_like(p.q), .k = zeros_like(p.k), .v = zeros_like(p.v)};
    const heap_usage *heap = watch_heap();
    CHECK_OK(mha_attention(p.q, p.k, p.v, out, &p.options));
    CHECK_OK(mha_attention_backward(p.q, p.k, p.v, out, &p.options, &g));
    CHECK(heap->peak_bytes < 64000000);
}

TEST(no_rank_or_option_brings_a_memory_cliff) {
    const ref_index batches[] = {{0}, SHAPE(1), SHAPE(1, 1)};
    for (int n = 0; n < COUNT_OF(batches); n++) {
        problem p = long_problem(batches[n], 2, 16384, 6);
        const mha_statistics s = {.means = dense(MHA_F64, REF_AT(p.batch, 2, MHA_STAT_COUNT))};
        p.options.mask = filled(dense(n ? MHA_F32 : MHA_BOOL, SHAPE(p.keys)), 1);
        p.options.statistics = n == 2 ? &s : nullptr;
        const heap_usage *heap = watch_heap();
        CHECK_OK(mha_attention(p.q, p.k, p.v, zeros_like(p.q), &p.options));
        CHECK(heap->peak_bytes < 16000000);
    }
}
