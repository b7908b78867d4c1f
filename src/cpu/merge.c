/* mha_merge(): joins attention over two parts of the keys. */
#include "base/memory.h"
#include "base/status.h"
#include "cpu/float_state.h"
#include "cpu/kernels.h"
#include "cpu/scalar_softmax.h"
#include "cpu/threads.h"

constexpr int PIECE = 256; /* columns at a time */
constexpr int ROWS_A_TASK = 256;

typedef struct merge {
    const mha_kernels *kernels;
    mha_batch batch;
    mha_extents extents;
    mha_view out[2], normalizer[2]; /* of the whole, and of the part */
} merge;

static char *row_of(const merge *job, const mha_view *view, int64_t index) {
    const int64_t matrix = index / job->extents.rows;
    return mha_view_entry(view, &job->batch, matrix / job->extents.heads) +
           matrix % job->extents.heads * view->head + index % job->extents.rows * view->row;
}

static void merge_row(const merge *job, int64_t index) {
    const mha_kernels *kernels = job->kernels;
    char *tops[2], *sums[2];
    mha_softmax sides[2];
    for (int side = 0; side < 2; side++) {
        tops[side] = row_of(job, &job->normalizer[side], index);
        sums[side] = tops[side] + job->normalizer[side].column;
        sides[side] = (mha_softmax){mha_get_real(kernels, tops[side], 0),
                                    mha_get_real(kernels, sums[side], 0)};
    }
    const mha_softmax both = mha_softmax_merge(sides[0], sides[1]);
    mha_set_real(kernels, tops[0], 0, both.top);
    mha_set_real(kernels, sums[0], 0, both.sum);
    double shares[2]; /* room for reals */
    for (int side = 0; side < 2; side++)
        mha_set_real(kernels, shares, side,
                     sides[side].sum * mha_softmax_rescale(sides[side].top, both.top) *
                         mha_softmax_inverse(both.sum));

    for (int64_t column = 0; column < job->extents.columns; column += PIECE) {
        alignas(MHA_CACHE_LINE) double reals[3 * PIECE];
        const int64_t count = mha_min(PIECE, job->extents.columns - column);
        mha_rows rows[2];
        for (int64_t side = 0; side < 2; side++) {
            const mha_view *out = &job->out[side];
            rows[side] =
                mha_view_rows(out, row_of(job, out, index) + column * out->column, 1, count);
            kernels->pack_rows(mha_reals_at(kernels, reals, side * PIECE), PIECE, &rows[side]);
        }
        char *sum = mha_reals_at(kernels, reals, INT64_C(2) * PIECE);
        kernels->multiply(&(mha_product){.c = sum,
                                         .a = {(const char *)shares, 0, kernels->real_size},
                                         .b = reals,
                                         .b_stride = PIECE,
                                         .rows = 1,
                                         .lanes = mha_whole_vectors(kernels, count),
                                         .depth = 2});
        kernels->store_rows(&rows[0], sum, PIECE, nullptr);
    }
}

static int64_t row_count(const merge *job) {
    return job->batch.count * job->extents.heads * job->extents.rows;
}

static void merge_rows(void *argument, int64_t task, int worker) {
    const merge *job = argument;
    (void)worker;
    for (int64_t i = task * ROWS_A_TASK; i < mha_min((task + 1) * ROWS_A_TASK, row_count(job)); i++)
        merge_row(job, i);
}

static mha_status merge_parts(const mha_tensor *out, const mha_tensor *normalizer,
                              const mha_tensor *part_out, const mha_tensor *part_normalizer) {
    merge job;
    MHA_TRY(mha_tensor_check(out, "out", 2, MHA_FLOATS));
    MHA_REQUIRE(normalizer && part_out && part_normalizer,
                "normalizer, part_out or part_normalizer is missing");
    MHA_TRY(mha_batch_of(&job.batch, out, "out", 3));
    job.extents = (mha_extents){mha_tensor_extent(out, 2), mha_tensor_extent(out, 1),
                                mha_tensor_extent(out, 0)};
    const mha_extents pairs = {job.extents.heads, job.extents.rows, 2};
    const mha_dtype real = mha_accumulator(out->dtype);
    MHA_TRY(
        mha_view_bind(&job.out[0], out, "out", &job.batch, job.extents, MHA_FLOATS, MHA_OUTPUT));
    MHA_TRY(mha_view_bind(&job.out[1], part_out, "part_out", &job.batch, job.extents, MHA_FLOATS,
                          MHA_EXACT_INPUT));
    MHA_TRY(mha_view_bind(&job.normalizer[0], normalizer, "normalizer", &job.batch, pairs,
                          MHA_ONLY(real), MHA_OUTPUT));
    MHA_TRY(mha_view_bind(&job.normalizer[1], part_normalizer, "part_normalizer", &job.batch, pairs,
                          MHA_ONLY(real), MHA_EXACT_INPUT));
    MHA_TRY(mha_kernels_for(real, &job.kernels));
    const double work = (double)row_count(&job) * (double)(8 * job.extents.columns + 2000);
    mha_parallel(mha_team_for(0, work), mha_ceil_div(row_count(&job), ROWS_A_TASK), merge_rows,
                 &job);
    return MHA_OK;
}

mha_status mha_merge(const mha_tensor *out, const mha_tensor *normalizer,
                     const mha_tensor *part_out, const mha_tensor *part_normalizer) {
    MHA_RETURN_WITH_FLOAT_STATE(merge_parts(out, normalizer, part_out, part_normalizer));
}
