/* The threads of a block, as fibers. makecontext() starts each once; after that they switch by
 * _longjmp(), as swapcontext() would make a system call for every lane of every instruction. */
#undef _FORTIFY_SOURCE /* which forbids jumps between stacks */

#include <ucontext.h>

#include <csetjmp>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <memory>
#include <print>

#include "machine.h"

namespace standin {

Position position;

namespace {

constexpr size_t stack_bytes = size_t{96} * 1024;

enum class Waits : uint8_t { for_warp, for_block, for_next_block };

struct Thread {
    std::unique_ptr<char[]> stack{new char[stack_bytes]};
    jmp_buf resume;
    Waits waits = Waits::for_next_block;
    Site site;
    WarpOperation operation = nullptr;
    void *operands = nullptr;
};

std::deque<Thread> pool;
Thread *threads[1024];
jmp_buf scheduler;
const std::function<void()> *running_kernel;
bool votes, verdict;

/* Hands over to the warp's next lane, or after its last to the scheduler. */
void pause(Waits waits, Site site) {
    Thread &self = *threads[position.thread];
    self.waits = waits;
    self.site = site;
    if (_setjmp(self.resume) != 0)
        return;
    const bool last = (position.thread + 1) % warp_size == 0;
    _longjmp(last ? scheduler : threads[++position.thread]->resume, 1);
}

void run_thread() {
    if (_setjmp(pool.back().resume) == 0)
        _longjmp(scheduler, 1);
    for (;;) {
        (*running_kernel)();
        check_no_copies();
        pause(Waits::for_next_block, Site::current());
    }
}

void add_thread() {
    Thread &thread = pool.emplace_back();
    threads[pool.size() - 1] = &thread;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {thread.stack.get(), 0, stack_bytes};
    makecontext(&context, run_thread, 0);
    if (_setjmp(scheduler) == 0)
        setcontext(&context);
}

void check_together(const Thread &a, const Thread &b, const char *rule) {
    if (a.waits != b.waits || a.site.line() != b.site.line() ||
        (a.site.file_name() != b.site.file_name() &&
         std::strcmp(a.site.file_name(), b.site.file_name()) != 0))
        fault(a.waits == Waits::for_next_block ? b.site : a.site, rule);
}

[[gnu::noinline]] void run_lanes(unsigned first) {
    position.thread = first;
    if (_setjmp(scheduler) == 0)
        _longjmp(threads[first]->resume, 1);
}

/* Runs a warp to its next block barrier, or to its end. */
void run_warp(unsigned first) {
    const Thread &leader = *threads[first];
    for (;;) {
        run_lanes(first);
        void *operands[warp_size];
        for (int lane = 0; lane < warp_size; lane++) {
            check_together(leader, *threads[first + lane], "the lanes of a warp diverge");
            operands[lane] = threads[first + lane]->operands;
        }
        if (leader.waits != Waits::for_warp)
            return;
        leader.operation(operands, leader.site);
    }
}

void run_block() {
    do {
        for (unsigned first = 0; first < position.threads; first += warp_size) {
            run_warp(first);
            check_together(*threads[0], *threads[first], "not every warp reaches this barrier");
        }
        verdict = votes;
        votes = false;
        order_block();
    } while (threads[0]->waits == Waits::for_block);
}

} // namespace

void fault(Site site, const char *rule) {
    std::println(stderr, "{}:{}: block {}, thread {}: {}", site.file_name(), site.line(),
                 position.block, position.thread, rule);
    std::abort();
}

void run_grid(unsigned blocks, unsigned block_threads, int shared_bytes,
              const std::function<void()> &kernel) {
    while (pool.size() < block_threads)
        add_thread();
    running_kernel = &kernel;
    position.threads = block_threads;

    /* About half of the launches run backwards, so a result that depends on the order varies. */
    static uint32_t launches;
    const bool backwards = (++launches * 0x9e3779b9U) >> 31;
    for (unsigned block = 0; block < blocks; block++) {
        position.block = backwards ? blocks - 1 - block : block;
        reset_shared_memory(shared_bytes);
        run_block();
    }
}

void converge(WarpOperation operation, void *operands, Site site) {
    threads[position.thread]->operation = operation;
    threads[position.thread]->operands = operands;
    pause(Waits::for_warp, site);
}

bool block_barrier(bool condition, Site site) {
    votes |= condition;
    pause(Waits::for_block, site);
    return verdict;
}

} // namespace standin
