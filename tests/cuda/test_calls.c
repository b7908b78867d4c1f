/* How calls meet the CUDA runtime: streams, graphs, working memory, refusals and bad indices. */
#include "gpu.h"

#ifdef MHA_STANDIN
#include <standin.h>
#endif

/* A forward and a backward call, with every tensor on the device. */
typedef struct training {
    const mha_tensor *q, *k, *v, *out;
    mha_options options;
    mha_gradients gradients;
} training;

static training upload(const problem *p, const forward *f, const mha_gradients *g) {
    return (training){gpu_input(p->q),
                      gpu_input(p->k),
                      gpu_input(p->v),
                      gpu_output(f->out),
                      gpu_options(&f->options, gpu_output),
                      gpu_gradients(g)};
}

static mha_status attend(const training *t, const mha_cuda_context *context) {
    return mha_cuda_attention(t->q, t->k, t->v, t->out, &t->options, context);
}

static mha_status differentiate(const training *t, const mha_cuda_context *context) {
    return mha_cuda_attention_backward(t->q, t->k, t->v, t->out, &t->options, &t->gradients,
                                       context);
}

/* It launches every kernel of the core. */
static problem busy_problem() {
    problem p = plain_problem(MHA_BF16, 2, 2, 1, 3, 300, 128);
    p.options.mask = noise(dense(MHA_F32, SHAPE(2, 1, 300)), 1);
    p.options.sinks = LIST(MHA_F32, 0, 1);
    p.options.kv_lens = LIST(MHA_I32, 300, 40);
    return p;
}

static void give_workspace(const training *t, mha_cuda_context *context) {
    size_t forward_bytes = 0, backward_bytes = 0;
    check_cuda_status(attend(t, &(mha_cuda_context){.measure_workspace = &forward_bytes}), 0,
                      nullptr);
    check_cuda_status(differentiate(t, &(mha_cuda_context){.measure_workspace = &backward_bytes}),
                      MHA_OK, nullptr);
    context->workspace_bytes = forward_bytes > backward_bytes ? forward_bytes : backward_bytes;
    context->workspace = gpu_memory(context->workspace_bytes);
}

/* A capture fails on any wait for the device, and on work in another stream. */
static void begin_capture() {
    CHECK_CUDA(cudaStreamBeginCapture(gpu_context().stream, cudaStreamCaptureModeGlobal));
}

static cudaGraphExec_t end_capture(bool queued) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CHECK_CUDA(cudaStreamEndCapture(gpu_context().stream, &graph));
    CHECK(queued);
    CHECK_CUDA(cudaGraphInstantiate(&replay, graph, 0));
    CHECK_CUDA(cudaGraphDestroy(graph));
    return replay;
}

TEST(calls_can_be_captured_and_read_their_lengths_at_each_replay) {
    for (int own_workspace = 0; own_workspace < 2; own_workspace++) {
        problem p = busy_problem();
        const forward f = blank_forward(&p, WITH_NORMALIZER);
        const mha_gradients g = blank_gpu_gradients(&p, &f);
        const training t = upload(&p, &f, &g);
        mha_cuda_context context = gpu_context();
        if (own_workspace)
            give_workspace(&t, &context);

        begin_capture();
        cudaGraphExec_t replay =
            end_capture(attend(&t, &context) == MHA_OK && differentiate(&t, &context) == MHA_OK);
        CHECK_CUDA(cudaGraphLaunch(replay, context.stream));

        p.options.kv_lens = LIST(MHA_I32, 7, 290);
        CHECK_CUDA(cudaMemcpyAsync(t.options.kv_lens->data, p.options.kv_lens->data,
                                   2 * sizeof(int32_t), cudaMemcpyDefault, context.stream));
        CHECK_CUDA(cudaGraphLaunch(replay, context.stream));
        finish_on_gpu();
        CHECK_CUDA(cudaGraphExecDestroy(replay));
        const forward expected = reference_forward(&p, 0, nullptr);
        check_forward(&p, &f, &expected);
        check_backward(&p, &g);
    }
}

/* Dense bf16 self-attention with biases and rotary positions, which cuBLAS reads in place. */
static layer_problem plain_layer() {
    layer_problem p = {.core = plain_problem(MHA_BF16, 2, 2, 2, 9, 9, 16), .layer = {.heads = 2}};
    mha_projection *projections[] = {&p.layer.query, &p.layer.key, &p.layer.value, &p.layer.output};
    for (int n = 0; n < COUNT_OF(projections); n++) {
        projections[n]->weight = noise(dense(MHA_BF16, SHAPE(32, 32)), 0.2);
        projections[n]->bias = noise(dense(MHA_BF16, SHAPE(32)), 0.2);
    }
    p.layer.rotary_frequencies = LIST(MHA_F64, 1, 0.1, 0.01);
    p.io.x = noise(dense(MHA_BF16, SHAPE(2, 9, 32)), 1);
    p.io.positions = integers(dense(MHA_I64, SHAPE(9)), 1e8, 1e8 + 9);
    return p;
}

