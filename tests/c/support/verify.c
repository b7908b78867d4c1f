#include "verify.h"

#include "check.h"
#include "compare.h"
#include "random.h"

#include <reference.h>

#include <math.h>

forward blank_forward(const problem *p, int outputs) {
    const mha_dtype accumulator = accumulator_of(p->dtype);
    forward f = {per_query(p, outputs & WIDE_OUT ? accumulator : p->dtype, p->value_dim),
                 p->options};
    if (outputs & WITH_LSE)
        f.options.lse = strided(accumulator, row_shape(p));
    if (outputs & WITH_NORMALIZER)
        f.options.normalizer = per_query(p, accumulator, 2);
    if (outputs & WITH_WEIGHTS)
        f.options.weights = per_query(p, one_in(2) ? p->dtype : accumulator, p->keys);
    return f;
}

forward run_forward(const problem *p, int outputs) {
    const forward f = blank_forward(p, outputs);
    CHECK_OK(mha_attention(p->q, p->k, p->v, f.out, &f.options));
    return f;
}

forward reference_forward(const problem *p, int outputs, const mha_tensor *keep) {
    forward f = {dense(MHA_F64, REF_AT(row_shape(p), p->value_dim)), p->options};
    f.options.lse = dense(MHA_F64, row_shape(p));
    if (outputs & WITH_WEIGHTS)
        f.options.weights = dense(MHA_F64, REF_AT(row_shape(p), p->keys));
    ref_attention(p->q, p->k, p->v, f.out, &f.options, keep);
    return f;
}

/* Any top score will do that gives the right log-sum-exp. */
static const mha_tensor *lse_of(const mha_tensor *normalizer) {
    if (!normalizer)
        return nullptr;
    const mha_tensor *lse = dense(MHA_F64, ref_shape(normalizer, 1));
    REF_EACH (row, ref_shape(lse, 0))
        ref_set(lse, row,
                ref_get(normalizer, REF_AT(row, 0)) + log(ref_get(normalizer, REF_AT(row, 1))));
    return lse;
}

void check_forward(const problem *p, const forward *got, const forward *expected) {
    const mha_options *a = &got->options, *b = &expected->options;
    const double tolerance = tolerance_for(p->dtype, largest(b->lse));
    check_close("out", got->out, expected->out, tolerance, fmax(largest(expected->out), 0.25));
    check_close("lse", a->lse, b->lse, tolerance_for(p->dtype, 0), 1);
    check_close("normalizer", lse_of(a->normalizer), b->lse, tolerance_for(p->dtype, 0), 1);
    check_close("weights", a->weights, b->weights, tolerance, largest(b->weights) / 4 + 1e-30);
}

void check_same_forward(const forward *got, const forward *expected) {
    check_same_bits("out", got->out, expected->out);
    check_same_bits("lse", got->options.lse, expected->options.lse);
    check_same_bits("normalizer", got->options.normalizer, expected->options.normalizer);
    check_same_bits("weights", got->options.weights, expected->options.weights);
}

forward verify_forward(const problem *p, int outputs) {
    const forward got = run_forward(p, outputs);
    const forward expected = reference_forward(p, outputs, kept_weights(p));
    check_forward(p, &got, &expected);
    return got;
}

mha_gradients blank_gradients(const problem *p, const forward *f) {
    const mha_options *o = &f->options;
    const mha_dtype accumulator = accumulator_of(p->dtype);
    const mha_dtype dtype = one_in(4) ? accumulator : p->dtype;
    const ref_index rows = REF_AT(p->batch, p->kv_heads, p->keys);
    mha_gradients g = {};
    g.out = noise(per_query(p, dtype, p->value_dim), 1 / sqrt((double)p->value_dim));
    g.lse = o->lse ? noise(blank_like(o->lse), 1) : nullptr;
    g.weights = o->weights ? noise(blank_like(o->weights), 1) : nullptr;
    g.q = per_query(p, dtype, p->dim);
    g.k = strided(dtype, REF_AT(rows, p->dim));
    g.v = strided(dtype, REF_AT(rows, p->value_dim));
    if (o->mask && o->mask->dtype != MHA_BOOL)
        g.mask = strided(accumulator, ref_shape(o->mask, 0));
    if (o->sinks)
        g.sinks = strided(accumulator, ref_shape(o->sinks, 0));
    return g;
}

mha_gradients gradients_like(mha_gradients g, mha_tensor *(*make)(const mha_tensor *)) {
    const mha_tensor **computed[] = {&g.q, &g.k, &g.v, &g.mask, &g.sinks};
    for (int n = 0; n < COUNT_OF(computed); n++)
        *computed[n] = make(*computed[n]);
    return g;
}

void run_backward(const problem *p, const forward *f, const mha_gradients *g) {
    CHECK_OK(mha_attention_backward(p->q, p->k, p->v, f->out, &f->options, g));
}

/* A gradient sums terms that may cancel, so its error goes with the terms, not with the sum: about
 * one unit for each query, spread over the elements that it reaches. */
static void check_gradient(const problem *p, const char *name, const mha_tensor *got,
                           const mha_tensor *expected, double tolerance, double magnitude) {
    if (!got)
        return;
    const double queries = (double)ref_count(row_shape(p));
    const double shared_by = queries / fmax((double)ref_count(ref_shape(got, 0)), 1);
    check_close(name, got, expected, tolerance,
                fmax(fmax(largest(expected), magnitude), sqrt(shared_by)));
}

void check_backward(const problem *p, const mha_gradients *got) {
    const mha_tensor *keep = kept_weights(p);
    mha_gradients expected = gradients_like(*got, expected_like);
    expected.v = dense(MHA_F64, REF_AT(p->batch, p->kv_heads, p->keys, p->value_dim));
    ref_attention_backward(p->q, p->k, p->v, &p->options, keep, &expected);

    mha_options scores = p->options;
    scores.lse = dense(MHA_F64, row_shape(p));
    ref_attention(p->q, p->k, nullptr, nullptr, &scores, keep);
    const double tolerance = 2 * tolerance_for(p->dtype, largest(scores.lse));
    const double magnitude = fmax(largest(expected.v) * sqrt((double)p->value_dim) / 2, 1);
    const double scale = p->options.scale ? fabs(*p->options.scale) : 1 / sqrt((double)p->dim);
    check_gradient(p, "dv", got->v, expected.v, tolerance, 0);
    check_gradient(p, "dq", got->q, expected.q, tolerance, 2 * scale);
    check_gradient(p, "dk", got->k, expected.k, tolerance, 2 * scale * magnitude);
    check_gradient(p, "dmask", got->mask, expected.mask, tolerance, 1);
    check_gradient(p, "dsinks", got->sinks, expected.sinks, tolerance, 1);
}

void check_same_gradients(const mha_gradients *got, const mha_gradients *expected) {
    check_same_bits("dq", got->q, expected->q);
    check_same_bits("dk", got->k, expected->k);
    check_same_bits("dv", got->v, expected->v);
    check_same_bits("dmask", got->mask, expected->mask);
    check_same_bits("dsinks", got->sinks, expected->sinks);
}

mha_gradients verify_backward(const problem *p, int outputs) {
    const forward f = run_forward(p, outputs | WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(p, &f);
    run_backward(p, &f, &g);
    check_backward(p, &g);
    return g;
}
