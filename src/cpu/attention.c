/* The core's public functions. A query goes from here through forward.c, which makes the tasks,
 * and sweep.c, which holds the tile loop, to the kernels. */
#include "cpu/attention.h"

#include "base/status.h"
#include "cpu/backward.h"
#include "cpu/float_state.h"

mha_status mha_attention_prepare(mha_attention_job *job, const mha_problem *problem,
                                 const mha_statistics *statistics) {
    job->inspects = problem->weights.given || statistics;
    if (job->inspects)
        MHA_TRY(mha_inspection_init(&job->inspect.request, problem, statistics));
    MHA_TRY(mha_pass_init(&job->pass, problem, job->inspects));
    if (job->inspects)
        MHA_TRY(mha_inspect_prepare(&job->inspect, &job->pass));
    if (job->inspects && job->inspect.finishes)
        return MHA_OK;
    return mha_forward_prepare(&job->forward, &job->pass);
}

void mha_attention_run(mha_attention_job *job) {
    mha_confirm_mask(&job->pass.mask, job->pass.problem, job->pass.kernels, nullptr);
    if (job->inspects)
        mha_inspect_run(&job->inspect);
    if (!job->inspects || !job->inspect.finishes)
        mha_forward_run(&job->forward);
}

static mha_status attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                            const mha_tensor *out, const mha_options *options) {
    mha_problem problem;
    mha_attention_job job;
    MHA_TRY(mha_problem_init(&problem, q, k, v, out, options));
    MHA_TRY(mha_problem_check_indices(&problem));
    MHA_TRY(mha_attention_prepare(&job, &problem, options ? options->statistics : nullptr));
    mha_attention_run(&job);
    return MHA_OK;
}

mha_status mha_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                         const mha_tensor *out, const mha_options *options) {
    MHA_RETURN_WITH_FLOAT_STATE(attention(q, k, v, out, options));
}

static mha_status chosen_weights(const mha_tensor *q, const mha_tensor *k, const mha_tensor *heads,
                                 const mha_tensor *queries, const mha_tensor *weights,
                                 const mha_options *options) {
    mha_problem problem;
    mha_pass pass;
    mha_inspect job;
    MHA_TRY(mha_problem_init(&problem, q, k, nullptr, nullptr, options));
    if (problem.block_table.given && weights && weights->rank <= MHA_MAX_RANK)
        problem.keys = mha_clamp(mha_tensor_extent(weights, 0), 0, problem.keys);
    MHA_TRY(mha_problem_check_indices(&problem));
    MHA_TRY(mha_inspection_choose(&job.request, &problem, heads, queries, weights));
    MHA_TRY(mha_pass_init(&pass, &problem, true));
    MHA_TRY(mha_inspect_prepare(&job, &pass));
    mha_inspect_run(&job);
    return MHA_OK;
}

mha_status mha_attention_weights(const mha_tensor *q, const mha_tensor *k, const mha_tensor *heads,
                                 const mha_tensor *queries, const mha_tensor *weights,
                                 const mha_options *options) {
    MHA_RETURN_WITH_FLOAT_STATE(chosen_weights(q, k, heads, queries, weights, options));
}

static mha_status backward(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                           const mha_tensor *out, const mha_options *options,
                           const mha_gradients *gradients) {
    mha_problem problem;
    mha_backward job;
    MHA_TRY(mha_problem_init(&problem, q, k, v, out, options));
    MHA_TRY(mha_backward_prepare(&job, &problem, gradients));
    mha_backward_run(&job);
    return MHA_OK;
}

mha_status mha_attention_backward(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                                  const mha_tensor *out, const mha_options *options,
                                  const mha_gradients *gradients) {
    MHA_RETURN_WITH_FLOAT_STATE(backward(q, k, v, out, options, gradients));
}