TEST(the_layer_can_be_captured_and_gives_the_handles_settings_back) {
    const layer_problem p = plain_layer();
    const layer_call direct = run_layer(&p, false); /* it also lets cuBLAS load its kernels */
    layer_call captured = blank_layer_call(&p, false);
    const mha_layer layer = gpu_layer(&p.layer);
    const mha_layer_io io = gpu_layer_io(&captured.io, gpu_output);
    const mha_cuda_context context = gpu_context();
    CHECK(!cublasSetPointerMode(context.cublas, CUBLAS_POINTER_MODE_DEVICE));
    begin_capture();
    cudaGraphExec_t replay = end_capture(!mha_cuda_layer_forward(&layer, &io, nullptr, &context));
    CHECK_CUDA(cudaGraphLaunch(replay, context.stream));
    finish_on_gpu();
    CHECK_CUDA(cudaGraphExecDestroy(replay));

    cublasPointerMode_t pointers;
    cublasMath_t math;
    CHECK(!cublasGetPointerMode(context.cublas, &pointers) &&
          pointers == CUBLAS_POINTER_MODE_DEVICE);
    CHECK(!cublasGetMathMode(context.cublas, &math) && math == CUBLAS_DEFAULT_MATH);
    const mha_tensor *got = captured.io.y;
    captured.io.y = expected_like(got);
    ref_layer_forward(&p.layer, &captured.io, &captured.options, nullptr);
    check_close("y", got, captured.io.y, 2 * tolerance_for(MHA_BF16, 0), largest(captured.io.y));
    check_close("y", direct.io.y, got, tolerance_for(MHA_BF16, 0), largest(got));
}

TEST(the_layer_refuses_by_name) {
    layer_problem p = plain_layer();
    layer_call call = blank_layer_call(&p, false);
    call.io.y = dense(MHA_BF16, SHAPE(2, 9, 32));
    const mha_cuda_context context = gpu_context();
    check_cuda_status(mha_cuda_layer_forward(&p.layer, &call.io, nullptr, nullptr), MHA_INVALID,
                      "context->cublas");
    p.layer.key.weight = dense(MHA_F32, SHAPE(32, 32));
    check_cuda_status(mha_cuda_layer_forward(&p.layer, &call.io, nullptr, &context),
                      MHA_UNSUPPORTED, "key.weight has dtype f32");
    call.io.cache = scratch(1);
    check_cuda_status(mha_cuda_layer_forward(&p.layer, &call.io, nullptr, &context),
                      MHA_UNSUPPORTED, "cache");
}

TEST(a_bad_workspace_is_refused_before_anything_is_written) {
    const problem p = busy_problem();
    const forward f = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gpu_gradients(&p, &f);
    const training t = upload(&p, &f, &g);
    mha_cuda_context context = gpu_context();
    give_workspace(&t, &context);
    context.workspace_bytes = 256;
    check_cuda_status(attend(&t, &context), MHA_NO_MEMORY, "workspace_bytes is 256");
    check_cuda_status(differentiate(&t, &context), MHA_NO_MEMORY, "workspace_bytes is 256");
    context.workspace = (char *)context.workspace + 8;
    check_cuda_status(attend(&t, &context), MHA_INVALID, "16-byte boundary");
    context.reserved[7] = 1;
    check_cuda_status(attend(&t, &context), MHA_UNSUPPORTED, "context->reserved");
    finish_on_gpu();
    CHECK(is_unwritten(f.out) && is_unwritten(f.options.normalizer) && is_unwritten(g.q));
}

static size_t backward_workspace(int64_t length) {
    const problem p = plain_problem(MHA_BF16, 1, 1, 1, 1, 1, 64);
    const mha_tensor *x = expanded(p.q, SHAPE(1, 1, length, 64));
    const mha_tensor out = MHA_TENSOR(scratch(16), MHA_BF16, 1, 1, length, 64);
    const mha_tensor normalizer = MHA_TENSOR(scratch(16), MHA_F32, 1, 1, length, 2);
    const mha_tensor bias = MHA_TENSOR(scratch(16), MHA_F32, length);
    const training t = {x,
                        x,
                        x,
                        &out,
                        .options = {.mask = &bias, .dropout = 0.1, .normalizer = &normalizer},
                        .gradients = {.out = x, .q = &out, .k = &out, .v = &out, .mask = &bias}};
    size_t bytes = 0;
    check_cuda_status(differentiate(&t, &(mha_cuda_context){.measure_workspace = &bytes}), 0,
                      nullptr);
    return bytes;
}

