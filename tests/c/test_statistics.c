/* Head statistics against those read off full f64 maps. */
#include "support/support.h"

#include <head.h>

static mha_tensor *per_token(const problem *p, mha_dtype dtype, int64_t length) {
    return strided(dtype, REF_AT(one_in(4) ? broadcastable(p->batch, 0) : p->batch, length));
}

static mha_statistics random_request(const problem *p) {
    const mha_dtype accumulator = accumulator_of(p->dtype);
    const ref_index per_head = REF_AT(p->batch, p->heads, MHA_STAT_COUNT);
    mha_statistics s = {};
    if (!one_in(4)) {
        const int64_t vocabulary = PICK(2, 20, 500);
        s.tokens = integers(per_token(p, random_index_dtype(), p->keys), 0, vocabulary);
    }
    s.sink_keys = one_in(2) ? integers(per_token(p, MHA_BOOL, p->keys), 0, 1) : nullptr;
    s.counted = one_in(3) ? integers(per_token(p, MHA_BOOL, p->queries), 0, 1) : nullptr;
    s.means = one_in(8) ? nullptr : strided(MHA_F64, per_head);
    s.counts = one_in(4) ? nullptr : strided(MHA_F64, per_head);
    if (one_in(2)) {
        const int64_t n = random_between(1, 4);
        s.pair_keys = integers(strided(random_index_dtype(), REF_AT(p->batch, p->queries, n)), -2,
                               p->keys - 1);
        s.pair_weights = per_query(p, accumulator, n);
    }
    if (one_in(2)) {
        const int64_t n = PICK(1, 2, 5, 17);
        s.top_keys = per_query(p, MHA_I32, n);
        s.top_weights = per_query(p, accumulator, n);
    }
    describe_tensor("tokens", s.tokens);
    describe_tensor("sink_keys", s.sink_keys);
    describe_tensor("counted", s.counted);
    return s;
}

static mha_statistics request_like(mha_statistics s, mha_tensor *(*make)(const mha_tensor *)) {
    const mha_tensor **outputs[] = {&s.means, &s.counts, &s.pair_weights, &s.top_keys,
                                    &s.top_weights};
    for (int n = 0; n < COUNT_OF(outputs); n++)
        *outputs[n] = make(*outputs[n]);
    return s;
}

static forward measure(problem p, const mha_statistics *request) {
    p.options.statistics = request;
    return run_forward(&p, 0);
}

/* Rounding may swap keys of nearly equal weight, so this checks the weight of each key named. */
static void check_top_keys(const problem *p, const mha_statistics *got,
                           const mha_statistics *expected, const mha_tensor *map,
                           double tolerance) {
    const mha_tensor *named = expected_like(got->top_keys);
    REF_EACH (batch, p->batch) {
        const ref_sequence s = ref_locate(p->q, p->k, &p->options, batch);
        REF_EACH (n, SHAPE(p->heads, p->queries, ref_extent(named, -1))) {
            const int64_t h = n.at[0], i = n.at[1];
            const ref_index place = ref_extend(batch, 3, n.at);
            const int64_t j = (int64_t)ref_get(got->top_keys, place);
            CHECK((j == -1) == (ref_get(expected->top_keys, place) == -1));
            CHECK(j == -1 || (j >= 0 && j < s.keys && ref_sees(&p->options, &s, h, i, j)));
            for (int64_t before = 0; j >= 0 && before < n.at[2]; before++)
                CHECK(ref_get(got->top_keys, REF_AT(batch, h, i, before)) != (double)j);
            ref_set(named, place, j < 0 ? 0 : ref_get(map, REF_AT(batch, h, i, j)));
        }
    }
    check_close("the weights of top_keys", named, expected->top_weights, 2 * tolerance, 1e-3);
}

RANDOM_TEST(statistics_equal_those_of_full_maps, 150) {
    const problem p = random_problem(MAY_PAGE | MAY_DROP);
    if (one_in(5))
        poison_hidden(&p);
    const mha_statistics got = random_request(&p), expected = request_like(got, expected_like);
    const forward f = measure(p, &got);
    check_same_bits("out", f.out, run_forward(&p, 0).out);

    problem undropped = p;
    undropped.options.dropout = 0;
    undropped.options.statistics = &expected;
    const mha_options full = reference_forward(&undropped, WITH_WEIGHTS, nullptr).options;
    const double tolerance = 2 * tolerance_for(p.dtype, largest(full.lse));
    check_close("counts", got.counts, expected.counts, 0, 0);
    check_close("means", got.means, expected.means, tolerance, 0.5);
    check_close("pair_weights", got.pair_weights, expected.pair_weights, tolerance, 1e-3);
    check_close("top_weights", got.top_weights, expected.top_weights, tolerance, 1e-3);
    if (got.top_keys)
        check_top_keys(&p, &got, &expected, full.weights, tolerance);
}

