#include "compare.h"

#include "check.h"
#include "tensors.h"

#include <inttypes.h>
#include <math.h>
#include <string.h>

double roundoff(mha_dtype dtype) {
    static const double roundoffs[MHA_I64 + 1] = {
        [MHA_F32] = 0x1p-24, [MHA_BF16] = 0x1p-8, [MHA_F16] = 0x1p-11, [MHA_F64] = 0x1p-53};
    return roundoffs[dtype];
}

double largest(const mha_tensor *tensor) {
    double most = 0;
    if (!tensor)
        return most;
    REF_EACH (index, ref_shape(tensor, 0)) {
        const double size = fabs(ref_get(tensor, index));
        if (size > most && size < 1e20)
            most = size;
    }
    return most;
}

double tolerance_for(mha_dtype dtype, double largest_score) {
    return 2 * roundoff(dtype) + 8 * roundoff(accumulator_of(dtype)) * (4 + largest_score);
}

static void describe_place(const char *name, const mha_tensor *tensor, ref_index index) {
    describe_tensor(name, tensor);
    describe("\n  %s[", name);
    for (int axis = 0; axis < index.rank; axis++)
        describe("%s%" PRId64, axis ? ", " : "", index.at[axis]);
    describe("]");
}

void check_close(const char *name, const mha_tensor *got, const mha_tensor *expected,
                 double tolerance, double magnitude) {
    if (!got)
        return;
    /* Below this, f16 has no digits left to be right in. */
    const double resolution = got->dtype == MHA_F16 ? 0x1p-24 : 0;
    ref_index worst = {};
    double worst_excess = 1;
    int64_t wrong = 0;
    REF_EACH (index, ref_shape(got, 0)) {
        const double a = ref_get(got, index), b = ref_get(expected, index);
        if (a == b || (isnan(a) && isnan(b)))
            continue;
        const double allowed =
            (tolerance + roundoff(got->dtype)) * fmax(fabs(b), magnitude) + resolution;
        const double excess = isfinite(a) && isfinite(b) ? fabs(a - b) / allowed : INFINITY;
        wrong += excess > 1;
        if (excess > worst_excess) {
            worst_excess = excess;
            worst = index;
        }
    }
    if (!wrong)
        return;
    describe_place(name, got, worst);
    fail("is %.9g, expected %.9g: %.3g times the error allowed; %" PRId64 " of %" PRId64 " wrong",
         ref_get(got, worst), ref_get(expected, worst), worst_excess, wrong,
         ref_count(ref_shape(got, 0)));
}

void check_all_near(const char *name, const mha_tensor *got, double expected, double tolerance) {
    check_close(name, got, LIST(MHA_F64, expected), tolerance, 0);
}

static ref_index first_difference(const mha_tensor *a, const mha_tensor *b) {
    REF_EACH (index, ref_shape(a, 0))
        if (memcmp(ref_address(a, index), ref_address(b, index), ref_dtype_size(a->dtype)) != 0)
            return index;
    return (ref_index){.rank = -1};
}

bool same_bits(const mha_tensor *a, const mha_tensor *b) {
    return a->dtype == b->dtype && first_difference(a, b).rank < 0;
}

void check_same_bits(const char *name, const mha_tensor *got, const mha_tensor *expected) {
    if (!got || same_bits(got, expected))
        return;
    CHECK(got->dtype == expected->dtype);
    const ref_index index = first_difference(got, expected);
    describe_place(name, got, index);
    fail("is %.17g, expected the same bits as %.17g", ref_get(got, index),
         ref_get(expected, index));
}
