/* The layer against the reference, on random problems. */
#include "support/support.h"

static const mha_tensor *kept_in_layer(const layer_problem *p) {
    if (p->core.options.dropout == 0)
        return nullptr;
    layer_call call = blank_layer_call(p, false);
    call.options.weights = per_query(&p->core, MHA_F64, p->core.keys);
    CHECK_OK(mha_layer_forward(&p->layer, &call.io, &call.options));
    return call.options.weights;
}

static layer_call reference_layer(const layer_problem *p, const mha_tensor *keep) {
    layer_call call = blank_layer_call(p, false);
    call.io.y = expected_like(call.io.y);
    call.options.lse = dense(MHA_F64, row_shape(&p->core));
    call.options.weights = per_query(&p->core, MHA_F64, p->core.keys);
    ref_layer_forward(&p->layer, &call.io, &call.options, keep);
    return call;
}

/* Unlike the core's, the layer's q and k are rounded, so its scores carry the dtype's error. */
static double layer_tolerance(const layer_problem *p, const layer_call *expected) {
    const mha_dtype dtype = p->layer.allow_bf16_arithmetic ? MHA_BF16 : p->core.dtype;
    const double *scale = p->core.options.scale;
    const double sharpness = scale ? fabs(*scale) * sqrt((double)p->core.dim) : 1;
    /* The reference's own rotary angles are rounded to f64. */
    const double angles = p->layer.rotary_frequencies ? 5000 * roundoff(MHA_F64) : 0;
    return (tolerance_for(dtype, largest(expected->options.lse)) + angles) * (1 + sharpness);
}

static void verify_layer(const layer_problem *p) {
    layer_call got = blank_layer_call(p, one_in(4));
    if (one_in(4)) {
        got.options.lse = strided(accumulator_of(p->core.dtype), row_shape(&p->core));
        got.options.weights = per_query(&p->core, p->core.dtype, p->core.keys);
    }
    CHECK_OK(mha_layer_forward(&p->layer, &got.io, &got.options));
    const layer_call expected = reference_layer(p, kept_in_layer(p));
    const double tolerance = layer_tolerance(p, &expected);
    check_close("y", got.io.y, expected.io.y, tolerance, fmax(largest(expected.io.y), 0.5));
    check_close("lse", got.options.lse, expected.options.lse, tolerance, 4);
    check_close("weights", got.options.weights, expected.options.weights, tolerance,
                largest(expected.options.weights) + 1e-30);
}

RANDOM_TEST(any_layer_forward, 120) {
    const layer_problem p = random_layer(MAY_PACK | MAY_DROP);
    protect_tensors();
    verify_layer(&p);
}

RANDOM_TEST(bf16_arithmetic_has_the_error_of_bf16, 10) {
    layer_problem p = layer_around(plain_problem(MHA_F32, 2, 2, 1, 70, 70, 32));
    p.layer.allow_bf16_arithmetic = true;
    verify_layer(&p);
}

RANDOM_TEST(any_layer_backward, 80) {
    const layer_problem p = random_layer(MAY_PACK | MAY_DROP);
    layer_call call = blank_layer_call(&p, true);
    mha_layer_gradients got = blank_layer_gradients(&p);
    if (one_in(4)) {
        call.options.weights = per_query(&p.core, accumulator_of(p.core.dtype), p.core.keys);
        got.weights = noise(blank_like(call.options.weights), 1);
    }
    if (one_in(4))
        got.lse = noise(strided(accumulator_of(p.core.dtype), row_shape(&p.core)), 1);
    CHECK_OK(mha_layer_forward(&p.layer, &call.io, &call.options));
    protect_tensors();

    got = layer_gradients_like(got, blank_like);
    mha_layer_gradients expected = layer_gradients_like(got, expected_like);
    const int64_t rarity = PICK(2, 5, 1000);
    for (int n = 0; n < LAYER_GRADIENTS; n++)
        if (one_in(rarity))
            *layer_gradient(&got, n) = nullptr;
    CHECK_OK(mha_layer_backward(&p.layer, &call.io, &call.options, &got));

    const mha_tensor *keep = kept_in_layer(&p);
    const layer_call forward_pass = reference_layer(&p, keep);
    ref_layer_backward(&p.layer, &p.io, &p.core.options, keep, &expected);
    /* The gradient of the key bias, for one, is a sum over all queries that cancels to zero. */
    const double terms = sqrt((double)ref_count(row_shape(&p.core)) / (double)p.core.dim);
    for (int n = 0; n < LAYER_GRADIENTS; n++) {
        const mha_tensor *want = *layer_gradient(&expected, n);
        const bool is_input = n < 3;
        check_close(layer_gradient_names[n], *layer_gradient(&got, n), want,
                    2 * layer_tolerance(&p, &forward_pass),
                    fmax(largest(want), is_input ? 0.25 : fmax(terms, 1)));
    }
}

