/* The GPU's forward and backward against the reference, and the rules that its results keep. */
#include "gpu.h"

#include <float.h>

static const mha_dtype dtypes[] = {MHA_BF16, MHA_F16, MHA_F32};

static mha_gradients differentiated(const problem *p, const forward *f) {
    const mha_gradients g = blank_gpu_gradients(p, f);
    run_backward(p, f, &g);
    return g;
}

static void verify_both(const problem *p) {
    const forward f = verify_forward(p, WITH_LSE | WITH_NORMALIZER);
    const mha_gradients g = differentiated(p, &f);
    check_backward(p, &g);
}

RANDOM_TEST(any_forward, 150) {
    const problem p = random_gpu_problem(MAY_PACK | MAY_PAGE | MAY_DROP);
    if (one_in(4))
        poison_hidden(&p);
    verify_forward(&p, (int)random_between(0, WITH_ALL | WIDE_OUT) & ~WITH_WEIGHTS);
}

RANDOM_TEST(any_backward, 70) {
    const problem p = random_gpu_problem(MAY_PACK | MAY_DROP);
    if (one_in(4))
        poison_hidden(&p);
    const int outputs = (int)random_between(0, WITH_ALL | WIDE_OUT) & ~WITH_WEIGHTS;
    const forward f = run_forward(&p, outputs | WITH_NORMALIZER);
    mha_gradients g = blank_gpu_gradients(&p, &f);
    const mha_tensor **optional[] = {&g.q, &g.k, &g.v, &g.mask, &g.sinks};
    for (int n = 0; n < COUNT_OF(optional); n++)
        if (one_in(6))
            *optional[n] = nullptr;
    run_backward(&p, &f, &g);
    check_backward(&p, &g);
}

/* Each compiled shape, on full blocks: with clear, mixed and hidden tiles, and whole-row copies. */
TEST(every_kernel_shape) {
    const int64_t dims[] = {64, 128, 256};
    REF_EACH (n, SHAPE(COUNT_OF(dtypes), COUNT_OF(dims))) {
        problem p = plain_problem(dtypes[n.at[0]], 1, 2, 1, 70, 135, dims[n.at[1]]);
        p.options.causal = true;
        verify_both(&p);
    }
}

TEST(a_bias_may_broadcast_over_any_axes) {
    REF_EACH (has, SHAPE(2, 2, 2, 2)) {
        problem p = plain_problem(MHA_BF16, 2, 2, 1, 66, 34, 16);
        const ref_index shape =
            SHAPE(has.at[0] + 1, has.at[1] + 1, has.at[2] ? 66 : 1, has.at[3] ? 34 : 1);
        p.options.mask = noise(dense(MHA_F32, shape), 1);
        p.options.softcap = 3;
        p.options.sinks = noise(dense(MHA_F32, SHAPE(2)), 1);
        describe_tensor("mask", p.options.mask);
        verify_both(&p);
    }
}

/* With aligned rows, and with odd lengths and groups. */
TEST(masks_that_span_several_tiles) {
    const int64_t dims[] = {8, 72, 136};
    REF_EACH (n, SHAPE(COUNT_OF(dims), 2, 2)) {
        const bool is_bool = n.at[1], is_odd = n.at[2];
        const mha_dtype dtype = n.at[0] == n.at[2] ? MHA_F16 : MHA_BF16;
        const int64_t heads = is_odd ? 3 : 2, queries = is_odd ? 45 : 68, keys = is_odd ? 263 : 272;
        problem p = plain_problem(dtype, 1, heads, 1, queries, keys, dims[n.at[0]]);
        const ref_index shape = SHAPE(heads, queries, keys);
        p.options.mask =
            is_bool ? integers(dense(MHA_BOOL, shape), 0, 1) : noise(dense(dtype, shape), 1);
        filled(slice(p.options.mask, -1, 100, 40), is_bool ? 0 : -INFINITY);
        poison_hidden(&p);
        verify_both(&p);
    }
}

