/* Results depend on neither the threads, the strides nor the rest of the batch. */
#include "support/support.h"

#include <head.h>
#include <math.h>

/* A few real threads, or many in a random order. */
static int32_t other_threads() {
    const bool real = one_in(2);
    const int32_t threads = (int32_t)(real ? PICK(2, 3, 5) : PICK(2, 7, 16, 64));
    if (!real)
        use_shuffling_pool();
    describe("\n    then on %d %s threads", threads, real ? "real" : "shuffled");
    return threads;
}

RANDOM_TEST(forward_on_any_threads, 50) {
    problem p = random_problem(MAY_PACK | MAY_PAGE | MAY_DROP | MAY_BE_LARGE);
    const int outputs = one_in(4) ? WITH_ALL : WITH_LSE | WITH_NORMALIZER;
    p.options.threads = 1;
    const forward alone = run_forward(&p, outputs);
    forward shared = blank_forward(&p, outputs);
    shared.options.weights = blank_like(alone.options.weights);
    shared.options.threads = other_threads();
    CHECK_OK(mha_attention(p.q, p.k, p.v, shared.out, &shared.options));
    check_same_forward(&shared, &alone);
}

RANDOM_TEST(backward_on_any_threads, 50) {
    problem p = random_problem(MAY_PACK | MAY_DROP | MAY_BE_LARGE);
    p.options.threads = 1;
    forward f = run_forward(&p, one_in(6) ? WITH_ALL : WITH_NORMALIZER);
    const mha_gradients alone = blank_gradients(&p, &f), shared = gradients_like(alone, blank_like);
    run_backward(&p, &f, &alone);
    f.options.threads = other_threads();
    run_backward(&p, &f, &shared);
    check_same_gradients(&shared, &alone);
}

/* A copy whose last two axes have changed places in memory. */
static mha_tensor *transposed_copy(const mha_tensor *tensor) {
    if (!tensor || tensor->rank < 2)
        return tensor ? view(tensor) : nullptr;
    mha_tensor *copy = dense(tensor->dtype, ref_shape(tensor, 0));
    copy->strides[copy->rank - 1] = ref_extent(copy, -2);
    copy->strides[copy->rank - 2] = 1;
    return copied(copy, tensor);
}

RANDOM_TEST(transposed_inputs, 80) {
    const problem p = random_problem(MAY_PACK | MAY_DROP | (one_in(4) ? MAY_BE_LARGE : 0));
    problem turned = p;
    turned.q = transposed_copy(p.q);
    turned.k = transposed_copy(p.k);
    turned.v = transposed_copy(p.v);
    turned.options.mask = transposed_copy(p.options.mask);
    const forward f = run_forward(&p, WITH_NORMALIZER),
                  same = run_forward(&turned, WITH_NORMALIZER);
    check_same_forward(&same, &f);

    const mha_gradients g = blank_gradients(&p, &f);
    mha_gradients again = gradients_like(g, blank_like);
    again.out = transposed_copy(g.out);
    run_backward(&p, &f, &g);
    run_backward(&turned, &same, &again);
    check_same_gradients(&again, &g);
}

RANDOM_TEST(layer_on_any_threads, 20) {
    layer_problem p = random_layer(MAY_PACK | MAY_DROP | MAY_BE_LARGE);
    mha_layer_gradients alone = blank_layer_gradients(&p);
    mha_layer_gradients shared = layer_gradients_like(alone, blank_like);
    p.core.options.threads = 1;
    const layer_call first = run_layer(&p, true);
    CHECK_OK(mha_layer_backward(&p.layer, &first.io, &first.options, &alone));
    p.core.options.threads = other_threads();
    const layer_call second = run_layer(&p, true);
    CHECK_OK(mha_layer_backward(&p.layer, &second.io, &second.options, &shared));
    check_same_bits("y", second.io.y, first.io.y);
    for (int n = 0; n < LAYER_GRADIENTS; n++)
        check_same_bits(layer_gradient_names[n], *layer_gradient(&shared, n),
                        *layer_gradient(&alone, n));
}

