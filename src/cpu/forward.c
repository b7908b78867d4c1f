#include "cpu/forward.h"

#include <stdlib.h>

#include "base/memory.h"
#include "base/status.h"
#include "cpu/lookahead.h"

constexpr int MOST_TASK_ROWS = 256;
constexpr double FAR_BYTES = 16e6; /* so many keys and values are most likely not in L3 */

typedef mha_forward plan;

double mha_sequence_work(const mha_problem *problem, const mha_sequence *sequence) {
    const mha_range keys = mha_visible_keys(problem, sequence, sequence->queries / 2);
    /* Few rows wait on memory, and each row has costs of its own. */
    const int64_t rows = mha_max(sequence->queries * problem->group, 4);
    return (double)rows * (double)problem->kv_heads *
           (double)(mha_max(mha_range_length(keys), 0) + 16) *
           (double)(problem->dim + problem->value_dim + 16);
}

int64_t mha_rows_a_task(int64_t rows, int64_t width, int64_t most, int64_t units, int workers) {
    const int64_t panels = mha_max(mha_ceil_div(rows, width), 1);
    int64_t blocks = mha_ceil_div(panels, mha_max(most / width, 1));
    if (workers > 1) {
        /* Twelve tasks each, so that they end together; but below 64 rows a task spends much of
         * its time on converting keys, so then four will do. */
        const int64_t fine = mha_min(mha_ceil_div(INT64_C(12) * workers, units), rows / 64);
        blocks = mha_max(blocks, mha_max(fine, mha_ceil_div(INT64_C(4) * workers, units)));
    }
    return mha_ceil_div(panels, blocks) * width;
}

/* The chunks of keys that a sequence is split into, as a range of chunk numbers; maybe none. */
static mha_range chunks_of(const mha_pass *pass, const mha_sequence *s) {
    const int64_t size = mha_chunk_keys(pass->problem, s->queries, s->valid_keys);
    if (size == 0)
        return (mha_range){0, 0};
    const mha_range keys = mha_keys_in_use(pass, s);
    if (mha_range_is_empty(keys))
        return (mha_range){0, 0};
    return (mha_range){keys.begin / size, mha_ceil_div(keys.end, size)};
}

static int64_t chunk_count(const plan *job, const mha_head *head) {
    const mha_range chunks = job->chunks ? job->chunks[head->sequence.index] : (mha_range){0, 0};
    return mha_range_length(chunks);
}

static int64_t partial_index(const plan *job, const mha_head *head, int64_t chunk, int64_t row) {
    return job->first_partial[head->sequence.index] +
           (head->kv_head * chunk_count(job, head) + chunk) * mha_head_rows(head) + row;
}

static char *partial_output(const plan *job, int64_t index) {
    return mha_reals_at(job->pass->kernels, job->partial_outputs, index * job->partial_stride);
}

typedef struct part {
    const plan *job;
    int64_t block;         /* counted through the batch */
    int64_t chunk, chunks; /* 0 of 0 if the keys are whole */
} part;

static bool keep_partial(const mha_sweep *sweep, int64_t index, void *context) {
    const part *task = context;
    const plan *job = task->job;
    const mha_kernels *kernels = job->pass->kernels;
    const int64_t rows = mha_sweep_panel(sweep, index)->rows;
    const int64_t first = partial_index(job, &sweep->own.head, task->chunk,
                                        sweep->own.rows.begin + index * job->pass->panel_rows);
    for (int64_t row = 0; row < rows; row++)
        job->partial_softmaxes[first + row] = mha_sweep_softmax(sweep, index, row);
    const mha_rows outputs =
        mha_buffer_rows(kernels, partial_output(job, first), job->partial_stride, rows,
                        job->pass->problem->value_dim);
    return mha_sweep_store(sweep, index, &outputs);
}

/* Sums a row's chunks into `output`, in order, and returns their joint softmax. */
static mha_softmax merge_row(const plan *job, const mha_head *head, int64_t row, void *output,
                             void *factors) {
    const mha_kernels *kernels = job->pass->kernels;
    const int64_t chunks = chunk_count(job, head);
    const int64_t rows = mha_head_rows(head);
    const int64_t first = partial_index(job, head, 0, row);
    const mha_softmax *parts = job->partial_softmaxes + first;
    mha_softmax whole = {-INFINITY, 0};
    for (int64_t chunk = 0; chunk < chunks; chunk++)
        whole.top = fmax(whole.top, parts[chunk * rows].top);
    for (int64_t chunk = 0; chunk < chunks; chunk++) {
        const double factor = mha_softmax_rescale(parts[chunk * rows].top, whole.top);
        mha_set_real(kernels, factors, chunk, factor);
        whole.sum += factor * parts[chunk * rows].sum;
    }
    kernels->multiply(&(mha_product){.c = output,
                                     .a = {factors, 0, kernels->real_size},
                                     .b = partial_output(job, first),
                                     .b_stride = rows * job->partial_stride,
                                     .rows = 1,
                                     .lanes = job->partial_stride,
                                     .depth = chunks});
    return whole;
}

