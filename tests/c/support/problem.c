#include "problem.h"

#include "check.h"
#include "random.h"

#include <head.h>

#include <inttypes.h>
#include <math.h>

static int64_t near(int64_t edge) {
    return edge + random_between(-1, 1);
}

static int64_t random_dim() {
    return one_in(3)   ? random_between(1, 70)
           : one_in(6) ? PICK(80, 96, 129, 192, 256, 300, 512)
                       : PICK(8, 16, 32, 40, 64, 64, 128);
}

static void draw_lengths(problem *p) {
    int64_t group = PICK(1, 1, 1, 2, 3, 4, 8);
    switch (random_between(0, 5)) {
    case 0: /* within one tile, or empty */
        p->queries = random_between(one_in(8) ? 0 : 1, 20);
        p->keys = random_between(one_in(8) ? 0 : 1, 40);
        break;
    case 1: /* the edges of panels and tiles */
        p->queries = near(PICK(8, 16, 24, 32, 48, 64, 96, 128, 192));
        p->keys = near(PICK(32, 64, 96, 128, 192, 256, 384, 512));
        break;
    case 2:
        p->queries = random_between(1, 200);
        p->keys = random_between(1, 600);
        break;
    case 3:
        p->queries = p->keys = random_between(1, PICK(70, 300, 600));
        break;
    case 4: /* decoding */
        group = PICK(1, 1, 2, 3, 4, 5, 7, 8, 9, 16, 71);
        p->queries = PICK(1, 1, 1, 2, 3, 4, 8);
        p->keys = one_in(2) ? random_between(1, 600) : near(PICK(512, 1024, 1536, 2048, 4096));
        break;
    default: /* few rows over a context that is split */
        p->queries = random_between(1, PICK(66, 66, 260) / group);
        p->keys = one_in(2) ? random_between(500, 2600) : near(PICK(512, 1024, 2048));
    }
    p->kv_heads = PICK(1, 1, 2, 3);
    p->heads = p->kv_heads * group;
}

/* Roughly the reference's multiply-adds. */
static int64_t cost(const problem *p, int features) {
    const int64_t width = p->dim + p->value_dim, tokens = p->queries + p->keys;
    const int64_t rows = p->heads * p->queries + p->kv_heads * p->keys;
    const int64_t projections = features & NARROW ? 100 * tokens * p->heads * width : 0;
    return ref_count(p->batch) *
           (p->heads * p->queries * p->keys * (width + 100) + 100 * rows * width + projections);
}

static problem random_sizes(int features) {
    const int64_t budget = features & MAY_BE_LARGE ? 150000000 : PICK(8, 8, 20, 40) * 1000000;
    for (;;) {
        problem p = {.dtype = random_float_dtype()};
        for (int64_t axes = PICK(0, 1, 1, 1, 1, 2, 3); axes > 0; axes--)
            p.batch.at[p.batch.rank++] = one_in(100) ? 0 : PICK(1, 1, 2, 2, 3, 5);
        draw_lengths(&p);
        if (features & SAME_LENGTHS)
            p.keys = p.queries;
        p.dim = random_dim();
        p.value_dim = one_in(3) ? random_dim() : p.dim;
        p.sequences = p.batch;
        if (cost(&p, features) <= budget && (ref_count(p.batch) || p.queries * p.keys < 1000))
            return p;
    }
}

ref_index broadcastable(ref_index shape, int fixed_axes) {
    ref_index result = {};
    bool dropping = one_in(2);
    for (int axis = 0; axis < shape.rank; axis++) {
        const bool single = axis < shape.rank - fixed_axes && one_in(2);
        dropping = dropping && single;
        if (!dropping)
            result.at[result.rank++] = single ? 1 : shape.at[axis];
    }
    return result;
}

static mha_tensor *random_starts(int64_t sequences, int64_t length) {
    mha_tensor *starts = strided(random_index_dtype(), SHAPE(sequences + 1));
    int64_t start = 0;
    for (int64_t n = 0; n < sequences; n++) {
        ref_set(starts, REF_INDEX(n), (double)start);
        start += one_in(6) ? 0 : random_between(0, (length - start) * 2 / (sequences - n + 1));
    }
    ref_set(starts, REF_INDEX(sequences), (double)length);
    return starts;
}

static void pack(problem *p, int features) {
    const int64_t sequences = random_between(1, 5);
    p->batch = one_in(2) ? SHAPE(1) : (ref_index){};
    p->sequences = SHAPE(sequences);
    p->options.q_starts = random_starts(sequences, p->queries);
    p->options.kv_starts =
        features & SAME_LENGTHS ? p->options.q_starts : random_starts(sequences, p->keys);
}

