/* Allocation, and the working memory that each calling thread keeps between calls. */
#ifndef MHA_BASE_MEMORY_H
#define MHA_BASE_MEMORY_H

#include "base/inline.h"
#include "multihead.h"

#ifdef __cplusplus
extern "C" {
#endif

constexpr int MHA_CACHE_LINE = 64;

/* Sizes saturate at a value that no allocation grants, so one check catches every overflow. */
constexpr int64_t MHA_TOO_LARGE = INT64_C(1) << 60;

MHA_INLINE int64_t mha_size_product(int64_t a, int64_t b) {
    return (double)a * (double)b >= (double)MHA_TOO_LARGE ? MHA_TOO_LARGE : a * b;
}

/* Adds room for an array to a block of `*bytes`, and returns its offset, on a cache line. */
MHA_INLINE int64_t mha_reserve(int64_t *bytes, int64_t count, int64_t size) {
    const int64_t offset = *bytes;
    *bytes = mha_min(offset + mha_round_up(mha_size_product(count, size), MHA_CACHE_LINE),
                     MHA_TOO_LARGE);
    return offset;
}

/* The same for one part of `*part_bytes` for each worker; that becomes the distance between them.
 * A CPU's prefetcher runs on past the end of a buffer. If that is the next worker's, the two cores
 * fight over its lines, which costs a sixth of the speed; so the parts lie well apart. */
MHA_INLINE int64_t mha_reserve_workers(int64_t *bytes, int64_t workers, int64_t *part_bytes) {
    if (workers > 1 && *part_bytes > 0)
        *part_bytes += 32 << 10;
    return mha_reserve(bytes, workers, *part_bytes);
}

typedef struct mha_block {
    char *data; /* on a cache line */
    int64_t bytes;
    void *allocation;
    mha_allocator allocator;
} mha_block;

mha_status mha_block_allocate(mha_block *block, int64_t bytes, const char *purpose);
void mha_block_free(mha_block *block);

/* One slot for each level of a call that needs memory at the same time. */
typedef enum mha_scratch_slot {
    MHA_SCRATCH_LAYER,
    MHA_SCRATCH_MATMUL,
    MHA_SCRATCH_CACHE,
    MHA_SCRATCH_MASK,
    MHA_SCRATCH_CORE,
    MHA_SCRATCH_INSPECT,
    MHA_SCRATCH_SLOTS,
} mha_scratch_slot;

/* At least `bytes` of this thread's working memory. Growing a slot loses what it held. */
mha_status mha_scratch(mha_scratch_slot slot, int64_t bytes, char **memory);

#ifdef __cplusplus
}
#endif

#endif
