/* Faults that users have met in other attention libraries, each with its right value. */
#include "support/support.h"

#include <fenv.h>
#include <float.h>

static const mha_dtype floats[] = {MHA_F32, MHA_BF16, MHA_F16, MHA_F64};

/* One query takes the decoding kernel, and 70 the tiled one. */
static const int64_t query_counts[] = {1, 70};

static void check_mean_of_values(const problem *p, const mha_tensor *out) {
    const mha_tensor *mean = filled(dense(MHA_F64, SHAPE(p->value_dim)), 0);
    REF_EACH (index, ref_shape(p->v, 0))
        ref_add(mean, index, ref_get(p->v, index) / (double)p->keys);
    check_close("out", out, mean, tolerance_for(p->dtype, 0), 0.25);
}

/* Every score is 0 and value j is j, so a row's output is the mean index of the keys it sees. */
static problem index_problem(int64_t queries, int64_t keys) {
    const problem p = plain_problem(MHA_F32, 1, 1, 1, queries, keys, 1);
    filled(p.q, 0);
    for (int64_t j = 0; j < keys; j++)
        ref_set(p.v, REF_INDEX(j, 0), (double)j);
    return p;
}

static void check_row(const problem *p, int64_t i, double expected) {
    check_all_near("out", slice(run_forward(p, 0).out, -2, i, 1), expected, 1e-6);
}

TEST(a_row_with_nothing_visible_is_zero) {
    problem p = plain_problem(MHA_F32, 1, 2, 2, 5, 5, 8);
    p.options.causal = true;
    p.options.mask = LIST(MHA_BOOL, 0, 1, 1, 1, 1);
    for (int weights = 0; weights <= WITH_WEIGHTS; weights += WITH_WEIGHTS) {
        const forward f = verify_forward(&p, WITH_LSE | weights);
        check_all_near("out", slice(f.out, -2, 0, 1), 0, 0);
        check_all_near("lse", slice(f.options.lse, -1, 0, 1), -INFINITY, 0);
        check_all_near("dq", slice(verify_backward(&p, WITH_LSE | weights).q, -2, 0, 1), 0, 0);
    }
}

TEST(a_wholly_masked_head_is_zero) {
    problem p = plain_problem(MHA_F32, 1, 2, 2, 70, 70, 8);
    p.options.mask = filled(dense(MHA_F32, SHAPE(2, 1, 1)), 0);
    filled(slice(p.options.mask, 0, 1, 1), -INFINITY);
    check_all_near("out", slice(verify_forward(&p, WITH_ALL).out, 1, 1, 1), 0, 0);
    const mha_gradients g = verify_backward(&p, 0);
    check_all_near("dq", slice(g.q, 1, 1, 1), 0, 0);
    check_all_near("dk", slice(g.k, 1, 1, 1), 0, 0);
    check_all_near("dv", slice(g.v, 1, 1, 1), 0, 0);
}

TEST(first_tiles_hidden) {
    problem p = plain_problem(MHA_F32, 1, 1, 1, 600, 600, 4);
    p.q = p.k = filled(p.v, 1);
    p.options.mask = dense(MHA_F32, SHAPE(600, 600));
    REF_EACH (pair, SHAPE(600, 600)) {
        const int64_t back = pair.at[0] - pair.at[1];
        ref_set(p.options.mask, pair, back >= 0 && back < 10 ? 0 : -INFINITY);
    }
    check_all_near("out", run_forward(&p, 0).out, 1, 1e-6);
}

TEST(a_finite_minus_infinity_gives_the_mean) {
    for (int n = 0; n < COUNT_OF(query_counts); n++) {
        problem p = plain_problem(MHA_F32, 1, 1, 1, query_counts[n], 300, 16);
        p.options.mask = filled(dense(MHA_F32, SHAPE(p.queries, p.keys)), 0);
        filled(slice(p.options.mask, 0, 0, 1), -FLT_MAX);
        check_mean_of_values(&p, slice(verify_forward(&p, WITH_ALL).out, -2, 0, 1));
        verify_backward(&p, 0);
    }
}