static mha_tensor *random_lengths(const problem *p) {
    const mha_tensor *starts = p->options.kv_starts;
    const ref_index shape = starts ? p->sequences : broadcastable(p->sequences, one_in(4) ? 0 : 8);
    mha_tensor *lengths = strided(random_index_dtype(), shape);
    REF_EACH (n, shape) {
        const int64_t most =
            starts ? (int64_t)(ref_get(starts, REF_INDEX(n.at[0] + 1)) - ref_get(starts, n))
                   : p->keys;
        ref_set(lengths, n, (double)(one_in(4) ? most : one_in(10) ? 0 : random_between(0, most)));
    }
    return lengths;
}

static mha_tensor *per_head(const problem *p, double low, double high) {
    const ref_index shape = broadcastable(REF_AT(p->sequences, p->heads), one_in(5) ? 0 : 1);
    return uniform(strided(random_float_dtype(), shape), low, high);
}

static void draw_visibility(problem *p) {
    mha_options *o = &p->options;
    o->causal = one_in(3);
    if (one_in(5)) {
        mha_window *window = scratch(sizeof *window);
        window->left = one_in(5) ? -1 : random_between(0, PICK(3, 70, 600));
        window->right = one_in(3) ? -1 : random_between(0, PICK(0, 3, 70));
        o->window = window;
        describe("\n    window (%" PRId64 ", %" PRId64 ")", window->left, window->right);
    }
    if (one_in(5)) {
        int64_t *offset = scratch(sizeof *offset);
        *offset = one_in(2) ? 0 : random_between(-p->queries / 2 - 1, p->keys + 2);
        o->q_offset = offset;
        describe("\n    q_offset %" PRId64, *offset);
    } else if (one_in(6)) {
        const ref_index shape = broadcastable(p->sequences, one_in(4) ? 0 : 8);
        o->q_offsets = integers(strided(random_index_dtype(), shape), -p->queries / 2, p->keys + 2);
    }
    if (one_in(4))
        o->kv_lens = random_lengths(p);
    if (one_in(2))
        o->mask = random_mask(REF_AT(row_shape(p), p->keys));
    if (o->mask && one_in(8))
        o->mask = expanded(o->mask, REF_AT(row_shape(p), p->keys));
}

static void draw_score_rules(problem *p, int features) {
    mha_options *o = &p->options;
    if (one_in(4)) {
        double *scale = scratch(sizeof *scale);
        *scale = (double)PICK(-2, 0, 1, 3, 5, 8) / 2 / sqrt((double)p->dim);
        o->scale = scale;
        describe("\n    scale %g", *scale);
    }
    o->softcap = one_in(6) ? (double)PICK(1, 5, 50) : 0;
    o->alibi = one_in(6) ? per_head(p, 0, 0.25) : nullptr;
    o->sinks = one_in(6) ? per_head(p, -3, 6) : nullptr;
    o->gates = one_in(8) ? per_head(p, -1, 1.5) : nullptr;
    if (o->gates && ref_count(ref_shape(o->gates, 0)) > 1 && one_in(2))
        ref_set(o->gates, (ref_index){}, 0);
    if (features & MAY_DROP && one_in(5)) {
        o->dropout = (double)PICK(1, 1, 5, 7) / 10;
        o->seed = random_bits();
    }
}

#define DESCRIBE_OPTION(name) describe_tensor(#name, o->name)

problem random_options(int features) {
    problem p = random_sizes(features);
    mha_options *o = &p.options;
    if (features & MAY_PACK && one_in(6))
        pack(&p, features);
    if (!one_in(8))
        draw_visibility(&p);
    if (!one_in(4))
        draw_score_rules(&p, features);
    o->threads = (int32_t)PICK(0, 1, 1, 2, 3, 7);
    describe("\n    causal %d, softcap %g, dropout %g, threads %d", o->causal, o->softcap,
             o->dropout, o->threads);
    DESCRIBE_OPTION(mask);
    DESCRIBE_OPTION(q_offsets);
    DESCRIBE_OPTION(kv_lens);
    DESCRIBE_OPTION(alibi);
    DESCRIBE_OPTION(sinks);
    DESCRIBE_OPTION(gates);
    DESCRIBE_OPTION(q_starts);
    DESCRIBE_OPTION(kv_starts);
    return p;
}

/* Scatters the sequences over a pool in which they may share pages. Returns the pool's shape. */
static ref_index page(problem *p) {
    mha_options *o = &p->options;
    const int64_t page_size = PICK(1, 5, 16, 16, 64, 100, 256, 700);
    const int64_t per_sequence = p->keys / page_size + 1, pages = per_sequence + 2;
    o->kv_starts = nullptr;
    if (!o->kv_lens)
        o->kv_lens = random_lengths(p);
    mha_tensor *table = strided(random_index_dtype(), REF_AT(p->sequences, per_sequence));
    REF_EACH (sequence, p->sequences)
        for (int64_t n = 0; n < per_sequence; n++) {
            const bool used = (double)(n * page_size) < ref_get(o->kv_lens, sequence);
            ref_set(table, REF_AT(sequence, n), used ? (double)random_between(0, pages - 1) : -1);
        }
    o->block_table = table;
    DESCRIBE_OPTION(block_table);
    DESCRIBE_OPTION(kv_lens);
    return SHAPE(pages, p->kv_heads, page_size);
}

