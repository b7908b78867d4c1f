/* Bad arguments give an error that names the cause, and nothing is written. */
#include "support/support.h"

#include <string.h>

static mha_dtype no_such_dtype(int number) {
    return (mha_dtype)number; /* NOLINT(clang-analyzer-optin.core.EnumCastOutOfRange) */
}

/* A valid call of the core, to spoil. */
typedef struct call {
    mha_tensor *q, *k, *v, *out;
    mha_options options;
    mha_statistics statistics;
    mha_gradients gradients;
} call;

static mha_tensor *ones(mha_dtype dtype, ref_index shape) {
    return filled(dense(dtype, shape), 1);
}

static call valid_call() {
    return (call){
        .q = ones(MHA_F32, SHAPE(2, 4, 3, 8)),
        .k = ones(MHA_F32, SHAPE(2, 2, 5, 8)),
        .v = ones(MHA_F32, SHAPE(2, 2, 5, 6)),
        .out = dense(MHA_F32, SHAPE(2, 4, 3, 6)),
        .options = {.lse = dense(MHA_F32, SHAPE(2, 4, 3))},
    };
}

static void check_refused(mha_status got, mha_status status, const char *named, int line,
                          const mha_tensor *first_output, const mha_tensor *second_output) {
    check_status(got, status, named, __FILE__, line);
    if (!is_unwritten(first_output) || !is_unwritten(second_output))
        fail("%s:%d: the failed call wrote to an output", __FILE__, line);
}

/* Runs the statements on a valid call `c`, which must then fail with `named` in its message. */
#define FORWARD_REFUSES(named, ...)                                                                \
    do {                                                                                           \
        call c = valid_call();                                                                     \
        const mha_tensor *out = view(c.out), *lse = c.options.lse;                                 \
        __VA_ARGS__;                                                                               \
        check_refused(mha_attention(c.q, c.k, c.v, c.out, &c.options), MHA_INVALID, named,         \
                      __LINE__, out, lse);                                                         \
    } while (0)

TEST(bad_tensors) {
    FORWARD_REFUSES("q is missing", c.q = nullptr);
    FORWARD_REFUSES("k is missing", c.k = nullptr);
    FORWARD_REFUSES("v is missing", c.v = nullptr);
    FORWARD_REFUSES("out is missing", c.out = nullptr);
    FORWARD_REFUSES("k has NULL data", c.k->data = nullptr);
    FORWARD_REFUSES("q has rank 1", c.q->rank = 1);
    FORWARD_REFUSES("v has rank 9", c.v->rank = 9);
    FORWARD_REFUSES("out has rank -1", c.out->rank = -1);
    FORWARD_REFUSES("q has dtype i32", c.q->dtype = MHA_I32);
    FORWARD_REFUSES("q has dtype", c.q->dtype = no_such_dtype(99));
    FORWARD_REFUSES("k has dtype bf16", c.k->dtype = MHA_BF16);
    FORWARD_REFUSES("out has dtype f16", c.out->dtype = MHA_F16);
    FORWARD_REFUSES("overlap", c.out->strides[1] = 0);
    FORWARD_REFUSES("in place", c.out->data = c.q->data);
}

TEST(bad_shapes) {
    FORWARD_REFUSES("k has dim 7, but q has dim 8", c.k->shape[3] = 7);
    FORWARD_REFUSES("dim 0", c.q->shape[3] = c.k->shape[3] = 0);
    FORWARD_REFUSES("3 heads", c.q->shape[1] = 3);
    FORWARD_REFUSES("0 heads", c.k->shape[1] = 0);
    FORWARD_REFUSES("v has shape (2, 2, 4, 6)", c.v->shape[2] = 4);
    FORWARD_REFUSES("k has shape (3, 2, 5, 8)", c.k->shape[0] = 3);
    FORWARD_REFUSES("out has shape (1, 4, 3, 6)", c.out->shape[0] = 1);
    FORWARD_REFUSES("negative", c.q->shape[2] = -3);
    FORWARD_REFUSES("lse has shape", c.options.lse = dense(MHA_F32, SHAPE(2, 4)));
    FORWARD_REFUSES("weights has shape", c.options.weights = dense(MHA_F32, SHAPE(3, 5)));
}

TEST(sizes_that_overflow) {
    FORWARD_REFUSES("overflows", c.q->shape[0] = c.q->shape[1] = INT64_C(1) << 40);
    FORWARD_REFUSES("overflows", c.k->strides[2] = INT64_MAX);
    FORWARD_REFUSES("overflows", c.v->strides[2] = INT64_MIN);
    FORWARD_REFUSES("limit", c.k->shape[2] = c.v->shape[2] = MHA_MAX_EXTENT + 1);
    FORWARD_REFUSES("q_offset", c.options.q_offset = &(int64_t){INT64_MIN});
    FORWARD_REFUSES("q_offsets", c.options.q_offsets = LIST(MHA_I64, 0, 1e18));
}

