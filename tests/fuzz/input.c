#include "input.h"

#include <float.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_TENSORS = 256, MOST_ELEMENTS = 1 << 16, PERIOD = 61 };

/* No machine has this many elements, so the library must refuse them without looking. */
static const double impossible = 0x1p57;

typedef struct buffer {
    mha_tensor tensor;
    unsigned char *memory;
    size_t bytes;
} buffer;

static const uint8_t *next, *end;
static buffer buffers[MOST_TENSORS];
static int used;
static bool fits, tame;

void begin_input(const uint8_t *bytes, size_t count) {
    next = bytes;
    end = bytes + count;
    fits = tame = true;
}

void end_input() {
    while (used > 0)
        free(buffers[--used].memory);
}

bool input_fits() {
    return fits;
}

bool input_is_tame() {
    return tame;
}

int64_t choose(int64_t count) {
    return next < end ? *next++ % count : 0;
}

bool sometimes() {
    return choose(256) >= 192;
}

bool rarely() {
    return choose(256) >= 254;
}

static int64_t odd_integer(int64_t value) {
    const int64_t extremes[] = {
        0,         1,         -1,         MHA_MAX_EXTENT,   MHA_MAX_EXTENT + 1,
        INT32_MAX, INT32_MIN, UINT32_MAX, INT64_C(1) << 58, INT64_MAX,
        INT64_MIN};
    const int64_t count = sizeof extremes / sizeof *extremes, which = choose(2 * count);
    return which < count ? extremes[which] : (int64_t)((uint64_t)value + (uint64_t)choose(7) - 3);
}

int64_t integer_near(int64_t value) {
    return rarely() ? odd_integer(value) : value;
}

double real_near(double value) {
    const double extremes[] = {NAN,      INFINITY, -INFINITY, 0,     -1,     1,     FLT_MAX,
                               -FLT_MAX, DBL_MAX,  1e-30,     1e-40, 1e-320, 65504, 1e30};
    if (!rarely())
        return value;
    tame = false;
    return extremes[choose(sizeof extremes / sizeof *extremes)];
}

static void lay_out(mha_tensor *t) {
    const int64_t layout = choose(16);
    const int innermost = layout == 1 && t->rank > 0 ? (int)choose(t->rank) : t->rank - 1;
    uint64_t stride = layout == 2 ? 2 : 1;
    for (int n = 0; n < t->rank; n++) {
        const int axis = (innermost - n + t->rank) % t->rank;
        t->strides[axis] = (int64_t)(layout == 3 ? -stride : stride);
        stride = stride * (uint64_t)t->shape[axis] + (layout == 4);
    }
}

static void spoil(mha_tensor *t) {
    const int64_t axis = choose(t->rank ? t->rank : 1);
    switch (choose(6)) {
    case 0:
        t->dtype = (mha_dtype)choose(10);
        break;
    case 1:
        t->rank = (int32_t)choose(MHA_MAX_RANK + 3) - 1;
        break;
    case 2:
        t->strides[axis] = odd_integer(t->strides[axis]);
        break;
    case 3: /* a new leading axis */
        if (t->rank < MHA_MAX_RANK) {
            memmove(t->shape + 1, t->shape, (size_t)t->rank * sizeof(int64_t));
            memmove(t->strides + 1, t->strides, (size_t)t->rank++ * sizeof(int64_t));
            t->shape[0] = 1;
        }
        break;
    default:
        t->shape[axis] = odd_integer(t->shape[axis]);
    }
}

/* The elements that the tensor spans, and how many of them lie before its first. 0 if it is empty,
 * or so malformed that it describes no memory. */
static int64_t measure(const mha_tensor *t, int64_t *before) {
    if (t->rank < 0 || t->rank > MHA_MAX_RANK || t->dtype > MHA_I64)
        return 0;
    double count = 1, span = 1, backwards = 0;
    for (int axis = 0; axis < t->rank; axis++) {
        if (t->shape[axis] <= 0)
            return 0;
        const double reach = (double)(t->shape[axis] - 1) * (double)t->strides[axis];
        count *= (double)t->shape[axis];
        span += fabs(reach);
        backwards -= fmin(reach, 0);
    }
    if (count > MOST_ELEMENTS || span > 4 * MOST_ELEMENTS) {
        fits = fits && (count > impossible || span > impossible);
        return 0;
    }
    *before = (int64_t)backwards;
    return (int64_t)span;
}

