/* One block of a matrix product: some tokens (rows of x) by some features (rows of w).
 *
 *     for each piece of the depth:          pack the tokens into panels, which stay in L2
 *         for each step of features:
 *             for each step of that depth:  multiply all the panels by those weights
 *             store the step, after the last piece
 *
 * Depth is only cut at multiples of MHA_RUN_CELLS, so no block size changes the bits. */
#ifndef MHA_CPU_MATMUL_TASK_H
#define MHA_CPU_MATMUL_TASK_H

#include "cpu/matmul.h"
#include "cpu/threads.h"

constexpr int MHA_STEP_FEATURES = 48;
constexpr int MHA_MOST_TOKENS = 256; /* in a task */

typedef struct mha_matmul_plan {
    const mha_matmul *job;
    const mha_kernels *products, *kernels;
    const mha_kernels *few_products; /* paired only if that rounds nothing */
    mha_matrix w[MHA_MAX_PARTS];
    int64_t tokens;
    int64_t panel_tokens; /* the tokens after these are too few for lanes: see few_rows.h */
    int64_t first_quad;   /* of those, the ones from here on are packed as quads */
    int64_t panel_lanes;  /* the room for each panel */

    int64_t run; /* MHA_RUN_CELLS, in elements */
    int64_t packed_depth, depth_step, feature_step;
    bool packs_once; /* all the depth at once, which then serves the worker's next tasks too */
    bool streams;    /* whole rows of w pass by, fetched by the CPU or by quads.h */
    bool narrow;     /* and they meet one panel of tokens, however many threads there are */

    mha_team team;
    int64_t task_tokens, task_features;
    int64_t parts[MHA_MAX_PARTS], all_parts; /* blocks of features in each output */
    int64_t tasks;

    /* The size of a worker's memory, and offsets in it. */
    char *workers;
    int64_t worker_bytes, packed_x, packed_w, bias;
    int64_t packed_token;                   /* an int64_t: the first token in packed_x, or -1 */
    int64_t sums, stride;                   /* [feature][token] */
    int64_t few_x, few_x_stride;            /* [token][depth] */
    int64_t few_dots, few_sums, few_stride; /* [token][feature] */
} mha_matmul_plan;

/* A mha_task_body, whose argument is the plan. */
void mha_matmul_task(void *argument, int64_t index, int worker);

#endif