/* The sweep's first panel takes the merged rows, a few at a time, as if it had met every key. */
static void merge_chunks(const plan *job, mha_sweep *sweep) {
    const mha_range rows = sweep->own.rows;
    const mha_kernels *kernels = job->pass->kernels;
    mha_panel *panel = mha_sweep_panel(sweep, 0);
    char *outputs = mha_sweep_part(sweep, 0, job->layout.outputs);
    sweep->row_outputs = true;
    for (int64_t first = rows.begin; first < rows.end; first += MHA_FEW_ROWS) {
        mha_panel_init(panel, &sweep->own.head, first, mha_min(MHA_FEW_ROWS, rows.end - first));
        for (int64_t row = 0; row < panel->rows; row++) {
            const mha_softmax whole =
                merge_row(job, &sweep->own.head, first + row,
                          mha_reals_at(kernels, outputs, row * job->partial_stride),
                          sweep->memory + job->merge_factors);
            mha_set_real(kernels, mha_sweep_part(sweep, 0, job->layout.top), row, whole.top);
            mha_set_real(kernels, mha_sweep_part(sweep, 0, job->layout.sum), row, whole.sum);
        }
        mha_sweep_finish(sweep, 0, nullptr);
    }
}

/* The portion has no rows if there is nothing to do. */
MHA_INLINE part find_part(mha_portion *portion, const plan *job, int64_t task) {
    const mha_task_place place = mha_place_task(task, job->parts, job->units_in_turn);
    const mha_head *head = &portion->head;
    const mha_sequence *s = &head->sequence;
    portion->head = mha_head_at(job->pass, place.unit);
    const int64_t rows = mha_head_rows(head);
    part at = {.job = job, .chunks = chunk_count(job, head)};
    portion->rows = (mha_range){0, rows};
    portion->keys = (mha_range){0, s->valid_keys};
    if (at.chunks == 0 && job->parts == 1 && rows <= job->pass->panel_rows)
        return at;
    const mha_row_blocks blocks = at.chunks ? job->split : job->unsplit;
    if (at.chunks) {
        const int64_t keys = mha_chunk_keys(job->pass->problem, s->queries, s->valid_keys);
        at.chunk = place.part / blocks.count;
        portion->keys =
            mha_range_from((job->chunks[s->index].begin + at.chunk) * keys, keys, s->valid_keys);
    }
    /* Under a causal mask the last rows are the heaviest, so they go first. */
    const int64_t block = (at.chunk + 1) * blocks.count - 1 - place.part;
    const bool exists = block >= 0 && at.chunk < mha_max(at.chunks, 1);
    const bool few = mha_has_few_rows(job->pass, s);
    const int64_t size = few ? rows : blocks.rows;
    const int64_t origin = at.chunks || few ? 0 : mha_panel_origin(head);
    portion->rows = mha_range_from(origin + block * size, exists ? size : 0, rows);
    at.block = place.unit * blocks.count + block;
    return at;
}

static void run_part(void *argument, int64_t task, int worker) {
    const plan *job = argument;
    const mha_pass *pass = job->pass;
    mha_sweep sweep; /* Zeroing it all would take a twentieth of a tiny task. */
    sweep.layout = &job->layout;
    sweep.memory = job->workers + worker * job->layout.bytes;
    sweep.with_values = pass->problem->value_dim > 0;
    sweep.next = nullptr;
    sweep.kept = nullptr;
    part at = find_part(&sweep.own, job, task);
    if (mha_range_is_empty(sweep.own.rows))
        return;
    sweep.by_row = mha_has_few_rows(pass, &sweep.own.head.sequence);
    mha_portion next;
    if ((sweep.by_row ? job->keys_are_far : pass->prefetches) && task + 1 < job->tasks) {
        find_part(&next, job, task + 1);
        sweep.next = &next;
    }
    mha_sweep_make_panels(&sweep);
    mha_sweep_run(&sweep, at.chunks > 1 ? keep_partial : mha_sweep_finish, &at);
    /* Whoever finishes the last chunk of these rows merges them all, which saves a second loop. */
    if (at.chunks > 1 && atomic_fetch_add(&job->chunks_done[at.block], 1) == at.chunks - 1)
        merge_chunks(job, &sweep);
}

/* The sizes of a call, over all its sequences. */
typedef struct survey {
    double work, keys;
    int64_t unsplit_rows, split_rows, chunks; /* the most in any one KV head */
    int64_t partials;                         /* rows of chunks that need a merge */
} survey;