/* Returns the tensor, and all the memory under it as a list. */
static mha_tensor *build(mha_dtype dtype, ref_index shape, mha_tensor *memory) {
    if (used == MOST_TENSORS)
        abort();
    buffer *b = &buffers[used++];
    mha_tensor *t = &b->tensor;
    *t = (mha_tensor){.dtype = dtype, .rank = shape.rank};
    memcpy(t->shape, shape.at, sizeof t->shape);
    lay_out(t);
    if (rarely())
        spoil(t);

    int64_t before = 0;
    const int64_t span = measure(t, &before);
    const size_t size = span ? ref_dtype_size(t->dtype) : 0, misalignment = sometimes();
    b->bytes = (size_t)span * size + misalignment;
    b->memory = calloc(b->bytes, 1); /* NOLINT(clang-analyzer-optin.portability.UnixAPI) */
    *memory = (mha_tensor){b->memory + misalignment, t->dtype, 1, {span}, {1}};
    t->data = b->memory + misalignment + (size_t)before * size;
    if (rarely()) {
        t->data = choose(2) ? t->data : nullptr;
        return t->data ? nullptr : t;
    }
    return t;
}

/* Copies the first PERIOD elements over the rest. */
static void repeat(const mha_tensor *memory) {
    for (int64_t done = PERIOD; done < memory->shape[0]; done *= 2) {
        const int64_t count = done < memory->shape[0] - done ? done : memory->shape[0] - done;
        memcpy(ref_address(memory, REF_INDEX(done)), memory->data,
               (size_t)count * ref_dtype_size(memory->dtype));
    }
}

mha_tensor *input(mha_dtype dtype, ref_index shape) {
    mha_tensor memory, *tensor = build(dtype, shape, &memory);
    const int64_t phase = choose(256);
    for (int64_t n = 0; n < memory.shape[0] && n < PERIOD; n++) {
        const double value = (double)((n * n + phase) % 9 - 4) / 4;
        const bool is_float = memory.dtype <= MHA_F64;
        ref_set(&memory, REF_INDEX(n), !is_float ? 2 * value : n == 0 ? real_near(value) : value);
    }
    repeat(&memory);
    return tensor;
}

static void set_integer(const mha_tensor *list, int64_t n, int64_t value) {
    memcpy(ref_address(list, REF_INDEX(n)), &value, ref_dtype_size(list->dtype));
}

mha_tensor *indices(ref_index shape, int64_t low, int64_t high) {
    mha_tensor memory, *tensor = build(sometimes() ? MHA_I64 : MHA_I32, shape, &memory);
    const double width = fmax((double)high - (double)low, 0);
    for (int64_t n = 0; n < memory.shape[0] && n < PERIOD; n++) {
        const double share = (double)(n < 4 ? choose(256) : n * 37 % 256) / 256;
        const int64_t value = (int64_t)((uint64_t)high - (uint64_t)(share * (width + 1)));
        set_integer(&memory, n, n < 4 ? integer_near(value) : value);
    }
    repeat(&memory);
    return tensor;
}

mha_tensor *starts(int64_t sequences, int64_t length) {
    mha_tensor memory, *tensor = build(MHA_I64, REF_INDEX(sequences + 1), &memory);
    int64_t start = 0;
    for (int64_t n = 0; n < memory.shape[0] && n < PERIOD; n++) {
        set_integer(&memory, n, integer_near(n == sequences ? length : start));
        start += (length - start) / (choose(8) + 1);
    }
    return tensor;
}

[[gnu::no_sanitize("address", "undefined")]] uint64_t digest() {
    uint64_t hash = 0;
    for (int n = 0; n < used; n++)
        for (size_t at = 0; at < buffers[n].bytes; at += sizeof hash) {
            uint64_t word = 0;
            if (buffers[n].bytes - at >= sizeof word)
                memcpy(&word, buffers[n].memory + at, sizeof word);
            else
                memcpy(&word, buffers[n].memory + at, buffers[n].bytes - at);
            hash = hash * 31 + word;
        }
    return hash;
}
