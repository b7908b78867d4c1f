/* The libFuzzer target. Whatever the descriptors, a call must succeed or fail with a message and
 * nothing written, and attention that succeeds on tame numbers must agree with the reference. */
#include "input.h"

#include <reference.h>

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

typedef struct call {
    mha_dtype dtype, accumulator;
    ref_index batch, sequences;
    int64_t heads, kv_heads, queries, keys, dim, value_dim;
    mha_options options;
    mha_statistics statistics;
    mha_window window;
    int64_t q_offset;
    double scale;
} call;

static void require(bool condition, const char *complaint) {
    if (!condition) {
        fprintf(stderr, "%s (last error: %s)\n", complaint, mha_last_error());
        abort();
    }
}

static uint64_t digest_before;

static bool may_call() {
    digest_before = digest();
    return input_fits();
}

static bool succeeded(mha_status status) {
    require(status == MHA_OK || mha_last_error()[0] != '\0', "a failure has no message");
    require(status == MHA_OK || digest() == digest_before, "a failed call wrote something");
    return status == MHA_OK;
}

/* The arguments must be built before this. */
#define TRY(expression) (may_call() ? succeeded(expression) : false)

static mha_dtype float_dtype() {
    return (mha_dtype)choose(MHA_F64 + 1);
}

static int64_t size_up_to(int64_t usual, int64_t most) {
    return integer_near(1 + (sometimes() ? choose(256) * most / 256 : choose(usual)));
}

/* Sizes may be extreme, and their product only has to be some number. */
static int64_t times(int64_t a, int64_t b) {
    return (int64_t)((uint64_t)a * (uint64_t)b);
}

static ref_index rows(const call *c) {
    return REF_AT(c->batch, c->heads, c->queries);
}

static ref_index broadcast(ref_index shape) {
    const int64_t ones = sometimes() ? choose(256) : 0;
    for (int axis = 0; axis < shape.rank; axis++)
        if (ones >> axis & 1)
            shape.at[axis] = 1;
    return shape;
}

static mha_tensor *optional(mha_dtype dtype, ref_index shape) {
    return sometimes() ? input(dtype, shape) : nullptr;
}

static mha_tensor *like(const mha_tensor *tensor) {
    if (!tensor || tensor->rank < 0 || tensor->rank > MHA_MAX_RANK || sometimes())
        return nullptr;
    return input(tensor->dtype, ref_shape(tensor, 0));
}

static void draw_sizes(call *c) {
    c->dtype = float_dtype();
    c->accumulator = c->dtype == MHA_F64 ? MHA_F64 : MHA_F32;
    for (int64_t axes = rarely() ? 4 : (choose(3) + 1) % 3; axes > 0; axes--)
        c->batch.at[c->batch.rank++] = integer_near(1 + choose(2));
    c->sequences = c->batch;
    c->kv_heads = integer_near(1 + choose(2));
    c->heads = times(c->kv_heads, size_up_to(2, 9));
    c->queries = size_up_to(4, 70);
    c->keys = size_up_to(20, sometimes() ? 1100 : 140);
    c->dim = size_up_to(9, 40);
    c->value_dim = sometimes() ? size_up_to(9, 40) : c->dim;
}

/* Large but ordinary calls would only slow the search. So would a vast batch of empty sequences,
 * which needs no memory and so passes for a small input. */
static bool is_slow(const call *c) {
    double sequences = 1;
    for (int axis = 0; axis < c->batch.rank; axis++)
        sequences *= (double)c->batch.at[axis];
    const double pairs = sequences * (double)c->heads * (double)c->queries * (double)c->keys;
    const bool is_empty = pairs == 0 || c->dim == 0;
    return (pairs > 1e5 && pairs < MHA_MAX_EXTENT) || (is_empty && sequences > 1e5);
}