TEST(bad_options) {
    FORWARD_REFUSES("convert it to bool", c.options.mask = ones(MHA_I64, SHAPE(3, 5)));
    FORWARD_REFUSES("mask has shape (2, 5)", c.options.mask = ones(MHA_BOOL, SHAPE(2, 5)));
    FORWARD_REFUSES("kv_lens[1] is 6", c.options.kv_lens = LIST(MHA_I32, 5, 6));
    FORWARD_REFUSES("kv_lens[0] is -1", c.options.kv_lens = LIST(MHA_I64, -1, 2));
    FORWARD_REFUSES("kv_lens has dtype f32", c.options.kv_lens = LIST(MHA_F32, 1, 2));
    FORWARD_REFUSES("not both", c.options.q_offset = &(int64_t){},
                    c.options.q_offsets = LIST(MHA_I32, 0));
    FORWARD_REFUSES("scale", c.options.scale = &(double){NAN});
    FORWARD_REFUSES("softcap is -1", c.options.softcap = -1);
    FORWARD_REFUSES("dropout is 1.5", c.options.dropout = 1.5);
    FORWARD_REFUSES("dropout", c.options.dropout = NAN);
    FORWARD_REFUSES("alibi has shape (3)", c.options.alibi = ones(MHA_F32, SHAPE(3)));
    FORWARD_REFUSES("sinks has dtype", c.options.sinks = ones(MHA_I32, SHAPE(4)));
    FORWARD_REFUSES("gates has shape (2)", c.options.gates = ones(MHA_F32, SHAPE(2)));
    FORWARD_REFUSES("threads is -1", c.options.threads = -1);
    FORWARD_REFUSES("k_scales", c.k->dtype = c.v->dtype = MHA_I8);
    FORWARD_REFUSES("k_scales", c.options.k_scales = ones(MHA_F32, SHAPE(2, 2, 5)));
}

static void pack(call *c, const mha_tensor *q_starts, const mha_tensor *kv_starts) {
    c->q->shape[0] = c->k->shape[0] = c->v->shape[0] = c->out->shape[0] = 1;
    c->options = (mha_options){.q_starts = q_starts, .kv_starts = kv_starts};
}

static void page(call *c, const mha_tensor *table, const mha_tensor *lengths) {
    c->options.block_table = table;
    c->options.kv_lens = lengths;
}

TEST(bad_packing_and_paging) {
    const mha_tensor *queries = LIST(MHA_I32, 0, 1, 3), *keys = LIST(MHA_I32, 0, 2, 5);
    FORWARD_REFUSES("batch of 2", c.options.q_starts = queries, c.options.kv_starts = keys);
    FORWARD_REFUSES("q_starts[0] is 1", pack(&c, LIST(MHA_I32, 1, 1, 3), keys));
    FORWARD_REFUSES("q_starts[2] is 2", pack(&c, LIST(MHA_I32, 0, 1, 2), keys));
    FORWARD_REFUSES("kv_starts[1] is 6", pack(&c, queries, LIST(MHA_I32, 0, 6, 5)));
    FORWARD_REFUSES("kv_starts has shape", pack(&c, queries, LIST(MHA_I32, 0, 5)));
    FORWARD_REFUSES("kv_starts", pack(&c, queries, nullptr));
    FORWARD_REFUSES("kv_lens[0] is 3", pack(&c, queries, keys),
                    page(&c, nullptr, LIST(MHA_I32, 3, 3)));
    FORWARD_REFUSES("needs kv_lens", page(&c, LIST(MHA_I32, 0, 1), nullptr));
    FORWARD_REFUSES("block_table[0, 1] is 2", page(&c, LIST(MHA_I32, 0, 2), LIST(MHA_I32, 6)));
    FORWARD_REFUSES("block_table[0, 0] is -1", page(&c, LIST(MHA_I64, -1, 0), LIST(MHA_I32, 1)));
    FORWARD_REFUSES("kv_lens[0] is 11", page(&c, LIST(MHA_I32, 0, 1), LIST(MHA_I32, 11)));
}

#define STATISTICS_REFUSE(named, ...)                                                              \
    FORWARD_REFUSES(named, c.options.statistics = &c.statistics, __VA_ARGS__)

