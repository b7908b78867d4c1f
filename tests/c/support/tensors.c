#include "tensors.h"

#include "check.h"
#include "random.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

constexpr int UNWRITTEN = 0xff;

typedef struct block {
    struct block *next;
    mha_tensor tensor;    /* as it was made, whatever the test does to its own copy */
    unsigned char *pages; /* between two guard pages; null for scratch memory */
    size_t bytes;
    bool has_gaps;
    max_align_t payload[];
} block;

static block *blocks;

static size_t page_size() {
    return (size_t)sysconf(_SC_PAGESIZE);
}

void *scratch(size_t bytes) {
    block *b = ref_allocate(0, sizeof(block) + bytes);
    b->next = blocks;
    blocks = b;
    return b->payload;
}

mha_tensor *view(const mha_tensor *tensor) {
    return memcpy(scratch(sizeof *tensor), tensor, sizeof *tensor);
}

/* Gives memory to a tensor whose strides are set. */
static mha_tensor *place(mha_tensor t, size_t misalignment, bool is_sparse) {
    const size_t size = ref_dtype_size(t.dtype), page = page_size();
    const int64_t count = ref_count(ref_shape(&t, 0));
    int64_t before = 0, span = count > 0;
    for (int axis = 0; count && axis < t.rank; axis++) {
        const int64_t reach = (t.shape[axis] - 1) * llabs(t.strides[axis]);
        before += t.strides[axis] < 0 ? reach : 0;
        span += reach;
    }
    const size_t used = (size_t)span * size + misalignment, bytes = (used + page - 1) / page * page;
    unsigned char *pages = mmap(nullptr, bytes + 2 * page, PROT_NONE,
                                MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    CHECK(pages != MAP_FAILED);
    pages += page;
    CHECK(bytes == 0 || mprotect(pages, bytes, PROT_READ | PROT_WRITE) == 0);
    memset(pages, UNWRITTEN, is_sparse ? 0 : bytes);
    t.data = pages + (one_in(4) ? misalignment : bytes - used) + (size_t)before * size;

    mha_tensor *tensor = view(&t);
    blocks->tensor = t;
    blocks->pages = pages;
    blocks->bytes = bytes;
    blocks->has_gaps = span != count && !is_sparse;
    return tensor;
}

/* `order` lists the axes from the innermost out. */
static mha_tensor lay_out(mha_dtype dtype, ref_index shape, const int *order, bool irregular) {
    mha_tensor t = {.dtype = dtype, .rank = shape.rank};
    int64_t stride = irregular && one_in(6) ? 2 : 1;
    for (int n = 0; n < shape.rank; n++) {
        const int axis = order ? order[n] : shape.rank - 1 - n;
        t.shape[axis] = shape.at[axis];
        t.strides[axis] = irregular && one_in(8) ? -stride : stride;
        stride *= shape.at[axis] ? shape.at[axis] : 1;
        if (irregular && one_in(3))
            stride += random_between(1, 5);
    }
    return t;
}

mha_tensor *dense(mha_dtype dtype, ref_index shape) {
    return place(lay_out(dtype, shape, nullptr, false), 0, false);
}

mha_tensor *sparse(mha_dtype dtype, ref_index shape, ref_index strides) {
    mha_tensor t = lay_out(dtype, shape, nullptr, false);
    memcpy(t.strides, strides.at, (size_t)strides.rank * sizeof(int64_t));
    return place(t, 0, true);
}

mha_tensor *strided(mha_dtype dtype, ref_index shape) {
    if (one_in(2))
        return dense(dtype, shape);
    int order[MHA_MAX_RANK] = {};
    const int first_shuffled = one_in(5) ? 0 : 1;
    for (int n = 0; n < shape.rank; n++) {
        const int other = n < first_shuffled ? n : (int)random_between(first_shuffled, n);
        order[n] = order[other];
        order[other] = shape.rank - 1 - n;
    }
    const mha_tensor t = lay_out(dtype, shape, order, true);
    return place(t, one_in(4) ? 1 : 0, false);
}

mha_tensor *expected_like(const mha_tensor *like) {
    return like ? dense(MHA_F64, ref_shape(like, 0)) : nullptr;
}

mha_tensor *blank_like(const mha_tensor *like) {
    return like ? strided(like->dtype, ref_shape(like, 0)) : nullptr;
}

mha_tensor *filled(mha_tensor *tensor, double value) {
    ref_fill(tensor, value);
    return tensor;
}

mha_tensor *uniform(mha_tensor *tensor, double low, double high) {
    REF_EACH (index, ref_shape(tensor, 0))
        ref_set(tensor, index, random_uniform(low, high));
    return tensor;
}

mha_tensor *noise(mha_tensor *tensor, double deviation) {
    return uniform(tensor, -sqrt(3) * deviation, sqrt(3) * deviation);
}

mha_tensor *integers(mha_tensor *tensor, int64_t low, int64_t high) {
    REF_EACH (index, ref_shape(tensor, 0))
        ref_set(tensor, index, (double)random_between(low, high));
    return tensor;
}

mha_tensor *copied(mha_tensor *tensor, const mha_tensor *source) {
    REF_EACH (index, ref_shape(tensor, 0))
        ref_set(tensor, index, ref_get(source, index));
    return tensor;
}

mha_tensor *list_of(mha_dtype dtype, int64_t count, const double *values) {
    mha_tensor *list = dense(dtype, SHAPE(count));
    for (int64_t n = 0; n < count; n++)
        ref_set(list, REF_INDEX(n), values[n]);
    return list;
}

mha_tensor *slice(const mha_tensor *tensor, int axis, int64_t start, int64_t length) {
    mha_tensor *part = view(tensor);
    axis += axis < 0 ? part->rank : 0;
    if (length > 0)
        part->data =
            (char *)part->data + start * part->strides[axis] * (int64_t)ref_dtype_size(part->dtype);
    part->shape[axis] = length;
    return part;
}

mha_tensor *expanded(const mha_tensor *tensor, ref_index shape) {
    mha_tensor wide = {.data = tensor->data, .dtype = tensor->dtype, .rank = shape.rank};
    for (int back = 1; back <= shape.rank; back++) {
        wide.shape[shape.rank - back] = shape.at[shape.rank - back];
        if (ref_extent(tensor, -back) != 1)
            wide.strides[shape.rank - back] = tensor->strides[tensor->rank - back];
    }
    return view(&wide);
}

void protect_tensors() {
    for (const block *b = blocks; b; b = b->next)
        CHECK(b->bytes == 0 || mprotect(b->pages, b->bytes, PROT_READ) == 0);
}

void describe_tensor(const char *name, const mha_tensor *tensor) {
    static const char *const dtypes[] = {"f32", "bf16", "f16", "f64", "bool", "i8", "i32", "i64"};
    if (!tensor)
        return;
    describe("\n    %s: %s (", name, dtypes[tensor->dtype]);
    for (int axis = 0; axis < tensor->rank; axis++)
        describe("%s%" PRId64, axis ? ", " : "", tensor->shape[axis]);
    describe("), strides (");
    for (int axis = 0; axis < tensor->rank; axis++)
        describe("%s%" PRId64, axis ? ", " : "", tensor->strides[axis]);
    describe((uintptr_t)tensor->data % ref_dtype_size(tensor->dtype) ? "), unaligned" : ")");
    if (ref_count(ref_shape(tensor, 0)) <= 8 && !is_unwritten(tensor))
        REF_EACH (index, ref_shape(tensor, 0))
            describe(" %g", ref_get(tensor, index));
}

mha_dtype accumulator_of(mha_dtype dtype) {
    return dtype == MHA_F64 ? MHA_F64 : MHA_F32;
}

mha_dtype random_float_dtype() {
    return (mha_dtype)PICK(MHA_F32, MHA_F32, MHA_BF16, MHA_BF16, MHA_F16, MHA_F64);
}

mha_dtype random_index_dtype() {
    return one_in(2) ? MHA_I32 : MHA_I64;
}

static bool bytes_unwritten(const unsigned char *bytes, size_t count) {
    return count == 0 || (bytes[0] == UNWRITTEN && memcmp(bytes, bytes + 1, count - 1) == 0);
}

bool is_unwritten(const mha_tensor *tensor) {
    REF_EACH (index, ref_shape(tensor, 0))
        if (!bytes_unwritten(ref_address(tensor, index), ref_dtype_size(tensor->dtype)))
            return false;
    return true;
}

/* Wipes each tensor's elements; whatever is left was written out of place. */
void check_gaps_unwritten() {
    for (const block *b = blocks; b; b = b->next) {
        if (!b->has_gaps)
            continue;
        CHECK(mprotect(b->pages, b->bytes, PROT_READ | PROT_WRITE) == 0);
        REF_EACH (index, ref_shape(&b->tensor, 0))
            memset(ref_address(&b->tensor, index), UNWRITTEN, ref_dtype_size(b->tensor.dtype));
        if (!bytes_unwritten(b->pages, b->bytes)) {
            describe_tensor("damaged", &b->tensor);
            fail("a gap between a tensor's elements was written");
        }
    }
}

void release_tensors() {
    while (blocks) {
        block *b = blocks;
        blocks = b->next;
        if (b->pages)
            munmap(b->pages - page_size(), b->bytes + 2 * page_size());
        free(b);
    }
}
