#include "cuda/queue.cuh"

namespace mha::cuda {

namespace {

constexpr int64_t alignment = 256;
constexpr int default_shared_bytes = 48 * 1024;

/* Where a rehearsal pretends that its memory lies: above any real tensor. */
constexpr uintptr_t imagined_workspace = uintptr_t{1} << 61;

} // namespace

mha_status check_cuda(cudaError_t error, const char *action) {
    if (error == cudaSuccess)
        return MHA_OK;
    (void)cudaGetLastError(); /* reported here, so the caller's next check should not meet it */
    return MHA_FAIL(error == cudaErrorMemoryAllocation ? MHA_NO_MEMORY : MHA_DEVICE_ERROR,
                    "%s failed with %s: %s", action, cudaGetErrorName(error),
                    cudaGetErrorString(error));
}

Queue::Queue(const mha_cuda_context *context)
    : context_(context ? *context : mha_cuda_context{}), workspace_(imagined_workspace) {}

char *Queue::take(int64_t count, int64_t size) {
    const int64_t offset = mha_reserve(&used_, count, size);
    used_ = mha_round_up(used_, alignment);
    return reinterpret_cast<char *>(workspace_ + offset); // NOLINT(performance-no-int-to-ptr)
}

mha_status Queue::zero(char *memory, int64_t bytes) const {
    if (rehearsing_ || bytes == 0)
        return MHA_OK;
    return check_cuda(cudaMemsetAsync(memory, 0, static_cast<size_t>(bytes), context_.stream),
                      "clearing the workspace");
}

mha_status Queue::end_rehearsal() {
    const auto needed = static_cast<size_t>(used_);
    if (context_.workspace) {
        workspace_ = reinterpret_cast<uintptr_t>(context_.workspace);
        MHA_REQUIRE(workspace_ % 16 == 0, "workspace is at %p, not on a 16-byte boundary",
                    context_.workspace);
        if (context_.workspace_bytes < needed)
            return MHA_FAIL(MHA_NO_MEMORY, "workspace_bytes is %zu, but this call needs %zu",
                            context_.workspace_bytes, needed);
    } else if (needed) {
        MHA_TRY(check_cuda(cudaMallocAsync(&allocation_, needed, context_.stream),
                           "allocating the workspace"));
        workspace_ = reinterpret_cast<uintptr_t>(allocation_);
    }
    rehearsing_ = false;
    used_ = 0;
    return MHA_OK;
}

mha_status Queue::release(mha_status status) {
    const cudaError_t error =
        allocation_ ? cudaFreeAsync(allocation_, context_.stream) : cudaSuccess;
    return status != MHA_OK ? status : check_cuda(error, "freeing the workspace");
}

/* Always the same limit, since another thread may be about to launch the same kernel. */
mha_status Queue::allow_shared_memory(const void *kernel, int bytes) {
    if (bytes <= default_shared_bytes)
        return MHA_OK;
    return check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                           most_shared_bytes),
                      "asking for shared memory");
}

} // namespace mha::cuda

const char *mha_cuda_last_error(void) {
    return mha_last_error();
}