TEST(bad_statistics) {
    const mha_tensor *weights = dense(MHA_F32, SHAPE(2, 4, 3, 1));
    STATISTICS_REFUSE("means has shape", c.statistics.means = dense(MHA_F64, SHAPE(2, 4, 7)));
    STATISTICS_REFUSE("tokens has shape", c.statistics.tokens = ones(MHA_I32, SHAPE(2, 4)));
    STATISTICS_REFUSE("top_keys", c.statistics.top_weights = weights);
    STATISTICS_REFUSE("pair_keys", c.statistics.pair_weights = weights);
    STATISTICS_REFUSE("pair_keys", c.statistics.pair_weights = weights,
                      c.statistics.pair_keys = filled(dense(MHA_I32, SHAPE(2, 3, 1)), 5));
    CHECK(is_unwritten(weights));
}

TEST(bad_choices_of_weights) {
    const call c = valid_call();
    const mha_tensor *weights = dense(MHA_F32, SHAPE(2, 1, 1, 5)), *first = LIST(MHA_I32, 0);
    CHECK_FAILS(mha_attention_weights(c.q, c.k, LIST(MHA_I32, 4), first, weights, nullptr),
                MHA_INVALID, "heads[0] is 4");
    CHECK_FAILS(mha_attention_weights(c.q, c.k, first, LIST(MHA_I64, -1), weights, nullptr),
                MHA_INVALID, "queries[0] is -1");
    CHECK_FAILS(mha_attention_weights(c.q, c.k, nullptr, first, weights, nullptr), MHA_INVALID,
                "weights has shape");
    CHECK_FAILS(mha_attention_weights(c.q, c.k, first, first, nullptr, nullptr), MHA_INVALID,
                "weights");
    CHECK(is_unwritten(weights));
}

static call finished_call() {
    call c = valid_call();
    c.options.normalizer = dense(MHA_F32, SHAPE(2, 4, 3, 2));
    CHECK_OK(mha_attention(c.q, c.k, c.v, c.out, &c.options));
    c.gradients = (mha_gradients){.out = c.out, .q = blank_like(c.q), .v = blank_like(c.v)};
    return c;
}

#define BACKWARD_REFUSES(status, named, ...)                                                       \
    do {                                                                                           \
        call c = finished_call();                                                                  \
        __VA_ARGS__;                                                                               \
        check_refused(mha_attention_backward(c.q, c.k, c.v, c.out, &c.options, &c.gradients),      \
                      status, named, __LINE__, c.gradients.q, c.gradients.v);                      \
    } while (0)

TEST(bad_gradients) {
    BACKWARD_REFUSES(MHA_INVALID, "normalizer", c.options.normalizer = nullptr);
    BACKWARD_REFUSES(MHA_INVALID, "gradient of out", c.gradients.out = nullptr);
    BACKWARD_REFUSES(MHA_INVALID, "gradient of k", c.gradients.k = blank_like(c.v));
    BACKWARD_REFUSES(MHA_INVALID, "float mask", c.gradients.mask = dense(MHA_F32, SHAPE(3, 5)));
    BACKWARD_REFUSES(MHA_INVALID, "sinks", c.gradients.sinks = dense(MHA_F32, SHAPE(4)));
    BACKWARD_REFUSES(MHA_INVALID, "weights",
                     c.gradients.weights = ones(MHA_F32, SHAPE(2, 4, 3, 5)));
    BACKWARD_REFUSES(MHA_INVALID, "kv_lens[1] is 6", c.options.kv_lens = LIST(MHA_I32, 5, 6));
    BACKWARD_REFUSES(MHA_UNSUPPORTED, "reserved", c.gradients.reserved[7] = 1);
    BACKWARD_REFUSES(MHA_UNSUPPORTED, "block_table", page(&c, LIST(MHA_I32, 0), LIST(MHA_I32, 5)));
    const call c = finished_call();
    CHECK_FAILS(mha_attention_backward(c.q, c.k, c.v, c.out, &c.options, nullptr), MHA_INVALID,
                "gradients");
}

TEST(bad_merges) {
    const call c = finished_call();
    const mha_tensor *out = blank_like(c.out), *normalizer = blank_like(c.options.normalizer);
    CHECK_FAILS(mha_merge(out, normalizer, c.q, c.options.normalizer), MHA_INVALID, "part_out");
    CHECK_FAILS(mha_merge(out, normalizer, c.out, nullptr), MHA_INVALID, "part_normalizer");
    CHECK_FAILS(mha_merge(out, c.options.lse, c.out, c.options.normalizer), MHA_INVALID,
                "normalizer");
    CHECK(is_unwritten(out) && is_unwritten(normalizer));
}

