/* The library's one parallel loop. */
#ifndef MHA_CPU_THREADS_H
#define MHA_CPU_THREADS_H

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

/* The default number of threads. */
int mha_count_cores(void);

#endif