/* Projections hand their last few tokens to other kernels. */
RANDOM_TEST(any_small_number_of_tokens, 40) {
    const int64_t tokens = random_between(1, PICK(20, 50, 110));
    const layer_problem p =
        layer_around(plain_problem(random_float_dtype(), 1, 2, 1, tokens, tokens, 12));
    verify_layer(&p);
}

static mha_layer_gradients train(const layer_problem *p, mha_layer_gradients given) {
    const layer_call call = run_layer(p, true);
    const mha_layer_gradients g = layer_gradients_like(given, blank_like);
    CHECK_OK(mha_layer_backward(&p->layer, &call.io, &call.options, &g));
    return g;
}

RANDOM_TEST(garbage_in_hidden_tokens_reaches_no_gradient, 8) {
    enum { KEYS = 75, SEEN = 41 };
    layer_problem p = layer_around(plain_problem(random_float_dtype(), 2, 2, 1, 20, KEYS, 16));
    const ref_index shape = SHAPE(2, KEYS, ref_extent(p.io.x, -1));
    p.io.key_input = noise(strided(p.core.dtype, shape), 1);
    p.io.value_input = noise(strided(p.core.dtype, shape), 1);
    if (one_in(2)) {
        p.core.options.kv_lens = LIST(MHA_I32, KEYS, SEEN);
    } else {
        p.core.options.mask = filled(dense(MHA_BOOL, SHAPE(2, 1, 1, KEYS)), true);
        filled(slice(slice(p.core.options.mask, 0, 1, 1), -1, SEEN, KEYS - SEEN), false);
    }
    mha_tensor *keys = filled(slice(slice(p.io.key_input, 0, 1, 1), 1, SEEN, KEYS - SEEN), 0);
    mha_tensor *values = filled(slice(slice(p.io.value_input, 0, 1, 1), 1, SEEN, KEYS - SEEN), 0);
    mha_layer_gradients with_zeros = train(&p, blank_layer_gradients(&p));
    filled(keys, NAN);
    filled(values, INFINITY);
    mha_layer_gradients with_garbage = train(&p, with_zeros);
    for (int n = 0; n < LAYER_GRADIENTS; n++) {
        const mha_tensor *expected = *layer_gradient(&with_zeros, n);
        check_close(layer_gradient_names[n], *layer_gradient(&with_garbage, n), expected,
                    tolerance_for(p.core.dtype, 0), fmax(largest(expected), 1));
    }
}

TEST(a_changed_weight_counts_at_the_next_call) {
    const layer_problem p = layer_around(plain_problem(MHA_F32, 1, 4, 4, 70, 70, 16));
    const mha_projection all[] = {p.layer.query, p.layer.key, p.layer.value, p.layer.output};
    for (int n = 0; n < COUNT_OF(all); n++) {
        run_layer(&p, false);
        noise(view(all[n].weight), 1 / sqrt((double)all[n].weight->shape[1]));
        verify_layer(&p);
    }
}