RANDOM_TEST(statistics_have_the_same_bits_on_any_threads, 15) {
    problem p = random_problem(MAY_BE_LARGE);
    const mha_statistics alone = random_request(&p), shared = request_like(alone, blank_like);
    p.options.threads = 1;
    measure(p, &alone);
    if (one_in(2))
        use_shuffling_pool();
    p.options.threads = 7;
    measure(p, &shared);
    check_same_bits("means", shared.means, alone.means);
    check_same_bits("top_keys", shared.top_keys, alone.top_keys);
    check_same_bits("pair_weights", shared.pair_weights, alone.pair_weights);
}

static void check_statistic(const mha_tensor *tensor, mha_statistic which, double expected) {
    check_close("statistic", slice(tensor, -1, which, 1), LIST(MHA_F64, expected), 1e-5, 1);
}

TEST(a_uniform_causal_head_has_known_scores) {
    problem p = plain_problem(MHA_F32, 1, 1, 1, 8, 8, 4);
    filled(p.q, 0);
    p.options.causal = true;
    const mha_statistics s = {
        .means = dense(MHA_F64, SHAPE(1, 1, MHA_STAT_COUNT)),
        .top_keys = per_query(&p, MHA_I32, 3),
        .top_weights = per_query(&p, MHA_F32, 3),
    };
    measure(p, &s);
    const double one_key = (1. / 2 + 1. / 3 + 1. / 4 + 1. / 5 + 1. / 6 + 1. / 7 + 1. / 8) / 7;
    check_statistic(s.means, MHA_STAT_PREVIOUS, one_key);
    check_statistic(s.means, MHA_STAT_NEXT, NAN);
    check_statistic(s.means, MHA_STAT_UNIFORMITY, 1);
    check_statistic(s.means, MHA_STAT_SINK, one_key);
    check_statistic(s.means, MHA_STAT_SINK_CHANCE, one_key);
    check_statistic(s.means, MHA_STAT_DISTANCE, 1.75);
    check_close("top_keys", slice(s.top_keys, -2, 1, 1), LIST(MHA_F64, 0, 1, -1), 0, 0);
    check_close("top_keys", slice(s.top_keys, -2, 2, 6), LIST(MHA_F64, 0, 1, 2), 0, 0);
}

TEST(built_heads_are_recognised) {
    enum { PERIOD = 50, LENGTH = 2 * PERIOD };
    const int64_t looks_back[] = {1, PERIOD, PERIOD - 1};
    const mha_statistic kinds[] = {MHA_STAT_PREVIOUS, MHA_STAT_DUPLICATE, MHA_STAT_INDUCTION};
    problem p = plain_problem(MHA_F32, 1, 3, 3, LENGTH, LENGTH, 4);
    p.options.causal = true;
    p.options.mask = filled(dense(MHA_F32, SHAPE(3, LENGTH, LENGTH)), 0);
    const mha_statistics s = {.tokens = dense(MHA_I32, SHAPE(LENGTH)),
                              .means = dense(MHA_F64, SHAPE(1, 3, MHA_STAT_COUNT)),
                              .counts = dense(MHA_F64, SHAPE(1, 3, MHA_STAT_COUNT))};
    for (int64_t i = 0; i < LENGTH; i++) {
        ref_set(s.tokens, REF_INDEX(i), (double)(i % PERIOD));
        for (int64_t h = 0; h < 3; h++)
            if (i >= looks_back[h])
                ref_set(p.options.mask, REF_INDEX(h, i, i - looks_back[h]), 50);
    }
    measure(p, &s);
    for (int64_t h = 0; h < 3; h++)
        check_statistic(slice(s.means, 1, h, 1), kinds[h], 1);
    check_statistic(s.counts, MHA_STAT_INDUCTION, PERIOD);
}

TEST(a_gate_of_zero_turns_a_head_off) {
    problem p = plain_problem(MHA_F32, 1, 2, 1, 70, 70, 8);
    const forward open = run_forward(&p, 0);
    p.options.gates = LIST(MHA_F32, 1, 0);
    const forward gated = run_forward(&p, 0);
    check_same_bits("out", slice(gated.out, 1, 0, 1), slice(open.out, 1, 0, 1));
    check_all_near("out", slice(gated.out, 1, 1, 1), 0, 0);
}
