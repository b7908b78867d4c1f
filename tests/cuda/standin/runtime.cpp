/* The few functions of the CUDA runtime that the library and its tests call.
 *
 * Device memory ends at a guard page, starts as NaN, and cannot be touched by the host. Work waits
 * in its stream until the host asks for it, so nothing can depend on its running sooner. */
#include <sys/mman.h>
#include <unistd.h>

#include <climits>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "machine.h"
#include "standin.h"

using Work = std::vector<std::function<void()>>;

struct CUgraph_st {
    Work work;
};

struct CUgraphExec_st {
    Work work;
};

struct CUstream_st {
    Work work;
    CUgraph_st *capture = nullptr;
};

namespace {

struct Pages {
    char *first;
    size_t bytes;
};

const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
std::map<void *, Pages> allocations;
std::map<const void *, int> shared_limits;
CUstream_st default_stream;
int captures;
cudaError_t last_error, planned_error;
int calls_before_failure = -1;
bool failed_as_planned;

cudaError_t failure(cudaError_t error) {
    return last_error = error;
}

bool fails_now() {
    if (calls_before_failure < 0 || calls_before_failure-- > 0)
        return false;
    return failed_as_planned = true;
}

CUstream_st &stream_of(cudaStream_t stream) {
    return stream ? *stream : default_stream;
}

void on_device(const std::function<void()> &work) {
    for (const auto &[_, pages] : allocations)
        mprotect(pages.first, pages.bytes, PROT_READ | PROT_WRITE);
    work();
    for (const auto &[_, pages] : allocations)
        mprotect(pages.first, pages.bytes, PROT_NONE);
}

/* The end is rounded to 16 bytes only, so that a read just past a tensor meets the guard. */
cudaError_t allocate(void **memory, size_t size) {
    size = (size + 15) / 16 * 16;
    const size_t bytes = (size + page - 1) / page * page;
    void *mapping = mmap(nullptr, bytes + 2 * page, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapping == MAP_FAILED)
        return failure(cudaErrorMemoryAllocation);
    char *first = static_cast<char *>(mapping) + page;
    if (bytes < size_t{1} << 28) { /* a vast one is for testing offsets, and stays untouched */
        mprotect(first, bytes, PROT_READ | PROT_WRITE);
        std::memset(first, 0xff, bytes);
        mprotect(first, bytes, PROT_NONE);
    }
    *memory = first + bytes - size;
    allocations[*memory] = {first, bytes};
    return cudaSuccess;
}

void release(void *memory) {
    const Pages pages = allocations.at(memory);
    munmap(pages.first - page, pages.bytes + 2 * page);
    allocations.erase(memory);
}

} // namespace

namespace standin {

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
    CUstream_st &s = stream_of(stream);
    if (fails_now())
        return failure(planned_error);
    if (captures && !s.capture)
        return failure(cudaErrorStreamCaptureImplicit);
    (s.capture ? s.capture->work : s.work).push_back(std::move(work));
    return cudaSuccess;
}

cudaError_t launch(const void *function, unsigned blocks, unsigned threads, int shared_bytes,
                   cudaStream_t stream, const std::function<void()> &kernel) {
    const auto limit = shared_limits.find(function);
    if (blocks == 0 || blocks > INT_MAX || threads == 0 || threads > 1024 || threads % warp_size)
        return failure(cudaErrorInvalidConfiguration);
    if (shared_bytes > (limit == shared_limits.end() ? 48 * 1024 : limit->second))
        return failure(cudaErrorInvalidValue);
    return enqueue(stream, [=] { run_grid(blocks, threads, shared_bytes, kernel); });
}

} // namespace standin

int standin_fail_after(int calls, cudaError_t error) {
    calls_before_failure = calls;
    planned_error = error;
    return std::exchange(failed_as_planned, false);
}

int64_t standin_allocations(void) {
    return static_cast<int64_t>(allocations.size());
}

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetDeviceCount(int *count) {
    *count = 1;
    return cudaSuccess;
}

cudaError_t cudaGetLastError(void) {
    return std::exchange(last_error, cudaSuccess);
}

const char *cudaGetErrorName(cudaError_t error) {
    return error == cudaErrorMemoryAllocation ? "cudaErrorMemoryAllocation" : "a cudaError";
}

const char *cudaGetErrorString(cudaError_t) {
    return "from the stand-in";
}

cudaError_t cudaFuncSetAttribute(const void *function, cudaFuncAttribute attribute, int value) {
    if (fails_now())
        return failure(planned_error);
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > 99 * 1024)
        return failure(cudaErrorInvalidValue);
    shared_limits[function] = value;
    return cudaSuccess;
}

cudaError_t cudaMalloc(void **memory, size_t size) {
    return captures ? failure(cudaErrorStreamCaptureUnsupported) : allocate(memory, size);
}

cudaError_t cudaFree(void *memory) {
    if (captures)
        return failure(cudaErrorStreamCaptureUnsupported);
    if (memory)
        release(memory);
    return cudaSuccess;
}

cudaError_t cudaMallocAsync(void **memory, size_t size, cudaStream_t) {
    return fails_now() ? failure(planned_error) : allocate(memory, size);
}

/* A graph owns what was allocated in it, and here keeps it for good. */
cudaError_t cudaFreeAsync(void *memory, cudaStream_t stream) {
    if (!stream_of(stream).capture)
        stream_of(stream).work.emplace_back([memory] { release(memory); });
    return fails_now() ? failure(planned_error) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *memory, int value, size_t bytes, cudaStream_t stream) {
    return standin::enqueue(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
    return standin::enqueue(stream, [=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new CUstream_st;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    if (captures)
        return failure(cudaErrorStreamCaptureUnsupported);
    on_device([stream] {
        for (const auto &work : std::exchange(stream_of(stream).work, {}))
            work();
    });
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
    stream->capture = new CUgraph_st;
    captures++;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = std::exchange(stream->capture, nullptr);
    captures--;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *executable, cudaGraph_t graph,
                                 unsigned long long) {
    *executable = new CUgraphExec_st{graph->work};
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    Work &queued = stream_of(stream).work;
    queued.insert(queued.end(), executable->work.begin(), executable->work.end());
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
    delete executable;
    return cudaSuccess;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
