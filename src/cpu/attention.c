#include "base/status.h"
#include "cpu/float_state.h"
#include "cpu/forward.h"

static mha_status attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                            const mha_tensor *out, const mha_options *options) {
    mha_problem problem;
    mha_pass pass;
    MHA_TRY(mha_problem_init(&problem, q, k, v, out, options));
    MHA_TRY(mha_problem_check_indices(&problem));
    if (!problem.batch.count || !problem.heads || !problem.queries)
        return MHA_OK;
    MHA_TRY(mha_pass_init(&pass, &problem));
    return mha_cpu_forward(&pass);
}

mha_status mha_attention(const mha_tensor *q, const mha_tensor *k, const mha_tensor *v,
                         const mha_tensor *out, const mha_options *options) {
    MHA_RETURN_WITH_FLOAT_STATE(attention(q, k, v, out, options));
}
