/* The oracle itself, against values worked out by hand and against finite differences. */
#include "support/support.h"

#include <string.h>

static uint16_t bits_of(mha_dtype dtype, double value) {
    uint16_t bits;
    memcpy(&bits, LIST(dtype, value)->data, sizeof bits);
    return bits;
}

TEST(half_floats_round_to_nearest_even) {
    CHECK(bits_of(MHA_F16, -2) == 0xc000 && bits_of(MHA_BF16, -2) == 0xc000);
    CHECK(bits_of(MHA_F16, 1 + 0x1p-11) == 0x3c00 && bits_of(MHA_F16, 1 + 0x3p-11) == 0x3c02);
    CHECK(bits_of(MHA_BF16, 1 + 0x1p-8) == 0x3f80 && bits_of(MHA_BF16, 1 + 0x3p-8) == 0x3f82);
    CHECK(bits_of(MHA_F16, 65519) == 0x7bff && bits_of(MHA_F16, 65520) == 0x7c00);
    CHECK(bits_of(MHA_F16, 0x1p-24) == 1 && bits_of(MHA_F16, 0x1p-25) == 0);
    for (uint16_t bits = 0; bits < 0x7c00; bits += 7)
        for (mha_dtype dtype = MHA_BF16; dtype <= MHA_F16; dtype++) {
            const mha_tensor scalar = {.data = &bits, .dtype = dtype};
            uint16_t again;
            ref_set(&(mha_tensor){.data = &again, .dtype = dtype}, (ref_index){},
                    ref_get(&scalar, (ref_index){}));
            CHECK(again == bits);
        }
}

TEST(one_query_by_hand) {
    problem p = plain_problem(MHA_F64, 1, 1, 1, 1, 2, 4);
    filled(p.q, 1);
    filled(slice(p.k, 2, 0, 1), 0);
    filled(slice(p.k, 2, 1, 1), log(3) / 2); /* scores 0 and log 3, so weights 1/4 and 3/4 */
    filled(slice(p.v, 2, 0, 1), 8);
    filled(slice(p.v, 2, 1, 1), 4);
    const forward f = reference_forward(&p, 0, nullptr);
    check_all_near("out", f.out, 5, 1e-15);
    check_all_near("lse", f.options.lse, log(4), 1e-15);
    p.options.sinks = LIST(MHA_F64, log(4));
    check_all_near("out", reference_forward(&p, 0, nullptr).out, 2.5, 1e-15);
}

static double inner(const mha_tensor *a, const mha_tensor *b) {
    double sum = 0;
    REF_EACH (index, ref_shape(a, 0))
        sum += ref_get(a, index) * ref_get(b, index);
    return sum;
}

static void step(const mha_tensor *tensor, const mha_tensor *direction, double size) {
    REF_EACH (index, ref_shape(tensor, 0))
        ref_add(tensor, index, size * ref_get(direction, index));
}

static double loss(const layer_problem *p, const mha_tensor *keep, const mha_layer_gradients *g) {
    layer_call c = blank_layer_call(p, false);
    c.options.lse = expected_like(g->lse);
    c.options.weights = expected_like(g->weights);
    ref_layer_forward(&p->layer, &c.io, &c.options, keep);
    return inner(c.io.y, g->y) + inner(c.options.lse, g->lse) +
           inner(c.options.weights, g->weights);
}

RANDOM_TEST(gradients_equal_finite_differences, 3) {
    problem core = plain_problem(MHA_F64, 2, 4, 2, 5, 5, 4);
    core.options = (mha_options){.causal = true, .softcap = 2, .dropout = 0.25};
    core.options.mask = noise(dense(MHA_F64, SHAPE(4, 1, 5)), 1);
    core.options.sinks = noise(dense(MHA_F64, SHAPE(4)), 1);
    core.options.gates = noise(dense(MHA_F64, SHAPE(4)), 1);
    core.options.alibi = noise(dense(MHA_F64, SHAPE(4)), 1);
    const mha_tensor *keep = integers(per_query(&core, MHA_BOOL, 5), 0, 1);
    const layer_problem p = layer_around(core);
    mha_layer_gradients g = layer_gradients_like(blank_layer_gradients(&p), expected_like);
    g.lse = noise(dense(MHA_F64, row_shape(&core)), 1);
    g.weights = noise(expected_like(keep), 1);
    ref_layer_backward(&p.layer, &p.io, &core.options, keep, &g);

    mha_layer_gradients inputs = layer_inputs(&p);
    for (int n = 0; n < LAYER_GRADIENTS; n++) {
        const mha_tensor *input = *layer_gradient(&inputs, n);
        if (!input || input->dtype != MHA_F64)
            continue;
        const mha_tensor *direction = noise(expected_like(input), 1);
        const double size = 1e-6;
        step(input, direction, size);
        const double above = loss(&p, keep, &g);
        step(input, direction, -2 * size);
        const double slope = (above - loss(&p, keep, &g)) / (2 * size);
        step(input, direction, size);
        check_close(layer_gradient_names[n],
                    LIST(MHA_F64, inner(*layer_gradient(&g, n), direction)), LIST(MHA_F64, slope),
                    1e-6, 1);
    }
}
