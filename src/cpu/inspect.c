#include "cpu/inspect.h"

#include "attention/dropout.h"
#include "base/memory.h"
#include "base/status.h"
#include "cpu/forward.h"

/* The kept scores of a task should stay in L2, but it needs some rows to share each tile. */
constexpr int KEPT_BYTES = 256 << 10;

/* One panel whose sweep is done. */
typedef struct finished {
    const mha_inspect *job;
    const mha_head *head;
    const mha_panel *panel;
    char *memory;
    char *weights;       /* [key][lane], valid over panel->seen */
    char *statistics;    /* of its KV head, or null */
    int64_t slot, first; /* with chosen rows: the head's and the first row's place in the lists */
} finished;

static mha_tile tile_from(const finished *f, int64_t key) {
    const mha_range keys = {key, mha_min(key + f->head->pass->tile_keys, f->panel->seen.end)};
    return (mha_tile){.panel = f->panel,
                      .scores =
                          mha_reals_at(f->head->pass->kernels, f->weights, key * f->panel->lanes),
                      .stride = f->panel->lanes,
                      .keys = keys};
}

static char *row_of(const finished *f, const mha_view *view, int64_t row) {
    return mha_query_row(f->head->pass->problem, view, &f->head->sequence, f->panel->head[row],
                         f->panel->query[row]);
}

static void write_pairs(const finished *f) {
    const mha_inspection *r = &f->job->request;
    for (int64_t row = 0; row < f->panel->rows; row++) {
        const char *keys = row_of(f, &r->pair_keys, row);
        char *weights = row_of(f, &r->pair_weights, row);
        for (int64_t i = 0; i < r->pairs; i++) {
            const int64_t key = mha_load_index(keys + i * r->pair_keys.column, r->pair_keys.dtype);
            const double weight = mha_kept_weight(f->head, f->panel, f->weights, row, key);
            mha_store_number(weights + i * r->pair_weights.column, r->pair_weights.dtype,
                             fabs(weight));
        }
    }
}

static void write_strongest(const finished *f) {
    const mha_inspection *r = &f->job->request;
    const mha_kernels *kernels = f->head->pass->kernels;
    const int64_t lanes = f->panel->lanes;
    int32_t *keys = (int32_t *)(f->memory + f->job->top_keys);
    char *weights = f->memory + f->job->top_weights;
    for (int64_t i = 0; i < r->tops * lanes; i++) {
        keys[i] = -1;
        mha_set_real(kernels, weights, i, -1);
    }
    for (int64_t key = f->panel->seen.begin; key < f->panel->seen.end;) {
        const mha_tile tile = tile_from(f, key);
        kernels->strongest(&tile, r->tops, keys, weights);
        key = tile.keys.end;
    }
    for (int64_t row = 0; row < f->panel->rows; row++) {
        char *row_keys = row_of(f, &r->top_keys, row);
        char *row_weights = row_of(f, &r->top_weights, row);
        for (int64_t place = 0; place < r->tops; place++) {
            const int64_t at = place * lanes + row;
            memcpy(row_keys + place * r->top_keys.column, &keys[at], sizeof *keys);
            mha_store_number(row_weights + place * r->top_weights.column, r->top_weights.dtype,
                             keys[at] < 0 ? 0 : mha_get_real(kernels, weights, at));
        }
    }
}

/* The panel's part of the weights, over `count` columns from `first` on. */
static mha_rows weight_rows(char **start, const finished *f, int64_t first, int64_t count) {
    const mha_inspection *r = &f->job->request;
    const mha_problem *p = f->head->pass->problem;
    for (int64_t row = 0; row < f->panel->rows; row++)
        start[row] =
            first * r->weights.column +
            (r->chooses ? mha_query_row(p, &r->weights, &f->head->sequence, f->slot, f->first + row)
                        : row_of(f, &r->weights, row));
    mha_rows rows = mha_view_rows(&r->weights, nullptr, f->panel->rows, count);
    rows.list = start;
    return rows;
}

static void write_weights(const finished *f) {
    static const double zeros[MHA_MAX_TILE_KEYS];
    const mha_problem *p = f->head->pass->problem;
    const mha_kernels *kernels = f->head->pass->kernels;
    const int64_t origin = f->head->sequence.first_key;
    const mha_range seen = f->panel->seen;
    char *start[MHA_MAX_LANES];
    for (int64_t key = seen.begin; key < seen.end;) {
        const mha_tile tile = tile_from(f, key);
        if (p->dropout > 0)
            kernels->drop(&tile, p->dropout, mha_dropout_gain(p->dropout));
        const mha_rows rows = weight_rows(start, f, origin + key, tile.keys.end - key);
        kernels->store_panel(&rows, tile.scores, tile.stride, zeros); /* + 0 clears the marks */
        key = tile.keys.end;
    }
    const mha_range unseen[] = {{0, origin + seen.begin}, {origin + seen.end, p->keys}};
    for (int side = 0; side < 2; side++) {
        for (int64_t key = unseen[side].begin; key < unseen[side].end; key += MHA_MAX_TILE_KEYS) {
            const mha_rows rows =
                weight_rows(start, f, key, mha_min(MHA_MAX_TILE_KEYS, unseen[side].end - key));
            kernels->store_rows(&rows, zeros, 0, nullptr);
        }
    }
}

