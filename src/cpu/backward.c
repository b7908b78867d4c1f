#include "cpu/backward.h"

#include "base/memory.h"
#include "base/status.h"
#include "cpu/forward.h"

constexpr int MOST_BLOCK_ROWS = 256;
constexpr int LEAST_TASK_KEYS = 32; /* half a tile: each key has its own sums, so the bits stay */
constexpr int MOST_TASK_KEYS = 1152;
constexpr double SPLIT_COST = 1.45;

/* A worker's sums for k and v may take this much; a longer head is split. */
constexpr int64_t MOST_SUM_BYTES = INT64_C(22) << 20;

static mha_task_place place_task(const mha_backward *job, int64_t task, int64_t parts,
                                 int64_t units) {
    return mha_place_task(task, parts,
                          mha_heavy_parts_first(&job->pass, units, job->team.workers) ? units : 1);
}

/* A task with keys of its own takes all the rows, of each member of its unit in turn. */
static mha_portion key_portion(const mha_backward *job, int64_t task, int64_t member) {
    const mha_problem *p = job->pass.problem;
    const mha_task_place place = place_task(job, task, job->key_parts, job->units);
    const mha_head head = mha_head_at(&job->pass, place.unit * job->unit_heads +
                                                      member / job->unit_heads * p->kv_heads +
                                                      member % job->unit_heads);
    return (mha_portion){
        head,
        {0, mha_head_rows(&head)},
        mha_range_from(place.part * job->task_keys, job->task_keys, head.sequence.keys)};
}

static mha_portion row_portion(const mha_backward *job, int64_t task) {
    const mha_problem *p = job->pass.problem;
    const mha_task_place place =
        place_task(job, task, job->row_parts, p->batch.count * p->kv_heads);
    const mha_head head = mha_head_at(&job->pass, place.unit);
    const int64_t first = (job->row_parts - 1 - place.part) * job->setup.block_rows;
    return (mha_portion){head,
                         mha_range_from(first, job->setup.block_rows, mha_head_rows(&head)),
                         {0, head.sequence.keys}};
}

static mha_portion portion_of(const mha_backward *job, int64_t task, int64_t member) {
    const int64_t key_tasks = job->units * job->key_parts;
    return task < key_tasks ? key_portion(job, task, member) : row_portion(job, task - key_tasks);
}

static int64_t task_count(const mha_backward *job) {
    const mha_problem *p = job->pass.problem;
    return mha_size_product(job->units, job->key_parts) +
           mha_size_product(p->batch.count * p->kv_heads, job->row_parts);
}

static void run_task(void *argument, int64_t task, int worker) {
    mha_backward *job = argument;
    const bool owns_keys = task < job->units * job->key_parts;
    const int64_t members = owns_keys ? job->unit_sequences * job->unit_heads : 1;
    for (int64_t member = 0; member < members; member++) {
        mha_backward_task work = {.setup = &job->setup,
                                  .own = portion_of(job, task, member),
                                  .memory = job->workers + worker * job->setup.bytes,
                                  .owns_rows = !owns_keys || !job->split,
                                  .owns_keys = owns_keys};
        const int64_t next_task = member + 1 < members ? task : task + 1;
        mha_portion next;
        if (job->pass.prefetches && next_task < task_count(job)) {
            next = portion_of(job, next_task, (member + 1) % members);
            work.next = &next;
        }
        if (!mha_backward_sweep(&work))
            atomic_store(&job->all_finite, false);
    }
}

static void group_units(mha_backward *job) {
    const mha_problem *p = job->pass.problem;
    const mha_view *mask = &job->setup.gradients.mask;
    job->unit_sequences = job->unit_heads = 1;
    for (int axis = 0; mask->given && axis < p->batch.rank; axis++)
        if (p->batch.shape[axis] > 1 && mask->batch[axis] == 0)
            job->unit_sequences = mha_max(p->batch.count, 1);
    if (mask->given && mask->head == 0)
        job->unit_heads = mha_max(p->kv_heads, 1);
    job->units =
        mha_size_product(p->batch.count / job->unit_sequences, p->kv_heads / job->unit_heads);
}

static bool should_split(const mha_backward *job, int64_t keys) {
    const mha_gradient_views *g = &job->setup.gradients;
    if (g->mask.given && g->mask.column == 0)
        return false; /* all keys add to one element */
    const int64_t workers = job->team.workers;
    const double whole_rounds = (double)mha_ceil_div(job->units, workers);
    return whole_rounds > SPLIT_COST * (double)job->units / (double)workers ||
           mha_key_sum_bytes(&job->setup, &job->pass, keys) > MOST_SUM_BYTES;
}

