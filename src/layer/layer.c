/* The layer: projections around the core. Heads are strided views of the projections' results, so
 * nothing is split or joined by copying. Each call checks and allocates all before it writes. */
#include "base/status.h"
#include "cpu/attention.h"
#include "cpu/backward.h"
#include "cpu/float_state.h"
#include "cpu/matmul.h"
#include "layer/cache.h"
#include "layer/rotary.h"
#include "layer/used_keys.h"

/* What forward and backward both set up. */
typedef struct call {
    mha_layer_shape shape;
    mha_options options;
    const mha_kernels *products;
    mha_view own[MHA_PROJECTIONS]; /* forward: the inner tensors; backward: their gradients */
    mha_problem problem;
    mha_rotation rotation;
    int64_t *lengths;   /* room for one for each sequence */
    int64_t *used_keys; /* null, or room for one for each key */
} call;

static mha_status start_call(call *c, const mha_layer *layer, const mha_layer_io *io,
                             const mha_options *options, bool forward) {
    const mha_layer_shape *s = &c->shape;
    MHA_TRY(mha_layer_shape_init(&c->shape, layer, io, forward));
    c->options = mha_core_options(s, options);
    MHA_REQUIRE(!c->options.block_table && !c->options.k_scales && !c->options.v_scales,
                "the layer makes its own keys: give a cache, not block_table or scales");
    if (c->options.threads == 0)
        c->options.threads = mha_get_num_threads();
    const int threads = (int)mha_clamp(c->options.threads, 1, MHA_MAX_THREADS);

    bool pairs = s->dtype == MHA_BF16;
    for (int which = 0; which < MHA_PROJECTIONS; which++)
        pairs &= s->weight[which].dtype == MHA_BF16;
    pairs |= layer->allow_bf16_arithmetic && (s->dtype == MHA_F32 || s->dtype == MHA_BF16);
    MHA_TRY(mha_kernels_for(pairs ? MHA_BF16 : mha_accumulator(s->dtype), &c->products));

    const int64_t size = mha_element_size(s->dtype);
    int64_t bytes = 0;
    int64_t offsets[MHA_PROJECTIONS];
    int64_t strides[MHA_PROJECTIONS];
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        /* An odd number of cache lines, so that a head's rows spread over the cache's sets. */
        strides[which] =
            (mha_ceil_div(mha_inner_columns(s, which) * size, MHA_CACHE_LINE) | 1) * MHA_CACHE_LINE;
        const bool saved = forward && s->inner[which].given;
        offsets[which] =
            mha_reserve(&bytes, saved ? 0 : s->batch.count * s->length[which], strides[which]);
    }
    int64_t rotation_bytes = mha_rotation_bytes(s);
    const int64_t rotation = mha_reserve_workers(&bytes, threads, &rotation_bytes);
    const int64_t lengths = mha_reserve(&bytes, io->cache ? s->batch.count : 0, sizeof(int64_t));
    /* What is saved or cached must be whole. */
    const bool may_skip_keys = forward && !io->cache && !s->inner[MHA_KEY].given &&
                               !s->inner[MHA_VALUE].given &&
                               (c->options.mask || c->options.kv_lens);
    const int64_t used_keys = mha_reserve(
        &bytes, may_skip_keys ? s->batch.count * s->length[MHA_KEY] : 0, sizeof(int64_t));
    char *memory = nullptr;
    MHA_TRY(mha_scratch(MHA_SCRATCH_LAYER, bytes, &memory));
    for (int which = 0; which < MHA_PROJECTIONS; which++)
        c->own[which] =
            forward && s->inner[which].given
                ? s->inner[which]
                : mha_inner_view(s, which, memory + offsets[which], strides[which] / size);
    c->lengths = (int64_t *)(memory + lengths);
    c->used_keys = may_skip_keys ? (int64_t *)(memory + used_keys) : nullptr;
    c->rotation = (mha_rotation){.shape = s,
                                 .problem = &c->problem,
                                 .kernels = c->products->unpaired,
                                 .q = c->own[MHA_QUERY],
                                 .k = c->own[MHA_KEY],
                                 .reverse = !forward,
                                 .threads = threads,
                                 .memory = memory + rotation,
                                 .worker_bytes = rotation_bytes};
    return MHA_OK;
}

static void split_heads(mha_tensor *heads, const mha_layer_shape *s, const mha_view *inner) {
    for (int which = 0; which < MHA_PROJECTIONS; which++)
        heads[which] = mha_split_heads(s, which, &inner[which]);
}

static mha_matrix input_matrix(const mha_layer_shape *s, int which, const mha_view *view) {
    return mha_token_matrix(view, &s->batch, s->length[which], s->in[which]);
}

static mha_matrix result_matrix(const mha_layer_shape *s, int which, const mha_view *view) {
    return mha_token_matrix(view, &s->batch, s->length[which], s->out[which]);
}

static mha_matrix weight_matrix(const mha_layer_shape *s, int which, const mha_view *view) {
    return (mha_matrix){*view, nullptr, s->out[which], s->in[which], false, nullptr, 0};
}