static void draw_statistics(call *c) {
    mha_statistics *s = &c->statistics;
    const int64_t n = size_up_to(2, 9);
    s->tokens = sometimes() ? indices(REF_AT(c->batch, c->keys), 0, 5) : nullptr;
    s->sink_keys = optional(MHA_BOOL, REF_AT(c->batch, c->keys));
    s->counted = optional(MHA_BOOL, REF_AT(c->batch, c->queries));
    s->means = input(MHA_F64, REF_AT(c->batch, c->heads, MHA_STAT_COUNT));
    s->counts = like(s->means);
    if (sometimes()) {
        s->pair_keys = indices(REF_AT(c->batch, c->queries, n), -1, c->keys / 2);
        s->pair_weights = input(c->accumulator, REF_AT(rows(c), n));
    }
    if (sometimes()) {
        s->top_keys = input(MHA_I32, REF_AT(rows(c), n));
        s->top_weights = input(c->accumulator, REF_AT(rows(c), n));
    }
    c->options.statistics = s;
}

static mha_tensor *per_head(const call *c) {
    return sometimes() ? input(MHA_F32, broadcast(REF_AT(c->sequences, c->heads))) : nullptr;
}

static void draw_options(call *c) {
    mha_options *o = &c->options;
    if (choose(8) == 7) {
        c->batch = (ref_index){};
        c->sequences = REF_INDEX(choose(4));
        o->q_starts = starts(c->sequences.at[0], c->queries);
        o->kv_starts = starts(c->sequences.at[0], c->keys);
    }
    if (sometimes()) {
        const mha_dtype dtype = (mha_dtype)choose(MHA_BOOL + 1);
        o->mask = input(dtype, broadcast(REF_AT(rows(c), c->keys)));
    }
    o->causal = sometimes();
    c->window.left = integer_near(choose(100) - 1);
    c->window.right = integer_near(choose(100) - 1);
    o->window = sometimes() ? &c->window : nullptr;
    c->q_offset = integer_near(choose(256) - 20);
    o->q_offset = sometimes() ? &c->q_offset : nullptr;
    o->q_offsets = !o->q_offset && sometimes() ? indices(c->sequences, -20, 200) : nullptr;
    o->kv_lens = sometimes() ? indices(broadcast(c->sequences), 0, c->keys) : nullptr;
    c->scale = real_near(0.3);
    o->scale = sometimes() ? &c->scale : nullptr;
    o->softcap = real_near(sometimes() ? 2 : 0);
    o->dropout = real_near(sometimes() ? 0.4 : 0);
    o->alibi = per_head(c);
    o->sinks = per_head(c);
    o->gates = per_head(c);
    o->lse = optional(c->accumulator, rows(c));
    o->normalizer = sometimes() ? nullptr : input(c->accumulator, REF_AT(rows(c), 2));
    o->weights = optional(c->dtype, REF_AT(rows(c), c->keys));
    o->threads = (int32_t)integer_near(0);
    if (sometimes())
        draw_statistics(c);
}

static void compare(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                    const mha_tensor *out, mha_options options) {
    /* ALiBi at a far offset has no digits left in f32. */
    if (!out || !input_is_tame() || options.dropout != 0 || options.alibi ||
        ref_count(ref_shape(out, 0)) == 0 || ref_count(ref_shape(k, 0)) == 0 ||
        ref_count(ref_shape(out, 0)) * ref_extent(k, -2) > 20000 || q->rank < 3)
        return;
    options.lse = options.normalizer = options.weights = nullptr;
    options.statistics = nullptr;
    const mha_tensor expected = ref_zeros(ref_shape(out, 0));
    ref_attention(q, k, v, &expected, &options, nullptr);
    REF_EACH (index, ref_shape(out, 0))
        require(fabs(ref_get(out, index) - ref_get(&expected, index)) < 0.05, "out is wrong");
    free(expected.data);
}