TEST(an_f64_minus_infinity_stays_finite_in_f32) {
    REF_EACH (n, SHAPE(2, COUNT_OF(query_counts))) {
        problem p = plain_problem(floats[n.at[0]], 1, 1, 1, query_counts[n.at[1]], 300, 16);
        p.options.mask = filled(dense(MHA_F64, SHAPE(p.queries, p.keys)), -DBL_MAX);
        check_mean_of_values(&p, run_forward(&p, 0).out);
    }
}

TEST(very_negative_scores_give_the_mean) {
    REF_EACH (n, SHAPE(COUNT_OF(floats), COUNT_OF(query_counts))) {
        const problem p = plain_problem(floats[n.at[0]], 1, 1, 1, query_counts[n.at[1]], 100, 128);
        filled(p.q, 20);
        filled(p.k, -30);
        check_mean_of_values(&p, run_forward(&p, 0).out);
    }
}

TEST(f16_scores_do_not_overflow) {
    for (int n = 0; n < COUNT_OF(query_counts); n++) {
        const problem p = plain_problem(MHA_F16, 1, 1, 1, query_counts[n], 100, 64);
        filled(p.q, 100);
        filled(p.k, 100);
        check_mean_of_values(&p, run_forward(&p, 0).out);
    }
}

TEST(f16_sums_do_not_overflow) {
    for (int64_t queries = 1; queries <= 9; queries += 8) {
        const problem p = plain_problem(MHA_F16, 1, 1, 1, queries, 32768, 2);
        filled(p.q, 0);
        filled(p.v, 4);
        check_all_near("out", run_forward(&p, 0).out, 4, 0);
    }
}

TEST(garbage_behind_the_mask_counts_as_zero) {
    REF_EACH (n, SHAPE(COUNT_OF(floats), COUNT_OF(query_counts))) {
        problem p = plain_problem(floats[n.at[0]], 2, 2, 1, query_counts[n.at[1]], 130, 16);
        p.options.mask = integers(dense(MHA_BOOL, SHAPE(130)), 0, 1);
        p.options.kv_lens = LIST(MHA_I32, 130, 77);
        poison_hidden(&p);
        verify_forward(&p, WITH_ALL);
        verify_backward(&p, 0);
    }
}

TEST(a_nan_query_gives_nan_in_its_row_alone) {
    REF_EACH (n, SHAPE(COUNT_OF(floats), COUNT_OF(query_counts))) {
        const problem p = plain_problem(floats[n.at[0]], 1, 2, 1, query_counts[n.at[1]], 70, 16);
        ref_set(p.q, REF_INDEX(0, 0, 0, 3), NAN);
        const forward f = verify_forward(&p, WITH_LSE);
        check_all_near("out", slice(slice(f.out, 1, 0, 1), 2, 0, 1), NAN, 0);
    }
}

TEST(a_broadcast_bias_equals_the_expanded_one) {
    for (int n = 0; n < COUNT_OF(floats); n++) {
        problem p = plain_problem(floats[n], 2, 3, 3, 4, 5, 8);
        p.options.mask = noise(dense(MHA_F32, SHAPE(2, 1, 4, 5)), 1);
        const forward broadcast = verify_forward(&p, 0);
        p.options.mask = copied(dense(MHA_F32, SHAPE(2, 3, 4, 5)), p.options.mask);
        check_same_bits("out", broadcast.out, run_forward(&p, 0).out);
    }
}

static mha_tensor *contiguous(const mha_tensor *tensor) {
    return copied(dense(tensor->dtype, ref_shape(tensor, 0)), tensor);
}

RANDOM_TEST(views_give_the_bits_of_contiguous_copies, 40) {
    problem p = random_problem(MAY_PACK);
    protect_tensors();
    const forward of_views = run_forward(&p, WITH_LSE);
    p.q = contiguous(p.q);
    p.k = contiguous(p.k);
    p.v = contiguous(p.v);
    const forward of_copies = run_forward(&p, WITH_LSE);
    check_same_forward(&of_views, &of_copies);
}

TEST(causal_alignment) {
    problem p = index_problem(2, 5);
    p.options.causal = true;
    check_row(&p, 0, 1.5);
    check_row(&p, 1, 2);
    p.options.q_offset = &(int64_t){};
    check_row(&p, 0, 0);
    check_row(&p, 1, 0.5);
}

