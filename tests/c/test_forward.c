/* The core's forward pass against the reference, on random problems. */
#include "support/support.h"

RANDOM_TEST(any_forward, 400) {
    const problem p = random_problem(MAY_PACK | MAY_PAGE | MAY_DROP);
    if (one_in(4))
        poison_hidden(&p);
    protect_tensors();
    verify_forward(&p, one_in(3) ? 0 : (int)random_between(0, WITH_ALL | WIDE_OUT));
}

/* The paths that most calls take, which a mix of every option seldom reaches. */
RANDOM_TEST(plain_forward, 150) {
    problem p = random_problem(0);
    p.options = (mha_options){.causal = p.options.causal, .threads = p.options.threads};
    describe("\n    of the options, only causal and threads apply");
    verify_forward(&p, 0);
}

/* Decoding has a block for each count of rows, and of whole or cut vectors in a row. */
TEST(every_block_of_few_rows) {
    const mha_dtype dtypes[] = {MHA_F32, MHA_BF16, MHA_F16, MHA_F64};
    const int64_t dims[] = {3, 4, 6, 8, 12, 16, 21, 24, 32, 41, 48, 59, 64, 112, 129};
    REF_EACH (n, SHAPE(COUNT_OF(dtypes), COUNT_OF(dims), 8)) {
        const int64_t rows = n.at[2] + 1, keys = (n.at[1] + rows) % 3 ? 2 * rows + 1 : 35;
        const problem p = plain_problem(dtypes[n.at[0]], 1, 1, 1, rows, keys, dims[n.at[1]]);
        verify_forward(&p, 0);
    }
}

RANDOM_TEST(further_outputs_alone, 30) {
    const problem p = random_problem(MAY_PACK | MAY_PAGE);
    forward got = blank_forward(&p, WITH_ALL);
    got.out = nullptr;
    CHECK_OK(mha_attention(p.q, p.k, nullptr, nullptr, &got.options));
    const forward expected = reference_forward(&p, WITH_ALL, nullptr);
    check_forward(&p, &got, &expected);
}

RANDOM_TEST(nan_reaches_just_the_queries_that_see_it, 60) {
    problem p = random_problem(MAY_PACK);
    p.options.gates = nullptr;
    const bool in_value = one_in(2);
    /* Whether a weight that underflows to zero passes on a value's NaN is left open. */
    if (in_value && p.options.mask && p.options.mask->dtype != MHA_BOOL)
        p.options.mask = nullptr;
    if (in_value)
        p.options.alibi = nullptr;
    if (p.keys > 0) {
        const int64_t key = random_between(0, p.keys - 1);
        describe("\n    %s %d is NaN", in_value ? "value" : "key", (int)key);
        filled(slice(in_value ? p.v : p.k, -2, key, 1), NAN);
    }
    verify_forward(&p, WITH_LSE);
}

static mha_tensor *random_indices(int64_t extent) {
    if (extent == 0 || one_in(4))
        return nullptr;
    const int64_t count = random_between(0, 12);
    return integers(strided(random_index_dtype(), SHAPE(count)), 0, extent - 1);
}

static int64_t chosen(const mha_tensor *indices, int64_t n) {
    return indices ? (int64_t)ref_get(indices, REF_INDEX(n)) : n;
}

RANDOM_TEST(weights_of_chosen_heads_and_queries, 60) {
    const problem p = random_problem(MAY_PAGE | MAY_DROP);
    const mha_tensor *heads = random_indices(p.heads);
    const mha_tensor *queries = random_indices(p.queries);
    describe_tensor("heads", heads);
    describe_tensor("queries", queries);
    const ref_index shape =
        SHAPE(heads ? heads->shape[0] : p.heads, queries ? queries->shape[0] : p.queries, p.keys);
    const mha_tensor *got = strided(random_float_dtype(), ref_extend(p.batch, 3, shape.at));
    const forward unwritten = blank_forward(&p, WITH_LSE);
    CHECK_OK(mha_attention_weights(p.q, p.k, heads, queries, got, &unwritten.options));
    CHECK(is_unwritten(unwritten.options.lse));

    const mha_options all = reference_forward(&p, WITH_WEIGHTS, kept_weights(&p)).options;
    const mha_tensor *expected = expected_like(got);
    REF_EACH (batch, p.batch)
        REF_EACH (n, shape) {
            const ref_index source =
                REF_AT(batch, chosen(heads, n.at[0]), chosen(queries, n.at[1]), n.at[2]);
            ref_set(expected, ref_extend(batch, 3, n.at), ref_get(all.weights, source));
        }
    check_close("weights", got, expected, tolerance_for(p.dtype, largest(all.lse)),
                largest(all.weights) / 4 + 1e-30);
}

RANDOM_TEST(merged_parts_equal_the_whole, 60) {
    problem whole = random_problem(0);
    const int64_t offset = whole.keys - whole.queries;
    mha_options *options = &whole.options;
    options->kv_lens = options->q_offsets = nullptr;
    options->q_offset = &offset;
    describe("\n    without kv_lens and offsets");

    forward merged = {};
    for (int64_t start = 0, parts = random_between(2, 4); parts > 0; parts--) {
        const int64_t length =
            random_between(parts == 1 ? whole.keys - start : 0, whole.keys - start);
        const int64_t part_offset = offset - start;
        problem part = whole;
        part.keys = length;
        part.k = slice(whole.k, -2, start, length);
        part.v = slice(whole.v, -2, start, length);
        part.options.q_offset = &part_offset;
        if (options->mask && ref_extent(options->mask, -1) == whole.keys && options->mask->rank)
            part.options.mask = slice(options->mask, -1, start, length);
        if (merged.out)
            part.options.sinks = nullptr;
        const forward f =
            run_forward(&part, WITH_NORMALIZER | (merged.out && one_in(2) ? 0 : WIDE_OUT));
        if (merged.out)
            CHECK_OK(mha_merge(merged.out, merged.options.normalizer, f.out, f.options.normalizer));
        else
            merged = f;
        start += length;
    }
    const forward expected = reference_forward(&whole, 0, nullptr);
    check_forward(&whole, &merged, &expected);
}