/* Turns the kept scores into weights, and measures them on the way if asked to. */
static void normalize(const finished *f, const mha_sweep *sweep, int64_t index) {
    const mha_kernels *kernels = f->head->pass->kernels;
    const mha_inspect *job = f->job;
    const void *top = mha_sweep_part(sweep, index, job->layout.top);
    const void *inverse = mha_sweep_part(sweep, index, job->layout.rescale);
    mha_measures measures;
    if (f->statistics)
        mha_measures_start(&measures, &job->request, f->head, f->panel);
    for (int64_t key = f->panel->seen.begin; key < f->panel->seen.end;) {
        const mha_tile tile = tile_from(f, key);
        if (f->statistics)
            mha_measures_next_tile(&measures, &job->request, f->head, tile.keys);
        kernels->normalize(&tile, top, inverse, f->statistics ? &measures : nullptr);
        key = tile.keys.end;
    }
    if (f->statistics)
        mha_measures_finish(f->statistics, &measures, f->head, f->panel, f->weights, inverse);
}

static bool finish_outputs(const mha_sweep *sweep, int64_t index, void *argument) {
    const mha_inspect *job = argument;
    if (job->finishes)
        return mha_sweep_finish(sweep, index, nullptr);
    double unused[MHA_MAX_LANES];
    mha_sweep_close(sweep, index, unused);
    return true;
}

static int64_t chosen(const mha_view *list, int64_t index) {
    return list->given ? mha_list_at(list, index) : index;
}

static void choose_rows(mha_sweep *sweep, const mha_inspection *r, int64_t slot) {
    const int64_t width = sweep->own.head.pass->panel_rows;
    const int64_t head = chosen(&r->heads, slot);
    const int64_t first = sweep->own.rows.begin, count = mha_range_length(sweep->own.rows);
    for (int64_t done = 0; done < count; done += width) {
        mha_panel *panel = mha_sweep_panel(sweep, sweep->panel_count++);
        panel->rows = mha_min(width, count - done);
        panel->consecutive = !r->queries.given;
        for (int64_t row = 0; row < panel->rows; row++) {
            panel->head[row] = (int32_t)head;
            panel->query[row] = (int32_t)chosen(&r->queries, first + done + row);
        }
        mha_panel_describe(panel, &sweep->own.head);
    }
}

/* The sweep skips the tiles that a mask hides, and so would leave holes in the kept scores. */
static void hide_all(const mha_sweep *sweep, int64_t index) {
    const mha_panel *panel = mha_sweep_panel(sweep, index);
    const mha_kernels kernels = {.real = sweep->own.head.pass->kernels->real};
    char *kept = sweep->kept + index * sweep->kept_bytes;
    const int64_t end = panel->seen.end * panel->lanes;
    for (int64_t i = panel->seen.begin * panel->lanes; i < end; i++)
        mha_set_real(&kernels, kept, i, -INFINITY);
}

/* A task that has all the rows of a KV head averages them at once, so its worker's room will do. */
static char *statistics_of(const mha_inspect *job, int64_t task, int worker) {
    const int64_t place = job->parts == 1 ? worker : task / job->parts;
    return job->statistics ? job->statistics + place * mha_statistics_bytes(job->pass) : nullptr;
}

/* Chosen rows are counted in their list. */
static mha_portion portion_of(const mha_inspect *job, int64_t task) {
    const mha_inspection *r = &job->request;
    const mha_problem *p = job->pass->problem;
    const int64_t unit = task / job->parts % job->units;
    const mha_head head = {job->pass, mha_sequence_at(p, task / job->parts / job->units),
                           r->chooses ? chosen(&r->heads, unit) / p->group : unit};
    const int64_t first = (job->parts - 1 - task % job->parts) * job->task_rows;
    const int64_t rows = r->chooses ? r->query_count : mha_head_rows(&head);
    return (mha_portion){
        head, mha_range_from(first, job->task_rows, rows), {0, head.sequence.valid_keys}};
}

static int64_t task_count(const mha_inspect *job) {
    return job->pass->problem->batch.count * job->units * job->parts;
}

