/* Dense tensors of more than 2^31 elements. They need 5 GB of memory, so `make test-huge` runs
 * them apart. Inputs are untouched pages of zeros, with their few other values at the far end. */
#include "support/support.h"

static mha_tensor *zeros(mha_dtype dtype, ref_index shape) {
    CHECK(ref_count(shape) > INT64_C(1) << 31);
    return sparse(dtype, shape, (ref_index){});
}

TEST(keys_and_values) {
    const int64_t keys = (1 << 24) + 1000;
    problem p = plain_problem(MHA_BF16, 1, 1, 1, 1, 1, 128);
    filled(p.q, 1);
    p.k = p.v = zeros(MHA_BF16, SHAPE(1, 1, keys, 128));
    filled(slice(p.k, 2, keys - 7, 1), 8);
    check_all_near("out", run_forward(&p, 0).out, 8, 0);
}

TEST(mask) {
    const int64_t length = 46400, seen = 20;
    problem p = plain_problem(MHA_F32, 1, 1, 1, length, length, 2);
    p.options.mask = zeros(MHA_BOOL, SHAPE(length, length));
    filled(slice(slice(p.options.mask, 0, length - seen, seen), 1, length - seen, seen), true);
    const mha_tensor *out = run_forward(&p, 0).out;
    check_all_near("out", slice(out, 2, 0, length - seen), 0, 0);

    problem corner = plain_problem(MHA_F32, 1, 1, 1, seen, seen, 2);
    corner.q = slice(p.q, 2, length - seen, seen);
    corner.k = slice(p.k, 2, length - seen, seen);
    corner.v = slice(p.v, 2, length - seen, seen);
    check_close("out", slice(out, 2, length - seen, seen),
                reference_forward(&corner, 0, nullptr).out, tolerance_for(MHA_F32, 8), 1);
}

TEST(queries_and_output) {
    const int64_t queries = (1 << 23) + 100;
    const problem p = plain_problem(MHA_BF16, 1, 1, 1, 100, 2, 256);
    const mha_tensor *q = zeros(MHA_BF16, SHAPE(1, 1, queries, 256));
    const mha_tensor *out = zeros(MHA_BF16, SHAPE(1, 1, queries, 256));
    copied(slice(q, 2, queries - 100, 100), p.q);
    CHECK_OK(mha_attention(q, p.k, p.v, out, nullptr));
    check_close("out", slice(out, 2, queries - 100, 100), reference_forward(&p, 0, nullptr).out,
                tolerance_for(MHA_BF16, 8), 1);
}
