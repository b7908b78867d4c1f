#include "base/memory.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/status.h"

static void *allocate_with_malloc(void *context, size_t bytes) {
    (void)context;
    char *memory = malloc(bytes);
#ifdef MADV_HUGEPAGE
    /* Strided rows of a large block would each cost a TLB miss. */
    const size_t huge = (size_t)2 << 20;
    if (memory && bytes >= 2 * huge) {
        const size_t skipped = -(uintptr_t)memory % huge;
        madvise(memory + skipped, (bytes - skipped) / huge * huge, MADV_HUGEPAGE);
    }
#endif
    return memory;
}

static void release_with_free(void *context, void *memory) {
    (void)context;
    free(memory);
}

static mha_allocator current = {allocate_with_malloc, release_with_free, nullptr};

void mha_set_allocator(const mha_allocator *allocator) {
    const bool complete = allocator && allocator->allocate && allocator->release;
    current =
        complete ? *allocator : (mha_allocator){allocate_with_malloc, release_with_free, nullptr};
}

mha_status mha_block_allocate(mha_block *block, int64_t bytes, const char *purpose) {
    if (bytes >= MHA_TOO_LARGE || (uint64_t)bytes > SIZE_MAX - MHA_CACHE_LINE)
        return MHA_FAIL(MHA_NO_MEMORY, "the size of %s overflows", purpose);
    char *allocation = current.allocate(current.context, (size_t)bytes + MHA_CACHE_LINE);
    if (!allocation)
        return MHA_FAIL(MHA_NO_MEMORY, "out of memory: cannot allocate %" PRId64 " bytes for %s",
                        bytes, purpose);
    const size_t padding = -(uintptr_t)allocation % MHA_CACHE_LINE;
    *block = (mha_block){allocation + padding, bytes, allocation, current};
    return MHA_OK;
}

void mha_block_free(mha_block *block) {
    const mha_block freed = *block;
    *block = (mha_block){};
    if (freed.allocation)
        freed.allocator.release(freed.allocator.context, freed.allocation);
}

static thread_local mha_block slots[MHA_SCRATCH_SLOTS];
static pthread_key_t exit_key;
static bool has_exit_key;

static void release_slots(void *thread_slots) {
    for (int slot = 0; slot < MHA_SCRATCH_SLOTS; slot++)
        mha_block_free((mha_block *)thread_slots + slot);
}

static void create_exit_key() {
    has_exit_key = pthread_key_create(&exit_key, release_slots) == 0;
}

void mha_release_memory() {
    release_slots(slots);
}

mha_status mha_scratch(mha_scratch_slot slot, int64_t bytes, char **memory) {
    mha_block *block = &slots[slot];
    if (!block->data || block->bytes < bytes) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, create_exit_key);
        if (!has_exit_key || pthread_setspecific(exit_key, slots) != 0)
            return MHA_FAIL(MHA_NO_MEMORY, "out of thread-local storage");
        /* Headroom, so that a context that grows by a token a step seldom allocates. */
        const int64_t grown = mha_max(bytes, block->bytes + block->bytes / 4);
        mha_block_free(block);
        MHA_TRY(mha_block_allocate(block, grown, "working memory"));
    }
    *memory = block->data;
    return MHA_OK;
}
