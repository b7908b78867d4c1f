/* Keys under a large finite bias, such as finfo.min, are skipped only where no bit changes. */
#include "support/support.h"

#include <math.h>

enum { LENGTH = 300, DIM = 24 };

static const mha_dtype dtypes[] = {MHA_F32, MHA_BF16, MHA_F16, MHA_F64};

/* A causal band. Row 5 is all faint, as padding on the left makes it. */
static problem banded(mha_dtype dtype, double bias) {
    problem p = plain_problem(dtype, 2, 2, 2, LENGTH, LENGTH, DIM);
    mha_tensor *mask = filled(dense(MHA_F32, SHAPE(LENGTH, LENGTH)), bias);
    for (int64_t row = 0; row < LENGTH; row++) {
        const int64_t first = row < 20 ? 0 : row - 20;
        if (row != 5)
            filled(slice(slice(mask, 0, row, 1), 1, first, row + 1 - first), -0.0);
    }
    p.options.mask = mask;
    return p;
}

/* The same call, with lengths that hide nothing but keep every faint key in. */
static problem with_every_key(problem p) {
    p.options.kv_lens = LIST(MHA_I32, LENGTH, LENGTH);
    return p;
}

static void check_same_as_with_every_key(const problem *p) {
    const problem whole = with_every_key(*p);
    const forward got = run_forward(p, WITH_NORMALIZER);
    const forward expected = run_forward(&whole, WITH_NORMALIZER);
    check_same_forward(&got, &expected);
}

static mha_tensor *token(const mha_tensor *tensor, int64_t index) {
    return slice(tensor, -2, index, 1);
}

TEST(skipping_changes_no_bit) {
    REF_EACH (n, SHAPE(COUNT_OF(dtypes), 2)) {
        const problem p = banded(dtypes[n.at[0]], n.at[1] ? -1e4 : -3e38);
        const problem whole = with_every_key(p);
        check_same_as_with_every_key(&p);
        const forward f = run_forward(&p, WITH_NORMALIZER);
        forward f_whole = f;
        f_whole.options.kv_lens = whole.options.kv_lens;
        const mha_gradients got = blank_gradients(&p, &f);
        const mha_gradients expected = gradients_like(got, blank_like);
        run_backward(&p, &f, &got);
        run_backward(&whole, &f_whole, &expected);
        check_same_gradients(&got, &expected);
    }
}

TEST(a_large_score_lifts_a_faint_key) {
    for (int n = 0; n < COUNT_OF(dtypes); n++) {
        const problem p = banded(dtypes[n], -1e4);
        filled(token(p.q, 10), 64);
        filled(token(p.k, 290), 64);
        check_same_bits("out", token(run_forward(&p, 0).out, 10), token(p.v, 290));
    }
}

TEST(nan_in_a_faint_key_or_value_propagates) {
    REF_EACH (n, SHAPE(COUNT_OF(dtypes), 2)) {
        const problem p = banded(dtypes[n.at[0]], -3e38);
        filled(token(n.at[1] ? p.k : p.v, 290), NAN);
        CHECK(isnan(ref_get(run_forward(&p, 0).out, SHAPE(1, 1, 100, 0))));
    }
}

TEST(nan_in_a_gradient_reaches_faint_values) {
    const problem p = banded(MHA_F32, -3e38);
    const forward f = run_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&p, &f);
    filled(token(g.out, 100), NAN);
    run_backward(&p, &f, &g);
    CHECK(isnan(ref_get(g.v, SHAPE(1, 1, 290, 0))));
}

TEST(faint_keys_count_when_another_rule_hides_the_rest) {
    problem p = banded(MHA_F32, -3e38);
    p.options.causal = true;
    p.options.q_offset = &(int64_t){-40};
    verify_forward(&p, 0);
}