TEST(a_window_counts_keys_besides_the_own) {
    problem p = index_problem(8, 8);
    p.options.window = &(mha_window){.left = 3, .right = 0};
    check_row(&p, 7, 5.5);
    p.options.window = &(mha_window){.left = -1, .right = 2};
    check_row(&p, 1, 1.5);
    p.options.window = &(mha_window){.left = INT64_MAX, .right = INT64_MAX};
    check_row(&p, 1, 3.5);
}

TEST(any_axis_may_be_empty) {
    problem empties[] = {
        plain_problem(MHA_F32, 0, 2, 2, 3, 4, 8), plain_problem(MHA_F32, 1, 2, 2, 0, 4, 8),
        plain_problem(MHA_F32, 1, 2, 2, 3, 0, 8), plain_problem(MHA_F32, 1, 0, 0, 3, 4, 8)};
    for (int n = 0; n < COUNT_OF(empties); n++) {
        empties[n].options.mask = noise(per_query(&empties[n], MHA_F64, empties[n].keys), 1);
        check_all_near("out", verify_forward(&empties[n], WITH_ALL).out, 0, 0);
        check_all_near("dk", verify_backward(&empties[n], WITH_ALL).k, 0, 0);
    }
}

TEST(packed_sequences_may_be_empty) {
    problem p = plain_problem(MHA_F32, 1, 2, 2, 2, 2, 8);
    p.options.q_starts = p.options.kv_starts = LIST(MHA_I32, 0, 0, 1, 1, 2);
    check_close("out", run_forward(&p, 0).out, p.v, 1e-6, 0);
}

static mha_tensor *spread_out(const mha_tensor *tensor, ref_index strides) {
    return copied(sparse(tensor->dtype, ref_shape(tensor, 0), strides), tensor);
}

TEST(offsets_have_64_bits) {
    const int64_t far = INT64_C(1) << 30;
    REF_EACH (n, SHAPE(2, 2)) {
        problem p = plain_problem(n.at[0] ? MHA_F32 : MHA_BF16, 3, 1, 1, n.at[1] ? 9 : 1, 5, 8);
        p.q = spread_out(p.q, SHAPE(far));
        p.k = spread_out(p.k, SHAPE(-far));
        p.v = spread_out(p.v, SHAPE(8, 0, far));
        p.options.mask =
            spread_out(integers(dense(MHA_BOOL, SHAPE(p.queries, 5)), 0, 1), SHAPE(far));
        forward f = blank_forward(&p, WITH_ALL);
        f.out = spread_out(f.out, SHAPE(far));
        f.options.weights = spread_out(f.options.weights, SHAPE(far));
        CHECK_OK(mha_attention(p.q, p.k, p.v, f.out, &f.options));
        const forward expected = reference_forward(&p, WITH_ALL, nullptr);
        check_forward(&p, &f, &expected);

        mha_gradients g = blank_gradients(&p, &f);
        g.q = spread_out(g.q, SHAPE(far));
        g.k = spread_out(g.k, SHAPE(8, 0, far));
        run_backward(&p, &f, &g);
        check_backward(&p, &g);
    }
}

TEST(odd_sizes) {
    const int64_t dims[] = {1, 6, 40, 512};
    REF_EACH (n, SHAPE(COUNT_OF(dims), COUNT_OF(query_counts))) {
        problem p = plain_problem(MHA_F32, 1, 1, 1, query_counts[n.at[1]], 37, dims[n.at[0]]);
        p.value_dim = dims[(n.at[0] + 1) % COUNT_OF(dims)];
        p.v = noise(dense(MHA_F32, SHAPE(1, 1, p.keys, p.value_dim)), 1);
        verify_forward(&p, 0);
        verify_backward(&p, 0);
    }
}

TEST(a_tensor_of_rank_2_is_one_head) {
    const problem p = plain_problem(MHA_F32, 1, 1, 1, 9, 20, 8);
    const mha_tensor q = MHA_TENSOR(p.q->data, MHA_F32, 9, 8);
    const mha_tensor k = MHA_TENSOR(p.k->data, MHA_F32, 20, 8);
    const mha_tensor v = MHA_TENSOR(p.v->data, MHA_F32, 20, 8);
    const mha_tensor *out = dense(MHA_F32, SHAPE(9, 8));
    CHECK_OK(mha_attention(&q, &k, &v, out, nullptr));
    check_same_bits("out", out, verify_forward(&p, 0).out);
}