typedef struct layer_arguments {
    mha_layer layer;
    mha_layer_io io;
    mha_options options;
} layer_arguments;

static layer_arguments valid_layer() {
    const mha_projection square = {.weight = ones(MHA_F32, SHAPE(12, 12))};
    return (layer_arguments){
        .layer = {.heads = 3, .query = square, .key = square, .value = square, .output = square},
        .io = {.x = ones(MHA_F32, SHAPE(2, 5, 12)),
               .y = dense(MHA_F32, SHAPE(2, 5, 12)),
               .saved_q = dense(MHA_F32, SHAPE(2, 5, 12)),
               .saved_k = dense(MHA_F32, SHAPE(2, 5, 12)),
               .saved_v = dense(MHA_F32, SHAPE(2, 5, 12)),
               .saved_heads = dense(MHA_F32, SHAPE(2, 5, 12))},
        .options = {.normalizer = dense(MHA_F32, SHAPE(2, 3, 5, 2))},
    };
}

#define LAYER_REFUSES(named, ...)                                                                  \
    do {                                                                                           \
        layer_arguments c = valid_layer();                                                         \
        const mha_tensor *y = c.io.y, *saved_q = c.io.saved_q;                                     \
        __VA_ARGS__;                                                                               \
        check_refused(mha_layer_forward(&c.layer, &c.io, &c.options), MHA_INVALID, named,          \
                      __LINE__, y, saved_q);                                                       \
    } while (0)

TEST(bad_layers) {
    LAYER_REFUSES("heads", c.layer.heads = 0);
    LAYER_REFUSES("heads", c.layer.heads = 5);
    LAYER_REFUSES("value", c.layer.value.weight = nullptr);
    LAYER_REFUSES("key", c.layer.key.weight = ones(MHA_F32, SHAPE(8, 12)));
    LAYER_REFUSES("output", c.layer.output.weight = ones(MHA_F32, SHAPE(12, 11)));
    LAYER_REFUSES("bias", c.layer.output.bias = ones(MHA_F32, SHAPE(11)));
    LAYER_REFUSES("rotary_frequencies", c.layer.rotary_frequencies = ones(MHA_F32, SHAPE(3)));
    LAYER_REFUSES("x", c.io.x = nullptr);
    LAYER_REFUSES("11", c.io.x = ones(MHA_F32, SHAPE(2, 5, 11)));
    LAYER_REFUSES("y", c.io.y = nullptr);
    LAYER_REFUSES("y has dtype", c.io.y = dense(MHA_F64, SHAPE(2, 5, 12)));
    LAYER_REFUSES("key_input", c.io.key_input = ones(MHA_F32, SHAPE(3, 5, 12)));
    LAYER_REFUSES("value_input", c.io.value_input = ones(MHA_F32, SHAPE(2, 4, 12)));
    LAYER_REFUSES("counts", c.io.counts = LIST(MHA_I32, 1, 1));
    LAYER_REFUSES("mask has shape", c.options.mask = ones(MHA_BOOL, SHAPE(4, 5)));
    LAYER_REFUSES("kv_lens[1] is 6", c.options.kv_lens = LIST(MHA_I32, 5, 6));

    layer_arguments c = valid_layer();
    const mha_layer_gradients g = {.y = c.io.x, .x = blank_like(c.io.x)};
    CHECK_FAILS(mha_layer_forward(nullptr, &c.io, nullptr), MHA_INVALID, "layer");
    CHECK_FAILS(mha_layer_forward(&c.layer, nullptr, nullptr), MHA_INVALID, "io");
    CHECK_FAILS(mha_layer_backward(&c.layer, &c.io, nullptr, &g), MHA_INVALID, "normalizer");
    c.io.saved_k = nullptr;
    CHECK_FAILS(mha_layer_backward(&c.layer, &c.io, &c.options, &g), MHA_INVALID, "saved_k");
    CHECK(is_unwritten(g.x));
}

static const mha_cache_config valid_config = {
    .sequences = 2, .kv_heads = 2, .dim = 8, .value_dim = 6, .capacity = 7, .page_size = 2};

#define CONFIG_REFUSED(status, named, ...)                                                         \
    do {                                                                                           \
        mha_cache_config config = valid_config;                                                    \
        mha_cache *cache = nullptr;                                                                \
        __VA_ARGS__;                                                                               \
        CHECK_FAILS(mha_cache_create(&config, &cache), status, named);                             \
        CHECK(!cache);                                                                             \
    } while (0)

