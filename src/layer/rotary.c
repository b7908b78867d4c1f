#include "layer/rotary.h"

#include <math.h>

#include "base/memory.h"
#include "cpu/threads.h"

constexpr int TOKENS_A_TASK = 16;

static int64_t angle_bytes(const mha_layer_shape *shape) {
    return mha_round_up(2 * shape->rotary_pairs * (int64_t)sizeof(double), MHA_CACHE_LINE);
}

int64_t mha_rotation_bytes(const mha_layer_shape *shape) {
    if (shape->rotary_pairs == 0)
        return 0;
    const int64_t row_bytes = shape->out[MHA_QUERY] * (int64_t)sizeof(double);
    return angle_bytes(shape) + mha_round_up(row_bytes, MHA_CACHE_LINE);
}

/* One worker's cosines and sines, which a token's query and key usually share. */
typedef struct angles {
    double *cosines, *sines;
    bool known;
    int64_t position;
} angles;

/* In f64: at position 100,000, an f32 angle would be wrong by a hundredth of a radian. */
static void find_angles(angles *turn, const mha_rotation *job, int64_t position) {
    const mha_view *frequencies = &job->shape->frequencies;
    if (turn->known && turn->position == position)
        return;
    turn->known = true;
    turn->position = position;
    for (int64_t pair = 0; pair < job->shape->rotary_pairs; pair++) {
        const double angle =
            (job->reverse ? -1 : 1) * (double)position *
            mha_load_number(frequencies->data + pair * frequencies->column, frequencies->dtype);
        turn->cosines[pair] = cos(angle);
        turn->sines[pair] = sin(angle);
    }
}

static void turn_heads(const mha_rotation *job, const angles *turn, char *row, const mha_view *view,
                       int64_t heads, char *reals) {
    const mha_layer_shape shape = {.rotary_pairs = job->shape->rotary_pairs,
                                   .rotary_interleaved = job->shape->rotary_interleaved};
    const mha_kernels kernels = {.real = job->kernels->real};
    const mha_rows rows = mha_view_rows(view, row, 1, heads * job->shape->dim);
    job->kernels->pack_rows(reals, 0, &rows);
    for (int64_t head = 0; head < heads; head++) {
        char *x = mha_reals_at(job->kernels, reals, head * job->shape->dim);
        for (int64_t pair = 0; pair < shape.rotary_pairs; pair++) {
            const int64_t i = mha_rotary_first(&shape, pair);
            const int64_t j = mha_rotary_second(&shape, pair);
            const double first = mha_get_real(&kernels, x, i);
            const double second = mha_get_real(&kernels, x, j);
            mha_set_real(&kernels, x, i, first * turn->cosines[pair] - second * turn->sines[pair]);
            mha_set_real(&kernels, x, j, first * turn->sines[pair] + second * turn->cosines[pair]);
        }
    }
    job->kernels->store_rows(&rows, reals, 0, nullptr);
}

typedef struct tasks {
    const mha_rotation *job;
    int64_t a_sequence;
} tasks;

static void rotate_tokens(void *argument, int64_t task, int worker) {
    const tasks *all = argument;
    const mha_rotation *job = all->job;
    const mha_layer_shape *shape = job->shape;
    const mha_sequence s = mha_sequence_at(job->problem, task / all->a_sequence);
    const bool packed = job->problem->q_starts.given;
    const int64_t entry = packed ? 0 : s.index;
    char *memory = job->memory + worker * job->worker_bytes;
    angles turn = {(double *)memory, (double *)memory + shape->rotary_pairs, false, 0};

    const struct {
        const mha_view *view;
        int64_t heads, first_row, rows, first_position;
    } sides[] = {{&job->q, shape->heads, s.first_query, s.queries, s.q_offset},
                 {&job->k, shape->kv_heads, s.first_key, packed ? s.keys : shape->length[MHA_KEY],
                  job->cached ? job->cached[s.index] : 0}};
    const int64_t first = task % all->a_sequence * TOKENS_A_TASK;
    for (int64_t token = first; token < first + TOKENS_A_TASK; token++) {
        for (int side = 0; side < 2; side++) {
            const mha_view *view = sides[side].view;
            const mha_view *positions = &shape->positions;
            const int64_t row = sides[side].first_row + token;
            if (!view->given || token >= sides[side].rows)
                continue;
            find_angles(&turn, job,
                        positions->given
                            ? mha_load_index(mha_view_entry(positions, &shape->batch, entry) +
                                                 row * positions->row,
                                             positions->dtype)
                            : sides[side].first_position + token);
            turn_heads(job, &turn, mha_view_entry(view, &shape->batch, entry) + row * view->row,
                       view, sides[side].heads, memory + angle_bytes(shape));
        }
    }
}

void mha_rotate(const mha_rotation *job) {
    const mha_layer_shape *shape = job->shape;
    const mha_problem *p = job->problem;
    if (shape->rotary_pairs == 0)
        return;
    int64_t longest =
        p->q_starts.given ? 0 : mha_max(shape->length[MHA_QUERY], shape->length[MHA_KEY]);
    for (int64_t index = 0; p->q_starts.given && index < p->batch.count; index++) {
        const mha_sequence s = mha_sequence_at(p, index);
        longest = mha_max(longest, mha_max(s.queries, s.keys));
    }
    tasks all = {job, mha_ceil_div(longest, TOKENS_A_TASK)};
    const double work = (double)p->batch.count * (double)longest * (double)shape->rotary_pairs *
                        (double)(1000 + 30 * (shape->heads + shape->kv_heads));
    mha_parallel(mha_team_for(job->threads, work), p->batch.count * all.a_sequence, rotate_tokens,
                 &all);
}