mha_status mha_backward_prepare(mha_backward *job, const mha_problem *problem,
                                const mha_gradients *gradients) {
    const mha_problem *p = problem;
    mha_backward_setup *setup = &job->setup;
    const mha_gradient_views *g = &setup->gradients;
    MHA_TRY(mha_gradients_init(&setup->gradients, p, gradients));
    MHA_TRY(mha_problem_check_indices(p));
    MHA_TRY(mha_pass_init(&job->pass, p, p->weights.given));
    mha_backward_choose_tiles(&job->pass);
    job->tensors = gradients;

    int64_t rows = 0;
    int64_t keys = 0;
    double work = 0;
    for (int64_t index = 0; index < p->batch.count; index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        rows = mha_max(rows, s.queries * p->group);
        keys = mha_max(keys, s.keys);
        work += 3 * mha_sequence_work(p, &s);
    }
    job->team = mha_team_for(p->threads, work);
    group_units(job);
    job->split = should_split(job, keys);

    const int64_t row_bytes = (3 * p->dim + 2 * p->value_dim) * job->pass.kernels->real_size;
    const int64_t most_rows = mha_clamp((INT64_C(256) << 10) / row_bytes, 64, MOST_BLOCK_ROWS);
    const int workers = job->split ? job->team.workers : 1;
    setup->block_rows = mha_rows_a_task(rows, job->pass.panel_rows, most_rows,
                                        mha_max(p->batch.count * p->kv_heads, 1), workers);
    job->key_parts = 1;
    job->task_keys = keys;
    job->row_parts = 0;
    if (job->split) {
        /* Each key task packs all the rows again, so they are few; row tasks fill the gaps. */
        const int64_t wanted = mha_ceil_div(INT64_C(2) * workers, mha_max(job->units, 1));
        job->task_keys = mha_clamp(mha_round_up(keys / wanted, LEAST_TASK_KEYS), LEAST_TASK_KEYS,
                                   MOST_TASK_KEYS);
        const bool by_keys = g->k.given || g->v.given || g->mask.given;
        job->key_parts = by_keys ? mha_ceil_div(keys, job->task_keys) : 0;
        job->row_parts = g->q.given || g->sinks.given ? mha_ceil_div(rows, setup->block_rows) : 0;
    }
    job->team = mha_team_limit(job->team, task_count(job));
    job->team.heavy_first = job->split;
    mha_backward_lay_out(setup, &job->pass, job->task_keys);

    const int64_t query_rows = (p->q_starts.given ? 1 : p->batch.count) * p->heads * p->queries;
    int64_t bytes = 0;
    mha_reserve_workers(&bytes, job->team.workers, &setup->bytes);
    const int64_t sink_terms = mha_reserve(&bytes, g->sinks.given ? query_rows : 0, sizeof(double));
    MHA_TRY(mha_scratch(MHA_SCRATCH_CORE, bytes, &job->workers));
    setup->sink_terms = (double *)(job->workers + sink_terms);
    return MHA_OK;
}

static void sum_sink_terms(const mha_backward *job) {
    const mha_problem *p = job->pass.problem;
    const mha_view *sinks = &job->setup.gradients.sinks;
    mha_tensor_zero(job->tensors->sinks);
    for (int64_t index = 0; index < p->batch.count; index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        for (int64_t head = 0; head < p->heads; head++) {
            char *total = mha_query_row(p, sinks, &s, head, 0);
            double sum = mha_load_number(total, sinks->dtype);
            for (int64_t query = 0; query < s.queries; query++)
                sum += *mha_sink_term(&job->setup, p, &s, head, query);
            mha_store_number(total, sinks->dtype, sum);
        }
    }
}

void mha_backward_run(mha_backward *job) {
    mha_confirm_mask(&job->pass.mask, job->pass.problem, job->pass.kernels, &job->setup.gradients);
    /* A NaN may have come from behind a mask, as 0 * NaN; then all is done again, with care. */
    for (job->setup.careful = false;; job->setup.careful = true) {
        if (job->tensors->mask)
            mha_tensor_zero(job->tensors->mask);
        atomic_init(&job->all_finite, true);
        mha_parallel(job->team, task_count(job), run_task, job);
        if (atomic_load(&job->all_finite) || job->setup.careful || !job->pass.hides_pairs)
            break;
    }
    if (job->tensors->sinks)
        sum_sink_terms(job);
}