TEST(working_memory_is_linear_in_the_length) {
    CHECK(backward_workspace(1 << 20) <= 16 * backward_workspace(1 << 16));
    CHECK(backward_workspace(1 << 16) < 32 << 20);
}

/* A refused call never reaches the device, so these leave their tensors on the host. */
static training on_host(problem p) {
    const mha_tensor *out = dense(p.dtype, ref_shape(p.q, 0));
    p.options.normalizer = dense(accumulator_of(p.dtype), REF_AT(row_shape(&p), 2));
    return (training){p.q, p.k, p.v, out, p.options, {.out = out}};
}

static void check_refused(training t, const char *named) {
    check_cuda_status(attend(&t, nullptr), MHA_UNSUPPORTED, named);
}

TEST(what_is_not_supported_is_refused_by_name) {
    check_refused(on_host(plain_problem(MHA_F64, 1, 1, 1, 2, 2, 8)), "q has dtype f64");
    check_refused(on_host(plain_problem(MHA_F16, 1, 1, 1, 2, 2, 257)), "q has dim 257");
    const training plain = on_host(plain_problem(MHA_F16, 1, 1, 1, 2, 2, 8));
    const mha_tensor *square = dense(MHA_F32, SHAPE(2, 2));
    training t = plain;
    t.options.weights = square;
    check_refused(t, "weights");
    t = plain;
    t.options.statistics = &(mha_statistics){};
    check_refused(t, "statistics");
    t = plain;
    t.options.mask = dense(MHA_F64, SHAPE(2, 2));
    check_refused(t, "mask has dtype f64");
    t = plain;
    t.k = t.v = dense(MHA_I8, SHAPE(2, 8));
    t.options.k_scales = t.options.v_scales = dense(MHA_F32, SHAPE(2));
    check_refused(t, "k has dtype i8");
    t = plain;
    t.k = t.v = dense(MHA_BF16, SHAPE(1, 1, 2, 8));
    t.options.block_table = t.options.kv_lens = LIST(MHA_I32, 0);
    check_refused(t, "k has dtype bf16");
    t = plain;
    const mha_tensor unaligned = MHA_TENSOR((char *)scratch(64) + 1, MHA_F16, 2, 8);
    t.v = &unaligned;
    check_refused(t, "v is at");

    t = plain;
    t.gradients.out = dense(MHA_F32, SHAPE(2, 8));
    check_cuda_status(differentiate(&t, nullptr), MHA_UNSUPPORTED,
                      "the gradient of out has dtype f32");
    t = plain;
    t.options.q_starts = t.options.kv_starts = LIST(MHA_I32, 0, 2);
    t.options.mask = t.gradients.mask = square;
    check_cuda_status(differentiate(&t, nullptr), MHA_UNSUPPORTED,
                      "the gradient of mask with q_starts");
    t = plain;
    t.k = dense(MHA_F16, SHAPE(2, 9));
    check_cuda_status(attend(&t, nullptr), MHA_INVALID, "k has dim 9");
}

/* Runs forward, and backward if `g` is given, and returns the fault that the device reports. */
static mha_cuda_fault fault_of(const problem *p, const forward *f, const mha_gradients *g) {
    const mha_tensor *fault = LIST(MHA_I32, MHA_CUDA_NO_FAULT);
    mha_cuda_context context = gpu_context();
    context.fault = gpu_output(fault)->data;
    const training t = upload(p, f, g ? g : &(mha_gradients){});
    check_cuda_status(attend(&t, &context), MHA_OK, nullptr);
    if (g)
        check_cuda_status(differentiate(&t, &context), MHA_OK, nullptr);
    finish_on_gpu();
    return (mha_cuda_fault)ref_get(fault, REF_INDEX(0));
}

/* Outputs start as NaN, so these are zeroed first. */
static forward zeroed_forward(const problem *p) {
    const forward f = blank_forward(p, WITH_NORMALIZER);
    ref_fill(f.out, 0);
    return f;
}

static void check_only_second_is_spoiled(const problem *p, mha_cuda_fault expected) {
    const forward f = zeroed_forward(p);
    CHECK(fault_of(p, &f, nullptr) == expected);
    check_close("out", slice(f.out, 0, 0, 1), LIST(MHA_F32, 1), 0.01, 0);
    check_all_near("out", slice(f.out, 0, 1, 1), NAN, 0);
}