static mha_tensor *relaid(const mha_tensor *tensor, bool is_dense) {
    const ref_index shape = ref_shape(tensor, 0);
    return copied(is_dense ? dense(tensor->dtype, shape) : strided(tensor->dtype, shape), tensor);
}

RANDOM_TEST(strides_change_no_bit, 20) {
    problem p[2] = {random_gpu_problem(MAY_PACK | MAY_DROP)};
    p[1] = p[0];
    forward f[2];
    for (int n = 0; n < 2; n++) {
        p[n].q = relaid(p[n].q, n);
        p[n].k = relaid(p[n].k, n);
        p[n].v = relaid(p[n].v, n);
        f[n] = run_forward(&p[n], WITH_NORMALIZER);
    }
    check_same_forward(&f[1], &f[0]);
    const mha_gradients first = differentiated(&p[0], &f[0]);
    mha_gradients second = gradients_like(first, blank_like);
    second.out = relaid(second.out, true);
    run_backward(&p[1], &f[1], &second);
    check_same_gradients(&second, &first);
}

/* More than the 32 tiles that a warp sorts at once, with the first 32 hidden. */
TEST(long_runs_of_hidden_tiles) {
    problem p = plain_problem(MHA_F16, 1, 1, 1, 40, 4300, 8);
    p.options.mask = filled(dense(MHA_BOOL, SHAPE(4300)), false);
    filled(slice(p.options.mask, 0, 2100, 3), true);
    filled(slice(p.options.mask, 0, 4290, 10), true);
    verify_both(&p);

    problem tall = plain_problem(MHA_F16, 1, 1, 1, 2200, 5, 8);
    tall.options.causal = true;
    verify_both(&tall);
}

/* Under a causal mask, the last key is hidden from all but the last query, in the same tile. */
TEST(garbage_leaves_the_bits_of_those_who_cannot_see_it) {
    const double poisons[] = {NAN, INFINITY};
    REF_EACH (n, SHAPE(COUNT_OF(dtypes), COUNT_OF(poisons))) {
        problem p = plain_problem(dtypes[n.at[0]], 1, 1, 1, 50, 50, 24);
        p.options.causal = true;
        const forward clean = run_forward(&p, WITH_NORMALIZER);
        const mha_gradients of_clean = differentiated(&p, &clean);

        ref_set(p.v, REF_INDEX(49, 5), poisons[n.at[1]]);
        forward dirty = verify_forward(&p, WITH_NORMALIZER);
        check_all_near("out", slice(slice(dirty.out, -2, 49, 1), -1, 5, 1), poisons[n.at[1]], 0);
        ref_set(p.k, REF_INDEX(49, 2), poisons[n.at[1]]);
        dirty = run_forward(&p, WITH_NORMALIZER);
        const mha_gradients of_dirty = gradients_like(of_clean, blank_like);
        run_backward(&p, &dirty, &of_dirty);
        check_same_bits("out", slice(dirty.out, -2, 0, 49), slice(clean.out, -2, 0, 49));
        check_same_bits("dq", slice(of_dirty.q, -2, 0, 49), slice(of_clean.q, -2, 0, 49));
    }
}

TEST(garbage_in_a_query_that_sees_nothing_reaches_nothing) {
    for (int n = 0; n < COUNT_OF(dtypes); n++) {
        problem p = plain_problem(dtypes[n], 1, 1, 1, 20, 40, 16);
        p.options.mask = filled(dense(MHA_BOOL, SHAPE(20, 1)), true);
        ref_set(p.options.mask, REF_INDEX(7, 0), false);
        const forward clean = run_forward(&p, WITH_NORMALIZER);
        const mha_gradients of_clean = differentiated(&p, &clean);

        filled(slice(p.q, -2, 7, 1), NAN);
        filled(slice(of_clean.out, -2, 7, 1), NAN);
        const forward dirty = run_forward(&p, WITH_NORMALIZER);
        const mha_gradients of_dirty = gradients_like(of_clean, blank_like);
        run_backward(&p, &dirty, &of_dirty);
        check_same_forward(&dirty, &clean);
        check_same_gradients(&of_dirty, &of_clean);
        check_all_near("dq", slice(of_dirty.q, -2, 7, 1), 0, 0);
    }
}