/* One sequence's part of a tensor: its last `axes` axes. */
static mha_tensor *part(const mha_tensor *tensor, const ref_sequence *s, int axes) {
    if (!tensor)
        return nullptr;
    mha_tensor *result = view(tensor);
    ref_index origin = s->batch;
    result->rank = axes;
    for (int axis = 0; axis < axes; axis++) {
        const int source = tensor->rank - axes + axis;
        result->shape[axis] = source < 0 ? 1 : tensor->shape[source];
        result->strides[axis] = source < 0 ? 0 : tensor->strides[source];
        origin = REF_AT(origin, 0);
    }
    result->data = ref_address(tensor, origin);
    return result;
}

static mha_tensor *query_part(const mha_tensor *tensor, const ref_sequence *s) {
    return slice(part(tensor, s, 3), 1, s->first_query, s->queries);
}

static mha_tensor *key_part(const mha_tensor *tensor, const ref_sequence *s) {
    return slice(part(tensor, s, 3), 1, s->first_key, s->keys);
}

/* The sequence as a call of its own, with no keys past its length. */
static problem on_its_own(const problem *whole, const ref_sequence *s) {
    problem p = *whole;
    mha_options *o = &p.options;
    p.batch = p.sequences = (ref_index){};
    p.queries = s->queries;
    p.keys = s->keys;
    p.q = query_part(p.q, s);
    p.k = key_part(p.k, s);
    p.v = key_part(p.v, s);
    o->q_starts = o->kv_starts = o->kv_lens = o->q_offsets = nullptr;
    o->q_offset = &s->offset;
    o->alibi = part(o->alibi, s, 1);
    o->sinks = part(o->sinks, s, 1);
    o->gates = part(o->gates, s, 1);
    o->mask = part(o->mask, s, 3);
    if (o->mask && o->mask->shape[1] > 1)
        o->mask = slice(o->mask, 1, s->first_query, s->queries);
    if (o->mask && o->mask->shape[2] > 1)
        o->mask = slice(o->mask, 2, s->first_key, s->keys);
    return p;
}

RANDOM_TEST(a_sequence_alone_and_in_a_batch, 80) {
    const problem whole = random_problem(MAY_PACK | (one_in(4) ? MAY_BE_LARGE : 0));
    const forward f = run_forward(&whole, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&whole, &f);
    run_backward(&whole, &f, &g);
    REF_EACH (batch, whole.sequences) {
        const ref_sequence s = ref_locate(whole.q, whole.k, &whole.options, batch);
        const problem p = on_its_own(&whole, &s);
        const forward alone = run_forward(&p, WITH_NORMALIZER);
        check_same_bits("out", alone.out, query_part(f.out, &s));
        check_same_bits("normalizer", alone.options.normalizer,
                        query_part(f.options.normalizer, &s));

        const mha_gradients together = {.out = query_part(g.out, &s),
                                        .q = query_part(g.q, &s),
                                        .k = key_part(g.k, &s),
                                        .v = key_part(g.v, &s)};
        const mha_gradients apart = gradients_like(together, blank_like);
        run_backward(&p, &alone, &apart);
        check_same_gradients(&apart, &together);
    }
}

/* Large calls look up the next task's pages and scales. Here the pages repeat, so that a small pool
 * stands for 30 MB, and an address made from a slot past a sequence's end would be far outside. */