static void inspect_rows(void *argument, int64_t task, int worker) {
    const mha_inspect *job = argument;
    const mha_inspection *r = &job->request;
    const mha_problem *p = job->pass->problem;
    const int64_t unit = task / job->parts % job->units;
    char *memory = job->workers + worker * job->worker_bytes;
    mha_sweep sweep = {.own = portion_of(job, task),
                       .layout = &job->layout,
                       .memory = memory,
                       .with_values = job->finishes && p->value_dim > 0,
                       .kept = memory + job->kept,
                       .kept_bytes = job->kept_bytes};
    mha_portion next;
    if (job->pass->prefetches && !r->chooses && task + 1 < task_count(job)) {
        next = portion_of(job, task + 1);
        sweep.next = &next;
    }
    if (r->chooses)
        choose_rows(&sweep, r, unit);
    else
        mha_sweep_make_panels(&sweep);
    for (int64_t index = 0; index < sweep.panel_count; index++)
        if (mha_sweep_panel(&sweep, index)->has_holes)
            hide_all(&sweep, index);
    mha_sweep_run(&sweep, finish_outputs, argument);

    char *statistics = statistics_of(job, task, worker);
    for (int64_t index = 0; index < sweep.panel_count; index++) {
        const finished f = {job,
                            &sweep.own.head,
                            mha_sweep_panel(&sweep, index),
                            memory,
                            sweep.kept + index * job->kept_bytes,
                            statistics,
                            unit,
                            sweep.own.rows.begin + index * job->pass->panel_rows};
        normalize(&f, &sweep, index);
        if (r->pairs)
            write_pairs(&f);
        if (r->tops)
            write_strongest(&f);
        if (r->weights.given)
            write_weights(&f);
    }
    for (int64_t member = 0; statistics && job->parts == 1 && member < p->group; member++)
        mha_average_statistics(r, job->pass, statistics, task * p->group + member);
}

mha_status mha_inspect_prepare(mha_inspect *job, const mha_pass *pass) {
    const mha_inspection *r = &job->request;
    const mha_problem *p = pass->problem;
    const mha_kernels *kernels = pass->kernels;
    int64_t rows = r->query_count;
    int64_t keys = 0;
    double work = 0;
    job->pass = pass;
    job->finishes = !r->chooses;
    for (int64_t index = 0; index < p->batch.count; index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        if (!r->chooses)
            rows = mha_max(rows, s.queries * p->group);
        keys = mha_max(keys, s.valid_keys);
        work += mha_sequence_work(p, &s);
        job->finishes &= !mha_has_few_rows(pass, &s) && !mha_chunk_keys(p, s.queries, s.valid_keys);
    }
    job->units = r->chooses ? r->head_count : p->kv_heads;
    const int64_t units = mha_size_product(p->batch.count, job->units);
    job->team = mha_team_for(p->threads, work);
    const int64_t most_rows =
        mha_clamp(KEPT_BYTES / kernels->real_size / mha_max(keys, 1), 64, 256);
    job->task_rows =
        mha_rows_a_task(rows, pass->panel_rows, most_rows, mha_max(units, 1), job->team.workers);
    job->parts = mha_ceil_div(rows, job->task_rows);
    job->team = mha_team_limit(job->team, mha_size_product(units, job->parts));

    const int64_t panels = job->task_rows / pass->panel_rows;
    const int64_t key_bytes = pass->panel_rows * kernels->real_size;
    job->layout = mha_sweep_layout_for(pass, panels);
    job->worker_bytes = job->layout.bytes;
    job->kept_bytes = mha_round_up(keys * key_bytes, MHA_CACHE_LINE);
    job->kept = mha_reserve(&job->worker_bytes, panels, job->kept_bytes);
    job->top_keys = mha_reserve(&job->worker_bytes, r->tops, key_bytes);
    job->top_weights = mha_reserve(&job->worker_bytes, r->tops, key_bytes);

    const bool measures = r->means.given || r->counts.given;
    int64_t bytes = 0;
    mha_reserve_workers(&bytes, job->team.workers, &job->worker_bytes);
    const int64_t places = job->parts == 1 ? job->team.workers : units;
    const int64_t statistics =
        mha_reserve(&bytes, measures ? places : 0, mha_statistics_bytes(pass));
    MHA_TRY(mha_scratch(MHA_SCRATCH_INSPECT, bytes, &job->workers));
    job->statistics = measures ? job->workers + statistics : nullptr;
    return MHA_OK;
}

static void average_head(void *argument, int64_t unit, int worker) {
    const mha_inspect *job = argument;
    const int64_t kv_head = unit / job->pass->problem->group;
    (void)worker;
    mha_average_statistics(&job->request, job->pass,
                           job->statistics + kv_head * mha_statistics_bytes(job->pass), unit);
}

void mha_inspect_run(mha_inspect *job) {
    const mha_problem *p = job->pass->problem;
    mha_parallel(job->team, task_count(job), inspect_rows, job);
    if (job->statistics && job->parts != 1)
        mha_parallel(job->team, p->batch.count * p->heads, average_head, job);
}