static void fuzz_core(call *c) {
    mha_options *o = &c->options;
    ref_index key_rows = REF_AT(broadcast(c->batch), c->kv_heads, c->keys);
    if (choose(8) == 7) {
        const int64_t pages = size_up_to(3, 9), page_size = size_up_to(8, 70), width = choose(20);
        key_rows = REF_INDEX(pages, c->kv_heads, page_size);
        o->block_table = indices(REF_AT(c->sequences, width), 0, pages / 2);
        o->kv_lens = indices(c->sequences, 0, times(width, page_size));
        o->kv_starts = nullptr;
    }
    const bool quantized = choose(8) == 7;
    o->k_scales = quantized ? input(MHA_F32, key_rows) : nullptr;
    o->v_scales = quantized ? input(MHA_F32, key_rows) : nullptr;
    const mha_tensor *q = input(c->dtype, REF_AT(rows(c), c->dim));
    const mha_tensor *k = input(quantized ? MHA_I8 : c->dtype, REF_AT(key_rows, c->dim));
    const mha_tensor *v = input(quantized ? MHA_I8 : c->dtype, REF_AT(key_rows, c->value_dim));
    const mha_tensor *out = input(c->dtype, REF_AT(rows(c), c->value_dim));
    if (TRY(mha_attention(q, k, v, out, o)))
        compare(q, k, v, out, *o);

    if (sometimes()) {
        const int64_t heads = size_up_to(2, 5), queries = size_up_to(2, 70);
        const mha_tensor *head_list = indices(REF_INDEX(heads), 0, c->heads / 2);
        const mha_tensor *query_list = indices(REF_INDEX(queries), 0, c->queries / 2);
        const mha_tensor *weights = input(c->dtype, REF_AT(c->batch, heads, queries, c->keys));
        TRY(mha_attention_weights(q, k, head_list, query_list, weights, o));
    }
    if (sometimes()) {
        const mha_tensor *part = like(out), *part_normalizer = like(o->normalizer);
        TRY(mha_merge(out, o->normalizer, part, part_normalizer));
    }
    mha_gradients g = {};
    const mha_tensor *const sources[] = {out, o->lse, o->weights, q, k, v, o->mask, o->sinks};
    const mha_tensor **places[] = {&g.out, &g.lse, &g.weights, &g.q, &g.k, &g.v, &g.mask, &g.sinks};
    for (size_t n = 0; n < sizeof places / sizeof *places; n++)
        *places[n] = like(sources[n]);
    TRY(mha_attention_backward(q, k, v, out, o, &g));
}

static mha_cache *draw_cache(call *c) {
    mha_cache_config config = {.kv_heads = c->kv_heads, .dim = c->dim, .value_dim = c->value_dim};
    config.sequences = integer_near(c->sequences.at[0]);
    config.capacity = integer_near(c->keys);
    config.page_size = integer_near(choose(20));
    config.pages = integer_near(sometimes() ? choose(20) : 0);
    config.dtype = sometimes() ? (mha_dtype)choose(9) : c->dtype;
    mha_cache *cache = nullptr;
    TRY(mha_cache_create(&config, &cache));
    return cache;
}

static void fuzz_cache(call *c) {
    mha_cache *cache = draw_cache(c);
    const ref_index each = REF_INDEX(c->sequences.at[0]);
    for (int64_t step = 1 + choose(12); step > 0; step--) {
        const int64_t action = choose(4), tokens = size_up_to(4, 70);
        if (action == 1 || action == 2) {
            const mha_tensor *list = indices(each, 0, action == 1 ? tokens : each.at[0] / 2);
            TRY(action == 1 ? mha_cache_truncate(cache, list) : mha_cache_reorder(cache, list));
        } else {
            const mha_tensor *k = input(c->dtype, REF_AT(each, c->kv_heads, tokens, c->dim));
            const mha_tensor *v = input(c->dtype, REF_AT(each, c->kv_heads, tokens, c->value_dim));
            const mha_tensor *counts = sometimes() ? indices(each, 0, tokens) : nullptr;
            TRY(mha_cache_append(cache, k, v, counts));
        }
    }
    const mha_tensor *q = input(c->dtype, REF_AT(rows(c), c->dim));
    const mha_tensor *out = input(c->dtype, REF_AT(rows(c), c->value_dim));
    c->options.kv_starts = nullptr;
    TRY(mha_cache_attention(cache, q, out, &c->options));
    mha_cache_destroy(cache);
}