/* The projection whose product `which` joins, as they read one input. */
static int product_of(const mha_layer_shape *s, int which) {
    return which == MHA_OUT ? which : s->source[which];
}

static void clear_products(mha_matmul *products, const call *c) {
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        products[which].products = c->products;
        products[which].threads = c->rotation.threads;
        products[which].terms = products[which].outputs = 0;
        products[which].ignores_unused_x = false;
    }
}

static mha_status reserve_products(const mha_matmul *products) {
    for (int which = 0; which < MHA_PROJECTIONS; which++)
        MHA_TRY(mha_matmul_reserve(&products[which]));
    return MHA_OK;
}

static void add_output(mha_matmul *product, mha_matrix x, mha_matrix w, mha_matrix y,
                       mha_view bias) {
    const int index = product->outputs++;
    product->terms = 1;
    product->x[0] = x;
    product->w[index] = w;
    product->y[index] = y;
    product->bias[index] = bias;
}

static void add_term(mha_matmul *product, mha_matrix x, mha_matrix w, mha_matrix y) {
    const int index = product->terms++;
    product->outputs = 1;
    product->x[index] = x;
    product->w[index] = w;
    product->y[0] = y;
    product->bias[0] = (mha_view){};
}

static void plan_projections(mha_matmul *projections, const call *c, const mha_pass *pass) {
    const mha_layer_shape *s = &c->shape;
    const int64_t used_keys = c->used_keys ? mha_list_used_keys(c->used_keys, pass) : -1;
    clear_products(projections, c);
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        const bool last = which == MHA_OUT;
        mha_matrix x = input_matrix(s, which, last ? &c->own[which] : &s->input[which]);
        mha_matrix y = result_matrix(s, which, last ? &s->y : &c->own[which]);
        int product = product_of(s, which);
        if (used_keys >= 0 && (which == MHA_KEY || which == MHA_VALUE)) {
            x.chosen = y.chosen = c->used_keys;
            x.chosen_count = y.chosen_count = used_keys;
            product = s->source[which] == s->source[MHA_KEY] ? MHA_KEY : MHA_VALUE;
        }
        add_output(&projections[product], x, weight_matrix(s, which, &s->weight[which]), y,
                   s->bias[which]);
    }
}

/* Sets up attention over the cache as it will be after the append. */
static mha_status prepare_step(call *c, mha_append *append, const mha_layer_io *io,
                               const mha_options *options, const mha_tensor *heads) {
    const mha_cache_contents *contents = mha_cache_view(io->cache);
    const int64_t sequences = io->cache->config.sequences;
    if (c->options.q_starts)
        return MHA_FAIL(MHA_UNSUPPORTED, "the layer does not support q_starts with a cache");
    MHA_TRY(mha_cache_options(io->cache, &c->options));
    MHA_TRY(mha_append_prepare(append, io->cache, &heads[MHA_KEY], &heads[MHA_VALUE], io->counts,
                               c->rotation.threads));
    int64_t longest = 0;
    for (int64_t i = 0; i < sequences; i++) {
        c->lengths[i] = append->before[i] + append->counts[i];
        longest = mha_max(longest, c->lengths[i]);
    }
    const mha_tensor before = MHA_TENSOR(append->before, MHA_I64, sequences);
    const mha_tensor after = MHA_TENSOR(c->lengths, MHA_I64, sequences);
    mha_options step = c->options;
    step.kv_lens = &after;
    if (!options || (!options->q_offset && !options->q_offsets)) {
        step.q_offset = nullptr;
        step.q_offsets = &before;
    }
    c->rotation.cached = append->before;
    MHA_TRY(mha_problem_init(&c->problem, &heads[MHA_QUERY], &contents->k, &contents->v,
                             &heads[MHA_OUT], &step));
    MHA_REQUIRE(longest <= c->problem.keys,
                "the mask or the weights cover %" PRId64 " keys, but the cache will hold %" PRId64,
                c->problem.keys, longest);
    return mha_problem_check_offsets(&c->problem);
}

static mha_status forward(const mha_layer *layer, const mha_layer_io *io,
                          const mha_options *options) {
    call c;
    const mha_layer_shape *s = &c.shape;
    mha_tensor heads[MHA_PROJECTIONS];
    mha_append append;
    MHA_TRY(start_call(&c, layer, io, options, true));
    split_heads(heads, s, c.own);
    if (io->cache) {
        MHA_TRY(prepare_step(&c, &append, io, options, heads));
    } else {
        MHA_TRY(mha_problem_init(&c.problem, &heads[MHA_QUERY], &heads[MHA_KEY], &heads[MHA_VALUE],
                                 &heads[MHA_OUT], &c.options));
        MHA_TRY(mha_problem_check_indices(&c.problem));
    }
    mha_attention_job attention;
    MHA_TRY(mha_attention_prepare(&attention, &c.problem, c.options.statistics));

    mha_matmul projections[MHA_PROJECTIONS];
    plan_projections(projections, &c, &attention.pass);
    MHA_TRY(reserve_products(projections));

    for (int which = 0; which < MHA_OUT; which++)
        mha_matmul_run(&projections[which]);
    mha_rotate(&c.rotation);
    if (io->cache) {
        mha_append_claim(&append);
        mha_append_store(&append);
    }
    mha_attention_run(&attention);
    mha_matmul_run(&projections[MHA_OUT]);
    return MHA_OK;
}

