/* Concurrent callers, forks, and how work is divided. */
#define _GNU_SOURCE /* NOLINT(bugprone-reserved-identifier): for sched_setaffinity */

#include "support/support.h"

#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int CALLERS = 8;

/* One thread's outputs. All threads share the inputs. */
typedef struct caller {
    pthread_t thread;
    const problem *core;
    const layer_problem *layer;
    const mha_cache *cache;
    forward forward;
    mha_gradients gradients;
    layer_call layer_call;
    const mha_tensor *from_cache;
    const char *missing; /* the argument that it leaves out, to see its own error */
    bool succeeded;
} caller;

static bool gets_its_own_error(const caller *c) {
    const mha_tensor *q = strcmp(c->missing, "q is") == 0 ? nullptr : c->core->q;
    const mha_status status = mha_attention(q, q ? nullptr : c->core->k, nullptr, nullptr, nullptr);
    sched_yield();
    return status == MHA_INVALID && strstr(mha_last_error(), c->missing);
}

static void *call_everything(void *argument) {
    caller *c = argument;
    const problem *p = c->core;
    const mha_options *options = &c->forward.options;
    c->succeeded = true;
    for (int round = 0; round < 3 && c->succeeded; round++)
        c->succeeded =
            !mha_attention(p->q, p->k, p->v, c->forward.out, options) &&
            !mha_attention_backward(p->q, p->k, p->v, c->forward.out, options, &c->gradients) &&
            !mha_layer_forward(&c->layer->layer, &c->layer_call.io, &c->layer_call.options) &&
            !mha_cache_attention(c->cache, p->q, c->from_cache, nullptr) &&
            !mha_set_num_threads(round) && !mha_set_isa(mha_get_isa()) && gets_its_own_error(c);
    return nullptr;
}

TEST(many_callers_at_once) {
    problem p = plain_problem(MHA_F32, 2, 2, 1, 70, 70, 16);
    p.options.mask = integers(dense(MHA_BOOL, SHAPE(70, 70)), 0, 1);
    const layer_problem layer = layer_around(p);
    mha_cache *cache;
    CHECK_OK(mha_cache_create(
        &(mha_cache_config){.sequences = 2, .kv_heads = 1, .dim = 16, .capacity = 70}, &cache));
    CHECK_OK(mha_cache_append(cache, p.k, p.v, nullptr));
    const forward shapes = blank_forward(&p, WITH_NORMALIZER);
    const mha_gradients given = blank_gradients(&p, &shapes);

    caller callers[CALLERS + 1], *alone = &callers[CALLERS];
    for (int n = 0; n <= CALLERS; n++) {
        callers[n] = (caller){.core = &p, .layer = &layer, .cache = cache};
        callers[n].forward = blank_forward(&p, WITH_NORMALIZER);
        callers[n].gradients = gradients_like(given, blank_like);
        callers[n].layer_call = blank_layer_call(&layer, false);
        callers[n].from_cache = blank_like(p.q);
        callers[n].missing = n % 2 ? "q is" : "k is";
    }
    for (int n = 0; n < CALLERS; n++)
        CHECK(pthread_create(&callers[n].thread, nullptr, call_everything, &callers[n]) == 0);
    for (int n = 0; n < CALLERS; n++)
        pthread_join(callers[n].thread, nullptr);
    call_everything(alone);
    mha_cache_destroy(cache);

    for (int n = 0; n < CALLERS; n++) {
        CHECK(callers[n].succeeded);
        check_same_forward(&callers[n].forward, &alone->forward);
        check_same_gradients(&callers[n].gradients, &alone->gradients);
        check_same_bits("y", callers[n].layer_call.io.y, alone->layer_call.io.y);
        check_same_bits("from the cache", callers[n].from_cache, alone->from_cache);
    }
}

TEST(a_forked_child_and_its_parent_both_go_on) {
    problem p = plain_problem(MHA_F32, 1, 4, 4, 70, 130, 16);
    p.options.threads = 3;
    const forward before = run_forward(&p, 0), after = blank_forward(&p, 0);
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(120); /* a hang must fail, not stall the suite */
        _exit(mha_attention(p.q, p.k, p.v, after.out, &p.options) != MHA_OK ||
              !same_bits(after.out, before.out));
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == 0);
    check_same_bits("out", run_forward(&p, 0).out, before.out);
}

static int default_threads() {
    CHECK_OK(mha_set_num_threads(0));
    return mha_get_num_threads();
}

TEST(the_default_follows_the_environment_and_the_affinity_mask) {
    setenv("OMP_NUM_THREADS", "5", 1);
    setenv("MHA_NUM_THREADS", "3", 1);
    CHECK(default_threads() == 3);
    unsetenv("MHA_NUM_THREADS");
    CHECK(default_threads() == 5);
    unsetenv("OMP_NUM_THREADS");
#ifdef __linux__
    cpu_set_t all, one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    CHECK(sched_getaffinity(0, sizeof all, &all) == 0 && default_threads() <= CPU_COUNT(&all));
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    const int threads = default_threads();
    CHECK(sched_setaffinity(0, sizeof all, &all) == 0 && threads == 1);
#endif
}

static problem constant_problem(int64_t heads, int64_t queries, int64_t keys, int64_t dim) {
    problem p = plain_problem(MHA_F32, 1, heads, 1, queries, 1, dim);
    p.keys = keys;
    p.k = p.v = expanded(p.k, SHAPE(1, 1, keys, dim));
    p.options.threads = 16;
    return p;
}

TEST(one_query_over_a_long_context_uses_every_thread) {
    const problem p = constant_problem(1, 1, 32768, 64);
    const pool_usage *pool = use_shuffling_pool();
    run_forward(&p, 0);
    CHECK(pool->workers == 16 && pool->tasks >= 16);
}

TEST(many_heads_on_one_kv_head_use_every_thread) {
    const problem p = constant_problem(128, 1, 16384, 8);
    const pool_usage *pool = use_shuffling_pool();
    run_forward(&p, 0);
    CHECK(pool->workers == 16 && pool->tasks >= 16);
}

TEST(backward_with_one_kv_head_uses_every_thread) {
    problem p = constant_problem(1, 1024, 1024, 4);
    p.options.causal = true;
    const forward f = run_forward(&p, WITH_NORMALIZER);
    const mha_gradients g = blank_gradients(&p, &f);
    const pool_usage *pool = use_shuffling_pool();
    run_backward(&p, &f, &g);
    CHECK(pool->workers == 16 && pool->tasks >= 16);
}
