/* The library's one parallel loop. */
#ifndef MHA_CPU_THREADS_H
#define MHA_CPU_THREADS_H

#include "base/inline.h"
#include "multihead.h"

typedef struct mha_team {
    int threads;      /* the pool's size, which stays the same so that OpenMP keeps its threads */
    int workers;      /* how many of them take tasks */
    bool brief;       /* the work is too short to repay balancing it */
    bool heavy_first; /* tasks grow lighter throughout, so they should start in order */
} mha_team;

/* A team for work of about this many multiply-adds. `threads` is a call's option, or 0. */
mha_team mha_team_for(int threads, double work);

/* The same team, with no more workers than tasks. */
mha_team mha_team_limit(mha_team team, int64_t tasks);

void mha_parallel(mha_team team, int64_t tasks, mha_task_body *body, void *argument);

typedef struct mha_task_place {
    int64_t unit, part;
} mha_task_place;

/* Numbers the tasks of units that have `parts` each. Runs of `in_turn` units all do one part before
 * any does the next. */
MHA_INLINE mha_task_place mha_place_task(int64_t task, int64_t parts, int64_t in_turn) {
    if (parts == 1)
        return (mha_task_place){task, 0};
    const int64_t run = task / (in_turn * parts), inside = task % (in_turn * parts);
    return (mha_task_place){run * in_turn + inside % in_turn, inside / in_turn};
}

/* The default number of threads. */
int mha_count_cores();

#endif
