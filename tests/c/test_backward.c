/* The core's backward pass against the reference, on random problems. */
#include "support/support.h"

RANDOM_TEST(any_backward, 250) {
    const problem p = random_problem(MAY_PACK | MAY_DROP);
    if (one_in(4))
        poison_hidden(&p);
    const int outputs = one_in(2) ? 0 : (int)random_between(0, WITH_ALL | WIDE_OUT);
    const forward f = run_forward(&p, outputs | WITH_NORMALIZER);
    protect_tensors();

    mha_gradients g = blank_gradients(&p, &f);
    const mha_tensor **optional[] = {&g.lse, &g.weights, &g.q, &g.k, &g.v, &g.mask, &g.sinks};
    for (int n = 0; n < COUNT_OF(optional); n++)
        if (one_in(5))
            *optional[n] = nullptr;
    describe("\n    given: lse %d, weights %d; wanted: q %d, k %d, v %d, mask %d, sinks %d",
             !!g.lse, !!g.weights, !!g.q, !!g.k, !!g.v, !!g.mask, !!g.sinks);
    run_backward(&p, &f, &g);
    check_backward(&p, &g);
}

RANDOM_TEST(plain_backward, 80) {
    problem p = random_problem(0);
    p.options = (mha_options){.causal = p.options.causal, .threads = p.options.threads};
    describe("\n    of the options, only causal and threads apply");
    verify_backward(&p, 0);
}

/* The number of rows picks the blocks of the products, and which way round they lie. */
TEST(every_small_number_of_rows) {
    static const int64_t dims[] = {64, 71, 24, 134};
    for (int64_t rows = 1; rows <= 40; rows++) {
        const mha_dtype dtype = rows / 4 % 2 ? MHA_BF16 : MHA_F32;
        problem p = plain_problem(dtype, 1, 1, 1, rows, 61 - rows, dims[rows % 4]);
        p.options.causal = rows % 3 == 0;
        verify_forward(&p, 0);
        verify_backward(&p, 0);
    }
}