TEST(a_bad_index_spoils_its_sequence_and_is_reported) {
    problem p = plain_problem(MHA_F16, 2, 2, 1, 3, 16, 8);
    filled(p.v, 1);
    p.options.q_offsets = LIST(MHA_I64, 0, 0x1p40);
    check_only_second_is_spoiled(&p, MHA_CUDA_BAD_Q_OFFSETS);
    p.options = (mha_options){.kv_lens = LIST(MHA_I32, 16, 17)};
    check_only_second_is_spoiled(&p, MHA_CUDA_BAD_KV_LENS);
    p.options.kv_lens = LIST(MHA_I32, 16, -1);
    check_only_second_is_spoiled(&p, MHA_CUDA_BAD_KV_LENS);

    p.options.kv_lens = LIST(MHA_I32, 16, 32);
    p.options.block_table = filled(dense(MHA_I32, SHAPE(2, 2)), 1);
    ref_set(p.options.block_table, REF_INDEX(0, 1), -1); /* unused, so not bad */
    const forward good = zeroed_forward(&p);
    CHECK(fault_of(&p, &good, nullptr) == MHA_CUDA_NO_FAULT);
    ref_set(p.options.block_table, REF_INDEX(1, 1), 2);
    check_only_second_is_spoiled(&p, MHA_CUDA_BAD_BLOCK_TABLE);
}

RANDOM_TEST(bad_starts_spoil_the_batch_and_are_reported, 12) {
    problem p = plain_problem(MHA_F16, 1, 2, 1, 90, 90, 8);
    p.options.mask = integers(dense(MHA_BOOL, SHAPE(90, 90)), 0, 1);
    p.options.q_starts = p.options.kv_starts = LIST(MHA_I32, 0, 10, 10, 50, 70, 90);
    const mha_tensor *bad = integers(dense(MHA_I32, SHAPE(6)), -20, 120);
    const bool in_queries = one_in(2);
    *(in_queries ? &p.options.q_starts : &p.options.kv_starts) = bad;
    describe_tensor("starts", bad);
    const forward f = zeroed_forward(&p);
    const mha_gradients g = blank_gpu_gradients(&p, &f);
    ref_fill(g.k, 0);
    CHECK(fault_of(&p, &f, &g) == (in_queries ? MHA_CUDA_BAD_Q_STARTS : MHA_CUDA_BAD_KV_STARTS));
    check_all_near("out", f.out, NAN, 0);
    check_all_near("dk", g.k, NAN, 0);
}

#ifdef MHA_STANDIN

TEST(each_runtime_error_becomes_a_status) {
    const problem p = busy_problem();
    const forward f = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gpu_gradients(&p, &f);
    const mha_cuda_context context = gpu_context();
    const int64_t allocations = standin_allocations();
    const training t = upload(&p, &f, &g);
    int calls = 0;
    for (;; calls++) {
        const bool of_memory = calls == 0;
        standin_fail_after(calls, of_memory ? cudaErrorMemoryAllocation : cudaErrorLaunchFailure);
        mha_status status = attend(&t, &context);
        status = status == MHA_OK ? differentiate(&t, &context) : status;
        if (!standin_fail_after(-1, cudaSuccess))
            break;
        check_cuda_status(status, of_memory ? MHA_NO_MEMORY : MHA_DEVICE_ERROR,
                          "from the stand-in");
        CHECK_CUDA(cudaGetLastError());
    }
    finish_on_gpu();
    CHECK(calls >= 16 && standin_allocations() == allocations);
    check_backward(&p, &g);
}

static int64_t products_in_training(const problem *p) {
    const int64_t before = standin_products();
    const forward f = run_forward(p, WITH_NORMALIZER);
    const mha_gradients g = blank_gpu_gradients(p, &f);
    run_backward(p, &f, &g);
    return standin_products() - before;
}

TEST(a_mask_given_as_an_array_skips_the_tiles_that_its_flag_does) {
    problem p = plain_problem(MHA_BF16, 1, 1, 1, 512, 512, 16);
    const int64_t unmasked = products_in_training(&p);
    p.options.window = &(mha_window){.left = 31, .right = 0};
    const int64_t by_flag = products_in_training(&p);
    p.options = (mha_options){.mask = dense(MHA_BOOL, SHAPE(512, 512))};
    REF_EACH (pair, SHAPE(512, 512))
        ref_set(p.options.mask, pair, pair.at[1] <= pair.at[0] && pair.at[0] - pair.at[1] <= 31);
    CHECK(products_in_training(&p) == by_flag && 3 * by_flag < unmasked);
}

TEST(decoding_reads_the_keys_once_for_all_heads_of_a_group) {
    int64_t products[2];
    for (int n = 0; n < 2; n++) {
        const problem p = plain_problem(MHA_BF16, 1, n ? 32 : 1, 1, 1, 600, 64);
        products[n] = -standin_products();
        verify_forward(&p, 0);
        products[n] += standin_products();
    }
    CHECK(products[0] > 0 && products[1] == products[0]);
}

#endif