TEST(a_finite_minus_infinity_on_the_tensor_cores) {
    problem p = plain_problem(MHA_BF16, 1, 1, 1, 3, 300, 16);
    p.options.mask = filled(dense(MHA_F32, SHAPE(3, 300)), 0);
    filled(slice(p.options.mask, 0, 1, 1), -FLT_MAX);
    verify_both(&p);
}

RANDOM_TEST(every_run_gives_the_same_bits, 10) {
    const problem p = random_gpu_problem(MAY_PACK | MAY_DROP);
    const forward first = run_forward(&p, WITH_NORMALIZER);
    const forward second = run_forward(&p, WITH_NORMALIZER);
    check_same_forward(&second, &first);
    const mha_gradients of_first = differentiated(&p, &first);
    const mha_gradients of_second = gradients_like(of_first, blank_like);
    run_backward(&p, &second, &of_second);
    check_same_gradients(&of_second, &of_first);
}

static const mha_tensor *second_sequence(const mha_tensor *tensor, int64_t length) {
    return slice(slice(tensor, 0, 1, 1), 2, 0, length);
}

/* The shorter lengths are split into parts in the long cache, but not on their own. */
TEST(neither_the_batch_nor_the_capacity_changes_a_bit) {
    const int64_t lengths[] = {1, 200, 256, 257, 600}, query_counts[] = {1, 40};
    REF_EACH (n, SHAPE(COUNT_OF(lengths), COUNT_OF(query_counts))) {
        const int64_t length = lengths[n.at[0]], queries = query_counts[n.at[1]];
        problem whole = plain_problem(MHA_BF16, 2, 2, 1, queries, 800, 16);
        whole.options.causal = true;
        whole.options.sinks = LIST(MHA_F32, 1, -1);
        problem alone = whole;
        whole.options.kv_lens = LIST(MHA_I32, 300, (double)length);
        alone.batch = alone.sequences = SHAPE(1);
        alone.q = view(second_sequence(whole.q, queries));
        alone.k = view(second_sequence(whole.k, length));
        alone.v = view(second_sequence(whole.v, length));
        check_same_bits("out", run_forward(&alone, WIDE_OUT).out,
                        second_sequence(run_forward(&whole, WIDE_OUT).out, queries));
    }
}

TEST(any_axis_may_be_empty) {
    problem empties[] = {
        plain_problem(MHA_F16, 0, 2, 2, 3, 4, 8), plain_problem(MHA_F16, 1, 2, 2, 0, 4, 8),
        plain_problem(MHA_F16, 1, 2, 2, 3, 0, 8), plain_problem(MHA_F16, 1, 0, 0, 3, 4, 8)};
    REF_EACH (n, SHAPE(COUNT_OF(empties), 2)) {
        problem *p = &empties[n.at[0]];
        const ref_index shape = n.at[1] ? REF_AT(row_shape(p), p->keys) : SHAPE(1);
        p->options.mask = filled(dense(MHA_F32, shape), 1);
        p->options.sinks = filled(dense(MHA_F32, SHAPE(n.at[1] ? p->heads : 1)), 0);
        verify_both(p);
    }
}

/* One more than the second and third axes of a grid allow. */
TEST(a_batch_of_65536) {
    const problem p = plain_problem(MHA_F32, 65536, 1, 1, 1, 1, 1);
    check_close("out", run_forward(&p, 0).out, p.v, 1e-6, 0);
}