mha_status mha_layer_forward(const mha_layer *layer, const mha_layer_io *io,
                             const mha_options *options) {
    MHA_RETURN_WITH_FLOAT_STATE(forward(layer, io, options));
}

/* For each projection y = x w^T: dx = dy w, and dw^T = x^T dy. */
typedef struct projection_gradients {
    mha_matmul inputs[MHA_PROJECTIONS], weights[MHA_PROJECTIONS];
    mha_matrix results[MHA_PROJECTIONS]; /* each dy */
    bool needed[MHA_PROJECTIONS];
} projection_gradients;

static mha_status plan_gradients(projection_gradients *plan, const call *c,
                                 const mha_layer_gradient_views *g) {
    const mha_layer_shape *s = &c->shape;
    clear_products(plan->inputs, c);
    clear_products(plan->weights, c);
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        const bool last = which == MHA_OUT;
        const int product = product_of(s, which);
        const mha_view *dx = last ? &c->own[which] : &g->input[product];
        const mha_matrix dy = result_matrix(s, which, last ? &g->y : &c->own[which]);
        const mha_matrix x = input_matrix(s, which, last ? &s->inner[which] : &s->input[which]);
        /* A token that is only ever a hidden key may hold NaN. */
        plan->weights[product].ignores_unused_x = product == MHA_KEY || product == MHA_VALUE;
        plan->results[which] = dy;
        plan->needed[which] = dx->given || g->weight[which].given || g->bias[which].given;
        if (dx->given)
            add_term(&plan->inputs[product], dy,
                     mha_transpose(weight_matrix(s, which, &s->weight[which])),
                     input_matrix(s, which, dx));
        if (g->weight[which].given)
            add_output(&plan->weights[product], mha_transpose(x), mha_transpose(dy),
                       mha_transpose(weight_matrix(s, which, &g->weight[which])), (mha_view){});
    }
    MHA_TRY(reserve_products(plan->inputs));
    return reserve_products(plan->weights);
}

static mha_status backward(const mha_layer *layer, const mha_layer_io *io,
                           const mha_options *options, const mha_layer_gradients *gradients) {
    call c;
    const mha_layer_shape *s = &c.shape;
    mha_layer_gradient_views g;
    projection_gradients plan;
    MHA_TRY(start_call(&c, layer, io, options, false));
    MHA_TRY(mha_layer_gradients_init(&g, s, io, gradients));
    MHA_TRY(plan_gradients(&plan, &c, &g));

    mha_tensor heads[MHA_PROJECTIONS];
    mha_tensor d_heads[MHA_PROJECTIONS];
    split_heads(heads, s, s->inner);
    split_heads(d_heads, s, c.own);
    const mha_gradients of_core = {.out = &d_heads[MHA_OUT],
                                   .lse = gradients->lse,
                                   .weights = gradients->weights,
                                   .q = plan.needed[MHA_QUERY] ? &d_heads[MHA_QUERY] : nullptr,
                                   .k = plan.needed[MHA_KEY] ? &d_heads[MHA_KEY] : nullptr,
                                   .v = plan.needed[MHA_VALUE] ? &d_heads[MHA_VALUE] : nullptr,
                                   .mask = gradients->mask,
                                   .sinks = gradients->sinks};
    mha_backward attention;
    MHA_TRY(mha_problem_init(&c.problem, &heads[MHA_QUERY], &heads[MHA_KEY], &heads[MHA_VALUE],
                             &heads[MHA_OUT], &c.options));
    MHA_TRY(mha_backward_prepare(&attention, &c.problem, &of_core));

    mha_matmul_run(&plan.inputs[MHA_OUT]);
    mha_backward_run(&attention);
    c.rotation.q.given = plan.needed[MHA_QUERY];
    c.rotation.k.given = plan.needed[MHA_KEY];
    mha_rotate(&c.rotation);
    for (int which = 0; which < MHA_PROJECTIONS; which++) {
        if (which != MHA_OUT)
            mha_matmul_run(&plan.inputs[which]);
        mha_matmul_run(&plan.weights[which]);
        if (g.bias[which].given)
            mha_sum_rows(&g.bias[which], &plan.results[which], c.products->unpaired,
                         c.rotation.threads);
    }
    return MHA_OK;
}

mha_status mha_layer_backward(const mha_layer *layer, const mha_layer_io *io,
                              const mha_options *options, const mha_layer_gradients *gradients) {
    MHA_RETURN_WITH_FLOAT_STATE(backward(layer, io, options, gradients));
}
