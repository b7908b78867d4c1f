/* A strict model of one GPU thread block, on which the kernels' own source runs.
 *
 * Each thread is a fiber. A warp runs until its next block barrier before the next warp starts,
 * so code that relies on luck in timing has none. A broken rule ends the process with a message:
 *
 * - a warp operation or a barrier that not every thread reaches, at the same line;
 * - a misaligned access, or one outside the block's shared memory;
 * - a read of shared memory that nobody wrote, or whose cp.async has not been waited for;
 * - two threads that touch a word of shared memory, one writing, with no barrier between;
 * - an ldmatrix with a bank conflict. */
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <source_location>

#pragma GCC visibility push(default)

namespace standin {

constexpr int warp_size = 32;

/* A line of a kernel: the caller's, as a default argument. */
using Site = std::source_location;

[[noreturn]] void fault(Site site, const char *rule);

/* threads.cpp */

struct Position {
    unsigned block, thread, threads;
};
extern Position position;

void run_grid(unsigned blocks, unsigned threads, int shared_bytes,
              const std::function<void()> &kernel);

/* Waits for the warp. `operation` then runs once, on the `operands` of all its lanes. */
using WarpOperation = void (*)(void *const *operands, Site site);
void converge(WarpOperation operation, void *operands, Site site);

bool block_barrier(bool condition, Site site);

/* shared_memory.cpp */

void reset_shared_memory(int bytes);
void order_block();
void order_warp();
void read_shared(void *to, int offset, int bytes, int alignment, Site site);
void read_shared_as_warp(void *to, int offset, Site site); /* 16 bytes */
void write_shared(int offset, const void *from, int bytes, int alignment, Site site);
void copy_async(int offset, const char *from, Site site);
void wait_for_copies(Site site);
void check_no_copies();

/* warp.cpp: the operands of one lane, and the operations on them. */

struct Exchange {
    uint64_t value;
    int lane;
};
void shuffle(void *const *operands, Site site);
void ballot(void *const *operands, Site site);
void warp_barrier(void *const *operands, Site site);

struct MatrixLoad {
    int offset;
    uint32_t r[4];
};
void ldmatrix(void *const *operands, Site site);
void ldmatrix_trans(void *const *operands, Site site);

struct Product {
    uint32_t a[4], b[2];
    float *c;
};
void mma_bf16(void *const *operands, Site site);
void mma_f16(void *const *operands, Site site);

/* runtime.cpp */

/* Work runs only when the host waits for its stream, or replays its graph. */
cudaError_t enqueue(cudaStream_t stream, std::function<void()> work);
cudaError_t launch(const void *function, unsigned blocks, unsigned threads, int shared_bytes,
                   cudaStream_t stream, const std::function<void()> &kernel);

} // namespace standin

#pragma GCC visibility pop