/* The number of tokens picks the kernel. The wide layer's sums take more than one run. */
TEST(every_small_number_of_tokens) {
    for (int64_t tokens = 1; tokens <= 36; tokens++) {
        const mha_dtype dtype = tokens % 3 ? MHA_F32 : MHA_BF16;
        const int64_t dim = tokens == 10 ? 515 : 23;
        const layer_problem p = layer_around(plain_problem(dtype, 1, 2, 1, tokens, tokens, dim));
        verify_layer(&p);
    }
}

/* Plain panels, quads and single tokens share a product, whose depth is packed in pieces. */
TEST(mixed_kernels_give_the_same_bits_on_any_threads) {
    const int64_t counts[] = {5, 19, 27, 43, 51, 75, 131};
    for (int n = 0; n < COUNT_OF(counts); n++) {
        const mha_dtype dtype = n % 3 == 1 ? MHA_BF16 : MHA_F32;
        layer_problem p = layer_around(plain_problem(dtype, 1, 2, 1, counts[n], counts[n], 8));
        constexpr int WIDTH = 3900;
        p.io.x = noise(dense(dtype, SHAPE(1, counts[n], WIDTH)), 1);
        mha_projection *inputs[] = {&p.layer.query, &p.layer.key, &p.layer.value};
        for (int i = 0; i < COUNT_OF(inputs); i++)
            inputs[i]->weight =
                noise(dense(dtype, SHAPE(inputs[i]->weight->shape[0], WIDTH)), 1 / sqrt(WIDTH));
        verify_layer(&p);
        p.core.options.threads = 1;
        const layer_call alone = run_layer(&p, false);
        p.core.options.threads = 7;
        check_same_bits("y", run_layer(&p, false).io.y, alone.io.y);
    }
}

/* The first call leaves NaN where the second has keys that it need not project. */
TEST(padding_needs_no_keys_or_values) {
    enum { BATCH = 4, LENGTH = 75 };
    REF_EACH (n, SHAPE(2, 2)) {
        const mha_dtype dtype = n.at[0] ? MHA_BF16 : MHA_F32;
        layer_problem p = layer_around(plain_problem(dtype, BATCH, 2, 1, LENGTH, LENGTH, 16));
        filled(view(p.io.x), NAN);
        run_layer(&p, false);
        noise(view(p.io.x), 1);
        mha_tensor *mask = filled(dense(MHA_BOOL, SHAPE(BATCH, 1, 1, LENGTH)), 0);
        filled(slice(slice(mask, 0, 0, 1), -1, 0, 21), 1);
        filled(slice(slice(mask, 0, 2, 1), -1, 33, 42), 1);
        filled(slice(slice(mask, 0, 3, 1), -1, 0, 70), 1);
        if (n.at[1])
            p.core.options.mask = mask;
        else
            p.core.options.kv_lens = LIST(MHA_I32, 21, 0, 75, 1);
        const layer_call whole = run_layer(&p, true);
        const layer_call trimmed = run_layer(&p, false);
        check_close("y", trimmed.io.y, whole.io.y, tolerance_for(dtype, 1), 1);
        verify_layer(&p);
    }
}

static mha_cache *cache_for(const problem *core, mha_dtype dtype, int64_t capacity) {
    const mha_cache_config config = {
        .sequences = core->batch.at[0],
        .kv_heads = core->kv_heads,
        .dim = core->dim,
        .capacity = capacity,
        .page_size = PICK(0, 1, 7, 16),
        .dtype = dtype,
    };
    mha_cache *cache;
    CHECK_OK(mha_cache_create(&config, &cache));
    return cache;
}

