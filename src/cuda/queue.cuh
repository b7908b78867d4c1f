/* The host's side of a call: its stream, its working memory and its errors.
 *
 * Each call is made twice. A rehearsal checks every argument and adds up the working memory, but
 * launches nothing; so a call that is refused has written nothing. */
#pragma once

#include <climits>

#include "base/memory.h"
#include "base/status.h"
#include "cuda/device.cuh"
#include "multihead_cuda.h"

namespace mha::cuda {

/* What every GPU from sm_80 on grants one block. */
constexpr int most_shared_bytes = 99 * 1024;

mha_status check_cuda(cudaError_t error, const char *action);

inline mha_status refuse(const char *what) {
    return MHA_FAIL(MHA_UNSUPPORTED, "the CUDA back end does not support %s", what);
}

class Queue {
  public:
    /* Calls work(queue), as a rehearsal and then in earnest. */
    template <class Work> static mha_status run(const mha_cuda_context *context, Work work) {
        Queue queue(context);
        MHA_CHECK_RESERVED(&queue.context_, "context");
        MHA_TRY(work(queue));
        if (queue.context_.measure_workspace) {
            *queue.context_.measure_workspace = static_cast<size_t>(queue.used_);
            return MHA_OK;
        }
        MHA_TRY(queue.end_rehearsal());
        return queue.release(work(queue));
    }

    const mha_cuda_context &context() const {
        return context_;
    }

    bool rehearsing() const {
        return rehearsing_;
    }

    /* Working memory for `count` elements, until the end of the call. */
    char *take(int64_t count, int64_t size);

    mha_status zero(char *memory, int64_t bytes) const;

    template <class Parameters>
    mha_status launch(const char *name, void (*kernel)(Parameters), int64_t blocks, int threads,
                      int shared_bytes, const Parameters &parameters) {
        static_assert(sizeof parameters <= 4096);
        if (blocks > INT_MAX)
            return MHA_FAIL(MHA_UNSUPPORTED,
                            "%s would need %" PRId64 " thread blocks, but the limit is %d", name,
                            blocks, INT_MAX);
        if (rehearsing_ || blocks == 0)
            return MHA_OK;
        MHA_TRY(allow_shared_memory(reinterpret_cast<const void *>(kernel), shared_bytes));
        return check_cuda(launch_kernel(kernel, static_cast<unsigned>(blocks), threads,
                                        shared_bytes, context_.stream, parameters),
                          name);
    }

  private:
    explicit Queue(const mha_cuda_context *context);
    mha_status end_rehearsal();
    mha_status release(mha_status status);
    static mha_status allow_shared_memory(const void *kernel, int bytes);

    mha_cuda_context context_;
    bool rehearsing_ = true;
    uintptr_t workspace_;
    void *allocation_ = nullptr;
    int64_t used_ = 0;
};

} // namespace mha::cuda