static mha_projection projection(const call *c, int64_t outputs, int64_t inputs) {
    const mha_tensor *weight = input(c->dtype, REF_INDEX(outputs, inputs));
    return (mha_projection){weight, optional(c->dtype, REF_INDEX(outputs))};
}

static mha_projection projection_like(mha_projection p) {
    const mha_tensor *weight = like(p.weight);
    return (mha_projection){weight, like(p.bias)};
}

static void fuzz_layer_backward(const call *c, const mha_layer *layer, const mha_layer_io *io) {
    mha_layer_gradients g = {};
    g.y = like(io->y);
    g.lse = like(c->options.lse);
    g.weights = like(c->options.weights);
    g.x = like(io->x);
    g.key_input = like(io->key_input);
    g.value_input = like(io->value_input);
    g.query = projection_like(layer->query);
    g.key = projection_like(layer->key);
    g.value = projection_like(layer->value);
    g.output = projection_like(layer->output);
    g.mask = like(c->options.mask);
    g.sinks = like(c->options.sinks);
    TRY(mha_layer_backward(layer, io, &c->options, &g));
}

static void fuzz_layer(call *c, bool cross) {
    const int64_t width = size_up_to(9, 70), merged = times(c->heads, c->value_dim);
    const int64_t q_width = times(c->heads, c->dim), k_width = times(c->kv_heads, c->dim);
    const int64_t v_width = times(c->kv_heads, c->value_dim);
    mha_layer layer = {.heads = integer_near(c->heads)};
    layer.query = projection(c, q_width, width);
    layer.key = projection(c, k_width, width);
    layer.value = projection(c, v_width, width);
    layer.output = projection(c, width, merged);
    layer.rotary_frequencies = optional(MHA_F32, REF_INDEX(c->dim / 2));
    layer.rotary_interleaved = sometimes();
    layer.allow_bf16_arithmetic = sometimes();

    const ref_index queries = REF_AT(c->batch, c->queries), keys = REF_AT(c->batch, c->keys);
    mha_layer_io io = {};
    io.x = input(c->dtype, REF_AT(queries, width));
    io.y = input(c->dtype, REF_AT(queries, width));
    io.key_input = cross ? input(c->dtype, REF_AT(keys, width)) : nullptr;
    io.value_input = optional(c->dtype, REF_AT(keys, width));
    io.positions = sometimes() ? indices(queries, 0, 200) : nullptr;
    if (sometimes()) {
        io.cache = draw_cache(c);
        io.counts = sometimes() ? indices(c->batch, 0, c->queries) : nullptr;
    }
    if (!io.cache || rarely()) {
        io.saved_q = input(c->dtype, REF_AT(queries, q_width));
        io.saved_k = input(c->dtype, REF_AT(keys, k_width));
        io.saved_v = input(c->dtype, REF_AT(keys, v_width));
        io.saved_heads = input(c->dtype, REF_AT(queries, merged));
    }
    TRY(mha_layer_forward(&layer, &io, &c->options));
    fuzz_layer_backward(c, &layer, &io);
    mha_cache_destroy(io.cache);
}

/* Absurd sizes must end in an error, not in the fuzzer's own limit on memory. */
static void *allocate(void *context, size_t bytes) {
    (void)context;
    return bytes < (size_t)1 << 26 ? malloc(bytes) : nullptr;
}

static void release(void *context, void *memory) {
    (void)context;
    free(memory);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t count) {
    begin_input(bytes, count);
    mha_set_allocator(&(mha_allocator){allocate, release, nullptr});
    mha_set_isa(mha_available_isa((int)choose(4)));
    const int64_t target = choose(6);
    call c = {};
    draw_sizes(&c);
    if (target == 1)
        c.keys = c.queries;
    if (is_slow(&c))
        return -1;
    draw_options(&c);
    if (target == 1 || target == 2)
        fuzz_layer(&c, target == 2);
    else if (target == 3)
        fuzz_cache(&c);
    else
        fuzz_core(&c);
    /* Exact sizes next time, so that ASan sees any overrun of working memory. */
    mha_release_memory();
    end_input();
    return 0;
}