RANDOM_TEST(prefill_and_steps_equal_one_causal_pass, 24) {
    const int64_t length = random_between(2, 90), kv_heads = PICK(1, 2), group = PICK(1, 3);
    const int64_t dim = PICK(8, 20, 64);
    problem core =
        plain_problem(random_float_dtype(), 2, kv_heads * group, kv_heads, length, length, dim);
    core.options.causal = true;
    core.options.window = one_in(3) ? &(mha_window){.left = 9} : nullptr;
    core.options.alibi = one_in(3) ? uniform(dense(MHA_F32, SHAPE(core.heads)), 0, 0.25) : nullptr;
    const layer_problem p = layer_around(core);
    const mha_dtype stored = one_in(4) ? MHA_I8 : core.dtype;
    mha_cache *cache = cache_for(&core, stored, length);

    const mha_tensor *y = blank_layer_call(&p, false).io.y;
    for (int64_t start = 0; start < length;) {
        const int64_t tokens = start && !one_in(5) ? 1 : random_between(1, length - start);
        const mha_layer_io step = {
            .x = slice(p.io.x, 1, start, tokens), .y = slice(y, 1, start, tokens), .cache = cache};
        CHECK_OK(mha_layer_forward(&p.layer, &step, &core.options));
        start += tokens;
    }
    const layer_call expected = reference_layer(&p, nullptr);
    const double tolerance = layer_tolerance(&p, &expected) + (stored == MHA_I8 ? 4.0 / 254 : 0);
    check_close("y", y, expected.io.y, tolerance, largest(expected.io.y));

    const mha_layer_io extra = {
        .x = slice(p.io.x, 1, 0, 1), .y = blank_like(slice(y, 1, 0, 1)), .cache = cache};
    CHECK_FAILS(mha_layer_forward(&p.layer, &extra, &core.options), MHA_CACHE_FULL, "capacity");
    CHECK(is_unwritten(extra.y));
    check_all_near("lengths", &mha_cache_view(cache)->lengths, (double)length, 0);
    mha_cache_destroy(cache);
}

RANDOM_TEST(right_padded_prompts_go_on_from_their_own_ends, 8) {
    enum { SEQUENCES = 3, LONGEST = 20 };
    problem core = plain_problem(MHA_F32, SEQUENCES, 4, 2, LONGEST + 1, LONGEST + 1, 16);
    core.options.causal = true;
    const layer_problem p = layer_around(core);
    const layer_call expected = reference_layer(&p, nullptr);
    const mha_tensor *counts = integers(dense(MHA_I32, SHAPE(SEQUENCES)), 1, LONGEST);
    const mha_tensor *prompts = copied(blank_like(p.io.x), p.io.x);
    const mha_tensor *next = blank_like(slice(p.io.x, 1, 0, 1));
    for (int64_t s = 0; s < SEQUENCES; s++) {
        const int64_t count = (int64_t)ref_get(counts, REF_INDEX(s));
        copied(slice(next, 0, s, 1), slice(slice(p.io.x, 0, s, 1), 1, count, 1));
        filled(slice(slice(prompts, 0, s, 1), 1, count, LONGEST + 1 - count), NAN);
    }

    mha_cache *cache = cache_for(&core, MHA_F32, LONGEST + 1);
    const mha_tensor *y = blank_layer_call(&p, false).io.y;
    const mha_layer_io prefill = {.x = prompts, .y = y, .cache = cache, .counts = counts};
    const mha_layer_io step = {.x = next, .y = blank_like(slice(y, 1, 0, 1)), .cache = cache};
    CHECK_OK(mha_layer_forward(&p.layer, &prefill, &core.options));
    CHECK_OK(mha_layer_forward(&p.layer, &step, &core.options));
    mha_cache_destroy(cache);

    const double tolerance = layer_tolerance(&p, &expected), magnitude = largest(expected.io.y);
    for (int64_t s = 0; s < SEQUENCES; s++) {
        const int64_t count = (int64_t)ref_get(counts, REF_INDEX(s));
        const mha_tensor *want = slice(expected.io.y, 0, s, 1);
        check_close("prefill", slice(slice(y, 0, s, 1), 1, 0, count), want, tolerance, magnitude);
        check_close("step", slice(step.y, 0, s, 1), slice(want, 1, count, 1), tolerance, magnitude);
    }
}