/* Also fills in the plan's lists, once it has them. */
static survey survey_sequences(const plan *job) {
    const mha_problem *p = job->pass->problem;
    const bool alike = !p->q_starts.given && !p->kv_lens.given && !p->q_offsets.given &&
                       !mha_chunk_keys(p, p->queries, p->keys);
    survey all = {};
    for (int64_t index = 0; index < (alike ? 1 : p->batch.count); index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        const mha_range chunks = chunks_of(job->pass, &s);
        const int64_t count = mha_range_length(chunks);
        int64_t *most_rows = count ? &all.split_rows : &all.unsplit_rows;
        *most_rows = mha_max(*most_rows, s.queries * p->group);
        all.chunks = mha_max(all.chunks, count);
        const double copies = (double)(alike ? p->batch.count : 1);
        all.work += mha_sequence_work(p, &s) * copies;
        all.keys += (double)s.valid_keys * copies;
        if (job->chunks) {
            job->chunks[index] = chunks;
            job->first_partial[index] = all.partials;
        }
        if (count > 1)
            all.partials = mha_min(all.partials + mha_size_product(count * s.queries, p->heads),
                                   MHA_TOO_LARGE);
    }
    return all;
}

static mha_status allocate(plan *job, const survey *all) {
    const mha_kernels *kernels = job->pass->kernels;
    const int64_t sequences = all->chunks ? job->pass->problem->batch.count : 0;
    job->layout =
        mha_sweep_layout_for(job->pass, mha_ceil_div(mha_max(job->unsplit.rows, job->split.rows),
                                                     job->pass->panel_rows));
    job->partial_stride = mha_whole_vectors(kernels, job->pass->problem->value_dim);
    job->merge_factors = mha_reserve(&job->layout.bytes, all->chunks, kernels->real_size);
    int64_t bytes = 0;
    mha_reserve_workers(&bytes, job->team.workers, &job->layout.bytes);
    const int64_t chunks = mha_reserve(&bytes, sequences, sizeof(mha_range));
    const int64_t firsts = mha_reserve(&bytes, sequences, sizeof(int64_t));
    const int64_t done =
        mha_reserve(&bytes, sequences * job->pass->problem->kv_heads * job->split.count,
                    sizeof *job->chunks_done);
    const int64_t softmaxes = mha_reserve(&bytes, all->partials, sizeof(mha_softmax));
    const int64_t outputs =
        mha_reserve(&bytes, all->partials, job->partial_stride * kernels->real_size);
    MHA_TRY(mha_scratch(MHA_SCRATCH_CORE, bytes, &job->workers));
    if (all->chunks) {
        job->chunks = (mha_range *)(job->workers + chunks);
        job->first_partial = (int64_t *)(job->workers + firsts);
        job->chunks_done = (atomic_int *)(job->workers + done);
        job->partial_softmaxes = (mha_softmax *)(job->workers + softmaxes);
        job->partial_outputs = job->workers + outputs;
        survey_sequences(job);
    }
    return MHA_OK;
}

/* Blocks for `rows` that occur so many `times`, in KV heads and their chunks. */
static mha_row_blocks blocks_for(const plan *job, int64_t rows, int64_t times) {
    const mha_pass *pass = job->pass;
    /* A task's queries and outputs should stay in L2. */
    const int64_t row_bytes =
        (pass->problem->dim + pass->problem->value_dim) * pass->kernels->real_size;
    const int64_t most = mha_clamp((INT64_C(384) << 10) / row_bytes, 64, MOST_TASK_ROWS);
    const int64_t size = mha_rows_a_task(rows, pass->panel_rows, most, times, job->team.workers);
    return (mha_row_blocks){mha_ceil_div(rows, size), size};
}

mha_status mha_forward_prepare(mha_forward *job, const mha_pass *pass) {
    const mha_problem *p = pass->problem;
    const int64_t units = mha_size_product(p->batch.count, p->kv_heads);
    *job = (plan){.pass = pass};
    if (units == 0 || p->heads == 0 || p->queries == 0)
        return MHA_OK;
    const survey all = survey_sequences(job);
    job->team = mha_team_for(p->threads, all.work);
    job->unsplit = blocks_for(job, all.unsplit_rows, units);
    if (all.chunks)
        job->split = blocks_for(job, all.split_rows, mha_size_product(units, all.chunks));
    job->parts = mha_max(job->unsplit.count, job->split.count * all.chunks);
    job->tasks = mha_size_product(units, job->parts);
    job->team = mha_team_limit(job->team, job->tasks);
    job->team.heavy_first = mha_heavy_parts_first(pass, units, job->team.workers);
    job->keys_are_far = all.keys * (double)(p->kv_heads * mha_element_size(p->k.dtype)) *
                            (double)(p->dim + p->value_dim) >
                        FAR_BYTES;
    /* Where the heads of a token or a small page lie together, they should read each chunk at about
     * the same time. */
    const bool heads_together =
        all.chunks > 1 && (llabs(p->k.head) < llabs(p->k.row) ||
                           (job->keys_are_far && mha_has_short_streams(p, MHA_MAX_TILE_KEYS)));
    job->units_in_turn = job->team.heavy_first ? units : heads_together ? p->kv_heads : 1;
    return allocate(job, &all);
}

void mha_forward_run(mha_forward *job) {
    const mha_problem *p = job->pass->problem;
    for (int64_t i = 0; i < p->batch.count * p->kv_heads * job->split.count; i++)
        atomic_init(&job->chunks_done[i], 0);
    mha_parallel(job->team, job->tasks, run_part, job);
}
