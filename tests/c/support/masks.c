#include "check.h"
#include "problem.h"
#include "random.h"

#include <math.h>

typedef enum pattern { SCATTER, PADDING, CAUSAL, BAND, DOCUMENTS, BLOCKS, CLEAR, PATTERNS } pattern;

/* One head's mask. */
typedef struct plane {
    pattern kind;
    int64_t first, last, width, shift;
    uint64_t blocks;
} plane;

static plane random_plane(pattern kind, int64_t queries, int64_t keys) {
    plane p = {.kind = kind, .shift = one_in(2) ? keys - queries : 0};
    p.first = one_in(2) ? 0 : random_between(0, keys);
    p.last = one_in(3) ? keys : random_between(p.first, keys);
    p.width = random_between(1, PICK(4, 40, 300));
    p.blocks = random_bits();
    return p;
}

static bool attends(const plane *p, int64_t i, int64_t j) {
    switch (p->kind) {
    case SCATTER:
        return one_in(2);
    case PADDING:
        return j >= p->first && j < p->last;
    case CAUSAL:
        return j <= i + p->shift && j >= p->first / 4;
    case BAND:
        return j <= i + p->shift && j > i + p->shift - p->width;
    case DOCUMENTS:
        return j <= i + p->shift && j / p->width == (i + p->shift) / p->width;
    case BLOCKS:
        return p->blocks >> (i / 32 * 7 + j / 64) % 64 & 1;
    default:
        return true;
    }
}

mha_tensor *random_mask(ref_index shape) {
    const pattern kind = (pattern)random_between(0, PATTERNS - 1);
    const mha_dtype dtype = one_in(2) ? MHA_BOOL : random_float_dtype();
    const bool biased = kind == CLEAR || one_in(2), has_flaws = one_in(3);
    const double hidden = dtype != MHA_F16 && one_in(4) ? -1e30 : -INFINITY;
    const double zero = one_in(3) ? -0.0 : 0.0;
    shape = broadcastable(shape, one_in(10) ? 0 : kind == PADDING || one_in(6) ? 1 : 2);
    mha_tensor *mask = strided(dtype, shape);
    const int64_t queries = ref_extent(mask, -2), keys = ref_extent(mask, -1);
    describe("\n    mask pattern %d%s%s, hiding with %g", kind, biased ? ", biased" : "",
             has_flaws ? ", flawed" : "", hidden);

    REF_EACH (head, ref_shape(mask, 2)) {
        const plane p = random_plane(kind, queries, keys);
        for (int64_t i = 0; i < queries; i++) {
            /* A blank row, or one entry flipped, is what a reduction to key ranges may miss. */
            const bool blank = has_flaws && one_in(20);
            const int64_t flipped =
                has_flaws && one_in(queries / 3 + 1) ? random_between(0, keys) : -1;
            for (int64_t j = 0; j < keys; j++) {
                const bool visible = !blank && attends(&p, i, j) != (j == flipped);
                const double shown = dtype == MHA_BOOL ? (double)PICK(1, 1, 2, -128)
                                     : biased          ? random_uniform(-2, 2)
                                                       : zero;
                ref_set(mask, REF_AT(head, i, j), visible ? shown : dtype == MHA_BOOL ? 0 : hidden);
            }
        }
    }
    return mask;
}