static mha_tensor *random_operand(mha_dtype dtype, ref_index shape) {
    const ref_index stored = one_in(12) ? broadcastable(shape, 2) : shape;
    mha_tensor *tensor = strided(dtype, stored);
    return expanded(dtype == MHA_I8 ? integers(tensor, -127, 127) : noise(tensor, 1), shape);
}

problem random_problem(int features) {
    problem p = random_options(features);
    mha_options *o = &p.options;
    ref_index rows = REF_AT(one_in(6) ? broadcastable(p.batch, 0) : p.batch, p.kv_heads, p.keys);
    if (features & MAY_PAGE && one_in(5))
        rows = page(&p);
    const bool quantized = features & MAY_PAGE && one_in(8);
    p.q = random_operand(p.dtype, REF_AT(row_shape(&p), p.dim));
    const bool narrowed = o->block_table && ref_dtype_size(p.dtype) > 2 && one_in(3);
    const mha_dtype stored = narrowed ? (mha_dtype)PICK(MHA_BF16, MHA_F16) : p.dtype;
    p.k = random_operand(quantized ? MHA_I8 : stored, REF_AT(rows, p.dim));
    p.v = random_operand(p.k->dtype, REF_AT(rows, p.value_dim));
    if (quantized) {
        o->k_scales = uniform(strided(MHA_F32, rows), 0.005, 0.02);
        o->v_scales = uniform(strided(MHA_F32, rows), 0.005, 0.02);
    }
    describe_tensor("q", p.q);
    describe_tensor("k", p.k);
    describe_tensor("v", p.v);
    return p;
}

problem plain_problem(mha_dtype dtype, int64_t batch, int64_t heads, int64_t kv_heads,
                      int64_t queries, int64_t keys, int64_t dim) {
    problem p = {.dtype = dtype,
                 .batch = SHAPE(batch),
                 .sequences = SHAPE(batch),
                 .heads = heads,
                 .kv_heads = kv_heads,
                 .queries = queries,
                 .keys = keys,
                 .dim = dim,
                 .value_dim = dim};
    p.q = noise(dense(dtype, SHAPE(batch, heads, queries, dim)), 1);
    p.k = noise(dense(dtype, SHAPE(batch, kv_heads, keys, dim)), 1);
    p.v = noise(dense(dtype, SHAPE(batch, kv_heads, keys, dim)), 1);
    describe_tensor("q", p.q);
    describe_tensor("k", p.k);
    return p;
}

ref_index row_shape(const problem *p) {
    return REF_AT(p->batch, p->heads, p->queries);
}

mha_tensor *per_query(const problem *p, mha_dtype dtype, int64_t width) {
    return strided(dtype, REF_AT(row_shape(p), width));
}

static bool anyone_sees(const problem *p, const ref_sequence *s, int64_t kv_head, int64_t j) {
    const int64_t group = p->heads / p->kv_heads;
    for (int64_t h = kv_head * group; h < (kv_head + 1) * group; h++)
        for (int64_t i = 0; i < s->queries; i++)
            if (ref_sees(&p->options, s, h, i, j))
                return true;
    return false;
}

/* Rows may share memory, so this spoils them all and then restores those that are seen. */
static void poison(const mha_tensor *tensor, const mha_tensor *seen, bool has_dim) {
    const mha_tensor *clean = copied(expected_like(tensor), tensor);
    const double poisons[] = {NAN, INFINITY, -INFINITY};
    ref_fill(tensor, poisons[random_between(0, 2)]);
    REF_EACH (index, ref_shape(tensor, 0)) {
        ref_index row = index;
        row.rank -= has_dim;
        if (ref_get(seen, row) != 0)
            ref_set(tensor, index, ref_get(clean, index));
    }
}

void poison_hidden(const problem *p) {
    const mha_options *o = &p->options;
    const mha_tensor *seen = filled(dense(MHA_BOOL, ref_shape(p->k, 1)), false);
    REF_EACH (batch, p->sequences) {
        const ref_sequence s = ref_locate(p->q, p->k, o, batch);
        REF_EACH (key, SHAPE(p->kv_heads, s.keys))
            if (anyone_sees(p, &s, key.at[0], key.at[1]))
                ref_set(seen, ref_key_row(p->k, o, &s, key.at[0], key.at[1]), true);
    }
    poison(o->k_scales ? o->k_scales : p->k, seen, !o->k_scales);
    poison(o->v_scales ? o->v_scales : p->v, seen, !o->v_scales);
    describe("\n    hidden keys and values are not finite");
}

const mha_tensor *kept_weights(const problem *p) {
    if (p->options.dropout == 0)
        return nullptr;
    mha_options options = p->options;
    options.weights = dense(MHA_F64, REF_AT(row_shape(p), p->keys));
    CHECK_OK(mha_attention(p->q, p->k, nullptr, nullptr, &options));
    return options.weights;
}