RANDOM_TEST(a_large_paged_batch_and_its_sequences_alone, 6) {
    enum { SEQUENCES = 90, HEADS = 2, PAGES = 5, PAGE_SIZE = 16, SLOTS = 70, DIM = 128 };
    problem p =
        plain_problem(MHA_BF16, SEQUENCES, HEADS * PICK(1, 2), HEADS, PICK(1, 1, 5), 0, DIM);
    const ref_index rows = SHAPE(PAGES, HEADS, PAGE_SIZE);
    const bool quantized = one_in(2);
    p.k = integers(dense(quantized ? MHA_I8 : p.dtype, REF_AT(rows, DIM)), -2, 2);
    p.v = integers(blank_like(p.k), -2, 2);
    p.options.k_scales = p.options.v_scales =
        quantized ? uniform(dense(MHA_F32, rows), 0.1, 1) : nullptr;
    mha_tensor *table = integers(dense(MHA_I32, SHAPE(SEQUENCES, SLOTS)), 0, PAGES - 1);
    mha_tensor *lengths = dense(MHA_I32, SHAPE(SEQUENCES));
    for (int64_t s = 0; s < SEQUENCES; s++) {
        const int64_t length = s % 8 ? random_between(500, 1100) : PICK(0, 1, 30);
        const int64_t used = (length + PAGE_SIZE - 1) / PAGE_SIZE;
        filled(slice(lengths, 0, s, 1), (double)length);
        filled(slice(slice(table, 0, s, 1), 1, used, SLOTS - used), INT32_MAX);
    }
    p.options.block_table = table;
    p.options.kv_lens = lengths;
    const forward whole = run_forward(&p, 0);
    for (int64_t s = 0; s < SEQUENCES; s += 7) {
        const mha_tensor *out = slice(whole.out, 0, s, 1), *alone = blank_like(out);
        p.options.block_table = slice(table, 0, s, 1);
        p.options.kv_lens = slice(lengths, 0, s, 1);
        CHECK_OK(mha_attention(slice(p.q, 0, s, 1), p.k, p.v, alone, &p.options));
        check_same_bits("out", alone, out);
    }
}

/* A few hidden keys start the second chunk, where the sample that looks for holes may miss them. */
TEST(equal_sequences_with_a_small_hole_get_equal_bits) {
    enum { COPIES = 16, KEYS = 1024, DIM = 32 };
    const mha_tensor *q = noise(dense(MHA_F32, SHAPE(1, 1, 1, DIM)), 1);
    const mha_tensor *kv = noise(dense(MHA_F32, SHAPE(1, 1, KEYS, DIM)), 1);
    const mha_tensor *mask = filled(dense(MHA_F32, SHAPE(COPIES, 1, 1, KEYS)), 0.5);
    const mha_tensor *out = dense(MHA_F32, SHAPE(COPIES, 1, 1, DIM));
    filled(slice(mask, -1, 512, 21), -INFINITY);
    kv = expanded(kv, SHAPE(COPIES, 1, KEYS, DIM));
    CHECK_OK(mha_attention(expanded(q, SHAPE(COPIES, 1, 1, DIM)), kv, kv, out,
                           &(mha_options){.mask = mask}));
    for (int copy = 1; copy < COPIES; copy++)
        check_same_bits("out", slice(out, 0, copy, 1), slice(out, 0, 0, 1));
}

/* After a first row with a hole, short rows are added as a bias and not reduced to ranges. */
TEST(a_row_of_the_mask_changes_no_other_row) {
    constexpr int LENGTH = 150;
    REF_EACH (n, SHAPE(2)) {
        problem p = plain_problem(n.at[0] ? MHA_BF16 : MHA_F32, 1, 2, 2, LENGTH, LENGTH, 24);
        mha_tensor *mask = filled(dense(MHA_F32, SHAPE(LENGTH, LENGTH)), -INFINITY);
        for (int64_t row = 1; row < LENGTH; row++)
            filled(slice(slice(mask, 0, row, 1), 1, row / 2, row % 40), 0);
        filled(slice(p.v, -2, LENGTH - 2, 1), NAN);
        p.options.mask = mask;
        const forward ranges = run_forward(&p, 0);

        mha_tensor *first_row = filled(slice(mask, 0, 0, 1), 0);
        filled(slice(first_row, 1, LENGTH - 2, 1), -INFINITY);
        verify_forward(&p, 0);
        check_same_bits("out", slice(run_forward(&p, 0).out, -2, 1, LENGTH - 1),
                        slice(ranges.out, -2, 1, LENGTH - 1));
    }
}
