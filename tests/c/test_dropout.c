/* Dropout's rate and independence. The random tests check its arithmetic, forward and backward. */
#include "support/support.h"

enum { BATCH = 2, HEADS = 2, LENGTH = 192 };

/* 1 where a weight is kept and 0 where it is dropped. */
static mha_tensor *kept(double rate, uint64_t seed) {
    problem p = plain_problem(MHA_F32, BATCH, HEADS, 1, LENGTH, LENGTH, 1);
    filled(p.q, 0);
    p.options.dropout = rate;
    p.options.seed = seed;
    mha_tensor *weights = view(kept_weights(&p));
    REF_EACH (pair, ref_shape(weights, 0))
        ref_set(weights, pair, ref_get(weights, pair) != 0);
    return weights;
}

/* The share of places where both are 1 must lie within six standard deviations of `chance`. */
static void check_share(const char *name, const mha_tensor *a, const mha_tensor *b, double chance) {
    const double count = (double)ref_count(ref_shape(a, 0));
    double both = 0;
    REF_EACH (pair, ref_shape(a, 0))
        both += ref_get(a, pair) * ref_get(b, pair);
    if (fabs(both / count - chance) > 6 * sqrt(chance * (1 - chance) / count))
        fail("%s: share %g, expected %g", name, both / count, chance);
}

TEST(the_rate_is_the_one_asked_for) {
    const double rates[] = {0.01, 0.1, 0.5, 0.9, 1};
    for (int n = 0; n < COUNT_OF(rates); n++) {
        const mha_tensor *mask = kept(rates[n], random_bits());
        check_share("kept", mask, mask, 1 - rates[n]);
    }
}

TEST(sequences_heads_rows_keys_and_seeds_are_independent) {
    const char *const axes[] = {"sequences", "heads", "queries", "keys"};
    const mha_tensor *mask = kept(0.5, 0);
    for (int axis = 0; axis < 4; axis++)
        for (int64_t lag = 1; lag < mask->shape[axis]; lag *= 4) {
            const int64_t rest = mask->shape[axis] - lag;
            check_share(axes[axis], slice(mask, axis, 0, rest), slice(mask, axis, lag, rest), 0.25);
        }
    const mha_tensor *next = kept(0.5, 1);
    check_share("seeds", mask, next, 0.25);
    check_share("a seed for a head", slice(mask, 1, 1, 1), slice(next, 1, 0, 1), 0.25);
    check_share("the seed's high half", mask, kept(0.5, UINT64_C(1) << 32), 0.25);
}

RANDOM_TEST(the_seed_and_the_place_alone_decide, 8) {
    const uint64_t seed = random_bits();
    const int64_t queries = PICK(1, 3, 20, 70), keys = random_between(1, LENGTH);
    problem p = plain_problem(random_float_dtype(), BATCH, HEADS, HEADS, queries, keys, 16);
    p.options.dropout = 0.3;
    p.options.seed = seed;
    const mha_tensor *here = kept_weights(&p), *there = kept(0.3, seed);
    REF_EACH (pair, ref_shape(here, 0))
        CHECK((ref_get(here, pair) != 0) == (ref_get(there, pair) != 0));
}

TEST(backward_uses_the_mask_of_forward) {
    problem p = plain_problem(MHA_F32, 2, 2, 1, 130, 130, 16);
    p.options = (mha_options){.causal = true, .dropout = 0.5, .seed = 7};
    verify_forward(&p, 0);
    const mha_gradients first = verify_backward(&p, 0);

    /* Activation checkpointing runs forward again, after other calls. */
    kept(0.5, 8);
    const forward again = run_forward(&p, WITH_NORMALIZER);
    const mha_gradients second = gradients_like(first, blank_like);
    run_backward(&p, &again, &second);
    check_same_gradients(&second, &first);
}

TEST(a_rate_of_one_gives_zeros) {
    problem p = plain_problem(MHA_F32, 1, 2, 2, 70, 70, 16);
    p.options.dropout = 1;
    check_all_near("out", verify_forward(&p, WITH_ALL).out, 0, 0);
    check_all_near("dq", verify_backward(&p, 0).q, 0, 0);
}