TEST(bad_cache_configs) {
    CONFIG_REFUSED(MHA_INVALID, "sequences", config.sequences = -1);
    CONFIG_REFUSED(MHA_INVALID, "dim", config.dim = 0);
    CONFIG_REFUSED(MHA_INVALID, "capacity", config.capacity = MHA_MAX_EXTENT + 1);
    CONFIG_REFUSED(MHA_INVALID, "page_size", config.page_size = -2);
    CONFIG_REFUSED(MHA_INVALID, "dtype", config.dtype = MHA_BOOL);
    CONFIG_REFUSED(MHA_UNSUPPORTED, "reserved", config.reserved[3] = 1);
    CONFIG_REFUSED(MHA_NO_MEMORY, "overflows", config.page_size = 0,
                   config.kv_heads = config.dim = config.capacity = MHA_MAX_EXTENT);
    CHECK_FAILS(mha_cache_create(&valid_config, nullptr), MHA_INVALID, "cache");
    mha_cache_destroy(nullptr);
}

TEST(bad_cache_calls_change_nothing) {
    const call c = valid_call();
    mha_cache *cache;
    CHECK_OK(mha_cache_create(&valid_config, &cache));
    CHECK_OK(mha_cache_append(cache, noise(c.k, 1), noise(c.v, 1), LIST(MHA_I32, 1, 5)));
    const mha_tensor *before = blank_like(c.out);
    CHECK_OK(mha_cache_attention(cache, c.q, before, nullptr));

    CHECK_FAILS(mha_cache_append(cache, c.k, c.v, nullptr), MHA_CACHE_FULL, "capacity");
    CHECK_FAILS(mha_cache_append(cache, c.k, c.k, nullptr), MHA_INVALID, "has shape (2, 2, 5, 8)");
    CHECK_FAILS(mha_cache_append(cache, c.k, c.v, LIST(MHA_I32, 1, -1)), MHA_INVALID, "counts[1]");
    CHECK_FAILS(mha_cache_append(cache, c.k, c.v, LIST(MHA_I32, 6, 0)), MHA_INVALID, "counts[0]");
    CHECK_FAILS(mha_cache_truncate(cache, LIST(MHA_I32, 0, 6)), MHA_INVALID, "lengths[1]");
    CHECK_FAILS(mha_cache_reorder(cache, LIST(MHA_I32, 1, 2)), MHA_INVALID, "sources[1]");
    CHECK_FAILS(mha_cache_reorder(nullptr, LIST(MHA_I32, 1, 0)), MHA_INVALID, "cache");
    const mha_options with_lengths = {.kv_lens = LIST(MHA_I32, 1, 1)};
    CHECK_FAILS(mha_cache_attention(cache, c.q, c.out, &with_lengths), MHA_INVALID, "kv_lens");
    CHECK(is_unwritten(c.out));

    CHECK_OK(mha_cache_attention(cache, c.q, c.out, nullptr));
    mha_cache_destroy(cache);
    check_same_bits("out", c.out, before);
}

TEST(fields_of_a_later_version_are_refused) {
    const call c = valid_call();
    const mha_options later = {.reserved[15] = 1};
    const mha_options measuring = {.statistics = &(mha_statistics){.reserved[0] = 1}};
    CHECK_FAILS(mha_attention(c.q, c.k, c.v, c.out, &later), MHA_UNSUPPORTED, "reserved");
    CHECK_FAILS(mha_attention(c.q, c.k, c.v, c.out, &measuring), MHA_UNSUPPORTED, "reserved");
    layer_arguments l = valid_layer();
    l.io.reserved[7] = 1;
    CHECK_FAILS(mha_layer_forward(&l.layer, &l.io, &l.options), MHA_UNSUPPORTED, "reserved");
    l = valid_layer();
    l.layer.reserved[0] = 1;
    CHECK_FAILS(mha_layer_forward(&l.layer, &l.io, &l.options), MHA_UNSUPPORTED, "reserved");
}

TEST(bad_settings) {
    const char *isa = mha_get_isa();
    CHECK_FAILS(mha_set_isa("mmx"), MHA_UNSUPPORTED, "portable");
    CHECK(strcmp(mha_get_isa(), isa) == 0);
    CHECK_FAILS(mha_set_num_threads(-1), MHA_INVALID, "-1");
    CHECK_FAILS(mha_set_num_threads(MHA_MAX_THREADS + 1), MHA_INVALID, "threads");
    CHECK_FAILS(mha_measure_peak(MHA_BOOL, &(double){}), MHA_INVALID, "dtype");
    CHECK(mha_dtype_size(no_such_dtype(-1)) == 0 && mha_available_isa(-1) == nullptr);
}