RANDOM_TEST(further_outputs_do_not_change_the_output, 40) {
    const problem p = random_problem(MAY_PACK | MAY_PAGE | MAY_DROP);
    check_same_bits("out", run_forward(&p, WITH_ALL).out, run_forward(&p, 0).out);
}

TEST(gradients_of_very_negative_scores_are_finite) {
    problem p = plain_problem(MHA_F32, 1, 2, 2, 70, 70, 64);
    filled(p.q, 4);
    filled(p.k, -4);
    p.options.mask = noise(dense(MHA_F32, SHAPE(2, 70, 70)), 1);
    const forward f = run_forward(&p, WITH_NORMALIZER);
    const mha_gradients all = verify_backward(&p, 0);
    const mha_gradients bias_only = {.out = all.out, .mask = blank_like(all.mask)};
    run_backward(&p, &f, &bias_only);
    check_backward(&p, &bias_only);
}

TEST(huge_negative_biases_give_weights_of_exactly_zero) {
    for (int n = 0; n < COUNT_OF(query_counts); n++) {
        problem p = plain_problem(MHA_F32, 1, 1, 1, query_counts[n], 512, 16);
        p.options.mask = filled(dense(MHA_F32, SHAPE(512)), 0);
        filled(slice(p.options.mask, 0, 0, 480), -1e30);
        const forward f = verify_forward(&p, WITH_WEIGHTS);
        check_all_near("weights", slice(f.options.weights, -1, 0, 480), 0, 0);
    }
}

/* With scores of 1e9 all the weight is on one key, and a last bit would multiply it by e^64. */
TEST(backward_fits_a_normalizer_that_was_merged_from_parts) {
    enum { KEYS = 300, FIRST = 20 };
    REF_EACH (n, SHAPE(18, 2)) {
        const mha_dtype dtype = n.at[1] ? MHA_BF16 : MHA_F32;
        const problem whole = plain_problem(dtype, 1, 2, 2, n.at[0] + 1, KEYS, 64);
        noise(view(whole.q), 1e9);
        problem first = whole, rest = whole;
        first.keys = FIRST;
        rest.keys = KEYS - FIRST;
        first.k = slice(whole.k, -2, 0, FIRST);
        first.v = slice(whole.v, -2, 0, FIRST);
        rest.k = slice(whole.k, -2, FIRST, rest.keys);
        rest.v = slice(whole.v, -2, FIRST, rest.keys);
        const forward merged = run_forward(&first, WITH_NORMALIZER);
        const forward part = run_forward(&rest, WITH_NORMALIZER);
        CHECK_OK(
            mha_merge(merged.out, merged.options.normalizer, part.out, part.options.normalizer));

        const forward direct = run_forward(&whole, WITH_NORMALIZER);
        const mha_gradients expected = blank_gradients(&whole, &direct);
        const mha_gradients got = gradients_like(expected, blank_like);
        run_backward(&whole, &direct, &expected);
        run_backward(&whole, &merged, &got);
        check_same_bits("the gradient of v", got.v, expected.v);
    }
}

TEST(the_callers_floating_point_mode_is_untouched) {
    const problem p = plain_problem(MHA_F32, 1, 4, 4, 70, 130, 16);
    const forward f = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&p, &f);
    CHECK(fesetround(FE_UPWARD) == 0);
    const mha_status forward_status = mha_attention(p.q, p.k, p.v, f.out, &f.options);
    const mha_status backward_status = mha_attention_backward(p.q, p.k, p.v, f.out, &f.options, &g);
    const int rounding = fegetround();
    fesetround(FE_TONEAREST);
    CHECK(forward_status == MHA_OK && backward_status == MHA_OK && rounding == FE_UPWARD);
    volatile float tiny = FLT_MIN;
    tiny /= 4;
    CHECK(tiny * 4 == FLT_MIN);
}
